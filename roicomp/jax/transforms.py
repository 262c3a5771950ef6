"""Running a program so that jax.jit, jax.grad and jax.vmap see it.

On arrays that hold data, its kernel runs at once. On tracers it becomes a callback that XLA makes with its
own buffers, so that nothing is copied. Its gradient is a program too.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from roicomp.errors import ArgumentTypeError
from roicomp.graph.variants import shape_reader
from roicomp.graph.vjp import can_save
from roicomp.jax.floats import usual_arithmetic
from roicomp.runtime import memory
from roicomp.runtime.arrays import FLOATS, as_array, numpy_dtype
from roicomp.runtime.launch import Launch
from roicomp.runtime.launch_cache import cached
from roicomp.trace.execution import Program
from roicomp.trace.gradients import SplitProgram, split_program

Packing = tuple[tuple[tuple[int, ...], np.dtype[Any]] | None, ...]
"""For each operand, None if it is JAX's own. A float or a NumPy array travels as bytes, since JAX would round
it to 32 bits, and this has its shape and type."""


def to_numpy(x: Any, name: str) -> np.ndarray:
    """A view of a JAX array, or of whatever else stands beside one."""
    if isinstance(x, Tracer):
        raise ArgumentTypeError(f"{name} must hold data, got a JAX tracer; call an op or an rc.jit function")
    if isinstance(x, jax.Array):
        if (platform := next(iter(x.devices())).platform) != "cpu":
            raise ArgumentTypeError(f"{name} must be on the CPU, got a JAX array on {platform}; move it")
        x = np.asarray(x)
    return as_array(x, name)


def run(program: Program, values: Sequence[Any]) -> Sequence[jax.Array]:
    if not any([isinstance(x, Tracer) for x in values]):
        return _run_now(program, values)
    named = zip(program.graph.arguments, values)
    arrays = [x if isinstance(x, jax.Array) else as_array(x, name) for (name, _), x in named]
    packing = tuple(None if isinstance(x, jax.Array) else (x.shape, x.dtype) for x in arrays)
    operands = [np.frombuffer(x.tobytes(), np.uint8) if packed else x for x, packed in zip(arrays, packing)]
    return _call(program, packing, *operands)


def _run_now(program: Program, values: Sequence[Any]) -> list[jax.Array]:
    arrays = [to_numpy(x, name) if key else x for (name, key), x in zip(program.graph.arguments, values)]
    chosen = [x.devices() for x in values if isinstance(x, jax.Array) and x.committed]
    device = next(iter(chosen[0])) if chosen and len(chosen[0]) == 1 else None
    # JAX takes over an aligned array, as every large result is, and keeps it alive.
    return [jax.device_put(y, device, may_alias=True) for y in cached(program.bind, arrays)(*arrays)]


def _unpacked(program: Program, packing: Packing, operands: Sequence[Any]) -> list[Any]:
    values = [np.asarray(x).view(p[1]).reshape(p[0]) if p else x for x, p in zip(operands, packing)]
    return [x if key else float(x) for x, (_, key) in zip(values, program.graph.arguments)]


def _shapes(packing: Packing, operands: Sequence[Any]) -> list[tuple[int, ...]]:
    return [packed[0] if packed else x.shape for x, packed in zip(operands, packing)]


@partial(jax.jit, static_argnums=(0, 1))
def _stage(program: Program, packing: Packing, *operands: Any) -> list[jax.Array]:
    def arrays(buffers: Sequence[Any]) -> list[Any]:
        views = [x.view(np.uint8) if x.dtype == bool else x for x in map(np.asarray, buffers)]
        return _unpacked(program, packing, views)

    # Compiling now raises our own errors. Inside the callback they would become XLA's.
    runner = program.bind(arrays([np.empty(x.shape, x.dtype) for x in operands]))
    shape_of = shape_reader(program.graph, _shapes(packing, operands))
    dtypes = [jax.dtypes.canonicalize_dtype(numpy_dtype(key[1])) for key in program.outputs]
    in_place = all(key[1:] == (dtype.name, "contiguous") for key, dtype in zip(program.outputs, dtypes))

    @usual_arithmetic()
    def callback(_: Any, outputs: Sequence[Any], *buffers: Any) -> None:
        results = list(map(np.asarray, outputs))
        for y in results:
            memory.advise_huge_pages(y.ctypes.data, y.nbytes)
        if in_place and isinstance(runner, Launch) and not runner.converters:
            runner.run(arrays(buffers), results)
        else:
            for y, found in zip(results, runner(*arrays(buffers))):
                y[...] = found

    types = [jax.ShapeDtypeStruct(shape_of(key), dtype) for key, dtype in zip(program.outputs, dtypes)]
    return buffer_callback(callback, types, vmap_method="sequential")(*operands)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _call(program: Program, packing: Packing, *operands: Any) -> list[jax.Array]:
    if any([isinstance(x, Tracer) for x in operands]):
        return _stage(program, packing, *operands)
    return _run_now(program, _unpacked(program, packing, operands))


jax.tree_util.register_static(SplitProgram)  # so that it can be among the residuals


def _forward(program: Program, packing: Packing, *primals: Any) -> tuple[list[jax.Array], Any]:
    """Only the operands that JAX differentiates get gradients, since the others may have none."""
    operands, inputs = [x.value for x in primals], tuple(~k for k, x in enumerate(primals) if x.perturbed)
    split = split_program(program, inputs, can_save(_shapes(packing, operands)))
    results = _call(split.forward, packing, *operands)
    kept = [np.empty((*x.shape, 0), np.uint8) if k in split.unread else x for k, x in enumerate(operands)]
    return results[: len(program.outputs)], (split, kept, jax.lax.stop_gradient(split.residuals_in(results)))


def _backward(program: Program, packing: Packing, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    split, operands, residuals = saved
    results = zip(program.graph.outputs, program.outputs, cotangents)
    given = [(id, g) for id, key, g in results if key[1] in FLOATS and not isinstance(g, SymbolicZero)]
    if not (given and split.inputs):
        return (None,) * len(operands)
    backward = split.backward(tuple((id, g.dtype.name, "contiguous") for id, g in given))
    extra = [*(g for _, g in given), *residuals]
    gradients = iter(_call(backward, packing + (None,) * len(extra), *operands, *extra))
    return tuple(next(gradients) if ~k in split.inputs else None for k in range(len(operands)))


_call.defvjp(_forward, _backward, symbolic_zeros=True)
