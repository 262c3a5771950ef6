"""IR for people: names, locations, one nest alone, and pseudocode."""

import inspect
import re

import numpy as np
import pytest

import roicomp as rc
from roicomp.ir.text.locations import author_of, source_of

X = np.random.default_rng(0).random((2, 5, 9, 11), "float32")
BOXES = np.array([[0, 1, 2, 7, 6], [1, 0.5, 0, 9, 8], [0, -3, 1, 30, 25]], "float32")


def head(x, boxes):
    bins = rc.roi_align(x, boxes, 2, 0.5, 2)
    active = rc.relu(bins - 0.375)
    return active.mean(axis=(2, 3))


FIRST = inspect.getsourcelines(head)[1]


@pytest.fixture(scope="module")
def lowered():
    schedule = rc.Schedule().fuse().tile("c", 4).unroll("q").vectorize("c_i").parallelize("r")
    return rc.jit(head).lower(X, BOXES, schedule=schedule)


def lines_of(module, name):
    return {source_of(op.location).line.data - FIRST for op in module.walk() if op.name == name}


def test_most_values_have_names(lowered):
    names = set(re.findall(r"%([\w.$-]+)", lowered.as_text()))
    assert {"c2", "weight", "fraction", "acc", "c0.5"} <= names
    assert sum(name.isdigit() for name in names) < 0.4 * len(names)


def test_names_and_locations_stay_out_of_the_kernel(lowered):
    assert "%fraction" in lowered.as_text() and "%fraction" not in str(lowered.module)
    assert lowered.annotated.is_structurally_equivalent(lowered.module)


def test_checks_on_constants_are_gone(lowered):
    assert not re.search(r"roi\.slice|reshape", lowered.as_text())
    shifted = lowered.as_text("roi").replace("start(%c1) size(%c4)", "start(%c4) size(%c4)")
    with pytest.raises(rc.ArgumentError, match="do not fit an axis of 5"):
        rc.parse(shifted, schedule=rc.Schedule()).compile()(X, BOXES)


def test_every_op_keeps_its_line_through_the_passes(lowered):
    function, *ops = list(lowered.annotated.walk())[1:]
    assert {source_of(op.location).filename.data for op in ops} == {__file__}
    assert lines_of(lowered.annotated, "simd.muladd") == {1}
    assert 2 in lines_of(lowered.annotated, "arith.subf") and 3 in lines_of(lowered.annotated, "arith.divf")
    floor = next(op for op in function.walk() if op.name == "math.floor" and op.result.name_hint == "low")
    assert author_of(floor.location).filename.data.endswith("align.py")


def test_a_gradient_has_the_lines_of_its_forward_ops():
    gradient = rc.grad(lambda x, boxes: head(x, boxes).sum()).lower(X, BOXES, schedule=rc.Schedule())
    assert lines_of(gradient.source, "roi.align") == {1}


def test_text_with_locations_parses(lowered):
    text = lowered.as_text("roi", locations=True)
    assert f'loc("{__file__}":{FIRST + 2}:0)' in text and "loc(" not in lowered.as_text("roi")
    assert f'"{__file__}":{FIRST + 2}:0 at "<text>"' in rc.parse(text).as_text("roi", locations=True)


@pytest.mark.parametrize("stage", ["taps", "loops"])
def test_one_nest_is_a_part_of_the_whole_text(lowered, stage):
    whole, part = lowered.as_text(stage), lowered.as_text(stage, nest="align")
    assert re.findall(r'label = "(\w+)"', part) == ["align"]
    assert set(map(str.strip, part.splitlines())) < set(map(str.strip, whole.splitlines()))
    with pytest.raises(rc.ArgumentError, match=r"nest must be one of .*align"):
        lowered.as_text(stage, nest="aling")


def test_pseudocode_shows_lanes_and_one_nest(lowered):
    text = lowered.pseudocode("align")
    assert re.findall(r"nest (\w+):", text) == ["align"] and " in threads(" in text
    assert re.search(r"mean\[\w+, \w+ \+: 4(, mask=\w+)?\] = \w+ / 4.0", text)


@pytest.mark.parametrize("ratio", [2, 0])
def test_scalar_pseudocode_computes_the_result(ratio):
    """It is so close to Python that running it checks its brackets, its order and its names."""

    def f(x, boxes):
        return (2 - rc.roi_align(x, boxes, 2, 0.5, ratio) / (1 + x.max())).mean(axis=(2, 3))

    schedule = rc.Schedule().fuse().tile("c", 2).unroll("i", "j")
    text = rc.jit(f).lower(X, BOXES, schedule=schedule).pseudocode()
    text = re.sub(r"spill\(.*", "pass", re.sub(r"nest \w+:", "if True:", text))
    text = re.sub(r"~(\w+)", r"(not \1)", text).replace("~(", "not_(")
    types = {"f32": np.float32, "f64": np.float64, "i32": np.int32, "i64": np.int64}
    scope = {"allocate": np.zeros, "floor": np.floor, "nan": np.nan, "inf": np.inf, "not_": np.logical_not}
    exec(text, scope := scope | types)
    np.testing.assert_allclose(scope["main"](X, BOXES), rc.interpret(f)(X, BOXES), rtol=1e-5)
