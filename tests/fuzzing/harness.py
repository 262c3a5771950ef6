"""Compiles a random program in a random way, and holds its results against the interpreter's."""

from contextlib import contextmanager

import numpy as np
from xdsl.dialects.builtin import i32
from xdsl.rewriter import Rewriter

import roicomp as rc
from roicomp.backend.targets import TARGETS, find_target
from roicomp.ir.dsl import arithmetic_type
from roicomp.reference import evaluate
from roicomp.runtime import launch, threads
from roicomp.runtime.arrays import LAYOUTS
from roicomp_dialects.declarations.sampling_ops import POOL
from roicomp_dialects.declarations.size_classes import VARIANTS
from roicomp_dialects.roi.box_ops import op_class
from roicomp_dialects.roi.spatial_ops import SpatialOp
from roicomp_dialects.roi.types import tensor_type
from roicomp_dialects.syntax import SEGMENTS, element_of, shape_of
from tests.fuzzing.guards import Guards
from tests.fuzzing.inputs import arguments, random_shape
from tests.fuzzing.programs import pick
from tests.fuzzing.schedules import random_schedule

HOST_TARGETS = [name for name in TARGETS if find_target(name).runs_here]
PRECISIONS = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 1e-5, "float64": 1e-12}
"""Coarsest first."""
CROWD = 500
"""Boxes. With a few dozen bins each, a gradient takes a census of them."""


def use_saved_values(module):
    """Run a forward op before each gradient that can take what it saves."""
    for op in [op for op in module.walk() if isinstance(op, op_class(POOL) | SpatialOp) and op.cotangent]:
        if op.option("softmax") is False:
            continue
        parts = op.operand_groups() | {k: v for k, v in op.attributes.items() if k != SEGMENTS}
        if isinstance(op, op_class(POOL)):
            saved, parts["argmax"] = tensor_type(i32, op.pooled_shape()), True
        else:
            saved = tensor_type(arithmetic_type(element_of(op.input)), op.saved_shape())
        result = tensor_type(element_of(op.cotangent), shape_of(op.cotangent))
        forward = op.make([result, saved], **parts | {"cotangent": None, "wrt": None})
        Rewriter.replace_op(op, [forward, op.make(op.result_types, **parts | {"saved": forward.results[1]})])


