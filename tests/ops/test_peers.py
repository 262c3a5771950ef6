"""Agreement with the libraries whose ops we reproduce, where they are installed."""

import numpy as np
import pytest

import roicomp as rc
from tests.support import SIZE, gradient, noise, random_corners

SHAPE = (2, 18, 21, 26)
SCALE = 0.25


@pytest.fixture
def x(rng):
    return noise(rng, SHAPE)


@pytest.fixture
def boxes(rng):
    return (random_corners(rng, 40, SHAPE) / [1, *[SCALE] * 4]).astype(np.float32)


def assert_agrees(actual, expected, atol=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=atol, strict=True)


def assert_agrees_with_autograd(run, rng, ours, theirs, arrays, argnums):
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(array, requires_grad=k in argnums) for k, array in enumerate(arrays)]
    expected = theirs(*tensors)
    assert_agrees(run(ours, *arrays), expected.detach().numpy())
    if argnums:
        cotangent = noise(rng, expected.shape)
        expected.backward(torch.tensor(cotangent))
    for argnum in argnums:
        assert_agrees(gradient(run, ours, arrays, cotangent, argnum), tensors[argnum].grad.numpy())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("roi_align", (-1, False)),
        ("roi_align", (-1, True)),
        ("roi_align", (2, False)),
        ("roi_align", (2, True)),
        ("ps_roi_align", (-1,)),
        ("roi_pool", ()),
        ("ps_roi_pool", ()),
    ],
    ids=str,
)
def test_torchvision(run, rng, x, boxes, name, options):
    ops = pytest.importorskip("torchvision.ops")
    ours, theirs = (
        lambda x, boxes, m=m: getattr(m, name)(x, boxes, SIZE, SCALE, *options) for m in (rc, ops)
    )
    argnums = [] if name == "ps_roi_pool" else [0]  # there, torchvision's backward is not its forward's
    assert_agrees_with_autograd(run, rng, ours, theirs, (x, boxes), argnums)


