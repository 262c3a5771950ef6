"""Crops, warps and pasted masks: the references against Pillow, OpenCV and torch, and their rules."""

from functools import partial

import numpy as np
import pytest

import roicomp as rc

Image = pytest.importorskip("PIL.Image")

RNG = np.random.default_rng(0)
FRAME = RNG.integers(0, 256, (45, 60, 3), "uint8")
FLOATS = RNG.random((45, 60, 3), "float32")
BOXES = np.array(
    [[3, 4, 50, 44], [10, 20, 17, 25], [0, 0, 60, 7], [20, 5, 33, 45], [7, 7, 8, 8], [0, 0, 39, 27]]
)
SIZE = (9, 13)
AFFINE = np.array([[[0.31, 0.11, -1.3], [-0.09, 0.23, 2.2]], [[1.7, -0.6, 4.1], [0.8, 1.9, -25.3]]])
PERSPECTIVE = np.concatenate([AFFINE, [[[0.003, -0.002, 1]], [[-0.004, 0.006, 0.8]]]], axis=1)
CORNERS = np.float32([[[5, 3.5], [50, 8], [55.5, 40], [2, 30]], [[-9, 20], [30, -6], [70, 50], [11, 60]]])

crop, warp, paste = map(rc.interpret, (rc.resized_crop, rc.warp, rc.paste_masks))


def assert_within(result, expected, tolerance):
    assert result.shape == np.shape(expected)
    np.testing.assert_allclose(result.astype(float), np.asarray(expected, float), rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["nearest", "bilinear", "bicubic", "area"])
def test_antialiased_crops_have_pillows_weights(name):
    """A fractional box resizes within the whole pixels that it touches. Off the image Pillow has zeros."""
    boxes = np.r_[BOXES, [[-5, -3, 20, 30], [40, 30, 71, 49], [2.25, 3.5, 41.75, 9.125]]]
    image, size = Image.fromarray(FLOATS[..., 0]), (16, 8)
    for box, result in zip(boxes, crop(FLOATS[..., 0], boxes, size, filter=name)):
        whole = np.r_[np.floor(box[:2]), np.ceil(box[2:])]
        resample = Image.Resampling["BOX" if name == "area" else name.upper()]
        expected = image.crop(tuple(whole)).resize(size[::-1], resample, tuple(box - np.tile(whole[:2], 2)))
        assert_within(result, expected, 1e-6)


def test_uint8_is_within_one_level_of_pillow():
    image = Image.fromarray(FRAME)
    expected = [image.crop(box.tolist()).resize(SIZE[::-1], Image.Resampling.BILINEAR) for box in BOXES]
    assert_within(crop(image, BOXES, SIZE), expected, 1)


@pytest.mark.parametrize("name", ["bilinear", "bicubic"])
def test_floats_agree_with_torch(name):
    torch = pytest.importorskip("torch")
    image = torch.from_numpy(FLOATS).permute(2, 0, 1)
    resize = partial(torch.nn.functional.interpolate, size=SIZE, mode=name, antialias=True)
    expected = torch.cat([resize(image[None, :, y1:y2, x1:x2]) for x1, y1, x2, y2 in BOXES])
    assert_within(crop(image.numpy(), BOXES, SIZE, filter=name, layout="CHW"), expected.numpy(), 1e-5)


@pytest.mark.parametrize("name", ["nearest", "bilinear", "bicubic", "area"])
def test_plain_crops_have_opencvs_weights(name):
    cv2 = pytest.importorskip("cv2")
    flag = getattr(cv2, f"INTER_{name.upper().removeprefix('BI')}")
    for image, tolerance in ((FLOATS, 1e-5), (FRAME, 1)):
        expected = [
            cv2.resize(image[y1:y2, x1:x2], SIZE[::-1], interpolation=flag) for x1, y1, x2, y2 in BOXES
        ]
        assert_within(crop(image, BOXES, SIZE, filter=name, antialias=False), expected, tolerance)


