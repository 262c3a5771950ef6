"""JAX's adapter, for its arrays on the CPU and for its tracers."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from roicomp.errors import ArgumentTypeError
from roicomp.jax.transforms import run, to_numpy
from roicomp.runtime.adapters import Adapter, Runner
from roicomp.runtime.arrays import DTYPES, HOST, ArrayInfo, dense_strides, stored_as
from roicomp.trace.execution import Program


class JaxAdapter(Adapter):
    """Kernels see these arrays as NumPy views, so the launcher needs little from here."""

    name = "JAX"

    def accept(self, value: jax.Array, name: str) -> jax.Array:
        if stored_as(value.dtype.name) not in DTYPES:
            raise ArgumentTypeError(f"{name} must hold one of {', '.join(DTYPES)}; got {value.dtype}")
        return value

    def signature(self, x: jax.Array) -> Hashable:
        return x.shape, x.dtype

    def describe(self, x: jax.Array, name: str) -> tuple[tuple[Any, ...], str, str]:
        return x.shape, stored_as(x.dtype.name), "contiguous"

    def info(self, x: jax.Array, name: str) -> ArrayInfo:
        return ArrayInfo(x.shape, dense_strides(x.shape, "contiguous"), x.dtype.name, HOST)

    def dispatch(self, program: Program, examples: Sequence[Any]) -> Runner:
        def runner(*values: Any, out: Any = None) -> Sequence[jax.Array]:
            if out is not None:
                raise ArgumentTypeError("out= does not work with JAX arrays, which cannot change")
            return run(program, values)

        return runner

    def untracked(self, x: jax.Array) -> np.ndarray:
        return to_numpy(x, "an argument of a kernel from rc.parse")

    def to_numpy(self, x: jax.Array, name: str) -> np.ndarray:
        return to_numpy(x, name)

    def state(self, x: jax.Array, thorough: bool) -> tuple[Any, np.ndarray | None]:
        return None, None  # it cannot change

    def as_bool(self, x: jax.Array) -> jax.Array:
        return x != 0

    def join_images(self, images: dict[int, Any]) -> tuple[jax.Array, np.ndarray]:
        tables = list(images.values())
        if len({table.dtype for table in tables}) > 1:  # JAX's own promotion could round to 16 bits
            tables = [jnp.asarray(table, float) for table in tables]
        return jnp.concatenate(tables), np.array(list(images)).repeat([*map(len, tables)])


JAX = JaxAdapter()
