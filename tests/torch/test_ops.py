"""Tensors in and out: values, memory, autograd, threads and bad input."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import roicomp as rc
from tests.support import BOX_OPS, noise, random_corners

torch = pytest.importorskip("torch")
rct = pytest.importorskip("roicomp.torch")
close = torch.testing.assert_close

SHAPE = (2, 8, 9, 11)
BOXES = [[0, 1.2, 0.7, 7.9, 6.4], [1, 3.1, 2.2, 9.6, 7.3], [1, -0.6, 1.4, 4.3, 5.2]]


def sample(dtype=torch.float32, requires_grad=False):
    x = torch.randn(SHAPE, dtype=dtype, generator=torch.Generator().manual_seed(0))
    return x.requires_grad_(requires_grad), torch.tensor(BOXES, dtype=torch.promote_types(dtype, torch.float))


def align(x, boxes, **options):
    return rc.roi_align(x, boxes, (2, 3), 1.0, 2, True, **options)


@rc.jit
def head(x, boxes, gain):
    return {"mean": rc.sigmoid(align(x, boxes) * gain).mean(axis=(2, 3)), "corner": boxes[:, 1:3] * 2}


def reference_head(x, boxes, gain):
    return {"mean": torch.sigmoid(align(x, boxes) * gain).mean((2, 3)), "corner": boxes[:, 1:3] * 2}


@pytest.mark.slow
@pytest.mark.parametrize("op", BOX_OPS, ids=str)
def test_box_ops_match_numpy_with_gradients(op, rng):
    shape = op.shape(2, 2, 9, 11)
    x, boxes = noise(rng, shape), op.boxes(random_corners(rng, 5, shape), shape)
    argnums = (0, 1) if op.box_gradient else (0,)
    expected, pull = rc.vjp(rc.interpret(op.bind()), x, boxes, argnums=argnums)
    tensors = [torch.tensor(array, requires_grad=k in argnums) for k, array in enumerate((x, boxes))]
    # The interpreter takes the same route through autograd, and costs no compile.
    function = op.bind() if op.name in ("multiscale", "pool") else rc.interpret(op.bind())
    y, g = function(*tensors), noise(rng, expected.shape)
    close(y, torch.from_numpy(expected), atol=1e-4, rtol=1e-4)
    gradients = torch.autograd.grad(y, tensors[: len(argnums)], torch.from_numpy(g))
    close(gradients, tuple(map(torch.from_numpy, pull(g))), atol=1e-3, rtol=1e-3)


def test_gradcheck_of_features_and_boxes():
    x, boxes = sample(torch.float64, True)
    corners, images = boxes[:, 1:].clone().requires_grad_(), boxes[:, 0].long()
    assert torch.autograd.gradcheck(
        lambda x, corners: align(x, corners, batch_index=images), (x, corners), fast_mode=True
    )


def test_double_backward_of_a_linear_op():
    x, boxes = sample(torch.float64, True)
    assert torch.autograd.gradgradcheck(lambda x: align(x, boxes) ** 2, (x,), fast_mode=True)


@pytest.mark.parametrize("function", [rc.interpret(rc.spatial_softmax), rc.spatial_soft_argmax])
def test_gradcheck_of_logits_and_temperature(function):
    x, temperature = sample(torch.float64, True)[0], torch.linspace(0.5, 2, 8).double().requires_grad_()
    assert torch.autograd.gradcheck(function, (x, temperature), fast_mode=True)


@pytest.mark.parametrize("engine", [lambda f: f, rc.interpret], ids=["compiled", "interpreted"])
def test_graphs_have_autograd(engine):
    x, boxes = sample(requires_grad=True)
    actual, expected = engine(head)(x, boxes, 1.5), reference_head(x, boxes, 1.5)
    close(actual, expected)
    close(*(torch.autograd.grad(result["mean"].sum(), x) for result in (actual, expected)))


def test_a_closed_over_parameter_gets_its_gradient():
    gain = torch.nn.Parameter(torch.tensor(2.0))
    x = torch.arange(3.0)
    rc.jit(lambda x: x * gain)(x).sum().backward()
    close(gain.grad, x.sum())


@pytest.mark.slow
def test_vjp_and_lowered_kernels_give_tensors():
    x, boxes = sample()
    y, pull = rc.vjp(align, x, boxes, argnums=0)
    g = torch.randn_like(y)
    close(pull(g)[0], rc.roi_align_backward(g, boxes, SHAPE, 1.0, 2, True))
    kernel = rc.jit(align).lower(x, boxes).compile()
    close(kernel(x.to(memory_format=torch.channels_last), boxes), y)
    with pytest.raises(rc.ArgumentTypeError, match="x must hold float32"):
        kernel(x.double(), boxes)


def test_forms_of_boxes():
    x, boxes = sample()
    expected, first, second = align(x, boxes), boxes[:1, 1:], boxes[1:, 1:]
    for form in (BOXES, boxes.numpy()[::-1].copy()[::-1], [first, second], (first.numpy(), second)):
        close(align(x, form), expected)
    close(align(x.numpy(), boxes), expected)
    close(align(x, [first]), expected[:1])
    assert align(x, boxes[:0]).shape == (0, 8, 2, 3)


def test_channels_last_bfloat16_is_read_in_place():
    x, boxes = sample(torch.bfloat16)
    x = x.to(memory_format=torch.channels_last).requires_grad_()
    with torch.autocast("cpu"), torch.profiler.profile() as profile:
        y = align(x, boxes, channels_last=True)
    assert "aten::copy_" not in {event.name for event in profile.events()}
    close(y, align(x.float().contiguous(), boxes).bfloat16())
    (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert y.is_contiguous(memory_format=torch.channels_last) and gradient.stride() == x.stride()


def test_a_linear_op_does_not_keep_its_features():
    x, boxes = sample(requires_grad=True)
    features = x * 1
    y = align(features, boxes)
    features.zero_()
    close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(align(x, boxes).sum(), x))


def test_changed_boxes_are_noticed():
    x, boxes = sample(requires_grad=True)
    y = align(x, boxes)
    boxes.mul_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_large_results_behave_as_tensors():
    x, boxes = sample(requires_grad=True)
    y = align(x, boxes.repeat(8000, 1))
    assert y.untyped_storage().nbytes() == y.nbytes >= rct.allocator.POOLED_BYTES
    y.relu_().sum().backward()
    close(y.detach().resize_(2 * len(y), *y.shape[1:])[: len(boxes)], align(x, boxes).relu())


def test_batched_gradients_and_vectorised_hessians():
    x, boxes = sample()
    x = x[:, :, :3, :3].contiguous()
    hessians = [
        torch.autograd.functional.hessian(lambda x: align(x, boxes).square().sum(), x, vectorize=vectorize)
        for vectorize in (True, False)
    ]
    assert hessians[0].any()
    close(*hessians)


def test_out():
    x, boxes = sample()
    expected = align(x, boxes)
    for out in (
        torch.empty_like(expected),
        torch.empty(3, 8, 2, 6)[..., ::2],
        x.view(-1)[:144].view(3, 8, 2, 3),
    ):
        version = out._version
        assert align(x, boxes, out=out) is out and out._version > version
        close(out, expected)


def test_a_nan_box_does_not_stop_a_mixed_precision_step():
    x, boxes = sample(torch.bfloat16)
    x = x.to(memory_format=torch.channels_last).requires_grad_()
    boxes[1, 2] = torch.nan
    with torch.autocast("cpu"):
        y = align(x, boxes, channels_last=True)
    y.backward(torch.ones_like(y))
    assert y.isnan().flatten(1).all(1).tolist() == [False, True, False]
    assert x.grad.isfinite().all() and x.grad.any()


def test_negated_views_and_meta_tensors():
    x, boxes = sample()
    close(align(x._neg_view(), boxes), -align(x, boxes))
    y = align(x.to("meta"), boxes.to("meta"))
    assert y.is_meta and y.shape == (3, 8, 2, 3)


def test_torch_func():
    x, boxes = sample(requires_grad=True)
    (expected,) = torch.autograd.grad(align(x, boxes).square().sum(), x)
    gradient = torch.func.grad(lambda x: align(x, boxes).square().sum())
    close(gradient(x), expected)
    close(torch.vmap(gradient)(torch.stack([x, 2 * x])), torch.stack([expected, 2 * expected]))


def test_missing_derivatives_raise():
    x, boxes = sample()
    with pytest.raises(rc.GradientError, match="forward-mode"):
        torch.func.jvp(lambda x: align(x, boxes), (x,), (x,))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(rc.GradientError, match="forward-mode"):
        align(torch.autograd.forward_ad.make_dual(x, x), boxes)
    with pytest.raises(rc.GradientError, match="boxes"):
        rc.interpret(rc.roi_pool)(x, boxes.requires_grad_(), 2).sum().backward()


def freed(x):
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x, b: align(x[0], b), r"input must have shape \[N, C, H, W\]"),
        (lambda x, b: align(x.to(torch.complex64), b), "input must hold"),
        (lambda x, b: align(x.to_sparse(), b), "input must be a dense tensor"),
        (lambda x, b: align(x, b.to_sparse_csr()), "boxes must be a dense tensor"),
        (lambda x, b: align(x, b.to("meta")), "one device"),
        (lambda x, b: align(x, b + 1), "row 1"),
        (lambda x, b: align(x, [b]), r"boxes\[0\] must have shape \[L, 4\]"),
        (lambda x, b: align(freed(x), b), "no memory"),
        (lambda x, b: align(x, b, out=np.empty((3, 8, 2, 3), "f")), "out must be a tensor"),
        (lambda x, b: align(x, b, out=torch.empty(3, 8, 2, 2)), "out must have shape"),
        (lambda x, b: align(x, b, out=torch.empty(3, 8, 2, 3).double()), "out must hold float32"),
        (lambda x, b: align(x, b, out=torch.empty(1, 8, 2, 3).expand(3, 8, 2, 3)), "each element"),
        (lambda x, b: align(x.requires_grad_(), b, out=torch.empty(3, 8, 2, 3)), "autograd"),
        (lambda x, b: torch.jit.trace(align, (x, b)), "torch.export"),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse", "ignore:.*torch.jit")
def test_bad_input(call, message):
    with pytest.raises(rc.Error, match=message):
        call(*sample())


def test_other_devices_are_refused():
    with torch._subclasses.FakeTensorMode(), pytest.raises(rc.ArgumentTypeError, match="input must be on"):
        align(torch.empty(SHAPE, device="xla"), torch.empty(3, 5, device="xla"))


def test_follows_torchs_thread_count_with_identical_results(monkeypatch):
    x, boxes = sample()
    counts, results, share = [], [], rct.openmp.run_shared
    monkeypatch.setattr(rct.openmp, "run_shared", lambda *args: (counts.append(args[2]), share(*args)))
    original = torch.get_num_threads()
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            results.append(align(x, boxes.repeat(2000, 1)))
    finally:
        torch.set_num_threads(original)
    assert counts == [2, 3] and all(torch.equal(y, results[0]) for y in results)


def test_spatial_soft_argmax_module_learns_its_temperature():
    x = sample(torch.float64)[0]
    module = pickle.loads(pickle.dumps(rct.SpatialSoftArgmax(0.5, fields=8))).double()
    weights = (x.flatten(2) / module.temperature[:, None]).softmax(2).view_as(x)
    columns, rows = (torch.linspace(-1, 1, size, dtype=x.dtype) for size in (11, 9))
    expected, actual = torch.stack([weights.sum(2) @ columns, weights.sum(3) @ rows], 2), module(x)
    close(actual, expected)
    close(*(torch.autograd.grad(y.square().sum(), module.log_temperature) for y in (actual, expected)))
    fixed = rct.SpatialSoftArgmax(learnable=False)
    assert not list(fixed.parameters()) and list(fixed.state_dict()) == ["log_temperature"]


def test_rotated_and_precise_modules(rng):
    x, boxes = torch.from_numpy(noise(rng, (2, 2, 9, 11))), torch.tensor(BOXES)
    close(rct.PreciseRoIPool((2, 3), 0.5)(x, rois=boxes), rc.precise_roi_pool(x, boxes, (2, 3), 0.5))
    boxes = torch.cat([boxes, torch.ones(3, 1)], 1)
    close(rct.RoIAlignRotated((2, 3), 0.5)(x, boxes), rc.roi_align_rotated(x, boxes, (2, 3), 0.5))


WORKERS = """
import sys, torch, roicomp as rc
from torch.utils.data import DataLoader

