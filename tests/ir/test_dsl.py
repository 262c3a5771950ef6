"""The scalar DSL, as geometries and passes meet it: what would go silently wrong is an error."""

import operator

import pytest
from xdsl.dialects.builtin import f32, i1, i32
from xdsl.ir import Block

import roicomp as rc
from roicomp import ir
from roicomp.ir.dual import Dual


@pytest.fixture
def values():
    block = Block(arg_types=[ir.INDEX, i32, f32, i1])
    with ir.building(block):
        yield list(map(ir.Value, block.args))


@pytest.mark.parametrize("compare", [operator.eq, operator.ne])
def test_python_cannot_test_values_for_equality(values, compare):
    index, _, real, _ = values
    for pair in [(index, 0), (0.0, real), (index, index), (Dual(real, real), 0), (real, Dual(real, real))]:
        with pytest.raises(rc.TraceError, match=r"use \.equals"):
            compare(*pair)


def test_an_operator_of_the_wrong_type_says_so(values):
    index, integer, real, _ = values
    for wrong in (lambda: index / 2, lambda: real // 2, lambda: real % 2, lambda: integer * 0.5):
        with pytest.raises(rc.TraceError, match=r"with \.to\(type\)"):
            wrong()


def test_inversion_flips_every_bit(values):
    index, integer, _, condition = values
    assert [ir.known_int((~x).ssa.owner.rhs) for x in (index, integer, condition)] == [-1, -1, 1]
