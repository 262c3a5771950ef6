"""Our modules and the patch, against torchvision itself."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import roicomp as rc
from roicomp.runtime.launch import Launch
from tests.torch.test_ops import BOXES, close, rct, sample, torch

torchvision = pytest.importorskip("torchvision")
ops = torchvision.ops
pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|quantize_per_tensor|Converting a tensor)")

MODULES = {
    "RoIAlign": ((2, 3), 0.8, 2, True),
    "RoIPool": ((2, 3), 0.8),
    "PSRoIAlign": (2, 0.8, 2),
    "PSRoIPool": (2, 0.8),
}


@pytest.fixture
def launches(monkeypatch):
    """The argument types of each kernel of ours that ran."""
    seen, execute = [], Launch.execute

    def noted(launch, *args):
        seen.append([(spec.dtype, spec.layout) for spec in launch.kernel.inputs if spec])
        execute(launch, *args)

    monkeypatch.setattr(Launch, "execute", noted)
    yield seen
    rct.unpatch()


def with_gradients(y, inputs):
    g = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    return y, *torch.autograd.grad(y, inputs, g)


@pytest.mark.parametrize("name", MODULES)
def test_modules_and_patch_match_torchvision(name, launches):
    x, boxes = sample(requires_grad=True)
    theirs, ours = (getattr(package, name)(*MODULES[name]) for package in (ops, rct))
    expected = with_gradients(theirs(x, boxes), x)
    assert not launches
    close(with_gradients(pickle.loads(pickle.dumps(ours))(x, rois=boxes), x), expected, check_stride=True)
    with rct.patch():
        close(with_gradients(theirs(x, boxes), x), expected, check_stride=True)
        traced = torch.jit.trace(theirs, (x, boxes), check_trace=False)
        with torch.inference_mode():
            close(traced(2 * x, boxes.clone()), 2 * expected[0])
    assert len(launches) == 6
    close(with_gradients(theirs(x, boxes), x), expected)
    assert len(launches) == 6


@pytest.mark.parametrize("name", MODULES)
def test_the_patch_reaches_compiled_models(name, launches):
    x, boxes = sample(requires_grad=True)
    torch.compiler.reset()
    module = torch.compile(getattr(ops, name)(*MODULES[name]), fullgraph=True, backend="aot_eager")
    expected = with_gradients(module(x, boxes), x)
    with rct.patch():
        close(with_gradients(module(x, boxes), x), expected, check_stride=True)
    assert len(launches) == (1 if name == "RoIPool" else 2)  # its backward only scatters by the argmax


def test_second_results_match():
    x, boxes = sample()
    calls = [
        lambda: torch.ops.torchvision.roi_pool(x, boxes, 0.8, 2, 3),
        lambda: torch.ops.torchvision.ps_roi_pool(x, boxes, 0.8, 2, 2),
    ]
    expected = [call() for call in calls]
    with rct.patch():
        close([call() for call in calls], expected, check_stride=True)


def test_autocast_reads_channels_last_bfloat16_in_place(launches):
    x, boxes = sample(torch.bfloat16)
    x = x.to(memory_format=torch.channels_last)
    with torch.autocast("cpu"):
        expected = ops.roi_align(x, boxes, (2, 3), 1.0, 2, True)
        with rct.patch():
            close(ops.roi_align(x, boxes, (2, 3), 1.0, 2, True), expected, check_stride=True)
    assert [arrays[:2] for arrays in launches] == [[("bfloat16", "channels_last"), ("float32", "contiguous")]]


def test_the_rest_is_left_to_torchvision(launches):
    x, boxes = sample()
    quantized = [torch.quantize_per_tensor(t, 0.1, 64, torch.quint8) for t in (x[:1], boxes[:1])]
    expected = ops.roi_align(*quantized, 2)
    with rct.patch():
        assert torch.equal(ops.roi_align(*quantized, 2), expected)
        assert ops.roi_align(x.to("meta"), boxes.to("meta"), 2).is_meta
        with pytest.raises(RuntimeError):
            ops.roi_align(x.int(), boxes.int(), 2)
    assert not launches


def test_bad_boxes_follow_our_rules_when_patched():
    x, boxes = sample()
    with rct.patch():
        with pytest.raises(rc.ArgumentError, match="row 1"):
            ops.roi_align(x, boxes + 1, (2, 3), 1.0, 2, True)
        boxes[0, 1] = torch.nan
        assert ops.roi_align(x, boxes, (2, 3), 1.0, 2, True)[0].isnan().all()


def test_forward_mode_raises_when_patched():
    x, boxes = sample()
    with rct.patch(), pytest.raises(rc.GradientError, match="forward-mode"):
        torch.func.jvp(lambda x: ops.roi_align(x, boxes, (2, 3), 1.0, 2, True), (x,), (x,))


def test_tv_tensors_give_plain_tensors():
    x, boxes = sample()
    image = pytest.importorskip("torchvision.tv_tensors").Image(x)
    y = rc.roi_align(image, boxes, (2, 3), 1.0, 2, True)
    assert type(y) is torch.Tensor
    close(y, ops.roi_align(x, boxes, (2, 3), 1.0, 2, True))


def test_patches_nest_and_undo(launches):
    original = ops.poolers._multiscale_roi_align
    rct.patch()
    with rct.patch():
        pass
    assert rct.is_patched()
    rct.unpatch()
    rct.unpatch()
    with pytest.raises(KeyError), rct.patch():
        raise KeyError
    with torch.autocast("cpu"):
        ops.roi_align(*sample(torch.bfloat16), 2)
    assert not rct.is_patched() and ops.poolers._multiscale_roi_align is original and not launches


def pyramid(strides=(4, 8)):
    maps = {str(k): torch.randn(2, 8, 256 // s, 320 // s, requires_grad=True) for k, s in enumerate(strides)}
    small = torch.tensor(BOXES)[:, 1:] * 10
    return maps | {"unused": torch.empty(0)}, [small, small * 3], [(256, 300), (200, 320)]


def test_multiscale(launches):
    maps, *rest = pyramid()
    theirs, ours = (package.MultiScaleRoIAlign(["0", "1"], (2, 3), 2) for package in (ops, rct))
    expected = with_gradients(theirs(maps, *rest), [maps["0"], maps["1"]])
    torch.compiler.reset()
    with rct.patch():
        compiled = [torch.compile(module, fullgraph=True, backend="aot_eager") for module in (theirs, ours)]
        for module in (theirs, ours, *compiled):
            launches.clear()
            actual = with_gradients(module(maps, *rest), [maps["0"], maps["1"]])
            close(actual, expected, atol=1e-4, rtol=1e-4, check_stride=True)
            assert len(launches) == 2 and all(gradient.any() for gradient in actual[1:])
        close(torch.jit.script(theirs)(maps, *rest), expected[0], atol=1e-4, rtol=1e-4)
        assert "roicomp" not in torch.export.export(theirs, (maps, *rest)).graph_module.code


def test_a_pyramid_with_a_gap_keeps_torchvisions_levels():
    arguments, module = pyramid((4, 16)), ops.MultiScaleRoIAlign(["0", "1"], (2, 3), 2)
    expected = module(*arguments)
    with rct.patch():
        close(module(*arguments), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("strides", [(32, 32), (8, 32), (4, 16)], ids=str)
def test_our_pooler_picks_torchvisions_levels(strides):
    maps, _, shapes = pyramid(strides)
    boxes = [torch.tensor([[0, 0, side, side] for side in (0.0, 50, 150, 300, 500)])] * 2
    theirs, ours = (package.MultiScaleRoIAlign(["0", "1"], (2, 3), 2) for package in (ops, rct))
    expected, actual = (
        with_gradients(f(maps, boxes, shapes), [maps["0"], maps["1"]]) for f in (theirs, ours)
    )
    close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "image", [(11, 100), (100, 11), (65, 65), (256, 256), (800, 1333), (3, 2000)], ids=str
)
def test_scales_are_inferred_from_a_padded_batch(image):
    height, width = (-(-side // 32) * 32 for side in image)
    maps = [torch.empty(1, 0, -(-height >> k), -(-width >> k)) for k in range(2, 7)]
    assert rct.pyramids.infer_scales(maps, [image]) == [2.0**-k for k in range(2, 7)]


def test_our_pooler_takes_no_boxes_and_any_form_of_size():
    maps, _, shapes = pyramid((4, 16))
    pool = rct.MultiScaleRoIAlign(["0", "1"], torch.tensor([2, 3]), 2)
    assert pool(maps, [[], []], shapes).shape == (0, 8, 2, 3)


def test_our_pooler_keeps_nothing_and_one_graph_serves_many_sizes():
    pool, boxes = rct.MultiScaleRoIAlign(["0", "1"], (2, 3), 2), pyramid()[1]
    torch.compiler.reset()
    fast = torch.compile(pool, fullgraph=True, backend="eager", dynamic=True)
    for call, (stride, height, width) in enumerate([(4, 256, 320), (4, 288, 416), (8, 256, 320)]):
        maps = {str(k): torch.randn(2, 8, height // stride >> k, width // stride >> k) for k in range(2)}
        expected = rc.multiscale_roi_align([*maps.values()], boxes, (2, 3), [1 / stride, 0.5 / stride], 2)
        with torch.compiler.set_stance("fail_on_recompile" if call == 1 else "default"):
            close([f(maps, boxes, [(height, width)]) for f in (pool, fast)], [expected] * 2)
    with pytest.raises(rc.ArgumentTypeError, match="must be a dict"):
        pool(maps["0"], boxes, [(height, width)])


def test_our_modules_trace_under_fx_and_refuse_torchscript():
    x, boxes = sample()
    cases = [(getattr(rct, name)(*options), (x, boxes)) for name, options in MODULES.items()]
    cases += [(rct.MultiScaleRoIAlign(["0", "1"], (2, 3), 2), pyramid())]
    cases += [(rct.SpatialSoftArgmax(learnable=False), (x,))]
    for module, arguments in cases:
        traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(module)))
        assert traced.state_dict().keys() == module.state_dict().keys()
        close(traced(*arguments), module(*arguments))
        with pytest.raises(rc.TraceError, match=r"patch\(\)"):
            torch.jit.script(torch.nn.Sequential(module))


def test_a_half_precision_module_keeps_a_small_temperature():
    close(rct.SpatialSoftArgmax(1e-9).half().temperature, torch.tensor(1e-9), atol=0, rtol=0.01)


@pytest.mark.slow
def test_mask_r_cnn_on_a_photograph(launches):
    data = pytest.importorskip("skimage.data")
    detection = torchvision.models.detection
    torch.manual_seed(0)
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    model = detection.MaskRCNN(
        backbone, 3, min_size=160, rpn_post_nms_top_n_train=200, box_batch_size_per_image=12
    )
    image = torch.from_numpy(data.astronaut()).permute(2, 0, 1) / 255
    boxes = torch.tensor([[20.0, 15, 365, 511], [175, 60, 275, 180], [355, 0, 470, 290]])
    target = {"boxes": boxes, "labels": torch.tensor([1, 2, 2]), "masks": (image > 0.5).to(torch.uint8)}

    def step(model):
        pooled = []
        for pooler in (model.roi_heads.box_roi_pool, model.roi_heads.mask_roi_pool):
            pooler.register_forward_hook(lambda module, inputs, output: pooled.append(output))
        torch.manual_seed(1)
        losses = model([image], [target])
        sum(losses.values()).backward()
        return pooled, losses, [p.grad for p in model.parameters() if p.requires_grad]

    expected = step(copy.deepcopy(model))
    with rct.patch():
        pooled, losses, gradients = step(model)
    assert len(launches) == 6  # NMS, two poolers, their gradients, and the mask targets
    close(losses, expected[1], atol=1e-5, rtol=1e-4)
    for ours, theirs in zip(pooled, expected[0], strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()
    for ours, theirs in zip(gradients, expected[2], strict=True):
        assert (ours - theirs).norm() <= 1e-2 * theirs.norm()  # rounding flips a few ReLUs


@pytest.mark.slow
def test_training_under_torchrun():
    example = Path(__file__).parents[2] / "examples" / "08_train_with_ddp.py"
    run = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "2 processes hold the same weights" in run.stdout
