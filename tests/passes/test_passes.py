"""Each CPU pass, three ways: the change that it makes, results on awkward sizes, and its refusals."""

import re
from pathlib import Path

import numpy as np
import pytest

import roicomp as rc
from roicomp.ir.text.parsing import Source, make_context
from tests.support import SIZE, assert_close, in_layout, noise, passes_checks, random_corners

CHECKS = sorted((Path(__file__).parent / "filecheck").glob("*.mlir"))
FUSED = rc.Schedule().fuse()
CHANNELS = 11
"""Prime, so that every tile and vector has a remainder."""


def after(path, passes):
    module = Source(path.read_text()).parse()
    for each in passes:
        each.apply(make_context(), module)
    module.verify()
    return str(module)


@pytest.mark.parametrize("path", CHECKS, ids=lambda path: path.stem)
def test_the_change_to_the_ir(path):
    passes = rc.Schedule.parse(re.search(r"RUN: .* -p '(.*)'", path.read_text())[1]).passes
    assert passes[-1].name == "roi-" + path.stem.replace("_", "-")
    assert passes_checks(path, after(path, passes))
    assert not passes_checks(path, after(path, passes[:-1])), "the checks hold without the pass"


def align(x, boxes):
    return rc.roi_align(x, boxes, SIZE)


def align_last(x, boxes):
    return rc.roi_align(x, boxes, SIZE, channels_last=True)


def align_max(x, boxes):
    return rc.roi_align(x, boxes, SIZE, mode="max")


def pyramid(x, boxes):
    return rc.multiscale_roi_align([x, x], boxes, SIZE, [1, 0.5])


def argmax(x, boxes):
    return rc.roi_pool(x, boxes, SIZE, return_argmax=True)[1]


def rotated(x, boxes):
    return rc.roi_align_rotated(x, rc.concatenate([boxes, boxes[:, 1:2]], axis=1), SIZE)


def gradient(x, boxes, cotangent):
    return rc.vjp(align, x, boxes, argnums=0)[1](cotangent)[0]


def gradient_last(x, boxes, cotangent):
    return gradient(x, boxes, cotangent)


def box_gradient(x, boxes, cotangent):
    return rc.vjp(lambda x, boxes: rc.roi_align(x, boxes, SIZE, 1, 2), x, boxes, argnums=1)[1](cotangent)[0]


def row_sums(x):
    return x.sum(axis=3)


def row_maxima(x):
    return x.max(axis=3)


def square(x):
    return x * x


def square_last(x):
    return square(x) + x.max(axis=(2, 3), keepdims=True)


def map_sums(x):
    return square(x).sum(axis=(1, 2, 3))


def cropped_sums(x):
    return x[:, :, :, :-1].sum(axis=(2, 3))


def softmax(x):
    return rc.spatial_softmax(x)


def centred(x):
    return x - x.max(axis=3, keepdims=True)


def against_first_image(x):
    sums = x.sum(axis=3)
    return sums - sums[:1]


def arguments(f, rng, images=3, height=7, width=13, count=17):
    """As many of a map, boxes and a cotangent as `f` takes. The middle image of three gets no box."""
    shape = (images, CHANNELS, height, width)
    boxes = random_corners(rng, count, shape).astype("float32")
    boxes[boxes[:, 0] == 1, 0] = 0
    layout = "channels_last" if f.__name__.endswith("_last") else "contiguous"
    x, cotangent = (in_layout(noise(rng, each), layout) for each in (shape, (count, CHANNELS, *SIZE)))
    return (x, boxes, cotangent)[: f.__code__.co_argcount]


def lower(f, schedule):
    return rc.jit(f).lower(*arguments(f, np.random.default_rng(0)), schedule=schedule)


BY_BOX = FUSED.tile("c", 4).interchange("c_o", "r", "p", "q", "c_i")
BY_IMAGE = FUSED.tile("c", 4).group().interchange("n", "c_o", "r", "p", "q", "c_i")
ALONG_CHANNELS = FUSED.interchange("p", "q", "c").vectorize("c", 4)

