"""Which recipe each op gets by default, and that every step of it applies."""

import re
from functools import partial

import pytest

import roicomp as rc
from roicomp.graph.variants import leading_ops
from roicomp.schedules import defaults, gpu, recipes
from roicomp_dialects.declarations import OPS, definition_of

TARGET = "cpu:avx512"
MANY, FEW = 512, 2


def gradient_of(f):
    return lambda x, *rest: rc.grad(lambda x: (f(x, *rest[:-1]) * rest[-1]).sum())(x)


def boxes(op, channels=64, count=MANY, size=7, layout="contiguous", side=50, backward=False, **options):
    """A function and the specs of its arguments."""
    f = partial(op, output_size=size, **options)
    columns = 6 if op is rc.roi_align_rotated else 5
    specs = [rc.Spec((1, channels, side, side), "float32", layout), rc.Spec((count, columns))]
    return (gradient_of(f), *specs, rc.Spec((count, channels, size, size))) if backward else (f, *specs)


def points(channels, wrt=None):
    def gradient(x, grid, cotangent):
        return rc.vjp(rc.grid_sample, x, grid, argnums=wrt)[1](cotangent)[0]

    x, grid = rc.Spec((2, channels, 50, 50)), rc.Spec((2, 50, 50, 2))
    return (rc.grid_sample, x, grid) if wrt is None else (gradient, x, grid, x)


def scheduled(monkeypatch, f, *specs, target=TARGET):
    """For each nest's label, its recipe's name and the passes that were applied to it."""
    chosen = {}

    def choose(table, nest):
        chosen[nest.op.option("label")] = recipe = recipes.choose(table, nest)
        return recipe

    for module in (defaults, gpu):
        monkeypatch.setattr(module, "choose", choose)
    passes = rc.jit(lambda *args: f(*args)).lower(*specs, target=target).schedule.passes

    def steps(label):
        own = [each for each in passes if getattr(each, "on", None) == label]
        return " ".join(getattr(each, "buffers", each.name.removeprefix("roi-")) for each in own)

    return {label: f"{recipe.__name__}: {steps(label)}" for label, recipe in chosen.items()}


LAST = {"layout": "channels_last"}
MAPS, HEATMAPS = rc.Spec((1, 64, 50, 50)), rc.Spec((2, 17, 64, 48))
FRAME = rc.Spec((None, None, 3), "uint8")
PACKED = (
    "packed_images: tile group interchange maps bins vectorize unroll"
    " write-behind expand-copies stream parallelize"
)