@pytest.mark.parametrize("border", ["constant", "replicate", "reflect"])
@pytest.mark.parametrize("name", ["nearest", "bilinear", "bicubic"])
def test_warps_agree_with_opencv(name, border):
    cv2 = pytest.importorskip("cv2", "5")  # earlier versions round positions to 1/32 of a pixel
    flag, fill = getattr(cv2, f"INTER_{name.upper().removeprefix('BI')}"), (9, 114, 250)
    theirs = {"borderMode": getattr(cv2, f"BORDER_{border.upper()}"), "borderValue": fill}
    ours = {"filter": name, "border": border, "fill": fill}
    for matrices, peer in ((AFFINE, cv2.warpAffine), (PERSPECTIVE, cv2.warpPerspective)):
        for inverse in (False, True):
            flags, shifted = flag + inverse * cv2.WARP_INVERSE_MAP, matrices + 1.234e-4  # off nearest's ties
            expected = [peer(FRAME, matrix, SIZE[::-1], flags=flags, **theirs) for matrix in shifted]
            assert_within(warp(FRAME, shifted, SIZE, inverse=inverse, **ours), expected, 1)


def test_corners_go_to_the_results_corners():
    cv2 = pytest.importorskip("cv2")
    target = np.float32([[0, 0], [SIZE[1], 0], SIZE[::-1], [0, SIZE[0]]])
    matrices = np.array([cv2.getPerspectiveTransform(corners, target) for corners in CORNERS])
    assert_within(warp(FLOATS, CORNERS, SIZE), warp(FLOATS, matrices, SIZE), 1e-4)


MASKS = RNG.random((4, 7, 5), "float32")
PLACES = np.float32([[3.3, 4.1, 25.2, 17.9], [-6, -2, 9.5, 40], [10.2, 10.2, 11.9, 12], [35, 1, 50, 9]])


def test_pasting_follows_detectron2s_rule():
    torch = pytest.importorskip("torch")
    x, y = (
        (np.arange(n) + 0.5 - PLACES[:, k, None]) / (PLACES[:, k + 2, None] - PLACES[:, k, None]) * 2 - 1
        for k, n in enumerate((30, 20))
    )
    grid = np.stack(np.broadcast_arrays(x[:, None], y[:, :, None]), axis=-1)
    masks = torch.from_numpy(MASKS[:, None]).double()
    expected = torch.nn.functional.grid_sample(masks, torch.from_numpy(grid), align_corners=False)[
        :, 0
    ].numpy()
    assert_within(paste(MASKS, PLACES, (20, 30), threshold=None), expected, 1e-6)
    np.testing.assert_array_equal(paste(MASKS, PLACES, (20, 30)), expected >= 0.5, strict=True)


def test_a_mask_that_covers_the_image_keeps_only_its_box():
    torch = pytest.importorskip("torch")
    logits = MASKS - 0.5
    whole = torch.nn.functional.interpolate(torch.from_numpy(logits[None]), (20, 30), mode="bilinear")[
        0
    ].numpy()
    (y, x), (x1, y1, x2, y2) = np.indices((20, 30)), PLACES.T[..., None, None]
    expected = (whole > 0) & (x >= x1) & (x < x2) & (y >= y1) & (y < y2)
    np.testing.assert_array_equal(paste(logits, PLACES, (20, 30), threshold=0, covers="image"), expected)


def test_box_formats_describe_the_same_boxes():
    first, extent = BOXES[:, :2], BOXES[:, 2:] - BOXES[:, :2]
    for name, start in (("xywh", first), ("cxcywh", first + extent / 2)):
        result = crop(FRAME, np.c_[start, extent], SIZE, box_format=name)
        np.testing.assert_array_equal(result, crop(FRAME, BOXES, SIZE))


@pytest.mark.parametrize(("op", "rows"), [(crop, BOXES[:2]), (warp, AFFINE)])
def test_results_have_the_images_axes(op, rows):
    expected, batch = op(FRAME, rows, SIZE), np.stack([FRAME[::-1], FRAME])
    assert (expected.shape, expected.dtype) == ((2, *SIZE, 3), np.uint8)
    results = [
        op(FRAME.transpose(2, 0, 1), rows, SIZE, layout="CHW").transpose(0, 2, 3, 1),
        op(FRAME[..., ::-1], rows, SIZE)[..., ::-1],
        np.stack([op(FRAME[..., c], rows, SIZE) for c in range(3)], axis=-1),
        op(batch, rows, SIZE, layout="NHWC", batch_index=[1, 1]),
        op(batch.transpose(0, 3, 1, 2), [np.array([]), rows], SIZE, layout="NCHW").transpose(0, 2, 3, 1),
    ]
    for result in results:
        np.testing.assert_array_equal(result, expected, strict=True)


