"""Launches for calls whose arguments are not quite those of the kernel."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from roicomp.runtime.adapters import adapter_of
from roicomp.runtime.arrays import HOST
from roicomp.runtime.launch import Launch

if TYPE_CHECKING:
    from roicomp.runtime.kernel import Kernel


def bind_converting(
    kernel: "Kernel", examples: Sequence[Any], converted: Sequence[int], extra: Sequence[Any]
) -> Launch:
    """`kernel.bind`, but the `converted` arguments are copied to the kernel's types. `extra` ones follow."""
    converters = {k: _converter(examples[k], kernel.inputs[k]) for k in converted}
    launch = kernel.bind(
        [*(converters[k](x) if k in converters else x for k, x in enumerate(examples)), *extra]
    )
    launch.converters |= converters
    launch.constants = extra
    return launch


def _converter(example: Any, spec: Any) -> Callable[[Any], Any]:
    adapter = adapter_of(example)
    allocate = adapter.allocator(example.shape, spec.dtype, spec.layout, HOST)

    @np.errstate(all="ignore")  # a huge coordinate becomes infinite, as it would in the kernel
    def convert(x: Any) -> Any:
        adapter.copy(x, copy := allocate())
        return copy

    return convert
