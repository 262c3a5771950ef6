"""Calls under torch.compile. Its bytecode tracer records each whole; the next stage runs it on fake tensors.

A jit function may also read tensors and numbers that are not among its arguments. `record_call` finds those
and passes them too, so that they get gradients and guards, and are not frozen into the compiled code.
"""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from roicomp.errors import TraceError
from roicomp.frontend.functions import Compiled, Function
from roicomp.frontend.pytorch import concrete
from roicomp.torch.closures import LEAVES, Path, follow, paths_from

_thread = threading.local()
_held: list[Any] = []
"""Graphs cannot hold Python objects, so they hold positions in this list."""


@torch.compiler.assume_constant_result
def _hold(value: Any) -> int:
    if not any(value is other for other in _held):
        _held.append(value)
    return next(position for position, other in enumerate(_held) if other is value)


@torch.compiler.assume_constant_result
def _hidden_paths(*handles: int) -> tuple[Path, ...]:
    """From the list of these held objects, to each tensor and number that their code may read."""
    return paths_from([_held[handle] for handle in handles])


class _Substitute(TorchFunctionMode):
    """Gives PyTorch's functions the graph's tensor wherever the Python code passes a real one."""

    def __init__(self, stand_ins: dict[int, Tensor]):
        super().__init__()
        self.stand_ins = stand_ins

    def _swap(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.stand_ins and not is_fake(tensor):
            raise TraceError(
                "torch.compile cannot find where this jit function gets one of its tensors from; "
                "pass the tensor as an argument"
            )
        return self.stand_ins.get(id(tensor), tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self._swap, (args, kwargs or {}))
        return func(*args, **kwargs)


def _form(value: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """A result as nested tuples of constants. Its tensors go to the list."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return "tensor", len(tensors) - 1
    if isinstance(value, dict):
        return "dict", tuple((key, _form(item, tensors)) for key, item in value.items())
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else type(value) if hasattr(value, "_make") else "tuple"
        return kind, tuple(_form(item, tensors) for item in value)
    return "constant", value


def _rebuild(form: tuple[Any, ...], tensors: list[Tensor]) -> Any:
    kind, content = form
    if kind in ("tensor", "constant"):
        return tensors[content] if kind == "tensor" else content
    if kind == "dict":
        return {key: _rebuild(item, tensors) for key, item in content}
    items = [_rebuild(item, tensors) for item in content]
    return items if kind == "list" else tuple(items) if kind == "tuple" else tuple.__new__(kind, items)


@torch.compiler.allow_in_graph
def _call(handles: list[int], hidden: list[Any], args: Any, kwargs: Any) -> list[Tensor]:
    """A graph's node can only give tensors, so `_last_form` tells how they nest."""
    function, *owners = [_held[handle] for handle in handles]
    mode: Any = nullcontext()  # with real tensors, a backend is running the graph as it is
    if owners and any(is_fake(x) for x in tree_leaves((hidden, args, kwargs))):
        real = [follow(owners, path) for path in _hidden_paths(*handles[1:])]
        mode = _Substitute({id(x): concrete(y) for x, y in zip(real, hidden)})
    with mode:
        result = function(*owners, *args, **kwargs)
    tensors: list[Tensor] = []
    _thread.form = _form(result, tensors)
    return tensors


@torch.compiler.assume_constant_result
def _last_form() -> tuple[Any, ...]:
    return _thread.form


@torch.compiler.disable(reason="roicomp records calls on tensors and numbers, other than rc.vjp")
def call_eagerly(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def record_call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_method = len(args) > 0 and isinstance(args[0], (Function, Compiled))
    return _record(function, args[:1], args[1:], kwargs) if is_method else _record(function, (), args, kwargs)


def record_method(function: Function, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _record(Function.__call__, (function, instance), args, kwargs)


def _record(function: Any, owners: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """torch.compile reads this function's bytecode, so it keeps to what that understands."""
    leaves = tree_leaves((args, kwargs))
    recordable = all([x is None or isinstance(x, (*LEAVES, torch.Size)) for x in leaves])
    if not (recordable and torch.compiler.is_dynamo_compiling()):
        return call_eagerly(function, (*owners, *args), kwargs)
    # Adding 0 gives a plain constant. torch.compile fails when it tries to guard on `_hold`'s own result.
    handles = [_hold(value) + 0 for value in (function, *owners)]
    hidden = [follow(owners, path) for path in _hidden_paths(*handles[1:])]
    tensors = _call(handles, hidden, args, kwargs)
    return _rebuild(_last_form(), tensors)


# If recording fails, the call runs eagerly. Resuming halfway would keep one call's form for every later call.
skip_code(_record.__code__)
