"""Pool boxes from a photograph, check the result against the interpreter, and save a picture of the crops."""

import argparse

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image, ImageOps
from skimage import data

import roicomp as rc

SIZE = 64
CORNERS = ("X1", "Y1", "X2", "Y2")
DEFAULT_BOXES = [
    [0.30, 0.04, 0.60, 0.38],
    [0.24, 0.66, 0.42, 0.84],
    [0.66, 0.00, 0.94, 0.58],
    [0.52, 0.66, 0.99, 0.99],
]
"""(x1, y1, x2, y2), as fractions of the photograph's size."""


@rc.jit
def crops_of(image, boxes):
    return rc.roi_align(image, boxes, SIZE, aligned=True) / 255


def read_photograph(path):
    """[H, W, 3] bytes, the right way up."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode in ("I", "F"):
        raise OSError(f"{path} has 32-bit pixels, whose range is unknown; save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):  # convert() would clip these, not scale them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(image.convert("RGB"))


def draw(photograph, boxes, crops):
    columns = int(np.ceil(np.sqrt(len(boxes))))
    figure = Figure(figsize=(10, 5), layout="constrained")
    left, right = figure.subfigures(1, 2)
    whole = left.add_subplot(xticks=[], yticks=[])
    whole.imshow(photograph, extent=(0, photograph.shape[1], photograph.shape[0], 0))
    for k, ((x1, y1, x2, y2), crop) in enumerate(zip(boxes, crops)):
        whole.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=f"C{k}", linewidth=3))
        panel = right.add_subplot(columns, columns, k + 1, xticks=[], yticks=[])
        panel.imshow(crop.transpose(1, 2, 0).clip(0, 1))
        panel.spines[:].set(color=f"C{k}", linewidth=4)
    return figure


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photograph", nargs="?", help="an image file; by default, scikit-image's astronaut")
parser.add_argument("--box", nargs=4, type=float, action="append", metavar=CORNERS, help="in pixels; repeats")
parser.add_argument("--output", default="crops.png", help="the picture to write (default: %(default)s)")
options = parser.parse_args()
try:
    photograph = read_photograph(options.photograph) if options.photograph else data.astronaut()
except OSError as error:
    parser.error(str(error))

height, width, _ = photograph.shape
boxes = np.array(options.box or np.multiply(DEFAULT_BOXES, [width, height] * 2), np.float32)
if not (boxes[:, :2] < boxes[:, 2:]).all():
    parser.error("a box is two corners, with X1 < X2 and Y1 < Y2")

# Shapes are always [N, C, H, W]. This is a view: the kernel reads the interleaved bytes where they lie.
image = photograph.transpose(2, 0, 1)[None]
print(crops_of.lower(image, boxes).loop_nest())

crops = crops_of(image, boxes)
expected = rc.interpret(crops_of)(image, boxes)
np.testing.assert_allclose(crops, expected, atol=1e-5)
difference = np.abs(crops - expected).max()
print(f"\nThe crops have shape {crops.shape}, and are within {difference:.0e} of the interpreter's")

try:
    draw(photograph, boxes, crops).savefig(options.output)
except (OSError, ValueError) as error:
    parser.error(str(error))
print(f"wrote {options.output}")
