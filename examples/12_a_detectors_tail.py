"""All that follows a detector's network, as one graph: decode, threshold, NMS, pool and paste.

There is no trained network here. Its outputs are made from a photograph of coins, by tracing their edges.
"""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from skimage import data, feature, measure, morphology

import roicomp as rc

STRIDE, MOST_OBJECTS = 4, 40


@rc.jit
def tail(logits, distances, foreground, centres):
    """From a score and four distances for each cell, and a foreground map [H, W], to masks of that size."""
    boxes = np.concatenate([centres - distances[:, :2], centres + distances[:, 2:]], axis=1)
    scores = rc.sigmoid(logits)
    # Rows keep their number in a graph. Those under the threshold rank last, and are marked afterwards.
    keep = rc.nms(boxes, scores, 0.5, max_output=MOST_OBJECTS)
    found = (keep >= 0) & (scores[keep] > 0.5)
    boxes = np.where(found[:, None], boxes[keep], 0)  # an empty box pastes nothing
    small = rc.roi_align(foreground[None, None], boxes, 28, aligned=True)
    return found, boxes, rc.paste_masks(small[:, 0], boxes, foreground.shape)


def pretend_network(photograph):
    """Each cell on a coin guesses the distances to its sides, and is surer the nearer it is to the middle."""
    edges = morphology.closing(feature.canny(photograph, 1.5), morphology.disk(2))
    filled = morphology.opening(measure.label(~edges, connectivity=1) != 1, morphology.disk(6))
    labels = measure.label(filled)
    extents = np.array([(0, 0, 0, 0), *(region.bbox for region in measure.regionprops(labels))])[
        :, [1, 0, 3, 2]
    ]
    y, x = np.indices(labels.shape)[:, ::STRIDE, ::STRIDE].reshape(2, -1)
    centres, own = np.c_[x, y], extents[labels[y, x]]
    distances = np.c_[centres - own[:, :2], own[:, 2:] - centres].clip(0.5)
    logits = np.where(labels[y, x], 8 * distances.min(axis=1) / distances.max(axis=1) - 3, -9)
    distances = distances + np.random.default_rng(0).normal(1, 1, distances.shape)
    return [array.astype(np.float32) for array in (logits, distances, filled, centres)]


photograph = data.coins()
outputs = pretend_network(photograph)
found, boxes, masks = tail(*outputs)
expected = rc.interpret(tail)(*outputs)
assert (found == expected[0]).all() and (masks != expected[2]).mean() < 1e-5
print(f"{len(outputs[0])} cells, {(outputs[0] > 0).sum()} over the threshold, {found.sum()} objects")

figure = Figure(figsize=(12, 5), layout="constrained")
left, right = figure.subplots(1, 2, subplot_kw={"xticks": [], "yticks": []})
for panel in (left, right):
    panel.imshow(photograph, cmap="gray")
for x1, y1, x2, y2 in boxes[found]:
    left.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color="C1", linewidth=2))
right.imshow(np.ma.array(masks.argmax(axis=0) % 10, mask=~masks.any(axis=0)), cmap="tab10", alpha=0.7)
figure.savefig("objects.png")
print("wrote objects.png")
