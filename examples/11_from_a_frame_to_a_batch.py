"""Cut a second network's input out of photographs: a normalised batch of boxes, poses, and lines of text."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Polygon
from skimage import data

import roicomp as rc

MEAN, STD = np.float32([123.7, 116.3, 103.5]), np.float32([58.4, 57.1, 57.4])


@rc.jit
def batch_of(frame, boxes):
    """One kernel. It reads a BGR frame where it lies, and writes RGB planes."""
    crops = rc.resized_crop(frame[..., ::-1], boxes, (128, 96), fill=114)
    return ((crops - MEAN) / STD).transpose(0, 3, 1, 2)


def turned_corners(centres, width, height, degrees):
    """Of rectangles, clockwise from the top left."""
    upright = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j]) / 2
    turn = np.exp(1j * np.radians(degrees))[:, None]
    points = (centres @ [1, 1j])[:, None] + (upright.real * width + 1j * upright.imag * height) * turn
    return np.stack([points.real, points.imag], axis=-1)


frame = data.astronaut()[..., ::-1].copy()  # blue first, as OpenCV gives it
boxes = np.float32([[160, 20, 295, 200], [120, 330, 215, 440], [340, 0, 490, 300], [400, 350, 560, 560]])
batch = batch_of(frame, boxes)
np.testing.assert_allclose(batch, rc.interpret(batch_of)(frame, boxes), atol=1.01 / STD.min())
print(f"boxes: {batch.dtype} {batch.shape}")

# A pose network sees each person upright in a patch of one size. Training turns the patch at random.
people = turned_corners(np.array([[205, 270]] * 3), 375, 500, [0, -25, 25])
poses = rc.warp(frame[..., ::-1], people, (256, 192))
print(f"poses: {poses.dtype} {poses.shape}")

# A text detector gives each line's four corners, and the recogniser wants it level.
page = data.page()
lines = np.float32([[[2, 8], [298, 10], [298, 38], [2, 34]], [[2, 97], [176, 103], [176, 122], [2, 115]]])
strips = rc.warp(page, lines, (32, 320), filter="bicubic", border="replicate")
print(f"lines: {strips.dtype} {strips.shape}")

rows = [
    (frame[..., ::-1], boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]], batch.transpose(0, 2, 3, 1) * STD + MEAN),
    (frame[..., ::-1], people, poses),
    (page, lines, strips),
]
figure = Figure(figsize=(11, 9), layout="constrained")
for row, (photograph, outlines, patches) in zip(figure.subfigures(len(rows)), rows):
    whole, *panels = row.subplots(1, 1 + len(patches), subplot_kw={"xticks": [], "yticks": []})
    whole.imshow(photograph, cmap="gray")
    for k, (outline, patch, panel) in enumerate(zip(outlines, patches, panels)):
        whole.add_patch(Polygon(outline, fill=False, color=f"C{k}", linewidth=2))
        panel.imshow(patch.round().astype(np.uint8), cmap="gray")
        panel.spines[:].set(color=f"C{k}", linewidth=4)
figure.savefig("batch.png")
print("wrote batch.png")