class Crops:
    def __len__(self):
        return 1
    def __getitem__(self, _):
        torch.set_num_threads(2)
        y = rc.roi_align(self.x, self.boxes, (2, 3), 1.0, 2, True)
        torch.set_num_threads(1)  # PyTorch's own threads hang after a fork
        assert "xdsl" not in sys.modules
        return y

if __name__ == "__main__":
    torch.set_num_threads(2)
    crops = Crops()
    crops.x, crops.boxes, expected = torch.load(sys.argv[1])
    expected.exp()  # starts OpenMP's threads
    for method in ("fork", "fork", "spawn"):  # before and after this process has used roicomp.torch
        [y] = DataLoader(crops, None, num_workers=1, multiprocessing_context=method, timeout=60)
        assert torch.equal(y, expected) and torch.equal(crops[0], expected)
        torch.set_num_threads(2)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has threads")
def test_data_loader_workers_run_cached_kernels_without_xdsl(tmp_path):
    x, boxes = sample()
    boxes = boxes.repeat(2000, 1)
    torch.save((x, boxes, align(x, boxes)), tmp_path / "data.pt")
    (tmp_path / "workers.py").write_text(WORKERS)
    subprocess.run([sys.executable, tmp_path / "workers.py", tmp_path / "data.pt"], check=True)