LEGAL = {
    "no pass": (align, rc.Schedule()),
    "collapse": (square, FUSED.collapse()),
    "collapse channels-last": (square_last, FUSED.collapse()),
    "collapse a sum": (map_sums, FUSED.collapse()),
    "collapse no part of a row": (cropped_sums, FUSED.collapse()),
    "separate narrow boxes only": (align, FUSED.separate("c", widest=5)),
    "prefetch rows": (align, FUSED.separate("c").vectorize("x", 4).prefetch("c", rows=3)),
    "widen-sums": (gradient, FUSED.widen_sums()),
    "inline": (softmax, FUSED.inline("mass")),
    "join": (softmax, FUSED.join("n", "f").vectorize("s", 4).prefetch("f", "s").parallelize("n", "f")),
    "join tensor ops": (centred, FUSED.join("d0", "d1", "d2")),
    "prefetch scalars": (gradient, FUSED.prefetch()),
    "tile": (align, FUSED.tile("c", 4).tile("c_i", 3).tile("r", 5).tile("q", 100)),
    "tile sums": (align, FUSED.tile("i", 2).tile("j", 3)),
    "tile a maximum": (argmax, FUSED.tile("j", 2)),
    "interchange": (align, FUSED.interchange("q", "c", "p", "r")),
    "interchange a gradient": (gradient, FUSED.interchange("c", "q", "r", "p")),
    "unroll and jam": (align, BY_BOX.interchange("i", "j", "c_i").unroll("c_i")),
    "interchange with a ragged reduction": (align, FUSED.interchange("c", "i", "q", "j", "p")),
    "interchange with a search": (argmax, FUSED.interchange("p", "q", "i", "j", "c").vectorize("c")),
    "interchange with a long sum": (row_sums, FUSED.tile("d2", 4).interchange("k0", "d2_i")),
    "unroll a tile with a remainder": (align, BY_BOX.unroll("c_i")),
    "unroll tiles and taps": (gradient, BY_BOX.unroll("c_i", "j")),
    "pack tiles of tiles": (
        align,
        BY_IMAGE.tile("c_i", 2).tile("q", 2).pack("maps", "c_o").pack("bins", "r"),
    ),
    "pack a gradient's tiles of tiles": (
        gradient,
        BY_IMAGE.tile("c_i", 3).tile("p", 2).pack("maps", "c_o").pack("bins", "r"),
    ),
    "collapse-loops": (align, FUSED.collapse_loops("p", "q").vectorize("q", 4)),
    "collapse axes that lie apart": (
        square_last,
        FUSED.collapse_loops("d2", "d3").collapse_loops("d0", "d3"),
    ),
    "collapse a gradient's boxes and channels": (gradient, FUSED.collapse_loops("r", "c")),
    "coalesce": (rotated, FUSED.vectorize("q", 4).coalesce()),
    "own-rows": (gradient, BY_IMAGE.own_rows("r").pack("maps", at="band").parallelize("n", "c_o", "band")),
    "own-rows with windows": (
        gradient,
        BY_IMAGE.own_rows("r", 2).pack("maps", at="r").separate("r").parallelize("n", "c_o", "band"),
    ),
    "sort": (align, FUSED.sort(20)),
    "sort-rows": (align, FUSED.interchange("p", "c").sort_rows(4).parallelize("r")),
    "group": (align, FUSED.group(20)),
    "group in parts": (align, FUSED.group(parts=3).parallelize("n")),
    "group a gradient": (gradient, FUSED.group()),
    "place-plan": (align, FUSED.place_plan("r").parallelize("r")),
    "place-plan further in": (gradient, FUSED.sort().place_plan("c")),
    "pack images and bins": (align, BY_IMAGE.pack("maps", at="c_o").pack("bins", at="r")),
    "pack windows": (align_max, BY_BOX.pack("maps", at="r")),
    "pack a gradient's images": (gradient, BY_IMAGE.pack("maps", at="c_o").pack("bins", at="r")),
    "pack a gradient's windows": (gradient, BY_BOX.pack("maps", at="r")),
    "separate": (align, FUSED.separate("c")),
    "separate in vectors": (align, FUSED.separate("p").vectorize("x", 4).vectorize("q")),
    "separate a gradient": (gradient, FUSED.separate("c", 4)),
    "separate a gradient's tiles": (
        gradient,
        BY_BOX.pack("maps", at="r").pack("bins", at="r").separate("r").vectorize("c_i"),
    ),
    "unroll": (align, FUSED.unroll("q").unroll("c", factor=3)),
    "unroll taps": (align, FUSED.unroll("i", "j")),
    "unroll a gradient's taps": (gradient, FUSED.unroll("j", at="p").unroll("i", factor=2)),
    "vectorize channels": (align, FUSED.vectorize("c", 4)),
    "specialize a loop that is known to be short": (align, FUSED.specialize("q", 4).vectorize("q")),
    "specialize a gradient's taps": (gradient, FUSED.specialize("j", 3).unroll("j", factor=2)),
    "vectorize bins": (align, FUSED.vectorize("q")),
    "vectorize a gradient": (gradient, FUSED.vectorize("c", 8)),
    "vectorize boxes": (align, FUSED.vectorize("r")),
    "vectorize winners": (argmax, FUSED.vectorize("c")),
    "vectorize a sum": (row_sums, FUSED.vectorize("k0", 4)),
    "vectorize a maximum": (row_maxima, FUSED.vectorize("k0", 4)),
    "prefetch tiles": (align, BY_BOX.pack("bins", at="r").prefetch()),
    "prefetch loads": (gradient_last, ALONG_CHANNELS.prefetch()),
    "write-behind": (align, BY_IMAGE.pack("bins", at="r").write_behind().stream(0).parallelize("n", "c_o")),
    "write-behind in the outermost loop": (align, FUSED.pack("bins", at="r", inner="c").write_behind()),
    "expand-copies": (align, BY_BOX.pack("maps", at="r").pack("bins", at="r").expand_copies(4)),
    "expand-copies and clears": (gradient, BY_IMAGE.pack("maps", at="c_o").expand_copies(8)),
    "peel": (align_last, FUSED.interchange("p", "q", "c").unroll("i", "j").peel("c").stream(0)),
    "stream": (align_last, FUSED.vectorize("c", 4).stream(0)),
    "parallelize": (align, FUSED.parallelize("r", "c", "p")),
    "parallelize a gradient": (gradient, BY_IMAGE.parallelize("n", "c_o")),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", LEGAL)
def test_results_on_awkward_sizes(case, rng, threads):
    threads(3)
    f, schedule = LEGAL[case]
    kernel = lower(f, schedule).compile()
    for images, height, width, count in [
        (3, 7, 13, 17),
        (1, 1, 1, 1),
        (3, 29, 2, 5),
        (2, 2, 2, 17),
        (1, 3, 5, 0),
    ]:
        arrays = arguments(f, rng, images, height, width, count)
        assert_close(kernel(*arrays), rc.interpret(f)(*arrays))


ILLEGAL = [
    (align, FUSED.tile("z", 2), r"has no loop z.* align \(r, c, p, q, i, j\)"),
    (align, FUSED.tile("c", 2).vectorize("c"), "c is already tiled. Name c_o or c_i"),
    (align, FUSED.parallelize("r").tile("r", 2), "threads already share r. Apply this before parallelize"),
    (align, FUSED.tile("c", 2, on="pool"), "None has the label pool"),
    (align, FUSED.tile("c", 2).fuse(), "roi-fuse works on the taps stage.*Put it earlier"),
    (align, FUSED.inline("align"), "the maps that can be inlined are"),
    (against_first_image, FUSED.join("d0"), "index what that one writes by them"),
    (softmax, FUSED.join("f"), "must start with these loops"),
    (align, FUSED.interchange("j", "i"), "carry values into each other. Keep their order"),
    (align, FUSED.interchange("i", "r"), "a value for each r, whose length has no bound. Tile it"),
    (align, FUSED.tile("c", 4).pack("bins", at="p"), "c_i is not inside p. Name a loop around it"),
    (align, FUSED.pack("maps", at="r"), "has no loop c_i. Tile the channels"),
    (align, BY_BOX.pack("bins", at="q"), "nothing to transpose. Pack further out"),
    (align, BY_IMAGE.pack("bins", at="c_o"), "not touched in one whole block inside c_o.*Pack further in"),
    (align, BY_BOX.unroll("p").pack("maps", at="r"), "several copies of a loop.*Pack before unroll"),
    (align, BY_BOX.pack("maps", at="r").pack("maps", at="r"), "touches no maps that are not packed"),
    (align, BY_BOX.pack("maps", at="r").interchange("p", "r"), r"between r and p: scratch .tile. is filled"),
    (align, FUSED.tile("c", 4).interchange("c_i", "c_o"), "the length of c_i depends on c_o"),
    (align, FUSED.group().interchange("r", "n"), "the length of r depends on n"),
    (align, FUSED.place_plan().interchange("c", "r"), "work is done between r and c"),
    (align, FUSED.separate("c").interchange("x", "q"), "and .* do not lie inside one another"),
    (align, FUSED.unroll("p").interchange("q", "c"), "has 2 loops over q"),
    (align, FUSED.sort().interchange("box", "key"), "has 2 loops over box"),
    (align, FUSED.vectorize("c").sort(), "before pack or vectorize"),
    (align, FUSED.sort_rows(), "bin rows must lie directly inside r. Interchange them"),
    (gradient, FUSED.interchange("p", "c").sort_rows(), "may add to the same pixel. Use sort"),
    (align_last, FUSED.peel("c"), "hold no other, and store along memory. Apply this after unroll"),
    (align, FUSED.place_plan().sort(20), "before place-plan"),
    (gradient, FUSED.group(parts=2), "may add to the same pixel. Leave out the parts"),
    (align, FUSED.tile("r", 2).group(), "has 2 loops over r_o and r_i"),
    (align, BY_BOX.pack("maps", at="r").group(), "before pack or vectorize"),
    (align, FUSED.place_plan().place_plan(), "no shared plan is read inside r"),
    (align, FUSED.interchange("c", "r").place_plan("c"), "the box changes inside c"),
    (align, FUSED.tile("b", 2, on="plan").place_plan(), "Apply place-plan earlier"),
    (align, BY_BOX.pack("maps", at="c_o"), "group the boxes first"),
    (align, BY_BOX.vectorize("c_i").pack("bins", at="r"), "Pack before vectorize"),
    (align_last, FUSED.tile("c", 4).pack("bins", at="r"), "already lies along c_i"),
    (gradient, FUSED.separate("q"), "its columns of bins inside it. Name r"),
    (gradient, FUSED.widen_sums().separate("r"), "only the gradient of a sum over stored plans"),
    (box_gradient, FUSED.separate("p"), "It must be a gather"),
    (align, FUSED.place_plan("c").separate("r"), "a plan is built inside the loops of r"),
    (rotated, FUSED.separate("c"), "only a sum or maximum over stored plans"),
    (align, FUSED.interchange("c", "r").separate("c"), "the box must be chosen outside c"),
    (align, FUSED.unroll("r"), "known only at run time. Give a factor"),
    (align, FUSED.unroll("c", "q").unroll("r", factor=256), "the nest would pass 50000 ops"),
    (gradient, FUSED.vectorize("q"), "may add to the same pixel. Vectorize the channels"),
    (argmax, FUSED.vectorize("j"), "depends on the order of the iterations"),
    (align, FUSED.vectorize("q").vectorize("c"), "already holds vectors"),
    (pyramid, FUSED.vectorize("r"), "the image that is read differs along r"),
    (align, FUSED.parallelize("r").parallelize("c"), "threads already share r of align"),
    (
        lambda x, b: rc.roi_pool(x, b, 3, return_argmax=True),
        FUSED.interchange("j", "i"),
        "depends on the order",
    ),
    (align, BY_BOX.pack("bins", at="r").vectorize("r"), "lies inside r. Vectorize a loop further in"),
    (align, FUSED.collapse_loops("c", "q"), "q must lie directly inside c"),
    (align, FUSED.group().collapse_loops("n", "r"), "the length of r varies inside n"),
    (align, FUSED.coalesce(), "vectorize along the bins first"),
    (align, FUSED.own_rows("r"), "It must add to a map"),
    (gradient, FUSED.own_rows("r"), "the image is chosen inside r. Group the boxes first"),
    (align, FUSED.prefetch(), "apply this after vectorize"),
    (align, BY_BOX.write_behind(), r'between pack."bins". and expand-copies'),
    (align, BY_BOX.pack("bins", at="r").write_behind().sort(), "Apply this before write-behind"),
    (align, BY_BOX.pack("bins", at="r").write_behind().parallelize("r"), "depends on the order"),
    (align, FUSED.expand_copies(4), "apply this after pack"),
    (square, FUSED.stream(), "apply this after vectorize"),
    (gradient_last, ALONG_CHANNELS.stream(on="align_grad"), "no nest matches"),
    (gradient, FUSED.parallelize("r"), 'may add to the same pixel. Use the channels, "c"'),
    (align, FUSED.parallelize("i"), "combine into one value, in any order. Use a loop outside it"),
    (align, FUSED.parallelize("b", on="boxes"), "depends on the order of the iterations"),
    (align, FUSED.parallelize("c"), "must be the outermost loops of align. Interchange them"),
    (align, FUSED.group().parallelize("n", "r"), "the length of r varies"),
    (align, FUSED.unroll("r", factor=2).parallelize("r"), "does work outside r"),
]


@pytest.mark.parametrize(
    ("f", "schedule", "reason"), ILLEGAL, ids=[f"{s.passes[-1].name}: {why}" for _, s, why in ILLEGAL]
)
def test_refusals(f, schedule, reason):
    with pytest.raises(rc.ScheduleError, match=f"^{schedule.passes[-1].name}.*") as refusal:
        lower(f, schedule)
    assert re.search(reason, str(refusal.value))


@pytest.mark.parametrize(
    ("method", "args", "reason"),
    [
        ("tile", ("c", 0), "size must be an int from 1"),
        ("tile", ("c", 2.0), "size must be int"),
        ("interchange", ("c", "c"), "two or more axes, each once"),
        ("join", (), "one or more axes"),
        ("sort", (0,), "band must be an int from 1"),
        ("pack", ("input", "r"), 'must be "maps", "features" or "bins"'),
        ("unroll", (), "one or more axes"),
        ("vectorize", ("c", 6), "a power of two"),
        ("vectorize", ("c", 512), "lanes must be an int from 1 to 256"),
        ("expand_copies", (64,), "a power of two up to 32"),
        ("stream", (-1,), "megabytes must be an int from 0"),
        ("parallelize", (), "one or more axes"),
    ],
)
def test_options_that_can_never_work_are_refused_at_once(method, args, reason):
    with pytest.raises(rc.ScheduleError, match=reason):
        getattr(rc.Schedule(), method)(*args)


def test_a_pass_applies_to_every_nest_with_its_axis_unless_one_is_named():
    def both(x, boxes):
        return align(x, boxes), rc.roi_pool(x, boxes, SIZE)

    assert lower(both, FUSED.tile("c", 4)).loop_nest().count("for c_o") == 2
    first, second = lower(both, FUSED.tile("c", 4, on="pool")).loop_nest().split("pool:")
    assert "for c_o" in second and "for c_o" not in first


@pytest.mark.parametrize("case", LEGAL)
def test_schedules_print_as_pipelines_and_as_code(case):
    _, schedule = LEGAL[case]
    assert rc.Schedule.parse(str(schedule)) == schedule
    assert eval(repr(schedule), {"rc": rc}) == schedule


def test_every_nest_keeps_a_label_of_its_own():
    def three(x, boxes):
        return [rc.roi_align(x, boxes, size) for size in (1, 2, 3)]

    labels = re.findall(r"^(\w+):", lower(three, FUSED.sort()).loop_nest(), re.MULTILINE)
    assert {"sort", "sort_2", "sort_3"} <= set(labels) and len(set(labels)) == len(labels)


@pytest.mark.parametrize(
    "schedule", [rc.Schedule(), rc.Schedule().tile("k0_block", 2), rc.Schedule().vectorize("k0", 8), None]
)
def test_a_loops_combiner_does_not_follow_from_its_first_value(schedule):
    v = np.ones(10000, "float32")
    text = rc.jit(lambda v: v.sum()).lower(v).as_text("taps")
    assert "arith.addf" in text and "0.000000e+00" in text
    from_five = text.replace("0.000000e+00", "5.0")
    assert rc.parse(from_five, schedule=schedule).compile()(v) == 10005
    if "k0_block" in str(schedule):
        schedule = rc.Schedule().tile("k0", 100)
    assert rc.parse(text.replace("arith.addf", "arith.maximumf"), schedule=schedule).compile()(v) == 1