def test_integers_are_rounded_once_and_saturate():
    step = np.uint16([[0, 0, 65535, 65535]])
    exact = crop(step, [[0, 0, 4, 1]], (1, 16), filter="bicubic", dtype=np.float32)
    assert exact.min() < 0 and exact.max() > 65535
    result = crop(step, [[0, 0, 4, 1]], (1, 16), filter="bicubic")
    np.testing.assert_array_equal(result, exact.round().clip(0, 65535).astype("uint16"), strict=True)


def test_what_is_off_the_image_is_fill():
    padded = np.pad(FLOATS, ((10, 10), (10, 10), (0, 0)))
    padded[(padded == 0).all(axis=2)] = fill = (1, 2, 3)
    boxes = np.array([[-9, -4, 20, 30], [50, 40, 70, 55]])
    assert_within(crop(FLOATS, boxes, SIZE, fill=fill), crop(padded, boxes + 10, SIZE), 1e-6)
    half = crop(FLOATS, [[-13, 0, 13, 9]], SIZE, filter="area", fill=np.nan)
    assert np.isnan(half[:, :, :7]).all() and not np.isnan(half[:, :, 7:]).any()


@pytest.mark.slow
@pytest.mark.parametrize("run", [rc.interpret, rc.jit])
def test_bad_rows_have_one_result(run):
    empty = np.float32([[5, 5, 5, 9], [9, 9, 3, 20], [100, 100, 120, 130]])
    bad = np.float32([[0, 0, np.nan, 9], [0, 0, np.inf, 9], [0, 0, 1e9, 9]])
    singular = np.float32([[[1, 2, 3], [2, 4, 5]], [[1, 0, np.nan], [0, 1, 0]]])
    assert (run(rc.resized_crop)(FRAME, np.r_[empty, bad], SIZE, fill=7) == 7).all()
    assert (run(rc.warp)(FRAME, singular, SIZE, fill=7) == 7).all()
    floats = run(rc.resized_crop)(FLOATS, np.r_[empty, bad], SIZE, fill=7)
    assert (floats[:3] == 7).all() and np.isnan(floats[3:]).all()
    assert np.isnan(run(rc.warp)(FLOATS, singular, SIZE, fill=7)).all()
    flat = np.float32([np.roll([[0, 0], [5, 0], [9, 0], [0, 9]], k, 0) for k in range(4)])
    assert (run(rc.warp)(FRAME, flat, SIZE, fill=7) == 7).all()
    assert not run(rc.paste_masks)(
        np.ones((6, 3, 3), "float32"), np.r_[empty, bad], (20, 30), threshold=0
    ).any()


def test_each_images_transforms_may_be_a_list():
    listed = warp(np.stack([FRAME] * 2), [list(AFFINE), AFFINE[:1].tolist()], SIZE, layout="NHWC")
    np.testing.assert_array_equal(listed, warp(FRAME, AFFINE[[0, 1, 0]], SIZE))


@pytest.mark.parametrize("held", [np.asarray, Image.fromarray])
def test_a_mask_of_bools_gives_bools(held):
    mask = FRAME[..., 0] > 128
    for op, rows in ((crop, BOXES), (warp, AFFINE)):
        expected = op(mask.astype("uint8"), rows, SIZE).astype(bool)
        np.testing.assert_array_equal(op(held(mask), rows, SIZE), expected, strict=True)


def test_boxes_that_know_their_format_must_agree():
    tensors = pytest.importorskip("torchvision.tv_tensors")
    boxes = tensors.BoundingBoxes(BOXES, format="XYWH", canvas_size=FRAME.shape[:2])
    with pytest.raises(rc.ArgumentError, match="pass box_format='xywh'"):
        rc.resized_crop(FRAME, boxes, SIZE)


