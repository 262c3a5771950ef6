"""Launches for calls whose arguments are not quite those of the kernel."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from roicomp.runtime.adapters import adapter_of
from roicomp.runtime.arrays import HOST
from roicomp.runtime.launch import Launch, copied

if TYPE_CHECKING:
    from roicomp.runtime.kernel import Kernel

Test = Callable[[np.ndarray], bool]


def bind_converting(
    kernel: "Kernel", examples: Sequence[Any], converted: Sequence[int], extra: Sequence[Any]
) -> Launch:
    """`kernel.bind`, but the `converted` arguments are copied to the kernel's types. `extra` ones follow."""
    wanted = {k: spec.dtype for k in converted if (spec := kernel.inputs[k])}
    converters = {k: _converter(examples[k], dtype) for k, dtype in wanted.items()}
    launch = kernel.bind(
        [*(converters[k](x) if k in converters else x for k, x in enumerate(examples)), *extra]
    )
    launch.converters |= converters
    launch.constants = extra
    return launch


def passing(tests: Mapping[int, Test], examples: Sequence[Any]) -> Callable[[Sequence[Any]], bool]:
    """A function of a call's values, from any library: whether those at these positions pass their tests."""
    widen = {k: _converter(examples[k], "float64") for k in tests}
    return lambda values: all([test(np.asarray(widen[k](values[k]))) for k, test in tests.items()])


def _converter(example: Any, dtype: str) -> Callable[[Any], Any]:
    adapter = adapter_of(example)
    allocate = adapter.allocator(example.shape, dtype, "contiguous", HOST)
    # A huge coordinate becomes infinite, as it would in the kernel.
    return partial(np.errstate(all="ignore")(copied), adapter, allocate)
