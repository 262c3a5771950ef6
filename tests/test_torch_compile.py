"""The registered op, under opcheck, torch.compile and torch.export."""

import collections
import subprocess
import sys

import pytest
from test_torch_ops import SHAPE, align, close, head, rct, sample, torch

import roicomp as rc


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    """Collects the arguments of our op."""

    def __init__(self):
        super().__init__()
        self.arguments = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.roicomp.run.default:
            self.arguments.append(args)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    "function",
    [
        align,
        lambda x, boxes: head(x, boxes, 1.5)["mean"],
        lambda x, boxes: rc.roi_pool(x, boxes, (2, 3), return_argmax=True, channels_last=True)[0],
        lambda x, boxes: rc.spatial_soft_argmax(x, 0.5),
    ],
    ids=["align", "graph", "pool", "soft_argmax"],
)
def test_opcheck(function):
    with Calls() as calls:
        y = function(*sample(requires_grad=True))
        y.backward(torch.ones_like(y))
    forward, (text, tensors, numbers) = calls.arguments
    for arguments in (forward, (text, [x.detach() for x in tensors], numbers)):
        assert set(torch.library.opcheck(torch.ops.roicomp.run.default, arguments).values()) == {"SUCCESS"}


def test_inductor_forward_and_backward():
    x, boxes = sample(torch.bfloat16)
    x = x.to(memory_format=torch.channels_last).requires_grad_()

    def pool(x, boxes):
        return align(x, boxes, channels_last=True)

    actual, expected = compiled(pool, "inductor")(x, boxes), pool(x, boxes)
    close(actual, expected, check_stride=True)
    g = torch.randn_like(expected)
    close(*(torch.autograd.grad(y, x, g) for y in (actual, expected)), check_stride=True)


def test_one_graph_serves_any_box_count_and_map_size():
    module = rct.RoIAlign((2, 3), 1.0, 2, True)

    def there_and_back(x, boxes):
        y = module(x, boxes[boxes[:, 0] >= 0])
        return rc.roi_align_backward(y, boxes, x.shape, 1.0, 2, True)

    fast = compiled(there_and_back, dynamic=True)
    for count, height in ((1, 9), (2, 12), (5, 7)):
        x, boxes = torch.randn(2, 8, height, 11), sample()[1].repeat(count, 1)
        with torch.compiler.set_stance("default" if count == 1 else "fail_on_recompile"):
            close(fast(x, boxes), there_and_back(x, boxes))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_graphs_lists_and_changing_floats(backend):
    x, boxes = sample()

    def model(x, boxes, gain):
        return head(x, boxes, gain=gain)["mean"], align(x, [boxes[:1, 1:], boxes[1:, 1:]])

    fast = compiled(model, backend)
    for gain in (1.5, 2.5, 3.5):
        close(fast(x, boxes, gain), model(x, boxes, gain))


Parts = collections.namedtuple("Parts", "twice others")


def test_nested_results():
    split = rc.interpret(lambda x, unused: Parts(x * 2, [{"less": x - 1}, None, 3]))
    actual = compiled(lambda x: split(x, None))(torch.ones(2))
    assert isinstance(actual, Parts)
    close(actual, split(torch.ones(2), None))


OFFSET = torch.ones(3)


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.log_gain, self.shift = torch.nn.Parameter(torch.zeros(3)), 1.0

    @property
    def gain(self):
        return self.log_gain.exp()

    @rc.jit
    def move(self, x):
        return x + self.shift + OFFSET

    @rc.jit
    def scale(self, x):
        return self.move(x * self.gain)

    def forward(self, x):
        return self.scale(x)


def test_what_a_jit_function_closes_over_is_not_frozen(monkeypatch):
    module, x = Scaled(), torch.arange(3.0)
    fast = compiled(module)
    fast(x).sum().backward()
    close(module.log_gain.grad, x)
    module.log_gain.data += 1
    monkeypatch.setitem(globals(), "OFFSET", x)
    for module.shift in (2.0, 3.0):
        close(fast(x), x * torch.e + module.shift + x)

    def closure(gain):
        return rc.jit(lambda x: x * gain)

    gain = torch.tensor(2.0, requires_grad=True)
    scale = closure(gain)
    compiled(lambda x: scale(x))(x).sum().backward()
    close(gain.grad, x.sum())


def test_a_tensor_that_cannot_be_found_is_refused():
    module = torch.nn.ParameterList([torch.zeros(3)])
    hidden = rc.interpret(lambda x: x * next(module.parameters()))
    with pytest.raises(RuntimeError, match="pass the tensor as an argument"):
        compiled(lambda x: hidden(x))(torch.ones(3))
    torch.compile(lambda x: hidden(x), backend="aot_eager")(torch.ones(3)).sum().backward()
    close(module[0].grad, torch.ones(3))
    nested = rc.interpret(lambda x: {"y": x + next(module.parameters())})
    close(torch.compile(lambda x: nested(x), backend="aot_eager")(torch.ones(3)), {"y": torch.ones(3)})


def test_numpy_vjp_and_backward_work_between_graph_breaks():
    x, boxes = sample(requires_grad=True)

    def step(x, boxes, arrays):
        y, pull = rc.vjp(align, x.detach(), boxes, argnums=0)
        return pull(y)[0], torch.autograd.grad(align(x, boxes), x, y)[0], align(*arrays)

    pulled, gradient, array = torch.compile(step, backend="aot_eager")(
        x, boxes, (x.detach().numpy(), boxes.numpy())
    )
    close(pulled, gradient)
    close(array, align(x.detach(), boxes).numpy())


class Detector(torch.nn.Module):
    def forward(self, x, boxes):
        return align(x, boxes).flatten(1), head(x, boxes, 1.5)["mean"]


def export(strict=False):
    sizes = {"x": {2: torch.export.Dim("H")}, "boxes": {0: torch.export.Dim("K")}}
    return torch.export.export(Detector(), sample(), dynamic_shapes=sizes, strict=strict)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_box_count(strict):
    exported = export(strict).module()
    x, boxes = sample(requires_grad=True)
    for table in (boxes[:0], boxes[:1], boxes.repeat(3, 1)):
        close(exported(x, table), Detector()(x, table))
    x = torch.randn(*SHAPE[:2], 20, SHAPE[3]).to(memory_format=torch.channels_last).requires_grad_()
    close(
        *(
            torch.autograd.grad(f(y, boxes)[0].sum(), x)
            for f, y in ((exported, x), (Detector(), x.contiguous()))
        )
    )
    with pytest.raises(rc.ArgumentTypeError, match="must hold float32"):
        exported(x.double(), boxes)


def test_an_exported_model_loads_in_another_process(tmp_path):
    torch.export.save(export(), tmp_path / "model.pt2")
    torch.save((sample(), Detector()(*sample())), tmp_path / "data.pt")
    code = """
import torch, roicomp.torch
arguments, expected = torch.load("data.pt")
torch.testing.assert_close(torch.export.load("model.pt2").module()(*arguments), expected)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


def test_a_schedule_survives_encoding():
    scheduled = rc.jit(lambda x: x[1::2] * -0.0 + float("inf"), schedule=rc.Schedule().fuse())
    with Calls() as calls:
        close(scheduled(torch.ones(5)), torch.full((2,), torch.inf))
    assert rct.encoding.decode(calls.arguments[0][0]).schedule == scheduled.schedule
    close(compiled(lambda x: scheduled(x), dynamic=True)(torch.ones(7)), torch.full((3,), torch.inf))
