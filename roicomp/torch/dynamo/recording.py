"""One call of a jit function, recorded as data: its graph, and the PyTorch calls that make its operands.

Two calls with equal recordings and the same tensors do the same, whatever Python state they have read.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Number
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from roicomp.errors import TraceError
from roicomp.torch.adapter import run_in_pytorch
from roicomp.trace import tracing
from roicomp.trace.execution import Results, program_for
from roicomp.trace.functions import Compiled
from roicomp.trace.sizes import Dim

_META = torch.device("meta")
_ANY_RESULT = torch.empty(0, dtype=torch.uint8, device="cpu")
_PLAIN = (Number, str, NoneType, EllipsisType, np.generic)
_OPTIONS = (torch.dtype, torch.device, torch.layout, torch.memory_format)


@dataclass(frozen=True)
class Slot:
    """A tensor of the call: an "argument", a "hidden" one that the function reads, or a "step"'s result."""

    kind: str
    position: int


@dataclass(frozen=True)
class Constant:
    """It compares by `key`, since `==` confuses 1 with True and -0.0 with 0.0, and fails on arrays."""

    value: Any = field(compare=False)
    key: Any


def _constant(value: Any) -> Constant:
    if isinstance(value, np.ndarray):
        return Constant(value.copy("K"), (value.dtype, value.shape, value.tobytes()))
    parts = (value.start, value.stop, value.step) if type(value) is slice else (value,)
    if not all([isinstance(part, _PLAIN + _OPTIONS) for part in parts]):
        raise TraceError(f"it passes a {type(value).__name__} to PyTorch, or gets one from it")
    return Constant(value, repr(value))


def _autograd_and_autocast() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")


class _Recorder(TorchFunctionMode):
    """Notes PyTorch calls, such as `self.log_gain.exp()`, and runs them on meta tensors only."""

    def __init__(self, arguments: Sequence[Any]):
        super().__init__()
        self.slots = {id(x): Slot("argument", position) for position, x in enumerate(arguments)}
        self.hidden: list[Tensor] = []
        self.results: list[Tensor] = []
        self.steps: list[Any] = []
        self.stand_ins: dict[int, Tensor] = {}
        self.state = _autograd_and_autocast()

    def refer(self, value: Any) -> Slot | Constant:
        if id(value) not in self.slots:
            if not isinstance(value, Tensor):
                return _constant(value)
            self.slots[id(value)] = Slot("hidden", len(self.hidden))
            self.hidden.append(value)
        return self.slots[id(value)]

    def _stand_in(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.is_meta:
            return _META if isinstance(value, torch.device) else value
        if id(value) not in self.stand_ins:
            with torch.inference_mode(False):  # or it would have no version counter
                self.stand_ins[id(value)] = meta_like(value.shape, value.stride(), value.dtype)
        return self.stand_ins[id(value)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("__get__", "stride") and not isinstance(answer := func(*args, **kwargs), Tensor):
            return answer
        if any([isinstance(x, tracing.Tensor | Dim) for x in tree_leaves((args, kwargs))]):
            return func(*args, **kwargs)  # this goes to the trace
        step = func, tree_map(self.refer, (args, kwargs))
        args, kwargs = tree_map(self._stand_in, (args, kwargs))
        with _META:
            result = func(*args, **kwargs)
        if result is None or any([x._version for x in self.stand_ins.values()]):
            raise TraceError(f"it calls {name}, which changes a tensor or PyTorch's state")
        if self.state != _autograd_and_autocast():
            raise TraceError(f"it calls {name} in an autograd function, or under its own autocast")
        self.steps.append(step)
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                self.slots[id(leaf)] = Slot("step", len(self.results))
                self.results.append(leaf)
            else:
                _constant(leaf)  # raises for a result that cannot be recorded
        return result


def meta_like(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=_META)


@dataclass(frozen=True)
class Recording:
    """It holds none of the user's tensors, functions or modules, and so keeps none of them alive."""

    steps: list[Any]
    """Each a PyTorch function and its arguments."""
    program: tuple[Any, ...]
    """The graph, schedule, engine and kernel, as `program_for` takes them."""
    operands: list[Slot | Constant]
    out: Slot | Constant
    results: Results = field(compare=False)
    form: tuple[Any, ...]
    """How the results nest. See `from_form`."""

    def replay(self, arguments: Sequence[Tensor], hidden: Sequence[Tensor]) -> list[Tensor]:
        results: list[Tensor] = []
        tensors = {"argument": arguments, "hidden": hidden, "step": results}

        def look_up(x: Slot | Constant) -> Any:
            return tensors[x.kind][x.position] if isinstance(x, Slot) else x.value

        for func, call in self.steps:
            args, kwargs = tree_map_only((Slot, Constant), look_up, call)
            results += [x for x in tree_leaves(func(*args, **kwargs)) if isinstance(x, Tensor)]
        operands, out = map(look_up, self.operands), look_up(self.out)
        returned: list[Tensor] = []
        _to_form(
            self.results.restore(run_in_pytorch(program_for(*self.program), *operands, out=out)), returned
        )
        return returned


def record(
    owners: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Any]
) -> tuple[Recording, list[Tensor]]:
    """Trace a call, and also give the hidden tensors that it read.

    `owners` is a jit function, with its `self` if it is a method, or a kernel compiled by hand.
    `tensors` are the examples that stand for tensors in `args` and `kwargs`.
    """
    function, *instance = owners
    recorder, kwargs, out = _Recorder(tensors), dict(kwargs), None
    if isinstance(function, Compiled):
        out = kwargs.pop("out", None)
    elif instance:
        function = function.__get__(*instance)
    with recorder:
        prepared, values, results = function.prepare(args, kwargs)
    program = prepared.graph, prepared.schedule, prepared.interpreted, prepared.kernel
    operands = list(map(recorder.refer, values))
    if not results.tensors or Slot not in map(type, operands):
        raise TraceError("it gives no tensor")
    form = _to_form(results.restore([_ANY_RESULT] * len(results.tensors)), [])
    return Recording(recorder.steps, program, operands, recorder.refer(out), results, form), recorder.hidden


def _to_form(value: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """A result as nested tuples of constants. Its tensors go to the list."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return "tensor", len(tensors) - 1, value.dtype
    if isinstance(value, dict):
        return "dict", tuple((_to_form(key, tensors), _to_form(item, tensors)) for key, item in value.items())
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else type(value) if hasattr(value, "_make") else "tuple"
        is_plain = "_fields" in vars(type(value))
        return kind, tuple(_to_form(item, tensors) for item in value), is_plain
    return "constant", value, repr(value)


def from_form(form: tuple[Any, ...], tensors: list[Tensor]) -> Any:
    """The inverse of `_to_form`. Unlike `trace/trees.py`, it keeps to what torch.compile can trace."""
    kind, content = form[:2]
    if kind in ("tensor", "constant"):
        return tensors[content] if kind == "tensor" else content
    if kind == "dict":
        return {from_form(key, tensors): from_form(item, tensors) for key, item in content}
    items = [from_form(item, tensors) for item in content]
    if kind in ("list", "tuple"):
        return items if kind == "list" else tuple(items)
    # A subclass's constructor must not run again. PyTorch 2.9 can make a named tuple only by calling it.
    return kind(*items) if form[2] else tuple.__new__(kind, items)