def test_a_parsed_kernel_takes_and_gives_tensors():
    x = torch.tensor([1.0, -2.0], dtype=torch.bfloat16)
    kernel = rc.parse(rc.jit(rc.relu).lower(x).as_text("roi")).compile()
    out = torch.empty_like(x)
    assert kernel(x).equal(x.relu()) and kernel(x, out=out) is out and out.equal(x.relu())
    with pytest.raises(rc.GradientError):
        kernel(x.requires_grad_())


def test_host_scalars_and_empty_tensors_go_with_any_device():
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        x, g, boxes = (torch.empty(shape, device="cuda") for shape in ((2, 3, 8, 8), (4, 3, 2, 2), (4, 5)))
        results = [
            rc.roi_align(x, [], 2),
            rc.roi_align(x, boxes, 2, torch.tensor(0.5)),
            rc.jit(lambda g, b: rc.roi_align_backward(g, b, (2, 3, 8, 8)))(g, boxes),
            rc.jit(lambda x, s: x * s)(x, np.float32(2)),
        ]
        assert [y.device.type for y in results] == ["cuda"] * 4
        with pytest.raises(rc.ArgumentTypeError, match="one device"):
            rc.roi_align(x, torch.empty(4, 5), 2)


@pytest.mark.parametrize(
    ("method", "remedy"), [("sigmoid", "rc.sigmoid"), ("exp", "np.exp"), ("float", "astype")]
)
def test_a_method_that_is_not_traced_names_its_equivalent(method, remedy):
    with pytest.raises(rc.TraceError, match=f"{method} cannot be traced: use {remedy}"):
        rc.jit(lambda x: getattr(x, method)())(torch.ones(3))
