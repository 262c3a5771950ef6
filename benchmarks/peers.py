"""Other libraries on the same problems. Each function gives a `Contender`, or None if it lacks the op.

A peer gets the very arrays that we get. If it needs another type or layout, converting is part of its call.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.ours import MEAN, STD, TAILS, chain, on_tensors
from benchmarks.timing import Contender
from benchmarks.workloads import SPATIAL_OPS, Problem, arrays

REORDERED = 1e-3
"""The tolerance for peers that compute coordinates in another order: an ulp of 4000 is 0.0002 of a pixel."""


def _widened(p: Problem, function: Callable[..., Any]) -> Callable[..., Any]:
    """These peers' 16-bit kernels hold coordinates in 16 bits, which is wrong by whole pixels."""
    if p.dtype in ("float32", "float64"):
        return function
    return lambda maps, boxes: function([x.float() for x in maps], boxes)


def _with_tail(p: Problem, contender: Contender) -> Contender:
    if p.tail:
        head = contender.call
        contender.call = lambda: chain(TAILS[p.tail], np.asarray(head()))
        contender.tolerance = max(contender.tolerance, 1e-4)
    return contender


def torchvision(p: Problem) -> Contender | None:
    from torchvision import ops

    size, scale = p.size, p.scale
    rest = {"roi_align": (p.ratio, True), "ps_roi_align": (p.ratio,), "roi_pool": (), "ps_roi_pool": ()}
    if p.op == "multiscale_roi_align":
        n, _, h, w = p.shape
        names = list(map(str, p.scales))
        pooler = ops.MultiScaleRoIAlign(names, size, p.ratio)
        counts = np.bincount(arrays(p).boxes[:, 0].astype(int), minlength=n).tolist()
        images = [(round(h / scale), round(w / scale))] * n

        def function(maps: list[Any], boxes: Any) -> Any:
            return pooler(dict(zip(names, maps)), list(boxes[:, 1:].split(counts)), images)
    elif p.op in rest and p.mode == "avg":
        op, options = getattr(ops, p.op), rest[p.op]

        def function(maps: list[Any], boxes: Any) -> Any:
            return op(maps[0], boxes, size, scale, *options)
    else:
        return None
    comparable = not (p.op == "ps_roi_pool" and p.backward)  # its backward is not its forward's derivative
    # Its long serial sums, in float32, are the larger part of the difference.
    return _with_tail(
        p, on_tensors("torchvision", _widened(p, function), p, comparable=comparable, tolerance=1e-4)
    )


def _softmax_tolerance(p: Problem) -> dict[str, float]:
    """Positions span [-1, 1], though those of noise all lie near 0."""
    scale = 0.1 * max(1, p.shape[2] * p.shape[3] / 2**20)  # PyTorch's float32 sums drift on large maps
    return {"tolerance": 1e-4, "scale": scale * (p.op == "spatial_soft_argmax" and not p.backward)}


def kornia(p: Problem) -> Contender | None:
    if p.op not in SPATIAL_OPS:
        return None
    from kornia.geometry import subpix

    op = getattr(subpix, f"{p.op}2d")
    return on_tensors("kornia", _widened(p, lambda maps, _: op(maps[0])), p, **_softmax_tolerance(p))


def softmax_matmul(p: Problem) -> Contender | None:
    if p.op not in SPATIAL_OPS:
        return None
    import torch

    axes = [torch.linspace(-1, 1, length, dtype=torch.float64) for length in p.shape[2:]]
    grid = torch.cartesian_prod(*axes).flip(1).to(torch.float64 if p.dtype == "float64" else torch.float32)

    def function(maps: list[Any], _: Any) -> Any:
        weights = maps[0].flatten(2).softmax(-1)
        return weights.view(p.shape) if p.op == "spatial_softmax" else weights @ grid

    return on_tensors("torch softmax", _widened(p, function), p, **_softmax_tolerance(p))


def _plain(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x, np.float32)


def onnxruntime_session(model: bytes | Path, threads: int, library: Path | None = None) -> Any:
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Sessions take turns, and one's idle threads must not spin on the other's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if library:
        options.register_custom_ops_library(str(library))
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])


def one_node(op: str, feed: dict[str, Any], attributes: dict[str, Any], domain: str = "") -> bytes:
    """An ONNX model whose inputs are like those in `feed`."""
    import onnx

    make = onnx.helper
    inputs = [
        make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feed.items()
    ]
    node = make.make_node(op, list(feed), ["y"], domain=domain, **attributes)
    graph = make.make_graph(
        [node], op, inputs, [make.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)]
    )
    model = make.make_model(
        graph, opset_imports=[make.make_opsetid(domain, 1 if domain else 16)], ir_version=8
    )
    return model.SerializeToString()


