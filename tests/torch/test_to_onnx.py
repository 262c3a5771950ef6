"""`torch.onnx.export` gives standard ONNX, which onnxruntime runs at other sizes as the interpreter does."""

from itertools import product

import numpy as np
import pytest

import roicomp as rc

torch = pytest.importorskip("torch")
onnx, ort = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

import roicomp.torch as modules  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
BOTH = pytest.mark.parametrize(
    "dynamo", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["TorchScript", "dynamo"]
)
SIZE, SCALE, LEVELS = (2, 3), 0.5, [(3, 4), (2, 2)]


class Calls(torch.nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(parts)

    def forward(self, tensors):
        return self.function(*tensors)


def export(function, arrays, dynamic, dynamo, path, parts=(), **options):
    """`dynamic` has each array's dynamic axes."""
    names, tensors = [f"input{k}" for k in range(len(arrays))], list(map(torch.tensor, arrays))
    if dynamo:
        options["dynamic_shapes"] = [[dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic]]
    else:
        options["dynamic_axes"] = {x: {k: f"{x}_{k}" for k in axes} for x, axes in zip(names, dynamic)}
    model = Calls(function, *parts).eval()
    torch.onnx.export(model, (tensors,), path, input_names=names, dynamo=dynamo, verbose=False, **options)
    onnx.checker.check_model(path)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = ort.InferenceSession(path)
    return lambda arrays: session.run(
        None, {x.name: arrays[names.index(x.name)] for x in session.get_inputs()}
    )


def assert_same(found, expected):
    assert len(found) == len(expected)
    for k, (a, b) in enumerate(zip(found, expected)):
        np.testing.assert_allclose(a, np.asarray(b), atol=3e-5, rtol=1e-5, strict=True, err_msg=f"result {k}")


def box_inputs(seed, images, height, width, count):
    """Boxes cross the map's edges. Some have whole bins, and one is inverted."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-3, 1.8 * min(height, width), (count, 2))
    rois = np.c_[rng.integers(0, images, count), corners, corners + rng.uniform(0.5, 20, (count, 2))]
    rois[:2, 3:] = rois[:2, 1:3].round() + [12, 8]
    rois[:2, 1:3], rois[2:3, 3] = rois[:2, 1:3].round(), rois[2:3, 1] - 7
    arrays = rng.normal(size=(images, 12, height, width)), rois, rng.normal(size=(count, 2, *SIZE))
    return [x.astype(np.float32) for x in arrays]


def box_ops(x, rois, offset):
    rotated = (torch.cat if torch.is_tensor(x) else rc.concatenate)([rois, offset[:, 0, 0, :1]], 1)
    batch = rois[:, 0]
    return (
        rc.roi_align(x, rois, SIZE, SCALE),
        rc.roi_align(x, rois[:, 1:], SIZE, SCALE, 0, True, batch_index=batch - 1, padded=True),
        rc.roi_align(x, rois, SIZE, SCALE, 2, mode="corner_max"),
        rc.roi_align(x, rois, SIZE, SCALE, 2, mode="max"),
        rc.roi_pool(x, rois, SIZE, SCALE),
        rc.ps_roi_align(x, rois, SIZE, SCALE),
        rc.ps_roi_pool(x, rois, SIZE, SCALE),
        rc.precise_roi_pool(x, rois, SIZE, SCALE),
        rc.deform_roi_pool(x, rois, offset, SIZE, SCALE),
        rc.roi_align_rotated(x, rotated, SIZE, SCALE, 2),
        rc.roi_align_rotated(x, rotated, SIZE, SCALE, 2, False, clockwise=True),
        rc.crop_and_resize(x, rois[:, 1:] / 23, SIZE, fill=2.0, batch_index=batch),
        rc.crop_and_resize(x, rois[:, 1:] / 23, (1, 3), method="nearest", batch_index=batch),
        rc.multiscale_roi_align([x, x[:, :, ::2, ::2]], rois, SIZE, [0.5, 0.25], 2, canonical_scale=40),
    )


@BOTH
@pytest.mark.slow
def test_the_box_ops(dynamo, tmp_path):
    run = export(box_ops, box_inputs(0, 2, 9, 11, 5), [(0, 2, 3), (0,), (0,)], dynamo, tmp_path / "m.onnx")
    for sizes in ((3, 14, 8, 9), (2, 9, 11, 1), (2, 9, 11, 0)):
        arrays = box_inputs(1, *sizes)
        assert_same(run(arrays), rc.interpret(box_ops)(*arrays))


@rc.jit
def head(x, rois):
    y = rc.roi_align(x, rois, SIZE, SCALE, 2)
    wide = (rois[:, 3] - rois[:, 1] > 6) & (rois[:, 0] == 0)
    z = np.where(wide[:, None], rc.relu(y).mean(axis=(2, 3)), rc.sigmoid(y).reshape(y.shape[0], 12, 6).sum(2))
    return rc.concatenate([z[:, ::2], z[:, -1:] // 0.7 + z[:, :1] % -0.3], axis=1), wide


@BOTH
@pytest.mark.slow
def test_modules_and_jit_functions(dynamo, tmp_path):
    parts = [
        modules.RoIAlign(SIZE, SCALE, 2),
        modules.MultiScaleRoIAlign(["a", "b"], SIZE, 2, canonical_scale=40),
        modules.SpatialSoftArgmax(0.5, fields=12),
        modules.SpatialSoftArgmax(joint=True, normalized=False, order="yx"),
    ]

    def function(x, rois):
        tables = [rois[:, 1:], rois[:2, 1:] + 1]
        pyramid = parts[1]({"a": x, "b": x[:, :, ::2, ::2]}, tables, [(20, 24)])
        return parts[0](x, tables), pyramid, parts[2](x), parts[3](x), rc.spatial_softmax(x), *head(x, rois)

    run = export(function, box_inputs(0, 2, 10, 12, 5)[:2], [(), (0,)], dynamo, tmp_path / "m.onnx", parts)
    arrays = box_inputs(1, 2, 10, 12, 8)[:2]
    with torch.no_grad():
        assert_same(run(arrays), function(*map(torch.tensor, arrays)))


def point_inputs(seed, images, queries):
    rng = np.random.default_rng(seed)
    shapes = (images, 16, 2, 4), (images, queries, 2, 2, 3, 2), (images, queries, 2, 2, 3)
    return [rng.uniform(-0.2, 1.2, shape).astype(np.float32) for shape in shapes]


def point_ops(value, locations, weights):
    return (
        rc.deformable_attention(value, LEVELS, locations, weights),
        rc.deformable_attention(value, LEVELS, locations, weights, method="discrete"),
        rc.grid_sample(value, locations[:, :, 0, 0], "bicubic", "reflection", True),
    )


@BOTH
def test_the_point_ops(dynamo, tmp_path):
    run = export(point_ops, point_inputs(0, 2, 5), [(0,), (0, 1), (0, 1)], dynamo, tmp_path / "m.onnx")
    arrays = point_inputs(1, 3, 7)
    assert_same(run(arrays), rc.interpret(point_ops)(*arrays))


def image_inputs(seed, height, width, count):
    rng = np.random.default_rng(seed)
    boxes = box_inputs(seed, 1, height // 2, width // 2, count)[1][:, 1:]
    matrices = np.eye(3) + rng.normal(size=(count, 3, 3)) * [[0.3, 0.3, 3], [0.3, 0.3, 3], [0.01, 0.01, 0]]
    corners = np.array([[0, 0], [9, 0], [9, 8], [0, 8]]) + rng.normal(size=(count, 4, 2))
    arrays = rng.random((height, width, 3)), boxes, matrices, corners, rng.random((count, 4, 5))
    return [x.astype(np.float32) for x in arrays]


def image_ops(image, boxes, matrices, corners, masks):
    return (
        rc.resized_crop(image, boxes, (4, 5), fill=0.5),
        rc.resized_crop(image, boxes, (4, 5), filter="bicubic", antialias=False, box_format="cxcywh"),
        rc.warp(image, matrices[:, :2], (4, 5), fill=0.5),
        rc.warp(image, corners, (4, 5), filter="nearest", border="reflect"),
        rc.paste_masks(masks, boxes, (12, 13)),
    )


def more_image_ops(image, boxes, matrices, corners, masks):
    forms = product(["nearest", "bilinear", "bicubic", "area"], [False, True])
    return (
        *[rc.resized_crop(image, boxes, (4, 5), filter=name, antialias=each) for name, each in forms],
        rc.resized_crop(image * 300, boxes, (4, 5), box_format="xywh", dtype="uint8"),
        rc.warp(image, matrices, (4, 5), filter="bicubic", border="replicate", inverse=True),
        rc.warp(image, matrices, (4, 5)),
        rc.paste_masks(masks, boxes, (12, 13), threshold=None, covers="image"),
    )


@pytest.mark.parametrize("function", [image_ops, more_image_ops])
@BOTH
@pytest.mark.slow
def test_the_image_ops(function, dynamo, tmp_path, request):
    if (dynamo or function is more_image_ops) and not request.config.getoption("--exhaustive"):
        pytest.skip("it takes long to export; pass --exhaustive")
    run = export(function, image_inputs(0, 14, 12, 6), [(0, 1), *[(0,)] * 4], dynamo, tmp_path / "m.onnx")
    for sizes in ((17, 20, 9), (9, 9, 0)):
        arrays = image_inputs(1, *sizes)
        assert_same(run(arrays), rc.interpret(function)(*arrays))


@BOTH
@pytest.mark.slow
def test_nms(dynamo, tmp_path):
    def inputs(count):
        _, rois, offset = box_inputs(count, 3, 6, 6, count + 3)
        return [rois[3:, 1:].copy(), offset[3:, 0, 0, 0].round(), rois[3:, 0].astype(np.int64)]

    def function(boxes, scores, classes):
        return rc.nms(boxes, scores, 0.2), rc.nms(boxes, scores, 0.2, classes=classes, max_output=20)

    run = export(function, inputs(9), [(0,)] * 3, dynamo, tmp_path / "m.onnx")
    for count in (60, 4, 0):
        assert_same(run(inputs(count)), function(*inputs(count)))


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x, rois: rc.roi_pool(x, rois, 2, return_argmax=True), "roi_pool with return_argmax"),
        (lambda x, rois: rc.roi_align(x, rois, 2, mode="max"), 'roi_align in mode "max".*sampling_ratio'),
        (rc.jit(rc.grad(lambda x, rois: rc.roi_align(x, rois, 2).sum())), "gradients"),
    ],
)
@BOTH
def test_it_names_what_onnx_cannot_express(function, named, dynamo, tmp_path):
    with pytest.raises(Exception, match=f"standard ONNX cannot express roicomp's {named}"):
        export(function, box_inputs(0, 2, 9, 11, 5)[:2], [(), ()], dynamo, tmp_path / "m.onnx")


@pytest.mark.slow
@BOTH
def test_indices_along_a_dynamic_axis(dynamo, tmp_path):
    x, k = np.arange(20, dtype="float32").reshape(4, 5), np.array([3, -4, 0])

    def f(x, k):
        return x[k, k // 2], np.where((k >= 0)[:, None], x[k], 0), x.argmax(0), np.pad(x, 1, "reflect")

    run = export(rc.jit(f), [x, k], [[0], [0]], dynamo, tmp_path / "model.onnx")
    assert_same(run([np.r_[x, -x], k[:2]]), f(np.r_[x, -x], k[:2]))
    for bad in (4, -5):
        with pytest.raises(Exception, match=r"(?i)out of data bounds|invalid ind"):
            run([x, np.array([0, bad])])


def test_an_opset_with_no_aligned_boxes_is_refused(tmp_path):
    with pytest.raises(rc.TraceError, match="RoiAlign in opset 13; pass opset_version=16"):
        arrays = box_inputs(0, 2, 9, 11, 5)[:2]
        export(
            lambda *xs: rc.roi_align(*xs, SIZE, SCALE),
            arrays,
            [(), ()],
            False,
            tmp_path / "m.onnx",
            opset_version=13,
        )


@pytest.mark.slow
def test_a_program_from_torch_export(tmp_path):
    arrays = box_inputs(0, 2, 9, 11, 5)[:2]
    program = torch.export.export(modules.RoIAlign(SIZE, SCALE, 2), tuple(map(torch.tensor, arrays)))
    torch.onnx.export(program, f=tmp_path / "m.onnx", verbose=False)
    found = ort.InferenceSession(tmp_path / "m.onnx").run(None, dict(zip(["input", "rois"], arrays)))
    assert_same(found, [rc.interpret(rc.roi_align)(*arrays, SIZE, SCALE, 2)])


@BOTH
def test_a_nan_fill_stays_off_the_image(dynamo, tmp_path):
    def f(image, boxes, matrices):
        crops = rc.resized_crop(image, boxes, (4, 5), fill=np.nan)
        return crops, rc.warp(image, matrices, (4, 5), fill=np.nan)

    image = image_inputs(0, 14, 12, 1)[0]
    arrays = image, np.float32([[-3, 1, 9, 12]]), np.float32([[[1, 0.1, 1.3], [0, 1, 0.4]]])
    expected = rc.interpret(f)(*arrays)
    assert all(0 < np.isnan(y).mean() < 1 for y in expected)
    assert_same(export(f, arrays, [()] * 3, dynamo, tmp_path / "m.onnx")(arrays), expected)


@BOTH
@pytest.mark.slow
def test_a_pixel_that_is_not_finite_reaches_only_its_own_bins(dynamo, tmp_path):
    def f(x, rois, image, masks):
        return (
            rc.precise_roi_pool(x, rois, SIZE, SCALE),
            rc.ps_roi_pool(x, rois, SIZE, SCALE),
            rc.resized_crop(image, rois[:, 1:], (4, 5), filter="bicubic"),
            rc.paste_masks(masks, rois[:, 1:], (12, 13), threshold=None),
        )

    rng = np.random.default_rng(0)
    rois = np.float32([[0, 0.3, 1.1, 12.7, 13.9], [1, 5.2, 3.3, 20.9, 16.1], [1, 1.4, 0.7, 9.3, 8.2]])
    x, image, masks = (rng.random(shape, "float32") for shape in ((2, 12, 9, 11), (18, 22, 3), (3, 4, 5)))
    run = export(f, (x, rois, image, masks), [(2, 3), (), (), ()], dynamo, tmp_path / "m.onnx")
    for planes in (x[1], image.transpose(2, 0, 1), masks):
        planes[0, 1, 2], planes[1:, 2, 3], planes[2, 3, 3] = np.nan, np.inf, -np.inf
    expected = rc.interpret(f)(x, rois, image, masks)
    assert all(test(y).any() for y in expected for test in (np.isfinite, np.isnan, np.isinf))
    assert_same(run((x, rois, image, masks)), expected)


@BOTH
def test_inverted_boxes_and_saturating_casts(dynamo, tmp_path):
    @rc.jit
    def f(boxes, x):
        return rc.nms(boxes, x[:2], 0.5, max_output=2), x.astype("int32"), x.astype("uint8")

    arrays = np.float32([[0, 0, 5, 5], [5, 5, 0, 0]]), np.float32([3e10, -3e10, np.nan, -2.5])
    kept, wide, narrow = export(f, arrays, [(), ()], dynamo, tmp_path / "m.onnx")(arrays)
    assert kept.tolist() == [0, 1]
    assert (wide.tolist(), narrow.tolist()) == ([2**31 - 1, -(2**31), 0, -2], [255, 0, 0, 0])
