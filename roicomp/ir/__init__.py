"""The toolkit for writing lowerings and passes. What this file exports is public: see docs/passes.md."""

from roicomp.ir.analysis import (
    Linear,
    accesses_in,
    depends_on,
    index_of,
    loops_around,
    loops_in,
    nests_of,
    upper_bound,
)
from roicomp.ir.buffers import Buffer
from roicomp.ir.builder import INDEX, building, emit, known_int, known_number
from roicomp.ir.dsl import Value, branch, constant, fori_loop, loop, maximum, minimum, muladd, when, where
from roicomp.ir.rewriting import clone, initial_values, recompute, redirect, replace, run_body
from roicomp.ir.roles import Axis, axis_of, kind_of, role_of
from roicomp_dialects.syntax import walk

__all__ = [
    "INDEX",
    "Axis",
    "Buffer",
    "Linear",
    "Value",
    "accesses_in",
    "axis_of",
    "branch",
    "building",
    "clone",
    "constant",
    "depends_on",
    "emit",
    "fori_loop",
    "index_of",
    "initial_values",
    "kind_of",
    "known_int",
    "known_number",
    "loop",
    "loops_around",
    "loops_in",
    "maximum",
    "minimum",
    "muladd",
    "nests_of",
    "recompute",
    "redirect",
    "replace",
    "role_of",
    "run_body",
    "upper_bound",
    "walk",
    "when",
    "where",
]