def onnxruntime(p: Problem) -> Contender | None:
    if p.backward or not p.boxes or p.dtype == "float64":
        return None
    (x, *_), boxes, _, _ = arrays(p)
    corners, batch, domain = _plain(boxes[:, 1:]), boxes[:, 0].astype(np.int64), ""
    if p.op == "roi_align" and p.mode != "max":
        op, others = "RoiAlign", [corners, batch]
        attributes = dict(
            output_height=p.size[0],
            output_width=p.size[1],
            spatial_scale=p.scale,
            sampling_ratio=max(p.ratio, 0),
            mode="avg" if p.mode == "avg" else "max",
        )
    elif p.op == "roi_pool":
        op, others, attributes = "MaxRoiPool", [boxes], dict(pooled_shape=p.size, spatial_scale=p.scale)
    elif p.op == "crop_and_resize":
        op, domain, attributes = "CropAndResize", "com.microsoft", {}
        others = [_plain(corners[:, [1, 0, 3, 2]]), batch.astype(np.int32), np.array(p.size, np.int32)]
    else:
        return None
    feed = {f"input{k}": array for k, array in enumerate(others)}
    session = onnxruntime_session(one_node(op, {"x": _plain(x), **feed}, attributes, domain), p.threads)

    def call() -> np.ndarray:
        return session.run(None, {"x": _plain(x), **feed})[0]

    return _with_tail(p, Contender("onnxruntime", call, tolerance=REORDERED))


@cache
def openvino_core() -> Any:
    if next(iter(metadata.distributions(name="openvino-telemetry")), None):
        raise SystemExit(
            "openvino-telemetry is installed, so OpenVINO would report usage. It runs without it: "
            "python -m pip uninstall openvino-telemetry"
        )
    import openvino

    return openvino.Core()


def openvino_call(model: Any, threads: int, **config: Any) -> tuple[Callable[..., np.ndarray], Any]:
    """A function of the model's inputs that copies nothing, and the request that it runs."""
    config |= {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = openvino_core().compile_model(model, "CPU", config).create_infer_request()
    return lambda *inputs: request.infer(list(inputs), share_inputs=True, share_outputs=True)[0], request


def openvino(p: Problem, kernel_alone: bool = False) -> Contender | None:
    """It reuses its output, so give us `out=` too."""
    linear = p.op in ("roi_align", "roi_align_rotated") and p.mode == "avg"
    if p.backward or not p.boxes or p.dtype == "float64" or not (linear or p.op == "roi_pool"):
        return None
    openvino_core()
    from openvino import Model
    from openvino import opset15 as ops

    (x,), boxes, _, _ = arrays(p)
    others = [_plain(boxes[:, 1:]), boxes[:, 0].astype(np.int32)] if linear else [boxes]
    parameters = [ops.parameter(x.shape, np.float32), *(ops.parameter(a.shape, a.dtype) for a in others)]
    maps = parameters[0]
    if kernel_alone:  # it picks the channels-last kernel only after a convolution, so add an identity
        x, weights = _plain(x), np.zeros((p.shape[1], 1, 1, 3, 3), np.float32)
        weights[..., 1, 1] = 1
        maps = ops.group_convolution(maps, ops.constant(weights), [1, 1], [1, 1], [1, 1], [1, 1])
    sampling = *p.size, max(p.ratio, 0), p.scale
    if p.op == "roi_align":
        node = ops.roi_align(maps, *parameters[1:], *sampling, "avg", "half_pixel_for_nn")
    elif p.op == "roi_align_rotated":
        node = ops.roi_align_rotated(maps, *parameters[1:], *sampling, False)
    else:
        node = ops.roi_pooling(maps, parameters[1], p.size, p.scale, "max")
    infer, request = openvino_call(Model([node], parameters), p.threads, PERF_COUNT=kernel_alone)

    def call() -> np.ndarray:
        return infer(_plain(x), *others)

    # Its rounding differs for a rotated sample at the map's edge, and for a bin edge at a whole pixel.
    outliers = {"roi_align_rotated": 1e-3, "roi_pool": 1e-2}.get(p.op, 0)
    comparable = not (outliers and "mean" in p.tail)  # a mean spreads those values' errors
    contender = partial(Contender, comparable=comparable, tolerance=REORDERED, outliers=outliers)
    if not kernel_alone:
        return _with_tail(p, contender("OpenVINO", call))
    totals = [0.0]

    def profiled() -> np.ndarray:
        """The profile holds the mean of all calls, the slow first one included, so keep their sums."""
        result = call()
        (info,) = (info for info in request.profiling_info if info.node_type.startswith("ROI"))
        totals.append(info.real_time.total_seconds() * len(totals))
        return result

    return contender("OpenVINO kernel", profiled, clock=lambda: totals[-1] - totals[-2])


def openvino_kernel(p: Problem) -> Contender | None:
    return openvino(p, kernel_alone=True)


def opencv(p: Problem) -> Contender:
    """Normalised crops of whole-pixel boxes, each finished while it is in the cache."""
    import cv2

    data = arrays(p)
    images, boxes = data.maps[0].transpose(0, 2, 3, 1), data.corners.astype(int).tolist()
    inverse = 1 / STD

    def call() -> np.ndarray:
        result = np.empty(p.result_shape, np.float32)
        for out, (image, x1, y1, x2, y2) in zip(result, boxes):
            out[...] = cv2.resize(images[image, y1:y2, x1:x2], p.size[::-1]).transpose(2, 0, 1)
            out -= MEAN
            out *= inverse
        return result

    # It rounds to uint8, and at a box's edge it repeats the last pixel where we read the next one.
    inside = (..., *(slice(length // 16 + 1, -(length // 16 + 1)) for length in p.size))
    enter = partial(cv2.setNumThreads, p.threads)
    return Contender("OpenCV + NumPy", call, tolerance=1e-2, region=inside, enter=enter)


EVERY_PEER = (torchvision, onnxruntime, openvino, kornia, softmax_matmul)
