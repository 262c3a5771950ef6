"""Ordinary torchvision programs give the same with the patch as without it."""

import copy
import io
import pickle

import pytest

from tests.torch.test_ops import close, rct, sample, torch

ops = pytest.importorskip("torchvision").ops
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
pytestmark = pytest.mark.filterwarnings("ignore")

grad, functional = torch.autograd.grad, torch.autograd.functional


def pyramid(x, boxes):
    pool = ops.MultiScaleRoIAlign(["0", "1"], (2, 3), 2, canonical_scale=6, canonical_level=1)
    return pool({"0": x, "1": x[:, :, ::2, ::2].contiguous()}, [boxes[:, 1:]], [x.shape[2:]])


POOLS = {
    "roi_align": lambda x, boxes: ops.roi_align(x, boxes, (2, 3), 1.0, 2, True),
    "roi_pool": lambda x, boxes: ops.roi_pool(x, boxes, (2, 3), 0.8),
    "ps_roi_align": lambda x, boxes: ops.ps_roi_align(x, boxes, 2, 0.8, 2),
    "ps_roi_pool": lambda x, boxes: ops.ps_roi_pool(x, boxes, 2, 0.8),
    "pyramid": pyramid,
}
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function


def trained(y, x):
    return y, grad(y, x, torch.randn(y.shape).to(y.dtype))


@program
def batched_gradients(pool, x, boxes):
    y = pool(x, boxes)
    return grad(y, x, torch.randn(3, *y.shape), is_grads_batched=True)


@program
def vectorised_jacobian(pool, x, boxes):
    return functional.jacobian(lambda x: pool(x, boxes).sum((0, 1)), x, vectorize=True)


@program
def vmap_of_backward(pool, x, boxes):
    y = pool(x, boxes)
    return torch.vmap(lambda g: grad(y, x, g, retain_graph=True))(torch.randn(2, *y.shape))


@program
def vmap_of_maps(pool, x, boxes):
    return trained(torch.vmap(pool, (0, None))(torch.stack([x, 2 * x]), boxes), x)


@program
def vmap_of_boxes(pool, x, boxes):
    return torch.vmap(pool, (None, 0))(x, torch.stack([boxes, boxes.flip(0)]))


@program
def functionalised(pool, x, boxes):
    return torch.func.functionalize(pool)(x.detach(), boxes)


@program
def gradient_with_a_graph(pool, x, boxes):
    return grad(pool(x, boxes).square().sum(), x, create_graph=True)


@program
def gradient_penalty_on_the_head(pool, x, boxes):
    y, weight = pool(x, boxes), torch.tensor(2.0, requires_grad=True)
    (slope,) = grad((y * weight).square().sum(), y, create_graph=True)
    return grad(slope.square().sum(), (weight, x))


@program
def only_the_boxes_need_a_gradient(pool, x, boxes):
    pool(x.detach(), boxes.requires_grad_() * 1).sum().backward()
    return boxes.grad


@program
def boxes_from_a_network(pool, x, boxes):
    scale, seen = torch.ones((), requires_grad=True), []
    scale.register_hook(seen.append)
    pool(x, boxes * scale).sum().backward()
    return x.grad, scale.grad, len(seen)


@program
def changes_before_backward(pool, x, boxes):
    features = x * 1
    y = pool(features, boxes).relu_()
    features.zero_().untyped_storage().resize_(0)
    return trained(y, x)


@program
def boxes_changed_before_backward(pool, x, boxes):
    y = pool(x, boxes)
    boxes[:, 1:] *= 2
    return trained(y, x)


@program
def boxes_from_inference_mode(pool, x, boxes):
    with torch.inference_mode():
        boxes = boxes.clone()
    return trained(pool(x, boxes), x)


@program
def large_results_are_ordinary(pool, x, boxes):
    y = pool(x.detach(), boxes.repeat(8000, 1))
    lazy, size = y._lazy_clone(), y.untyped_storage().nbytes()
    y.resize_(2 * len(y), *y.shape[1:]).untyped_storage().resize_(0)
    return lazy, size, y._base


