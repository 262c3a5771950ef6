"""A lowered kernel carries its variants, and chooses as a plain call does."""

import numpy as np
import pytest

import roicomp as rc
from roicomp.compiler.variants import _RunTimeSize, chooser
from roicomp.graph.variants import variant_for
from roicomp.lowering.roi.builder import Builder
from roicomp.trace.execution import shapes_of
from roicomp_dialects.declarations import OPS
from roicomp_dialects.declarations.size_classes import VARIANTS, Sizes
from tests.support import noise, random_corners

MAP, BOXES = rc.Spec((None, 3, None, None)), rc.Spec((None, 5))


@rc.jit
def align(x, boxes):
    return rc.roi_align(x, boxes, 2, 1.0, 2)


@rc.jit
def two_ops(x, boxes, others):
    levels = [x[:, :, 1:], x[:, :, ::2, ::2]]
    pull = rc.vjp(lambda x: rc.roi_align(x, others, 5), x)[1]
    return rc.multiscale_roi_align(levels, boxes, 3, [1.0, 0.5]), pull(rc.roi_align(x, others, 5))


def untouched(*shape):
    return np.empty(shape, "float32")


def box_arguments(rng, tables):
    sizes = np.exp([*rng.uniform(5, 8, 2), *rng.uniform(2, 13, tables)]).astype(int)
    return untouched(1, 3, *sizes[:2]), *[untouched(count, 5) for count in sizes[2:]]


CASES = {
    "one op": (align, lambda rng: box_arguments(rng, 1), {"dense", "sparse", "single"}),
    "two ops": (two_ops, lambda rng: box_arguments(rng, 2), {"dense", "sparse", "large"}),
    "gradient": (
        rc.jit(lambda x, boxes: rc.roi_align_backward(align(x, boxes), boxes, x.shape, sampling_ratio=2)),
        lambda rng: box_arguments(rng, 1),
        {"dense", "sparse", "large"},
    ),
    "softmax": (
        rc.jit(rc.spatial_softmax),
        lambda rng: [untouched(1, 3, *np.exp(rng.uniform(1, 6, 2)).astype(int))],
        {"dense", "tiny", "long"},
    ),
}


@pytest.mark.parametrize(("f", "draw", "variants"), CASES.values(), ids=CASES)
def test_machine_code_chooses_as_a_call_does(rng, f, draw, variants):
    program, possible = chooser(f.lower(*draw(rng), schedule=rc.Schedule()).source)
    choose, seen = rc.Lowered(program, rc.Schedule()).compile(), set()
    for _ in range(150):
        arguments = draw(rng)
        trace, results = f.trace(tuple(arguments), {})
        expected = variant_for(trace.graph(results.tensors), shapes_of(trace.values))
        assert VARIANTS[choose.bind(arguments).arrays[len(arguments)].shape[0]] == expected
        seen.add(expected)
    assert seen == variants == set(possible)


def test_no_size_class_branches_on_a_size():
    size = _RunTimeSize(Builder(None), 7)
    sizes = [Sizes([[size, 3, size, size]] * 2, [size, 3, size, size], samples) for samples in (None, 2)]
    conditions = [holds(each) for op in OPS.values() for _, holds in op.size_classes for each in sizes]
    assert conditions and all(isinstance(each, _RunTimeSize | int) for each in conditions)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["function", pytest.param("text", marks=pytest.mark.slow)])
def test_one_kernel_gives_the_bits_of_each_variant(rng, source):
    lowered = align.lower(rc.Spec((None, 16, None, None)), BOXES)
    kernel = lowered.compile().kernel if source == "function" else rc.parse(lowered.as_text("roi")).compile()
    for variant, shape, count in [("dense", (2, 16, 9, 11), 40), ("sparse", (2, 16, 90, 110), 2)]:
        x, boxes = noise(rng, shape), random_corners(rng, count, shape).astype("float32")
        assert VARIANTS[kernel.bind([x, boxes]).variant()] == variant
        np.testing.assert_array_equal(kernel(x, boxes), align(x, boxes))
        boxes[1, 0] = 2
        with pytest.raises(rc.ArgumentError, match="row 1 has batch index 2"):
            kernel(x, boxes)
        with pytest.raises(rc.ArgumentError, match="N, H, W"):
            kernel(x[:, :, :0], boxes)


@pytest.mark.slow
def test_only_variants_that_a_call_could_need_are_carried():
    assert align.lower(rc.Spec((None, 64, None, None)), BOXES).variants == ["dense", "sparse"]
    assert align.lower(MAP, BOXES, schedule=rc.Schedule()).variants == ["dense"]
    fixed = align.lower(rc.Spec((1, 3, 500, 500)), rc.Spec((1, 5)))
    assert fixed.variants == rc.parse(fixed.as_text("roi")).variants == ["sparse"]