class Trial:
    layouts = (*LAYOUTS[:2], *LAYOUTS)

    def __init__(self, rng, program, monkeypatch):
        self.rng, self.program, self.monkeypatch = rng, program, monkeypatch
        self.guards, self.notes = Guards(rng), [program.source]
        self.guards.install(monkeypatch)
        monkeypatch.setattr(launch, "SHARED_ELEMENTS", 1)
        named = [name for name in PRECISIONS if name == program.dtype or f"'{name}'" in program.source]
        self.precision = PRECISIONS[named[0] if named else "float32"]

    def arguments(self, shape, count, **options):
        return arguments(self.rng, self.program, shape, count, **options)

    @contextmanager
    def explained(self, *more):
        try:
            yield
        except Exception as error:
            error.add_note("\n".join(map(str, [*self.notes, *more])))
            raise

    def compile(self, static=0.0, scheduled=False):
        """`static` is the probability that every size is fixed in the kernel."""
        rng, program = self.rng, self.program
        values = self.arguments(program.shape, program.boxes, wild=False)
        # Arrays, not Specs, so that tracing can see which sizes broadcast.
        self.layout = pick(rng, *self.layouts)
        values[0] = self.guards.copy(values[0], self.layout)
        self.is_static = rng.random() < static
        if self.is_static:
            values[:-1] = [
                rc.Spec(v.shape, v.dtype, self.layout if v.ndim == 4 else "contiguous") for v in values[:-1]
            ]
        options = {"variant": pick(rng, *VARIANTS), "target": pick(rng, "cpu", "cpu", *HOST_TARGETS)}
        self.notes += [options, [v if isinstance(v, rc.Spec) else np.shape(v) for v in values], self.layout]
        with self.explained():
            self.module = program.function().lower(*values, schedule=rc.Schedule()).source
            if "vjp" in program.source and rng.random() < 0.5:
                self.notes.append("with saved values")
                use_saved_values(self.module)
            schedule = random_schedule(rng, self.module, **options) if scheduled else None
            self.notes.append(repr(schedule))
            self.kernel = rc.Lowered(self.module, schedule, **options).compile()

    def check_traced_shape(self):
        self.check(self.program.shape, self.program.boxes, valid=True)

    def check_random_shape(self, valid):
        count = pick(self.rng, 0, 1, 1, 2, 2, 3, 3, 5, 11)
        self.check(random_shape(self.rng, self.program.shape[1]), count, valid)

    def check(self, shape, count, valid):
        """Unless the sizes are known to be `valid`, either side may refuse them."""
        values = self.arguments(shape, count, wild=self.rng.random() < 0.6)
        with self.explained(f"x {shape}, scale {values[-1]}, corners", values[1].tolist()):
            try:
                actual, expected = (
                    self.run(values, pick(self.rng, 1, 1, 1, 3)),
                    evaluate(self.module, *values),
                )
            except rc.ArgumentError:
                if valid:
                    raise
                return
            for position, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
                assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
                self.compare(found, wanted, values, position)

    def check_vast_boxes(self):
        """Too large or too many for the interpreter. Threads, strides and garbage must change no bit."""
        shape = random_shape(self.rng, self.program.shape[1])
        count, reach = pick(self.rng, (1, 2**22), (4, 2**22), (19, 2**22), (CROWD, 100))
        values = self.arguments(shape, count, wild=True, reach=reach)
        with self.explained(f"x {shape}, scale {values[-1]}, corners", values[1].tolist()):
            first, second = ([y.tobytes() for y in self.run(values, count)] for count in (1, 4))
            assert first == second

    def run(self, values, thread_count):
        self.monkeypatch.setattr(threads, "_count", thread_count)
        self.guards.recycle()
        placed = [
            v if spec is None else self.guards.copy(v, spec.layout)
            for v, spec in zip(values, self.kernel.inputs)
        ]
        results = self.kernel(*placed)
        self.guards.recycle()
        assert all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in zip(placed, values))
        return results if isinstance(results, tuple) else (results,)

    def compare(self, found, wanted, values, position):
        found, wanted = found.astype(float), wanted.astype(float)
        finite = np.isfinite(wanted)
        tolerance = 4 * self.precision * np.abs(wanted).max(initial=1, where=finite)
        if "vjp" in self.program.source:
            # Gradients are long sums. A box's or a temperature's terms are as large as x, and mostly cancel.
            # So do those of a grid on a uint8 map, whose pixels are large and all of one sign.
            cancels = wanted.ndim <= 2 or values[0].dtype == np.uint8
            tolerance *= 10 * np.abs(values[0].astype(float)).max(initial=2.5) if cancels else 5
        with np.errstate(invalid="ignore"):
            if ((np.abs(found - wanted) <= tolerance) | ~(finite | np.isfinite(found))).all():
                return
        tolerance += 4 * self.sensitivity(wanted, values, position)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance)

    def sensitivity(self, wanted, values, position):
        """How far rounding alone moves the interpreter's result: sums cancel, and maxima change winners."""
        x, moves = values[0], [0.0]
        for _ in range(12):
            nudged = (x * (1 + self.precision * self.rng.uniform(-1, 1, x.shape))).astype(x.dtype)
            with np.errstate(invalid="ignore"):
                move = np.abs(evaluate(self.module, nudged, *values[1:])[position].astype(float) - wanted)
            moves.append(move.max(initial=0, where=np.isfinite(move)) if x.dtype != np.uint8 else 0)
        return max(moves)