def test_an_empty_list_means_no_boxes():
    none = np.array([])
    assert crop(FRAME, none, SIZE).shape == warp(FRAME, none, SIZE).shape == (0, *SIZE, 3)
    assert warp(np.stack([FRAME] * 2), [none, []], SIZE, layout="NHWC").shape == (0, *SIZE, 3)
    assert paste(none, none, SIZE).shape == (0, *SIZE)
    assert rc.interpret(rc.roi_align)(np.zeros((2, 3, 4, 4)), none, 2).shape == (0, 3, 2, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rc.resized_crop(FRAME, np.zeros((2, 6)), SIZE), r"scores and classes, pass boxes\[:, :4\]"),
        (lambda: rc.resized_crop(FRAME, BOXES[0], SIZE), r"pass \[box\]"),
        (lambda: rc.resized_crop(FRAME.transpose(2, 0, 1), BOXES, SIZE), "Pass layout='CHW'"),
        (lambda: rc.resized_crop(FRAME, BOXES, SIZE, layout="CHW"), "Pass layout='HWC'"),
        (lambda: rc.resized_crop(np.zeros((3, 32, 100)), BOXES, SIZE), "Pass layout='CHW'"),
        (lambda: rc.resized_crop(FRAME, [BOXES], SIZE, layout="NHWC"), "45 grey images. Pass layout='HWC'"),
        (lambda: rc.warp([Image.new("P", SIZE)], AFFINE, SIZE, layout="NHWC"), r"convert\('RGB'\)"),
        (lambda: rc.resized_crop(FRAME[None], BOXES, SIZE), "pass layout='NHWC'"),
        (lambda: rc.resized_crop(FRAME.astype(int), BOXES, SIZE), "image must hold one of uint8"),
        (lambda: rc.resized_crop(Image.fromarray(FRAME).convert("P"), BOXES, SIZE), r"convert\('RGB'\)"),
        (lambda: rc.resized_crop(FRAME, BOXES, SIZE, dtype=np.int32), "dtype must be one of"),
        (lambda: rc.resized_crop(FRAME, BOXES, SIZE, fill=(1, 2)), "each of the 3 channels"),
        (lambda: rc.resized_crop(FRAME, BOXES, (1, 2, 3)), r"\(height, width\)"),
        (lambda: rc.resized_crop(FRAME, BOXES, SIZE, batch_index=[0] * 6), "layout='NHWC'"),
        (lambda: rc.warp(FRAME, AFFINE[0], SIZE), r"pass transforms\[None\]"),
        (lambda: rc.warp(np.stack([FRAME] * 2), AFFINE, SIZE, layout="NHWC"), r"batch_index=np.arange"),
        (lambda: rc.resized_crop(FRAME[None], np.zeros((2, 6)), SIZE, layout="NHWC"), "scores and classes"),
        (lambda: rc.warp(FRAME, CORNERS, SIZE, inverse=True), "inverse applies to matrices"),
        (lambda: rc.warp(FRAME, AFFINE, SIZE, filter="area"), "filter must be one of"),
        (lambda: rc.roi_align(FRAME, BOXES, SIZE), r"use rc.resized_crop.*transpose\(2, 0, 1\)\[None\]"),
        (lambda: rc.roi_align(Image.fromarray(FRAME[..., 0]), BOXES, SIZE), r"\[None, None\]"),
        (lambda: rc.roi_align(FRAME[None], BOXES, SIZE), r"input.transpose\(0, 3, 1, 2\)"),
        (lambda: rc.crop_and_resize(FLOATS[None], BOXES, SIZE), "look like pixels. Use rc.resized_crop"),
        (lambda: rc.interpret(rc.crop_and_resize)(FLOATS[None], BOXES, SIZE), "look like pixels"),
        (lambda: rc.paste_masks(MASKS[:, None], PLACES, SIZE), r"Pass masks\[:, 0\]"),
    ],
)
def test_mistakes_name_their_fix(call, message):
    with pytest.raises(rc.Error, match=message):
        call()
