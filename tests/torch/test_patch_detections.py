"""The patch for what torchvision's detectors do with their boxes afterwards."""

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
    assert len(launches) == 2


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
