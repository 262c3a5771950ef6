"""The registered op, under opcheck, torch.compile and torch.export."""

import collections
import enum
import gc
import random
import subprocess
import sys
import types
import weakref

import numpy as np
import pytest

import roicomp as rc
from roicomp.runtime import launch_cache
from tests.torch.test_ops import SHAPE, align, close, head, rct, sample, torch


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


@pytest.mark.slow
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


@pytest.mark.slow
def test_inductor_forward_and_backward():
    x, boxes = sample(torch.bfloat16)
    x = x.to(memory_format=torch.channels_last).requires_grad_()

    def pool(x, boxes):
        return align(x, boxes, channels_last=True)

    actual, expected = compiled(pool, "inductor")(x, boxes), pool(x, boxes)
    close(actual, expected, check_stride=True)
    g = torch.randn_like(expected)
    close(*(torch.autograd.grad(y, x, g) for y in (actual, expected)), check_stride=True)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)  # for the filter, in PyTorch 2.9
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
    weight = torch.zeros(3, requires_grad=True)
    find = weakref.ref(weight)
    hidden = rc.interpret(lambda x: x * find())
    with pytest.raises(RuntimeError, match="pass the tensor as an argument"):
        compiled(lambda x: hidden(x))(torch.ones(3))
    torch.compile(lambda x: hidden(x), backend="aot_eager")(torch.ones(3)).sum().backward()
    close(weight.grad, torch.ones(3))
    nested = rc.interpret(lambda x: {"y": x + find()})
    close(torch.compile(lambda x: nested(x), backend="aot_eager")(torch.ones(3)), {"y": torch.ones(3)})


Mode = enum.Enum("Mode", "TRAIN EVAL")
settings = types.ModuleType("settings")


class Stateful(torch.nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.bias, self.mode, self.act, self.options, self.terms = None, Mode.TRAIN, rc.relu, {}, []
        self.weight = self.tied = torch.nn.Parameter(torch.ones(2))
        self.table, self.flags, self.squash, self.gain_a = np.ones(2, "float32"), set(), torch.exp, 1.0

    @rc.interpret
    def forward(self, x):
        y = self.act(x) * self.squash(self.weight) + self.tied + self.table + sum(self.terms) + settings.shift
        y = y * self.options.get("gain", 1.0) * self.power * getattr(self, "_".join(["gain", "a"]))
        y = -y if self.mode is Mode.EVAL or "negate" in self.flags or not self.training else y
        return y if self.bias is None else y + self.bias


def new_parameter():
    return torch.nn.Parameter(torch.full((2,), 3.0))


CHANGES = {
    "None to a parameter": lambda m: setattr(m, "bias", new_parameter()),
    "untied": lambda m: setattr(m, "tied", new_parameter()),
    "enum": lambda m: setattr(m, "mode", Mode.EVAL),
    "function": lambda m: setattr(m, "act", rc.sigmoid),
    "torch function": lambda m: setattr(m, "squash", torch.tanh),
    "dict": lambda m: m.options.update(gain=5.0),
    "list": lambda m: m.terms.append(torch.ones(2)),
    "set": lambda m: m.flags.add("negate"),
    "array": lambda m: m.table.__setitem__(0, 7.0),
    "class attribute": lambda m: setattr(Stateful, "power", 2),
    "module attribute": lambda m: setattr(settings, "shift", 2.0),
    "computed name": lambda m: setattr(m, "gain_a", 2.0),
    "eval": lambda m: m.eval(),
}


@pytest.fixture
def stateful():
    Stateful.power, settings.shift = 1, 0.0
    return Stateful()


def test_whatever_a_jit_function_reads_is_guarded(stateful):
    x = torch.tensor([-1.0, 2.0])
    for name, change in CHANGES.items():
        torch.compiler.reset()
        module = Stateful()
        fast = compiled(module, "aot_eager" if name in ("None to a parameter", "array") else "eager")
        before = fast(x)
        change(module)
        actual, expected = fast(x), module(x)
        assert not torch.equal(before, expected), name
        close(actual, expected)
        close(*(torch.autograd.grad(y.sum(), list(module.parameters())) for y in (actual, expected)))


@pytest.mark.parametrize("name", ["enum", "dict", "list", "set", "array", "module attribute"])
def test_a_change_inside_the_compiled_code_is_seen(stateful, name):
    change, x = CHANGES[name], torch.tensor([-1.0, 2.0])

    def step(module, x):
        change(module)
        return module(x)

    close(torch.compile(step, backend="eager")(stateful, x), stateful(x))


def test_a_global_or_cell_set_inside_the_compiled_code_is_seen(monkeypatch):
    monkeypatch.setitem(globals(), "OFFSET", 1.0)
    gain = 1.0
    shift, scale = rc.interpret(lambda x: x + OFFSET), rc.interpret(lambda x: x * gain)

    def set_global(x):
        global OFFSET
        OFFSET = 2.0
        return shift(x)

    def set_cell(x):
        nonlocal gain
        gain = 3.0
        return scale(x)

    for step in (set_global, set_cell):
        close(torch.compile(step, backend="eager")(torch.ones(2)), torch.full((2,), 3.0))


def test_like_modules_share_one_compilation(stateful):
    fast, x = compiled(lambda module, x: module(x), "eager"), torch.ones(2)
    fast(stateful, x)
    other = Stateful()
    other.weight.data += 1
    with torch.compiler.set_stance("fail_on_recompile"):
        close(fast(other, x), other(x))


def test_functions_with_effects_break_the_graph():
    count, generator = torch.zeros(()), np.random.default_rng(0)
    for body in (
        lambda x: x + count.add_(1),
        lambda x: x * count.item(),
        lambda x: x if random.random() < 2 else -x,
        lambda x: x if generator.random() < 2 else -x,
    ):
        torch.compiler.reset()
        with pytest.raises(RuntimeError, match="roicomp cannot record"):
            compiled(rc.interpret(body), "eager")(torch.ones(2))
    assert count == 0
    counted = torch.compile(rc.interpret(lambda x: x + count.add_(1)), backend="eager")
    assert [counted(torch.zeros(())).item() for _ in range(3)] == [1, 2, 3]


@pytest.mark.slow
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)  # for the filter, in PyTorch 2.9
def test_kernels_gradients_and_filtered_boxes_keep_a_full_graph():
    x, boxes = sample()
    gain = torch.tensor([2.0, 3.0])
    kernel, slope = rc.jit(lambda x: x * gain).lower(gain).compile(), rc.grad(lambda x: (x * x * gain).sum())

    def model(x, boxes, v):
        return kernel(v), slope(v), head(x, boxes[boxes[:, 0] > 0], 1.5)["mean"]

    fast = compiled(model)
    for _ in range(2):
        gain += 1
        close(fast(x, boxes, torch.ones(2)), model(x, boxes, torch.ones(2)))


