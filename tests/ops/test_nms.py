"""Non-maximum suppression: the reference against torchvision, and kernels against the reference."""

import numpy as np
import pytest

import roicomp as rc


def detections(seed, count, objects=None, dtype="float32"):
    """Boxes that crowd round some objects, and scores with many ties."""
    rng = np.random.default_rng(seed)
    centres = rng.uniform(-100, 500, (objects or count // 4 + 1, 2))
    centres = centres[rng.integers(0, len(centres), count)] + rng.normal(0, 4, (count, 2))
    halves = rng.uniform(8, 24, (count, 2))
    scores = rng.normal(size=count).round(2)
    return np.hstack([centres - halves, centres + halves]).astype(dtype), scores.astype(dtype)


def reference(boxes, scores, threshold, classes=None):
    padded = rc.interpret(lambda b, s, c: rc.nms(b, s, threshold, classes=c, max_output=b.shape[0]))
    kept = padded(boxes, scores, classes)
    return kept[kept >= 0]


def spoiled(seed, count):
    boxes, scores = detections(seed, count)
    rng = np.random.default_rng(seed)
    for array in (boxes, scores):
        chosen = rng.random(array.shape) < 0.05
        array[chosen] = rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e30], chosen.sum())
    boxes[::7] = boxes[::7, [2, 3, 0, 1]]
    boxes[1::9, 2:] = boxes[1::9, :2]
    return boxes, scores


@pytest.mark.parametrize("make", [detections, spoiled])
@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.7])
def test_the_reference_gives_torchvisions_result(make, threshold):
    torch, ops = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
    boxes, scores = make(0, 400)
    expected = ops.nms(torch.from_numpy(boxes), torch.from_numpy(scores), threshold)
    np.testing.assert_array_equal(reference(boxes, scores, threshold), expected)


@pytest.mark.parametrize("make", [detections, spoiled])
@pytest.mark.parametrize("count", [0, 1, 17, 130, 1500])
def test_kernels_give_the_references_result(make, count):
    boxes, scores = make(count, count)
    classes = np.random.default_rng(1).choice([-(2**40), -1, 0, 3, 256 + 3], count)
    for threshold in (0.1, 0.6):
        for labels in (None, classes):
            kept = rc.nms(boxes, scores, threshold, classes=labels)
            np.testing.assert_array_equal(kept, reference(boxes, scores, threshold, labels), strict=True)


@pytest.mark.parametrize("types", [("float64", "float64", "float32"), ("int32", "float16", "uint8")])
def test_other_types_and_strides(types):
    boxes, scores = detections(2, 300, dtype="float64")
    scores += np.arange(300) * 1e-12  # float32 would see ties
    arrays = [x.astype(t)[::-1] for x, t in zip((boxes, scores, np.arange(300) % 3), types)]
    np.testing.assert_array_equal(
        rc.nms(*arrays[:2], 0.4, classes=arrays[2]), reference(*arrays[:2], 0.4, arrays[2])
    )


def test_the_threshold_is_compared_in_float64():
    boxes, scores = np.float32([[0, 0, 10, 1], [0, 0, 3, 1]]), np.float32([2, 1])
    assert float(np.float32(0.3)) > 0.3
    assert rc.nms(boxes, scores, 0.3).tolist() == [0]
    assert rc.nms(boxes, scores, float(np.float32(0.3))).tolist() == [0, 1]


def test_classes_keep_equal_boxes_apart_wherever_they_lie():
    boxes, scores = np.float32([[-10, -10, -1, -1]] * 3), np.float32([1, 1, 1])
    assert rc.nms(boxes, scores, 0.5, classes=np.array([7, 2, 7])).tolist() == [0, 1]


@pytest.mark.parametrize("limit", [0, 5, 300])
def test_max_output_cuts_or_pads_in_a_graph_and_out_of_one(limit):
    boxes, scores = detections(3, 200)
    expected = np.r_[reference(boxes, scores, 0.5), [-1] * 300][:limit]

    def tail(boxes, scores):
        return rc.nms(boxes, scores, 0.5, max_output=limit)

    for f in (tail, rc.jit(tail)):
        np.testing.assert_array_equal(f(boxes, scores), expected, strict=True)


def test_scratch_is_in_proportion_to_the_boxes():
    f = rc.jit(lambda b, s, c: rc.nms(b, s, 0.5, classes=c, max_output=b.shape[0]))
    arrays = (*detections(4, 100_000), np.zeros(100_000, "int64"))
    assert f.lower(*arrays).compile().kernel.workspace_size(*arrays) < 64 * 100_000


def test_an_empty_list_means_no_boxes():
    assert rc.nms(np.array([]), np.array([]), 0.5).shape == (0,)


def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    boxes, scores = detections(5, 50)
    kept = rc.nms(torch.tensor(boxes, requires_grad=True), torch.from_numpy(scores), 0.5)
    assert kept.dtype == torch.int64 and kept.tolist() == reference(boxes, scores, 0.5).tolist()


BOXES, SCORES = detections(6, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rc.nms(np.zeros((3, 6)), SCORES, 0.5), r"pass boxes\[:, :4\]"),
        (lambda: rc.nms(BOXES, SCORES[:2], 0.5), r"scores must have shape \[3\]"),
        (lambda: rc.nms(BOXES, SCORES, 0.5, classes=[1]), r"classes must have shape \[3\]"),
        (lambda: rc.nms(BOXES, SCORES, np.nan), "iou_threshold must be finite"),
        (lambda: rc.nms(BOXES, SCORES, 0.5, max_output=-1), "max_output must be from 0"),
        (lambda: rc.jit(rc.nms)(BOXES, SCORES, 0.5), "needs max_output"),
        (
            lambda: rc.jit(rc.nms).lower(BOXES, SCORES, 0.5, max_output=2, target="cuda:sm_80"),
            "a GPU cannot run sequential code",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(rc.Error, match=message):
        call()