@program
def stored_and_shared(pool, x, boxes):
    y = pool(x.detach(), boxes)
    torch.save(y, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(y), y.share_memory_().numpy()


@program
def checkpoints(pool, x, boxes):
    for reentrant in (True, False):
        checkpoint(pool, x, boxes, use_reentrant=reentrant).square().sum().backward()
    return x.grad


@program
def hooks(pool, x, boxes):
    seen = []
    x.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.clone()))
    with (
        torch.autograd.graph.saved_tensors_hooks(pickle.dumps, pickle.loads),
        torch.autograd.detect_anomaly(),
    ):
        y = pool(x, boxes)
    y.register_hook(lambda g: 2 * g)
    for _ in range(2):
        y.sum().backward(retain_graph=True)
    return seen


@program
def offloaded(pool, x, boxes):
    with torch.autograd.graph.save_on_cpu():
        y = pool(x, boxes)
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        return trained(y + pool(x, boxes), x)


@program
def without_gradients(pool, x, boxes):
    with torch.inference_mode():
        inferred = pool(x, boxes.requires_grad_())
    with torch.no_grad():
        y = pool(x, boxes)
    return inferred, y, inferred.is_inference(), y.requires_grad


@program
def autocast(pool, x, boxes):
    with torch.autocast("cpu"):
        return trained(pool(x, boxes), x)


@program
def autocast_of_doubles(pool, x, boxes):
    with torch.autocast("cpu"):
        return pool(x.double(), boxes.double())


@program
def other_defaults(pool, x, boxes):
    with torch.device("meta"):
        y = pool(x, boxes)
    return trained(y, x)


@program
def counted(pool, x, boxes):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False):
        pool(x, boxes).sum().backward()
    return x.grad


@program
def no_boxes(pool, x, boxes):
    return trained(pool(x, boxes[:0]), x)


@program
def no_images(pool, x, boxes):
    return trained(pool(x[:0], boxes[:0]), x)


@program
def no_channels(pool, x, boxes):
    return trained(pool(x[:, :0], boxes), x)


@program
def odd_strides(pool, x, boxes):
    y = pool(x[:1, :, :, 1:].expand(2, -1, -1, -1).transpose(2, 3), boxes.T.contiguous().T)
    return y, grad(y.permute(3, 2, 1, 0)[1:].sum(), x)


@program
def negated_view(pool, x, boxes):
    return trained(pool(torch.complex(x, x).conj().imag, boxes), x)


@program
def fractional_batch_index(pool, x, boxes):
    return trained(pool(x, boxes + 0.25), x)


ONLY_PYRAMID = {"boxes_changed_before_backward", "boxes_from_inference_mode"}
NOT_PYRAMID = {"vmap_of_maps", "vmap_of_boxes", "other_defaults"}
"""torchvision itself raises on the other pairs."""
CASES = [
    (op, name)
    for op in POOLS
    for name in PROGRAMS
    if name not in (NOT_PYRAMID if op == "pyramid" else ONLY_PYRAMID)
]


@pytest.mark.parametrize(("op", "name"), CASES)
def test_program(op, name):
    def outcome():
        torch.manual_seed(0)
        return PROGRAMS[name](POOLS[op], *sample(requires_grad=True))

    expected = outcome()
    with rct.patch():
        close(outcome(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [(0,), ((2, 0),), (2, 1e-60), (2, -1.0), (2, 0.0), (2, 1.0, -7), ((1, 5000),)],
    ids=str,
)
def test_unusual_options(options):
    def outcome():
        torch.manual_seed(0)
        x, boxes = sample(requires_grad=True)
        return trained(ops.roi_align(x, boxes, *options), x)

    expected = outcome()
    with rct.patch():
        close(outcome(), expected, atol=1e-3, rtol=1e-3)


def test_a_model_traced_by_fx_while_patched_pickles():
    x, boxes = sample()
    arguments = {"0": x, "1": x[:, :, ::2, ::2].contiguous()}, [boxes[:, 1:]], [x.shape[2:]]
    pool = ops.MultiScaleRoIAlign(["0", "1"], (2, 3), 2, canonical_scale=6, canonical_level=1)
    with rct.patch():
        stored = pickle.dumps(torch.fx.symbolic_trace(copy.deepcopy(pool)))
    assert b"roicomp" not in stored
    close(pickle.loads(stored)(*arguments), pool(*arguments))
