"""`verify`: compiled results against the interpreter's, and the pass to blame when they differ."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.builtin import bf16, f16, f32
from xdsl.passes import ModulePass

from roicomp.compiler.driver import Lowered, parse
from roicomp.errors import ArgumentError, ArgumentTypeError, Error
from roicomp.reference import evaluate
from roicomp.runtime.abi import Binary
from roicomp.runtime.kernel import Kernel
from roicomp.schedules.schedule import Schedule
from roicomp.workbench.child import Crash, in_child
from roicomp.workbench.workload import Workload, own_schedule, require_positive
from roicomp_dialects.elements import FLOATS
from roicomp_dialects.roi.box_ops import BoxOp
from roicomp_dialects.roi.tensor_ops import CastOp
from roicomp_dialects.syntax import element_of

TOLERANCES = {bf16: 3e-2, f16: 4e-3, f32: 1e-4}
FLOAT64_TOLERANCE = 1e-10
ONE_LEVEL = 1e-2
"""A little over 1/255 of a range that normalising has centred on 0."""
TIMEOUT = 120
ROUNDING = "Rounding alone can do this, where a result cancels to almost nothing or samples tie for a maximum"


class MismatchError(Error, AssertionError):
    """Compiled code is wrong. `culprit` is the first pass after which it is, if one is to blame."""

    culprit: ModulePass | None = None


@dataclass(frozen=True)
class Agreement:
    """The largest difference found, and the most allowed, as fractions of a result's largest magnitude."""

    error: float
    tolerance: float

    def __str__(self) -> str:
        return f"agrees with the interpreter: largest error {self.error:.2g}, tolerance {self.tolerance:.2g}"


class Standard:
    """The results that a workload should give. By default, its narrowest float type sets the tolerance."""

    def __init__(self, workload: Workload, expected: Sequence[np.ndarray], tolerance: float | None = None):
        ops = list(workload.module.walk())
        elements = {element_of(value) for op in ops for value in (*op.operands, *op.results)}
        self.workload, self.expected = workload, expected
        self.rounds = any(isinstance(op, BoxOp) and op.pooled_element() not in FLOATS for op in ops)
        """Whether an op rounds pixels, so that a sum near a half may come out one level either way."""
        usual = max(TOLERANCES.get(element, FLOAT64_TOLERANCE) for element in elements)
        self.tolerance = tolerance or max(usual, ONE_LEVEL * self.rounds)
        casts = [op for op in ops if isinstance(op, CastOp) and element_of(op.input) in FLOATS]
        self.truncates = any(element_of(op.result) not in FLOATS for op in casts)
        """Whether floats become integers, which turns the least difference into a whole unit."""

    def check(self, binary: Binary) -> Agreement:
        try:
            results = self.workload.results(Kernel(binary))
        except (ArgumentError, ArgumentTypeError) as error:
            raise MismatchError(f"it refuses the arguments: {error}") from None
        found, wanted = ([f"{x.dtype}{list(x.shape)}" for x in group] for group in (results, self.expected))
        if found != wanted:
            raise MismatchError(f"it gives {', '.join(found)}, not {', '.join(wanted)}")
        return Agreement(max(self.compare(k, result) for k, result in enumerate(results)), self.tolerance)

    def compare(self, k: int, result: np.ndarray) -> float:
        with np.errstate(all="ignore"):
            found, wanted = result.astype(float), self.expected[k].astype(float)
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0) or 1
            same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
            errors = np.where(same, 0, np.abs(found - wanted))
        slack = (self.truncates or self.rounds) and scale > 1  # a mask of 0 and 1 gets none
        allowed = slack if result.dtype.kind in "iu" else self.tolerance * scale
        if (wrong := ~(errors <= allowed)).any():
            at = np.unravel_index(wrong.argmax(), wrong.shape)
            raise MismatchError(
                f"{wrong.sum()} of the {wrong.size} elements of result {k} differ."
                f" The first, at {list(map(int, at))}, is {found[at]:.7g} and should be {wanted[at]:.7g}"
            )
        return float(errors.max(initial=0) / scale)


def verify(
    function: Callable[..., Any],
    /,
    *args: Any,
    schedule: Schedule | None = None,
    ir: str | None = None,
    tolerance: float | None = None,
    timeout: float = TIMEOUT,
    **kwargs: Any,
) -> Agreement:
    """Compare `function(*args, **kwargs)`, compiled, with the interpreter. Raises `MismatchError`.

    `ir` is edited text of any xDSL stage, to compile in the function's place. Passes and kernels run in child
    processes, each for at most `timeout` seconds, so a crash or a hang is one more kind of mismatch.
    """
    workload = Workload.trace(function, args, kwargs)
    if schedule is None and ir is None:
        schedule = own_schedule(function)
    return verify_workload(workload, schedule, ir, tolerance, timeout)


def verify_workload(
    workload: Workload,
    schedule: Schedule | None,
    ir: str | None = None,
    tolerance: float | None = None,
    timeout: float = TIMEOUT,
) -> Agreement:
    require_positive("timeout", timeout)
    if tolerance is not None:
        require_positive("tolerance", tolerance)
    standard = Standard(workload, evaluate(workload.module, *workload.values), tolerance)

    def lower(each: Schedule | None) -> Lowered:
        return workload.lower(each) if ir is None else parse(ir, schedule=each, variant=workload.variant)

    def attempt(each: Schedule | None) -> Agreement | str:
        try:
            return in_child(lambda: lower(each).binary(), standard.check, timeout)
        except (MismatchError, Crash) as error:
            return str(error)

    if isinstance(whole := attempt(schedule), Agreement):
        return whole
    # Each prefix of a schedule is a schedule. A later pass may hide a fault, which rules out bisection.
    passes = (lower(None).schedule if schedule is None else schedule).passes
    count, fault = len(passes), whole
    for k in range(len(passes)):
        if isinstance(outcome := attempt(Schedule(passes[:k])), str):
            count, fault = k, outcome
            break
    when = f"after pass {count} of {len(passes)}, {passes[count - 1].spec()}" if count else "before any pass"
    # With no pass and no edit to blame, the data is the likeliest cause.
    hint = f". {ROUNDING}" if count == 0 and ir is None else ""
    error = MismatchError(f"the kernel is wrong {when}: {fault}{hint}")
    error.culprit = passes[count - 1] if count else None
    raise error
