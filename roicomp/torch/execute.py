"""What a program does once autograd and PyTorch's transforms have seen it: on real tensors, or on fakes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from roicomp.graph.graph import FOLD, Graph
from roicomp.graph.variants import shape_reader
from roicomp.runtime.arrays import Spec
from roicomp.runtime.checks import check_arguments
from roicomp.runtime.launch_cache import recall, remember
from roicomp.torch.tensors import TORCH_DTYPES, to_numpy, to_tensor
from roicomp.trace.execution import Program, shapes_of

Values = Sequence[Any]
"""A program's arguments, in order: tensors and Python floats."""

SYMBOLIC_FOLD = FOLD | {
    "min": torch.sym_min,
    "max": torch.sym_max,
    "div": lambda a, b: torch.sym_max(a, 0) // b - torch.sym_max(-a, 0) // b,
}
_FORMATS = {"channels_last": torch.channels_last}


@lru_cache(maxsize=1024)
def _inputs(graph: Graph) -> tuple[list[str], list[Spec | None]]:
    names, keys = zip(*graph.arguments)
    return [*names], [key and Spec([n if type(n) is int else None for n in key[0]], *key[1:]) for key in keys]


def _check(program: Program, values: Values) -> str:
    """Gives the call's device. An exported program can meet other tensors than it was traced with."""
    return check_arguments(*_inputs(program.graph), values)[1]


def execute(program: Program, values: Values) -> Sequence[Tensor]:
    if not program.interpreted:
        # These tensors are known to be ordinary, which is most of the cost of their signatures.
        key = (
            program,
            *[(x.shape, x.stride(), x.dtype, x.get_device()) for x in values if type(x) is not float],
        )
        if (launch := recall(key)) is None:
            _check(program, values)
            launch = remember(key, program.bind(values))
        return launch(*values)
    results = empty_results(program, values)
    arrays = program.interpret(*[x if type(x) is float else to_numpy(x) for x in values])
    return [y.copy_(to_tensor(array, "result")) for y, array in zip(results, arrays)]


def empty_results(program: Program, values: Values) -> list[Tensor]:
    """Results of the right types, for tensors that may have no data, and symbolic sizes."""
    device, shape_of = _check(program, values), shape_reader(program.graph, shapes_of(values), SYMBOLIC_FOLD)
    return [
        torch.empty(
            shape_of(key), dtype=TORCH_DTYPES[key[1]], device=device, memory_format=_FORMATS.get(key[2])
        )
        for key in program.outputs
    ]
