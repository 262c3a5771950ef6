"""roicomp's side of a comparison, through its public calls, and the memory floor."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import roicomp as rc
from benchmarks.timing import Contender, check
from benchmarks.workloads import SPATIAL_OPS, Call, Problem, arrays, laid_out

US = "roicomp"
MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
STD = 255 * np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)
CHECKED_BOXES = 4
NUMPY_OFFSET = 16

TAILS: dict[str, list[Callable[[Any], Any]]] = {
    "": [],
    "mean": [lambda y: y.mean(axis=(2, 3))],
    "relu-mean": [lambda y: np.maximum(y, 0), lambda y: y.mean(axis=(2, 3))],
    "max": [lambda y: y.max(axis=(2, 3))],
    "affine-relu": [lambda y: y * 0.5, lambda y: y + 0.25, lambda y: np.maximum(y, 0)],
    "unit-vector": [lambda y: y.mean(axis=(2, 3)), lambda y: y / np.sqrt((y * y).sum(axis=1, keepdims=True))],
    "normalise": [lambda y: y - MEAN, lambda y: y * (1 / STD)],
}
"""Steps that run on arrays and on traced tensors alike."""


def chain(steps: list[Callable[[Any], Any]], value: Any) -> Any:
    for step in steps:
        value = step(value)
    return value


def forward(p: Problem, **options: Any) -> Callable[..., Any]:
    """The problem as a function of (maps, boxes). Like a user's, it closes over only what it needs."""
    op, size, scale, steps = getattr(rc, p.op), p.size, p.scale, TAILS[p.tail]
    if p.op in SPATIAL_OPS:
        return lambda maps, _: op(maps[0])
    if p.result_layout == "nhwc":
        options["channels_last"] = True
    if p.mode != "avg":
        options["mode"] = p.mode
    rest = {
        "roi_align": (scale, p.ratio, True),
        "roi_align_rotated": (scale, p.ratio),
        "ps_roi_align": (scale, p.ratio),
        "multiscale_roi_align": (p.scales, p.ratio),  # not aligned, since torchvision's pooler cannot be
        "crop_and_resize": (),
    }.get(p.op, (scale,))
    if p.op == "multiscale_roi_align":
        return lambda maps, boxes: op(maps, boxes, size, *rest, **options)
    if steps:
        return lambda maps, boxes: chain(steps, op(maps[0], boxes, size, *rest, **options))
    return lambda maps, boxes: op(maps[0], boxes, size, *rest, **options)


def program(p: Problem) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A traceable function for either direction, and its arguments."""
    if isinstance(p, Call):

        def both_ways(cotangent: Any, *operands: Any) -> Any:
            result, pull = rc.vjp(p.function, *operands)
            return result, *pull(cotangent)

        return (both_ways, (p.cotangent(), *p.operands())) if p.backward else (p.function, p.operands())
    maps, boxes, _, grad = arrays(p)
    function = forward(p)

    def backward(maps: Any, boxes: Any, grad: Any) -> Any:
        return rc.vjp(function, maps, boxes, argnums=0)[1](grad)[0]

    return (backward, (maps, boxes, grad)) if p.backward else (function, (maps, boxes))


def as_tensor(array: np.ndarray) -> Any:
    import torch

    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def on_tensors(name: str, function: Callable[..., Any], p: Problem, **options: Any) -> Contender:
    """`function(maps, boxes)` on tensors, or autograd's way back through it."""
    import torch

    data = arrays(p)
    maps, boxes = [as_tensor(x).requires_grad_(p.backward) for x in data.maps], as_tensor(data.boxes)
    call: Callable[[], Any] = partial(function, maps, boxes)
    enter = partial(torch.set_num_threads, p.threads)
    if p.backward:
        enter()
        result = call()
        grad = as_tensor(data.grad).to(result.dtype)
        pull = partial(torch.autograd.grad, inputs=maps, grad_outputs=grad, materialize_grads=True)
        # Our graph of a gradient starts from the inputs. Where that needs the forward, so must autograd.
        from_inputs = p.interface == "graph" and p.op in ("roi_pool", *SPATIAL_OPS)
        call = (
            (lambda: pull(function(maps, boxes))) if from_inputs else partial(pull, result, retain_graph=True)
        )
    # Large enough to wake PyTorch's workers, and too small to empty the caches.
    before = torch.ones(2**17).relu_ if p.after_torch_op else None
    return Contender(name, call, enter=enter, before=before, **options)


def call_on_tensors(name: str, function: Callable[..., Any], p: Call, **options: Any) -> Contender:
    """`function(*operands)` on tensors, and with `backward` autograd's way back too."""
    import torch

    operands = [as_tensor(x).requires_grad_(p.backward) for x in p.operands()]
    cotangent = as_tensor(p.cotangent()) if p.backward else None

    def both_ways() -> Any:
        result = function(*operands)
        return result, *torch.autograd.grad(result, operands, cotangent)

    call = both_ways if p.backward else partial(function, *operands)
    return Contender(name, call, enter=partial(torch.set_num_threads, p.threads), **options)


