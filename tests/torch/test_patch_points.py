"""The patch for F.grid_sample and for transformers' deformable attention."""

import importlib
import inspect
import pickle
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from tests.support import attention_inputs
from tests.torch.test_ops import close, rct, sample, torch
from tests.torch.test_patch import PROGRAMS

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

F, grad = torch.nn.functional, torch.autograd.grad
ATTENTION, GRID = rct.patches.attention, rct.patches.grid
IS_QUICKER = GRID._is_quicker


def modeling(model):
    return importlib.import_module(f"transformers.models.{model}.modeling_{model}")


MASK2FORMER = modeling("mask2former")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Lets the patch take small calls, and lists the ones that it takes."""
    taken = []

    def counted(function):
        return lambda *args, **options: taken.append(function.__name__) or function(*args, **options)

    monkeypatch.setattr(GRID, "_is_quicker", lambda *_: True)
    monkeypatch.setattr(GRID, "_grid_sample", counted(GRID._grid_sample))
    monkeypatch.setattr(ATTENTION, "deformable_attention", counted(ATTENTION.deformable_attention))
    return taken


def plain_and_patched(function):
    outcomes = []
    for context in (nullcontext, rct.patch):
        torch.manual_seed(0)
        with context():
            outcomes.append(function())
    return outcomes


def points(x, boxes):
    """[N, K, 2, 2], around [0, 1], so that the programs written for boxes can sample at their corners."""
    return (boxes[:, 1:] / 9.7).reshape(1, len(boxes), 2, 2).expand(len(x), -1, -1, -1)


def grid_sample(x, boxes):
    return F.grid_sample(x, 2 * points(x, boxes) - 1, align_corners=False)


def attention(x, boxes):
    value = x.flatten(2).transpose(1, 2).unflatten(2, (2, x.shape[1] // 2))
    locations = points(x, boxes)[:, :, None, None].expand(-1, -1, 2, -1, -1, -1)
    attend = MASK2FORMER.multi_scale_deformable_attention
    return attend(value, [x.shape[2:]], locations, locations.sum(-1))[..., None]


SKIPPED = {"changes_before_backward", "large_results_are_ordinary"}
"""The first raises without the patch too, and the second is for boxes."""


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(PROGRAMS) - SKIPPED))
@pytest.mark.parametrize("op", [grid_sample, attention])
def test_program(op, name):
    expected, actual = plain_and_patched(lambda: PROGRAMS[name](op, *sample(requires_grad=True)))
    close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("op", "ours"), [(grid_sample, "grid_sample"), (attention, "deformable_attention")])
def test_second_derivatives(op, ours, calls):
    def outcome():
        x, boxes = sample(requires_grad=True)
        boxes = boxes + 0.1 * x.mean()  # the operands depend on each other
        slopes = grad(op(x, boxes).square().sum(), (x, boxes), create_graph=True)
        return slopes, grad(sum(slope.square().sum() for slope in slopes), x)

    expected, actual = plain_and_patched(outcome)
    close(actual, expected, atol=1e-3, rtol=1e-3)
    assert ours in calls


@pytest.mark.parametrize("op", [grid_sample, attention])
def test_saved_graphs_need_no_roicomp_and_compiled_ones_agree(op):
    class Model(torch.nn.Module):
        def forward(self, x, boxes):
            return op(x, boxes)

    x, boxes = sample(requires_grad=True)
    expected = op(x, boxes)
    with rct.patch():
        assert "roicomp" not in str(torch.export.export(Model(), (x, boxes)).graph)
        assert "roicomp" not in str(torch.jit.trace(Model(), (x, boxes)).graph).replace(__file__, "")
        actual = torch.compile(Model(), backend="aot_eager", fullgraph=True)(x, boxes)
        close((actual, grad(actual.sum(), x)), (expected, grad(expected.sum(), x)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_wild_grids_give_what_pytorch_gives(mode, padding):
    x, _ = sample()
    grid = torch.tensor([0.3, 1e9, -1e30, 3e6, torch.inf, torch.nan, 0.1, -0.2]).repeat(2, 1, 1, 2)
    grid = grid.view(2, 2, 4, 2)
    grid[1, ..., 1] = 0.5
    expected, actual = plain_and_patched(lambda: F.grid_sample(x, grid, mode, padding, False))
    close(actual, expected, equal_nan=True)


def test_small_calls_and_mistakes_stay_with_pytorch(calls, monkeypatch):
    x, boxes = sample()
    with rct.patch():
        with pytest.raises(RuntimeError, match="scalar type"):
            grid_sample(x, boxes.double())
        with pytest.raises(RuntimeError, match="same batch size"):
            F.grid_sample(x, points(x[:1], boxes), align_corners=False)
        calls.clear()
        monkeypatch.setattr(GRID, "_is_quicker", IS_QUICKER)
        grid_sample(x, boxes)
        assert not calls
        grid_sample(x, boxes.repeat(1000, 1))
    assert calls


def test_a_channels_last_map_gets_pytorchs_strides():
    def outcome():
        x, boxes = sample()
        x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
        y = grid_sample(x, boxes)
        return y, grad(y.square().sum(), x)

    close(*plain_and_patched(outcome), check_stride=True, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", ["default", "discrete"])
def test_autocast_keeps_its_types_and_gradients(rng, method, calls):
    value, shapes, *samples = attention_inputs(rng, points=[1, 3, 2])

    def outcome():
        dtypes = torch.bfloat16, torch.float32, torch.bfloat16
        tensors = [torch.tensor(x).to(dtype).requires_grad_() for x, dtype in zip((value, *samples), dtypes)]
        with torch.autocast("cpu"):
            attend = modeling("rt_detr_v2").multi_scale_deformable_attention_v2
            y = attend(tensors[0], shapes, *tensors[1:], [1, 3, 2], method)
        y.sum().backward()
        return y, [x.grad for x in tensors]

    expected, actual = plain_and_patched(outcome)
    close(actual[0], expected[0], **({} if method == "default" else {"atol": 0.03, "rtol": 0.03}))
    close(actual[1], expected[1], atol=0.03, rtol=0.03)
    assert calls


@pytest.mark.parametrize("op", [grid_sample, attention])
def test_a_subclass_of_tensor_stays_one(op):
    class Marked(torch.Tensor):
        pass

    x, boxes = sample()
    expected, actual = plain_and_patched(lambda: op(x.as_subclass(Marked), boxes))
    assert type(actual) is type(expected) is Marked


def test_attention_keeps_none_of_its_callers_tensors(rng, calls):
    value, shapes, locations, weights = attention_inputs(rng)

    def outcome():
        with torch.inference_mode():
            frozen = torch.tensor(value)
        moving, learned = torch.tensor(locations), torch.tensor(weights, requires_grad=True)
        y = MASK2FORMER.multi_scale_deformable_attention(frozen, shapes, moving, learned)
        moving += 1
        return grad(y.sum(), learned)

    close(*plain_and_patched(outcome), atol=1e-4, rtol=1e-4)
    assert calls


@pytest.mark.parametrize(("counts", "method"), [([70, 1], "default"), ([1, 1], "discrete")])
def test_compiled_attention_leaves_to_transformers_what_our_op_would_not_match(counts, method):
    def attend(value, locations, weights):
        return module.multi_scale_deformable_attention_v2(
            value, [(2, 2), (1, 2)], locations, weights, counts, method
        )

    module, locations = modeling("rt_detr_v2"), torch.rand(1, 3, 2, sum(counts), 2)
    locations[0, 0] = 1e9
    arguments = torch.rand(1, 6, 2, 4), locations, torch.rand(locations.shape[:-1])
    expected = attend(*arguments)
    with rct.patch():
        close(torch.compile(attend, backend="eager")(*arguments), expected)


def test_every_listed_model_is_patched_and_comes_off():
    modules = list(map(importlib.import_module, dict(ATTENTION.INSTALLERS)))

    def members():
        owners = [x for module in modules for x in (module, *vars(module).values())]
        return [dict(vars(x)) for x in owners if x in modules or "Deformable" in getattr(x, "__name__", "")]

    before, finders = members(), list(sys.meta_path)
    with rct.patch():
        assert members() != before
        assert {".".join(name.split(".")[:4]) for name in rct.patched()} >= {*dict(ATTENTION.INSTALLERS)}
    assert (members(), sys.meta_path, rct.patched()) == (before, finders, [])


def test_a_layer_that_stores_the_function_follows_the_patch_whenever_it_was_built(calls):
    def build():
        return modeling("d_fine").DFineMultiscaleDeformableAttention(config)

    def use(layer):
        calls.clear()
        shapes = {"spatial_shapes": torch.tensor([[2, 3]] * 3), "spatial_shapes_list": [(2, 3)] * 3}
        with torch.no_grad():
            layer(torch.ones(1, 2, 6), None, torch.rand(1, 2, 1, 4), torch.ones(1, 18, 6), **shapes)
        return "deformable_attention" in calls

    config = transformers.DFineConfig(d_model=6, decoder_attention_heads=2, decoder_n_points=[1, 3, 2])
    earlier = build()
    with rct.patch():
        later = build()
        assert use(earlier) and use(later)
        assert b"roicomp" not in pickle.dumps(later)
    assert not use(earlier) and not use(later)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", dict(rct.patches.attention_layers.INSTALLERS))
def test_whole_layers_agree_and_show_their_hooks_the_same(name, masked):
    members = vars(importlib.import_module(name))
    (layer_class,) = (x for key, x in members.items() if key.endswith("MultiscaleDeformableAttention"))
    parameters = inspect.signature(layer_class.forward).parameters
    has_config = "config" in inspect.signature(layer_class).parameters
    config = SimpleNamespace(d_model=6, num_feature_levels=3, disable_custom_kernels=False)
    layer, seen = layer_class(config, 2, 2) if has_config else layer_class(6, 2, 3, 2), []
    for child in layer.children():
        child.register_forward_hook(lambda _, inputs, output: seen.append((inputs, output)))
    levels = [(5, 7), (3, 4), (1, 2)]

    def outcome():
        seen.clear()
        x = torch.randn(2, 49, 6, requires_grad=True)
        shapes = {"spatial_shapes": torch.tensor(levels), "spatial_shapes_list": levels}
        options = {key: value for key, value in shapes.items() if key in parameters}
        options |= {"position_embeddings": torch.randn(2, 49, 6), "reference_points": torch.rand(2, 49, 3, 2)}
        mask = torch.rand(2, 49) < 0.5 if masked else torch.full((2, 49), has_config)
        y, weights = layer(x, mask, x, **options)
        return y, weights, grad(y.square().sum(), [x, *layer.parameters()]), list(seen)

    expected, actual = plain_and_patched(outcome)
    close(actual, expected, atol=1e-4, rtol=1e-4)
    with rct.patch():
        is_patched = f"{name}.{layer_class.__name__}.forward" in rct.patched()
    assert is_patched or not transformers.__version__.startswith("5.27.")


@pytest.mark.parametrize("author", ["transformers", "the user"])
def test_an_unknown_function_is_left_alone(author, monkeypatch):
    def newer(value, value_spatial_shapes, sampling_locations, attention_weights):
        raise NotImplementedError

    module = modeling("mask2former")
    if author == "transformers":
        newer.__module__, newer.__defaults__ = module.__name__, (None,)
    monkeypatch.setattr(module, "multi_scale_deformable_attention", newer)
    monkeypatch.setattr(module.Mask2FormerPixelDecoderEncoderMultiscaleDeformableAttention, "forward", newer)
    with rct.patch():
        assert module.multi_scale_deformable_attention is newer
        assert not [name for name in rct.patched() if "mask2former" in name]


@pytest.mark.slow
def test_a_library_is_patched_when_it_is_imported_and_not_before():
    program = """
import sys, roicomp.torch as rct
with rct.patch():
    assert not {"transformers", "torchvision"} & set(sys.modules)
    assert rct.patched() == ["torch.nn.functional.grid_sample"]
    import torchvision
    from transformers.models.oneformer import modeling_oneformer as module
    ours = module.multi_scale_deformable_attention
    assert {"torchvision.ops.roi_align", f"{module.__name__}.{ours.__name__}"} <= set(rct.patched())
assert module.multi_scale_deformable_attention is ours.__wrapped__
assert type(module.__loader__) is type(module.__spec__.loader) is type(rct.__loader__)
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
