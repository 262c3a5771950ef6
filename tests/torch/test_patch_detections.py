"""The patch for what torchvision's detectors do with their boxes afterwards."""

from functools import partial

import pytest

from tests.torch.test_ops import close, rct, torch
from tests.torch.test_vision import launches  # noqa: F401

torchvision = pytest.importorskip("torchvision")
pytestmark = pytest.mark.filterwarnings("ignore")
nms, batched_nms = torchvision.ops.nms, torchvision.ops.batched_nms


def detections(count):
    generator = torch.Generator().manual_seed(0)
    corner, size = torch.randint(1, 60, (2, count, 2), generator=generator).float()
    scores = torch.randperm(count, generator=generator) / count
    return torch.cat([corner, corner + size], 1), scores, torch.randint(3, (count,), generator=generator)


@pytest.mark.parametrize("count", [0, 5, 1200])
def test_nms_keeps_the_same_boxes(count, launches):  # noqa: F811
    boxes, scores, classes = detections(count)

    def outcome():
        return nms(boxes.requires_grad_(), scores, 0.5), batched_nms(boxes, scores, classes, 0.3)

    expected = outcome()
    with rct.patch():
        close(outcome(), expected)
    assert len(launches) == (2 if count else 0)  # no boxes need no kernel


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [300, 1200, 5000])  # `batched_nms` changes its method above 1,000 boxes
def test_nms_orders_equal_scores_as_torchvision_does(count, dtype):
    boxes, scores, classes = detections(count)
    boxes, scores = boxes.to(dtype), (scores * 20).round().to(dtype)

    def outcome():
        return nms(boxes, scores, 0.7).tolist(), batched_nms(boxes, scores, classes, 0.7).tolist()

    expected = outcome()
    with rct.patch():
        assert outcome() == expected


def test_nms_under_autocast_scripting_tracing_and_compiling():
    def keep(boxes, scores, classes):
        return batched_nms(boxes, scores, classes, 0.4)

    boxes, scores, classes = arguments = detections(300)
    expected = keep(*arguments)
    with rct.patch():
        for f in (
            torch.jit.script(keep),
            torch.jit.trace(keep, arguments),
            torch.compile(keep, backend="eager"),
        ):
            close(f(*arguments), expected)
        with torch.autocast("cpu"):
            close(keep(boxes.bfloat16().float(), scores, classes), expected)
        with pytest.raises(RuntimeError, match="same number of elements"):
            nms(boxes, scores[1:], 0.5)


@pytest.mark.parametrize(
    ("change", "kernels"),
    [("nothing", 1), ("autocast", 1), ("no boxes", 1), ("padding", 0), ("inverted", 0), ("gradient", 0)],
)
def test_pasted_masks_are_the_same(change, kernels, launches):  # noqa: F811
    torch.manual_seed(0)
    masks, boxes = torch.rand(7, 1, 6, 6, requires_grad=change == "gradient"), detections(7)[0] * 0.6 - 4.3
    if change == "inverted":
        boxes[0] = torch.tensor([10.2, 10.2, 9.2, 20])
    elif change == "no boxes":
        masks, boxes = masks[:0], boxes[:0]
    elif change == "autocast":
        masks = masks.bfloat16()

    def outcome():
        with torch.autocast("cpu", enabled=change == "autocast"):
            paste = torchvision.models.detection.transform.paste_masks_in_image
            return paste(masks, boxes, (40, 50), padding=int(change != "padding"))

    expected = outcome()
    with rct.patch():
        close(outcome(), expected, check_stride=True, atol=0.01 if change == "autocast" else 1e-5, rtol=0)
    assert len(launches) == kernels


def test_functions_that_the_program_has_replaced_still_run(monkeypatch):
    detection, ops = torchvision.models.detection, torchvision.ops
    monkeypatch.setattr(ops.boxes, "nms", lambda boxes, *_: torch.arange(len(boxes)))
    monkeypatch.setattr(ops.poolers, "roi_align", partial(ops.roi_align, aligned=True))
    monkeypatch.setattr(detection.transform, "paste_masks_in_image", lambda masks, *_: masks)
    monkeypatch.setattr(detection.roi_heads, "paste_mask_in_image", lambda mask, *_: mask)
    boxes, scores, classes = detections(20)
    maps, masks = {"0": torch.rand(1, 4, 32, 32), "1": torch.rand(1, 4, 16, 16)}, torch.rand(20, 1, 6, 6)

    def outcome():
        modules = detection.transform, detection.roi_heads
        pasted = [module.paste_masks_in_image(masks, boxes, (128, 128)) for module in modules]
        pooled = ops.MultiScaleRoIAlign(list(maps), 2, 2)(maps, [boxes], [(128, 128)])
        return batched_nms(boxes, scores, classes, 0.1), pooled, pasted

    expected = outcome()
    with rct.patch():
        close(outcome(), expected)


def test_a_detector_can_be_scripted_while_patched():
    detection = torchvision.models.detection
    backbone = torch.nn.Conv2d(3, 2, 8, 8)
    backbone.out_channels = 2
    anchors = detection.rpn.AnchorGenerator([[16]], [[1.0]])
    model = detection.MaskRCNN(backbone, 2, 32, rpn_anchor_generator=anchors, box_detections_per_img=2).eval()
    images = [torch.rand(3, 32, 32)]
    with rct.patch(), torch.no_grad():
        close(torch.jit.script(model)(images)[1], model(images), atol=1e-4, rtol=1e-4)