CPU = [
    (boxes(rc.crop_and_resize), "crop_and_resize", PACKED),
    (boxes(rc.roi_align), "align", PACKED),
    (
        boxes(rc.roi_align, channels=12, count=4096, side=400),
        "align",
        "packed_once: pack-shared tile sort tile interchange bins vectorize unroll"
        " write-behind expand-copies stream parallelize",
    ),
    (
        boxes(rc.roi_align, backward=True),
        "align_grad",
        "packed_images: tile group interchange bins own-rows maps unroll separate vectorize vectorize"
        " prefetch expand-copies parallelize",
    ),
    (
        boxes(rc.roi_align, **LAST, channels_last=True),
        "align",
        "line_by_line: interchange sort-rows unroll peel prefetch vectorize stream parallelize",
    ),
    (
        boxes(rc.roi_align, channels=32, **LAST, channels_last=True),
        "align",
        "in_place: tile sort interchange vectorize unroll stream parallelize",
    ),
    (
        boxes(rc.roi_align, count=FEW),
        "align",
        "along_rows: tile tile tile interchange place-plan separate interchange"
        " unroll unroll vectorize vectorize prefetch parallelize vectorize",
    ),
    (
        boxes(rc.roi_align, channels=3, size=64),
        "align",
        "transposed: tile interchange split-for-threads place-plan separate-transposed unroll unroll"
        " vectorize vectorize expand-copies unroll vectorize stream parallelize vectorize",
    ),
    (
        boxes(rc.roi_align, channels=3, size=64, sampling_ratio=2),
        "align",
        "along_rows: tile tile interchange place-plan separate interchange unroll unroll unroll"
        " vectorize vectorize prefetch prefetch parallelize vectorize",
    ),
    (
        boxes(rc.roi_align, channels=1, backward=True),
        "align_grad",
        "scalars: group interchange own-rows unroll parallelize",
    ),
    (
        boxes(rc.roi_align_rotated, count=FEW),
        "align_rotated",
        "packed_windows: tile interchange maps bins vectorize prefetch expand-copies parallelize",
    ),
    (
        boxes(rc.roi_align_rotated, channels=1),
        "align_rotated",
        "along_bins: interchange unroll vectorize coalesce parallelize",
    ),
    (
        boxes(rc.roi_align_rotated, channels=3, size=64, sampling_ratio=1),
        "align_rotated",
        "across_rows: interchange unroll precompute vectorize vectorize coalesce stream prefetch parallelize",
    ),
    (boxes(rc.roi_pool), "pool", PACKED),
    (
        boxes(rc.roi_pool, channels=4, backward=True),
        "pool_grad",
        "packed_images: tile group interchange features bins unroll vectorize prefetch expand-copies"
        " parallelize",
    ),
    (
        boxes(rc.roi_pool, channels=1, backward=True),
        "pool_grad",
        "scalars: group interchange own-rows vectorize parallelize",
    ),
    (
        boxes(rc.roi_align, channels=3, size=2, sampling_ratio=2),
        "align",
        "across_boxes: tile interchange unroll unroll vectorize parallelize",
    ),
    (boxes(rc.precise_roi_pool), "precise_pool", PACKED),
    (
        boxes(rc.ps_roi_align, channels=49 * 21),
        "ps_align",
        "bin_by_bin: tile group interchange maps vectorize unroll expand-copies parallelize",
    ),
    (
        boxes(rc.ps_roi_pool, channels=49 * 21, count=FEW),
        "ps_pool",
        "scalars: interchange unroll parallelize",
    ),
    (
        points(64),
        "grid_sample",
        "packed_planes: collapse-loops tile tile interchange bins maps precompute vectorize vectorize"
        " prefetch prefetch expand-copies stream parallelize",
    ),
    (
        points(3),
        "grid_sample",
        "across_points: collapse-loops tile interchange precompute vectorize unroll vectorize coalesce"
        " prefetch prefetch prefetch-image parallelize",
    ),
    (
        points(3, 0),
        "grid_sample_grad",
        "packed_planes: collapse-loops tile tile interchange bins own-rows maps precompute vectorize"
        " vectorize prefetch vectorize prefetch expand-copies stream parallelize",
    ),
    (
        points(3, 1),
        "grid_sample_slope",
        "dots_across_points: collapse-loops tile precompute vectorize unroll vectorize coalesce"
        " prefetch prefetch prefetch-image parallelize",
    ),
    (
        (partial(rc.resized_crop, output_size=32), FRAME, rc.Spec((None, 4))),
        "resized_crop",
        "transposed: tile interchange split-for-threads place-plan separate-transposed unroll unroll"
        " vectorize vectorize expand-copies unroll vectorize coalesce stream prefetch parallelize vectorize",
    ),
    (
        (partial(rc.warp, output_size=32), FRAME, rc.Spec((None, 2, 3))),
        "warp_affine",
        "warped: tile tile interchange partition unroll vectorize interchange unroll unswitch precompute"
        " interchange vectorize vectorize precompute vectorize vectorize coalesce prefetch prefetch"
        " parallelize",
    ),
    (
        (partial(rc.resized_crop, output_size=32, antialias=False), FRAME, rc.Spec((None, 4))),
        "resized_crop",
        "interpolated: tile interchange unroll precompute interchange vectorize vectorize coalesce prefetch"
        " parallelize",
    ),
    (
        (partial(rc.paste_masks, image_size=99), rc.Spec((None, 28, 28)), rc.Spec((None, 4))),
        "paste_masks",
        "in_window: interchange place-plan partition tile interchange partition separate unroll unroll"
        " vectorize vectorize peel vectorize stream parallelize vectorize",
    ),
    ((rc.spatial_softmax, HEATMAPS), "softmax", "map_by_map: join vectorize prefetch stream parallelize"),
    ((rc.spatial_soft_argmax, HEATMAPS), "moments", "map_by_map: vectorize prefetch parallelize"),
    (
        (lambda x: x.transpose(0, 2, 3, 1) + 1, MAPS),
        "add",
        "in_squares: tile tile interchange bins vectorize expand-copies parallelize",
    ),
    (
        (lambda x: x.swapaxes(2, 3), rc.Spec((None,) * 4)),
        "transpose",
        "in_squares: tile tile interchange tile specialize bins vectorize expand-copies parallelize",
    ),
    ((rc.relu, MAPS), "relu", "along_one_loop: tile vectorize stream parallelize"),
]
"""A call, its main nest, and that one's recipe with its passes. "maps" and "bins" stand for `pack`."""