def _numpy_call(p: Problem, lowered: bool) -> Callable[[], Any]:
    if p.traced or isinstance(p, Call):
        function, arguments = program(p)
        if p.traced:
            function = rc.jit(function).lower(*arguments).compile() if lowered else rc.jit(function)
        return partial(function, *arguments)
    maps, boxes, _, grad = arrays(p)
    if p.backward and (p.op, p.mode) == ("roi_align", "avg"):
        arguments = grad, boxes, p.shape, p.scale, p.ratio, True
        return partial(rc.roi_align_backward, *arguments, channels_last=p.layout == "nhwc")
    if p.backward:
        pull = rc.vjp(forward(p), maps, boxes, argnums=0)[1]
        return lambda: pull(grad)[0]
    if p.reuse_output:
        out = laid_out(np.zeros(p.result_shape, maps[0].dtype), p.result_layout, NUMPY_OFFSET)
        return partial(forward(p, out=out), [laid_out(x, p.layout, NUMPY_OFFSET) for x in maps], boxes)
    return partial(forward(p), maps, boxes)


def ours(p: Problem, name: str = US, lowered: bool = False) -> Contender:
    """`lowered` compiles a graph on NumPy arrays ahead, so that calls do not trace."""
    if p.interface == "torch" and isinstance(p, Call):
        return call_on_tensors(name, p.function, p)
    if p.interface == "torch":
        return on_tensors(name, rc.jit(forward(p)) if p.tail else forward(p), p)

    def enter() -> None:
        rc.set_num_threads(p.threads)
        if p.threads > 1:
            time.sleep(0.02)  # lets the workers of the contender before stop spinning

    return Contender(name, _numpy_call(p, lowered), enter=enter)


def own(name: str, comparable: bool = True, **changes: Any) -> Callable[[Problem], Contender]:
    """Ourselves as the rival, on a changed problem."""

    def build(p: Problem) -> Contender:
        contender = ours(p.but(**changes), name)
        contender.comparable = comparable
        return contender

    return build


ONE_THREAD = own("one thread", threads=1)


def _then(name: str, p: Problem, steps: list[Callable[[Any], Any]]) -> Contender:
    head = ours(p.but(tail="", interface="numpy"))
    return Contender(name, lambda: chain(steps, head.call()), tolerance=1e-4, enter=head.enter)


def one_by_one(p: Problem) -> Contender:
    return _then("ops one by one", p, [rc.jit(step) for step in TAILS[p.tail]])


def then_numpy(p: Problem) -> Contender:
    return _then("our op + NumPy", p, TAILS[p.tail])


def _check_smaller(p: Call) -> None:
    """The same call on small maps, with few boxes or points."""
    shape = (1, p.shape[1], *(min(side, 64) for side in p.shape[2:]))
    size = tuple(min(side, 32) for side in p.size)
    small = p.but(shape=shape, size=size, boxes=min(p.boxes, CHECKED_BOXES))
    function, arguments = program(small)
    call = partial(rc.interpret(function), *arguments)
    # A value at a tie may round, or pass a threshold, the other way.
    check(ours(small).result(), Contender("the interpreter", call, tolerance=1e-4, outliers=1e-2), p.dtype)


def check_with_interpreter(p: Problem, result: list[np.ndarray]) -> None:
    """For what no peer computes. The interpreter is slow, so it gets only the first boxes or images."""
    if isinstance(p, Call):
        return _check_smaller(p)
    function, (maps, boxes, *grad) = program(p)
    first = slice(CHECKED_BOXES)
    if p.backward and p.op not in SPATIAL_OPS:
        masked = np.zeros_like(grad[0])
        masked[first] = grad[0][first]
        result = Contender(US, partial(rc.jit(function), maps, boxes, masked)).result()
    else:
        result = [part[first] for part in result]
    maps = [maps[0][first]] if p.op in SPATIAL_OPS else maps
    call = partial(rc.interpret(function), maps, boxes[first], *(g[first] for g in grad))
    check(result, Contender("the interpreter", call, tolerance=1e-4), p.dtype)


def _covered_share(p: Problem) -> float:
    """How much of the maps the boxes cover: the rest need not be read."""
    if p.op in SPATIAL_OPS:
        return 1.0
    corners = arrays(p).corners
    sides = np.sqrt((corners[:, 3:] - corners[:, 1:3]).prod(axis=1))
    levels = np.clip(np.floor(4 + np.log2(sides / 224 * p.scale)), 0, len(p.scales) - 1).astype(int)
    masks = [np.zeros((n, h, w), bool) for n, _, h, w in p.map_shapes]
    for (image, *box), level in zip(corners, levels):
        x1, y1, x2, y2 = (int(edge * p.scales[level]) for edge in box)
        masks[level][int(image), y1 : y2 + 1, x1 : x2 + 1] = True
    return sum(map(np.count_nonzero, masks)) / sum(mask.size for mask in masks)


def _must_read(p: Problem) -> list[tuple[np.ndarray, float]]:
    """The inputs, each with the share of it that counts."""
    if isinstance(p, Call):
        first, *others = *p.operands(), *([p.cotangent()] if p.backward else [])
        return [(first, p.share_read), *((x, 1.0) for x in others)]
    data = arrays(p)
    if p.backward:
        return [(x, 1.0) for x in [data.grad, *(data.maps if p.op in SPATIAL_OPS else [])]]
    share = _covered_share(p)
    return [(x, share) for x in data.maps]


def floors(p: Problem, us: Contender) -> list[Contender]:
    """Read the input and fill the output with NumPy, on one thread."""
    parts = [x.ravel("K").view(np.uint8)[: math.ceil(x.nbytes * share)] for x, share in _must_read(p)]
    size = sum(part.nbytes for part in us.parts())
    reused = np.ones(size, np.uint8)

    def move(output: np.ndarray) -> None:
        for part in parts:
            part.max(initial=0)
        output.fill(1)

    return [
        Contender("floor, fresh", lambda: move(np.empty(size, np.uint8)), comparable=False),
        Contender("floor, reused", partial(move, reused), comparable=False),
    ]