@pytest.mark.slow
def test_torchvision_multiscale(run, rng):
    ops = pytest.importorskip("torchvision.ops")
    maps = [noise(rng, (2, 5, 512 // stride, 640 // stride)) for stride in (4, 8, 16, 32)]
    corners = random_corners(rng, 60, (2, 5, 512, 640)).astype(np.float32)[:, 1:]
    corners[:5] = [[10, 20, 10 + side, 20 + side] for side in (112, 224, 448, 300, 600)]

    def ours(first, second, *maps):
        return rc.multiscale_roi_align(list(maps), [first, second], SIZE, [1 / 4, 1 / 8, 1 / 16, 1 / 32], 2)

    def theirs(first, second, *maps):
        pooler = ops.MultiScaleRoIAlign(list("abcd"), SIZE, 2)
        return pooler(dict(zip("abcd", maps)), [first, second], [(512, 640)] * 2)

    assert_agrees_with_autograd(run, rng, ours, theirs, (corners[:25], corners[25:], *maps), [2, 4])


def run_onnx(op_type, arrays, opset=16, domain="", **attributes):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    make, feed = onnx.helper, {f"input{k}": np.ascontiguousarray(array) for k, array in enumerate(arrays)}
    graph = make.make_graph(
        [make.make_node(op_type, list(feed), ["y"], domain=domain, **attributes)],
        op_type,
        [
            make.make_tensor_value_info(n, make.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for n, a in feed.items()
        ],
        [make.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
    )
    model = make.make_model(graph, opset_imports=[make.make_opsetid(domain, opset)], ir_version=8)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, feed)[0]


@pytest.mark.parametrize(
    ("ratio", "aligned", "mode"), [(0, True, "avg"), (2, False, "avg"), (0, True, "max")]
)
def test_onnxruntime_roi_align(run, x, boxes, ratio, aligned, mode):
    expected = run_onnx(
        "RoiAlign",
        [x, boxes[:, 1:], boxes[:, 0].astype(np.int64)],
        output_height=SIZE[0],
        output_width=SIZE[1],
        spatial_scale=SCALE,
        sampling_ratio=ratio,
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        mode=mode,
    )
    mode = "corner_max" if mode == "max" else mode
    assert_agrees(
        run(lambda x, b: rc.roi_align(x, b, SIZE, SCALE, ratio, aligned, mode=mode), x, boxes), expected
    )


def test_onnxruntime_max_roi_pool(run, x, boxes):
    expected = run_onnx("MaxRoiPool", [x, boxes], pooled_shape=SIZE, spatial_scale=SCALE)
    assert_agrees(run(lambda x, b: rc.roi_pool(x, b, SIZE, SCALE), x, boxes), expected)


@pytest.mark.parametrize("method", ["bilinear", "nearest"])
def test_onnxruntime_crop_and_resize(run, x, boxes, method):
    boxes[:, 1:] /= 90
    arrays = [x, boxes[:, [2, 1, 4, 3]], boxes[:, 0].astype(np.int32), np.array(SIZE, np.int32)]
    expected = run_onnx("CropAndResize", arrays, 1, "com.microsoft", mode=method, extrapolation_value=0.5)
    actual = run(lambda x, b: rc.crop_and_resize(x, b, SIZE, method=method, fill=0.5), x, boxes)
    assert_agrees(actual, expected, atol=3e-5)  # the last sample is an ulp apart, since ours is pinned


def run_openvino(name, arrays, *options):
    openvino, opset = pytest.importorskip("openvino"), pytest.importorskip("openvino.opset15")
    parameters = [opset.parameter(array.shape, array.dtype) for array in arrays]
    model = openvino.Model([getattr(opset, name)(*parameters, *options)], parameters)
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    return openvino.Core().compile_model(model, "CPU", config)([np.ascontiguousarray(a) for a in arrays])[0]


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("aligned_mode", ["asymmetric", "half_pixel_for_nn", "half_pixel"])
def test_openvino_roi_align(run, x, boxes, mode, aligned_mode):
    arrays = [x, boxes[:, 1:], boxes[:, 0].astype(np.int32)]
    expected = run_openvino("roi_align", arrays, *SIZE, 2, SCALE, mode, aligned_mode)
    if aligned_mode == "half_pixel":
        boxes[:, 1:] += 0.5
    aligned = aligned_mode != "asymmetric"
    actual = run(lambda x, b: rc.roi_align(x, b, SIZE, SCALE, 2, aligned, mode=mode), x, boxes)
    assert_agrees(np.maximum(actual, 0) if mode == "max" else actual, expected, atol=3e-5)


def test_openvino_roi_pooling(run, x, boxes):
    expected = run_openvino("roi_pooling", [x, boxes], SIZE, SCALE, "max")
    assert_agrees(run(lambda x, b: rc.roi_pool(x, b, SIZE, SCALE), x, boxes), expected)
    boxes[:, 1:] /= 90
    expected = run_openvino("roi_pooling", [x, boxes], SIZE, SCALE, "bilinear")
    assert_agrees(run(lambda x, b: rc.crop_and_resize(x, b, SIZE), x, boxes), expected, atol=3e-5)


def test_openvino_roi_align_rotated(run, rng, x, boxes):
    start, end = boxes[:, 1:3], boxes[:, 3:]
    boxes = np.c_[boxes[:, 0], (start + end) / 2, end - start, rng.uniform(-4, 4, len(boxes))].astype(
        np.float32
    )
    arrays = [x, boxes[:, 1:], boxes[:, 0].astype(np.int32)]
    expected = run_openvino("roi_align_rotated", arrays, *SIZE, 0, SCALE, True)
    actual = run(lambda x, b: rc.roi_align_rotated(x, b, SIZE, SCALE, clockwise=True), x, boxes)
    assert_agrees(actual, expected, atol=3e-5)


@pytest.mark.parametrize(
    ("ours", "name"),
    [(rc.spatial_softmax, "spatial_softmax2d"), (rc.spatial_soft_argmax, "spatial_soft_argmax2d")],
)
def test_kornia(run, rng, ours, name):
    pytest.importorskip("kornia", minversion="0.10")  # earlier versions multiply by the temperature
    theirs = getattr(pytest.importorskip("kornia.geometry.subpix"), name)
    arrays = 3 * noise(rng, (2, 3, 9, 14)), np.array(0.7, np.float32)
    assert_agrees_with_autograd(run, rng, ours, theirs, arrays, [0, 1])
