"""The forms that arguments may take, and the errors for those that they may not."""

import array
from typing import ClassVar

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from roicomp.frontend import apply_box_op
from xdsl.dialects.builtin import I64, IntegerAttr
from xdsl.irdl import attr_def, irdl_op_definition

import roicomp as rc
from roicomp.lowering.geometry import Points, Sample, geometry_of
from roicomp_dialects.roi.box_ops import BoxOp
from roicomp_dialects.syntax import check
from tests.support import SIZE, assert_close, in_layout

X = np.random.default_rng(0).standard_normal((3, 3, 7, 8)).astype("float32")
BOXES = np.array([[0, 1, 1, 5, 4], [2, 0, 2, 7, 6], [2, 3, 0, 9, 3]], "float32")
CORNERS, INDEX = BOXES[:, 1:].copy(), BOXES[:, 0].astype("int64")
GRAD = np.ones((3, 3, *SIZE), "float32")


def align(x, boxes, **options):
    return rc.roi_align(x, boxes, SIZE, **options)


def expected(x=X, boxes=BOXES, **options):
    return rc.interpret(align)(x, boxes, **options)


def unaligned(array):
    copy = np.zeros(array.nbytes + 1, "uint8")[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Exported:
    """An array of another library."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


FORMS = {
    "batch_index": (CORNERS, INDEX),
    "list_of_indices": (CORNERS, INDEX.tolist()),
    "per_image": ([CORNERS[:1], CORNERS[:0], CORNERS[1:]], None),
    "per_image_lists": ((CORNERS[:1].tolist(), [], CORNERS[1:].tolist()), None),
    "nested_list": (BOXES.tolist(), None),
    "list_of_rows": (list(BOXES), None),
    "integers": (BOXES.astype("int16"), None),
    "column_major": (np.asfortranarray(BOXES), None),
    "byte_swapped": (BOXES.astype(">f4"), None),
    "unaligned": (unaligned(BOXES), None),
    "dlpack": (Exported(BOXES), None),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_boxes(run, form):
    boxes, index = FORMS[form]
    for _ in range(2):  # an eager op takes a shorter way the second time
        assert_close(run(lambda x, b, i: align(x, b, batch_index=i), X, boxes, index), expected())


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_closed_over_boxes(form):
    boxes, index = FORMS[form]
    assert_array_equal(rc.interpret(lambda: align(X, boxes, batch_index=index))(), expected())


def test_one_image_needs_no_index(run):
    assert_close(run(align, X[:1], CORNERS), expected(X[:1], BOXES * [0, 1, 1, 1, 1]))


@pytest.mark.parametrize("boxes", [[], [[], []], [CORNERS[:0]], BOXES[:0]])
def test_no_boxes(run, boxes):
    assert run(align, X, boxes).shape == (0, 3, *SIZE)
    assert run(align, X[:0], boxes).shape == (0, 3, *SIZE)


@pytest.mark.parametrize(
    "x",
    [in_layout(X, "channels_last"), in_layout(X, "strided"), X.astype(">f4"), unaligned(X), Exported(X)],
    ids=["channels_last", "strided", "byte_swapped", "unaligned", "dlpack"],
)
def test_forms_of_input(run, x):
    for _ in range(2):
        y = run(align, x, BOXES)
        assert_close(y, expected())
        assert y.flags.c_contiguous


def test_a_repeated_call_sees_new_values_and_strides():
    for x, scale in [(X, 1), (X + 1, 0.5), (X[..., ::-1], np.float32(0.5)), (X, np.array(0.25))]:
        assert_close(align(x, BOXES, spatial_scale=scale), expected(x, spatial_scale=scale))


def test_a_repeated_call_still_checks_options_that_compare_equal():
    rc.roi_align(X, BOXES, (2, 3))
    with pytest.raises(rc.ArgumentTypeError, match="output_size"):
        rc.roi_align(X, BOXES, (2.0, 3))
    with pytest.raises(rc.ArgumentError, match="spatial_scale"):
        rc.roi_align(X, BOXES, (2, 3), float("nan"))


@pytest.mark.parametrize("size", [[2, 3], np.array([2, 3]), (np.int8(2), 3)])
def test_forms_of_output_size(run, size):
    assert_close(run(lambda x, boxes: rc.roi_align(x, boxes, size, 1, 0, 0), X, BOXES), expected())


def test_sizes_may_be_arrays_of_any_library():
    size = array.array("i", [2, 3])
    assert rc.roi_align(X, BOXES, size).shape == (3, 3, 2, 3)
    size[0] = 1
    assert rc.roi_align(X, BOXES, size).shape == (3, 3, 1, 3)
    assert rc.roi_align_backward(GRAD, BOXES, np.array(X.shape)).shape == X.shape


@pytest.mark.parametrize("wrap", [lambda f: f, rc.jit])
def test_boxes_that_know_their_format_must_be_corners(wrap):
    tensors = pytest.importorskip("torchvision.tv_tensors")
    corners, sized = (tensors.BoundingBoxes(CORNERS, format=f, canvas_size=(7, 8)) for f in ("XYXY", "XYWH"))
    assert_close(wrap(align)(X[:1], corners).numpy(), expected(X[:1], CORNERS))
    for f in (
        lambda boxes: align(X[:1], boxes),
        lambda boxes: align(X[:1], [boxes]),
        lambda boxes: rc.resized_crop(X[0], boxes, 2, layout="CHW"),
        lambda boxes: rc.paste_masks(X[0], boxes, 9),
        lambda boxes: rc.nms(boxes, INDEX, 0.5, max_output=2),
    ):
        with pytest.raises(rc.ArgumentError, match="boxes are xywh, but would be read as xyxy"):
            wrap(f)(sized)


def test_channels_last_result(run):
    y = run(lambda x, boxes: align(x, boxes, channels_last=True), X, BOXES)
    assert y.transpose(0, 2, 3, 1).flags.c_contiguous
    assert_close(y, expected())


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "strided"])
def test_out_is_filled_and_returned(layout):
    out = in_layout(GRAD, layout)
    assert align(X, BOXES, out=out) is out
    assert_close(out, expected())


@pytest.mark.parametrize(
    "out", [GRAD[:2].copy(), GRAD.astype("float64"), np.broadcast_to(GRAD, GRAD.shape), []]
)
def test_bad_out(out):
    with pytest.raises(rc.Error, match="out"):
        align(X, BOXES, out=out)


def test_backward_takes_a_traced_shape(run):
    direct = run(lambda g, boxes: rc.roi_align_backward(g, boxes, X.shape), GRAD, BOXES)
    traced = rc.interpret(lambda g, boxes, x: rc.roi_align_backward(g, boxes, x.shape))(GRAD, BOXES, X)
    assert_close(direct, traced)
    assert np.vdot(direct, X) == pytest.approx(expected().sum(), rel=1e-4)


@pytest.mark.parametrize("temperature", [2, np.float32(2), np.array(2.0), [2.0], [2, 2, 2], np.full(3, 2.0)])
@pytest.mark.parametrize("x", [X, X[0], X[None]], ids=["4d", "3d", "5d"])
def test_forms_of_temperature(x, temperature):
    f = rc.interpret(rc.spatial_soft_argmax)
    assert_close(f(x, temperature), f(x / 2))


def pyramid(inputs=(X, X), scales=(1.0, 0.5), **options):
    return rc.multiscale_roi_align(inputs, BOXES, 2, scales, **options)


BAD_VALUES = [
    (lambda: align(X[0], BOXES), r"input must have shape \[N, C, H, W\], got \[3, 7, 8\]"),
    (lambda: align(X[:, :, :0], BOXES), "input needs N, H and W of 1 or more"),
    (lambda: align(X, BOXES[:, :3]), r"boxes must be \[K, 5\].*got \[3, 3\]"),
    (lambda: align(X, BOXES[0]), r"boxes must be .*got \[5\]"),
    (lambda: align(X, CORNERS), "need batch_index unless N is 1, got N = 3"),
    (lambda: align(X, BOXES, batch_index=INDEX), r"got \[3, 5\] with batch_index"),
    (lambda: align(X, [CORNERS], batch_index=INDEX), "needs no batch_index"),
    (lambda: align(X, CORNERS, batch_index=INDEX[:2]), r"batch_index must have shape \[3\]"),
    (lambda: align(X, [CORNERS, BOXES]), r"boxes\[1\] must have shape \[L, 4\], got \[3, 5\]"),
    (lambda: align(X, BOXES, spatial_scale=np.inf), "spatial_scale must be finite"),
    (lambda: align(X, BOXES, spatial_scale=np.ones(2)), "spatial_scale must be one number"),
    (lambda: align(X, BOXES, sampling_ratio=1025), "sampling_ratio must be at most 1024"),
    (lambda: align(X, BOXES, mode="sum"), "mode must be one of 'avg', 'max', 'corner_max'"),
    (lambda: rc.roi_align(X, BOXES, -1), "output_size must be from 0 to 16384"),
    (lambda: rc.roi_align(X, BOXES, (1, 2, 3)), "output_size must be an int or"),
    (lambda: rc.roi_align_rotated(X, CORNERS, 2), r"boxes must be \[K, 6\]"),
    (lambda: rc.ps_roi_pool(X, BOXES, 2), "multiple of 4 channels"),
    (lambda: rc.ps_roi_align(X, BOXES, 0), "multiple of 0 channels"),
    (lambda: rc.crop_and_resize(X, BOXES, 2, method="cubic"), "method must be one of"),
    (lambda: rc.roi_align_backward(GRAD, BOXES, X.shape[1:]), r"input_shape must be \(N, C, H, W\)"),
    (lambda: rc.roi_align_backward(GRAD, BOXES, (2**30, 3, 2**30, 8)), "fits in memory"),
    (lambda: rc.roi_align_backward(GRAD, BOXES, (3, 4, 7, 8)), r"grad must have shape \[3, 4, 2, 3\]"),
    (lambda: rc.roi_align_backward(GRAD[:2], BOXES, X.shape), r"grad must have shape \[3, 3, 2, 3\]"),
    (lambda: pyramid([], []), "inputs must hold 1 to 16 maps"),
    (lambda: pyramid([X, X[:, :2]]), r"inputs\[1\] must share N and C"),
    (lambda: pyramid(scales=[1.0]), "spatial_scales must be a list of 2 scales"),
    (lambda: pyramid(scales=[0.5, 1.0]), "from the finest"),
    (lambda: pyramid(scales=[1.0, 0.0]), "finite and positive"),
    (lambda: pyramid(levels=[0]), r"levels must have shape \[3\]"),
    (lambda: pyramid(canonical_scale=0), "canonical_scale must be finite and positive"),
    (lambda: pyramid(canonical_level=65), "canonical_level must be from -64 to 64"),
    (lambda: rc.spatial_softmax(X[0, 0]), r"input must have shape \[..., F, H, W\]"),
    (lambda: rc.spatial_softmax(X[..., :0]), "H and W of 1 or more"),
    (lambda: rc.spatial_softmax(X, 0), "temperature must be finite and positive"),
    (lambda: rc.spatial_softmax(X, np.ones(2)), "one per field"),
    (lambda: rc.spatial_soft_argmax(X, order="zx"), "order must be one of"),
]
BAD_TYPES = [
    (lambda: align("photo.jpg", BOXES), "input must be an array, got 'photo.jpg'"),
    (lambda: align(None, BOXES), "input must be an array, got None"),
    (lambda: align(X.astype("int32"), BOXES), "input must hold .* or uint8; got int32"),
    (lambda: align(X.astype(complex), BOXES), "input must hold"),
    (lambda: align(X, None), "boxes must be an array"),
    (lambda: align(X, [[0, 1, 1, 5, 4], [0, 1]]), "boxes must be a rectangular array"),
    (lambda: align(X, BOXES, spatial_scale="1"), "spatial_scale must be a real number"),
    (lambda: align(X, BOXES, sampling_ratio=2.0), "sampling_ratio must be an int"),
    (lambda: align(X, BOXES, aligned="no"), "aligned must be True or False"),
    (lambda: align(X, BOXES, padded=None), "padded must be True or False"),
    (lambda: rc.roi_align(X, BOXES, True), "output_size must be an int"),
    (lambda: rc.roi_align_backward(GRAD.astype("uint8"), BOXES, X.shape), "grad must hold"),
    (lambda: pyramid(X), "inputs must be a list"),
    (lambda: pyramid([X, X.astype("float64")]), r"inputs\[1\] must hold float32"),
    (lambda: rc.concatenate([]), "one or more arrays"),
    (lambda: rc.jit(3), "expected a function"),
]


@pytest.mark.parametrize("engine", [lambda f: f, rc.jit], ids=["eager", "traced"])
@pytest.mark.parametrize(
    ("call", "message", "error"),
    [(*case, rc.ArgumentError) for case in BAD_VALUES]
    + [(*case, rc.ArgumentTypeError) for case in BAD_TYPES],
)
def test_bad_arguments(engine, call, message, error):
    with pytest.raises(error, match=message):
        engine(call)()


def test_a_batch_of_frames_is_not_a_map():
    frames, pool = np.ones((3, 64, 80, 3), "uint8"), rc.interpret(align)
    with pytest.raises(rc.ArgumentError, match=r"pass input.transpose\(0, 3, 1, 2\)"):
        pool(frames, BOXES)
    assert pool(frames.transpose(0, 3, 1, 2), BOXES).shape[1] == 3
    assert pool(in_layout(frames, "channels_last"), BOXES).shape[1] == 64


def test_other_narrow_maps_are_not_taken_for_frames():
    wide, narrow, column = (np.ones((3, 64, 80, width), "float32") for width in (6, 3, 1))
    for x in (narrow, column):
        assert rc.interpret(align)(x, BOXES).shape == rc.interpret(pyramid)([wide, narrow]).shape[:2] + SIZE
    backward = rc.interpret(rc.roi_align_backward)(narrow[:, :, :2], BOXES, narrow.shape)
    assert backward.shape == narrow.shape


@irdl_op_definition
class RingOp(BoxOp):
    name = "user.ring"
    rings = attr_def(IntegerAttr[I64])

    BOX_COLUMNS: ClassVar[int] = 3

    def verify_options(self):
        check(self.option("rings") > 0, "rings must be positive")


@geometry_of(RingOp)
class Ring(Points):
    def at(self, box, sizes, bin, sample):
        return Sample((1, 1), [((0, 0), box[2])])


def test_an_external_op_is_traced_checked_and_differentiated():
    def lower(**attributes):
        gradient = rc.grad(lambda x: apply_box_op(RingOp, x, BOXES[:, :4], 2, **attributes).sum())
        return gradient.lower(X).as_text("roi")

    assert "user.ring" in lower(rings=2) and 'wrt = "maps"' in lower(rings=2)
    with pytest.raises(rc.ArgumentError, match="rings must be positive"):
        lower(rings=0)
    with pytest.raises(rc.ArgumentTypeError, match=r"has the attributes \['rings'\]"):
        lower(circles=2)
    with pytest.raises(rc.ArgumentTypeError, match="subclass"):
        apply_box_op(int, X, BOXES, 2)