GPU = [
    (boxes(rc.roi_align), "align", "across_bins"),
    (boxes(rc.roi_align, backward=True), "align_grad", "by_pixels"),
    (boxes(rc.roi_align, **LAST, channels_last=True), "align", "across_channels"),
    (boxes(rc.roi_align, channels=3, size=64), "align", "thread_per_bin"),
    (boxes(rc.ps_roi_align, channels=49 * 21), "ps_align", "thread_per_value"),
    ((rc.spatial_soft_argmax, HEATMAPS), "moments", "block_per_sum"),
    ((rc.relu, MAPS), "relu", "thread_per_element"),
]


def name(case):
    return case if isinstance(case, str) and ":" not in case else ""


@pytest.mark.slow
@pytest.mark.parametrize(("call", "label", "expected"), CPU, ids=name)
def test_cpu_recipes(call, label, expected, monkeypatch):
    assert scheduled(monkeypatch, *call)[label] == expected


@pytest.mark.parametrize(("call", "label", "expected"), GPU, ids=name)
def test_gpu_recipes(call, label, expected, monkeypatch):
    assert scheduled(monkeypatch, *call, target="cuda:sm_80")[label].partition(":")[0] == expected


def test_a_step_that_does_not_apply_is_an_error(monkeypatch):
    def packs_too_early(nest):
        return rc.Schedule().tile("c", 16).interchange("c_o", "r").pack("maps", at="c_o")

    monkeypatch.setattr(defaults, "SAMPLING_RECIPES", [(recipes.always, packs_too_early)])
    with pytest.raises(rc.ScheduleError, match="group the boxes first"):
        scheduled(monkeypatch, *boxes(rc.roi_align))


@pytest.mark.slow
def test_labels_mean_nothing_to_the_compiler():
    """Not even those that the lowering gives to nests that a schedule may delete or move."""
    f, *specs = boxes(rc.roi_align, backward=True)
    text = rc.jit(f).lower(*specs, schedule=rc.Schedule()).as_text("taps")
    expected = rc.parse(text, target=TARGET).schedule
    for label in ("round", "clear", "plan"):
        found = rc.parse(text.replace('label = "align_grad"', f'label = "{label}"'), target=TARGET).schedule
        assert re.sub(r'on="\w+"', "", str(found)) == re.sub(r'on="\w+"', "", str(expected))


def test_a_softmax_keeps_its_schedule_whatever_the_class_of_a_box_op_beside_it():
    def both(x, b, heatmaps):
        return rc.roi_align(x, b, 7), rc.spatial_softmax(heatmaps)

    specs = rc.Spec((1, 3, 1080, 1920)), rc.Spec((4096, 5)), HEATMAPS
    lowered = rc.jit(both).lower(*specs)
    assert lowered.variant == "large"
    assert "roi-join" in str(lowered.schedule) and "roi-inline" not in str(lowered.schedule)


def test_a_graph_has_few_variants():
    def variants(*ops):
        leading = leading_ops([(op, definition_of(op)) for op in ops])
        return {"dense", *(name for _, definition in leading for name, _ in definition.size_classes)}

    assert variants("roi.add") == {"dense"}
    assert variants("roi.spatial_softmax", "roi.add") == {"dense", "tiny", "long"}
    assert variants(*OPS, "roi.spatial_softmax") == {"dense", "sparse", "single", "large", "crowded"}