def test_compiling_keeps_no_module_alive(stateful):
    module = Stateful()
    compiled(module)(torch.ones(2))
    references = [
        weakref.ref(module),
        weakref.ref(module.weight),
        *rct.dynamo.calls._recordings.valuerefs()[-1:],
    ]
    del module
    torch.compiler.reset()
    for _ in range(2):
        gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_custom_program_is_kept_only_by_bounded_caches():
    kernel = rc.jit(lambda x: x + 1).lower(torch.ones(2)).compile()
    with Calls() as calls:
        kernel(torch.ones(2))
    text = calls.arguments[0][0]
    program = weakref.ref(rct.encoding.decode(text))
    for cache in (rct.encoding.encode, rct.encoding.decode, rct.encoding.program_for):
        cache.cache_clear()
    launch_cache._launches.clear()
    del kernel
    gc.collect()
    assert program() is None
    with pytest.raises(rc.ArgumentError, match="export it again"):
        rct.encoding.decode(text)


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


def test_a_crop_takes_a_torch_dtype():
    def crop(x, boxes):
        return rc.resized_crop(x, boxes, 3, layout="NCHW", dtype=torch.float64)

    close(torch.compile(crop, backend="aot_eager", fullgraph=True)(*sample()), crop(*sample()))


def test_an_exported_graph_with_a_crop_can_be_saved(tmp_path):
    mean = np.float32([0.5, 0.25, 0.75])
    batch = rc.jit(lambda frame, boxes: rc.resized_crop(frame, boxes, (4, 5)) - mean)

    class Batch(torch.nn.Module):
        def forward(self, frame, boxes):
            return batch(frame, boxes)

    arguments = torch.rand(9, 11, 3), torch.tensor([[1.0, 2, 8, 7]])
    torch.export.save(torch.export.export(Batch(), arguments), tmp_path / "batch.pt2")
    close(torch.export.load(tmp_path / "batch.pt2").module()(*arguments), batch(*arguments))


def test_a_schedule_survives_encoding():
    scheduled = rc.jit(lambda x: x[1::2] * -0.0 + float("inf"), schedule=rc.Schedule().fuse())
    with Calls() as calls:
        close(scheduled(torch.ones(5)), torch.full((2,), torch.inf))
    assert rct.encoding.decode(calls.arguments[0][0]).schedule == scheduled.schedule
    close(compiled(lambda x: scheduled(x), dynamic=True)(torch.ones(7)), torch.full((3,), torch.inf))


@pytest.mark.slow
def test_a_size_that_python_reads_never_goes_stale():
    f = rc.jit(lambda x: x / len(x))
    compiled = torch.compile(lambda x: f(x) + 1, backend="aot_eager", dynamic=True)
    for rows in (2, 5):
        torch.testing.assert_close(compiled(torch.ones(rows, 3)), torch.full((rows, 3), 1 + 1 / rows))
