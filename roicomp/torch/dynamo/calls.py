"""What our public functions do in place of running, while torch.compile reads their caller."""

from collections.abc import Callable
from importlib import import_module
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.variables import VariableTracker
from torch.utils._pytree import tree_leaves

from roicomp.torch.dynamo.closures import follow
from roicomp.torch.dynamo.guards import record_and_guard
from roicomp.torch.dynamo.recording import Recording, from_form
from roicomp.trace.functions import Compiled, Function

_RECORDABLE = (Tensor, int, float, str, torch.Size, torch.dtype)
_handles = count()
_recordings: WeakValueDictionary[int, Recording] = WeakValueDictionary()
"""Graphs cannot hold Python objects, so they hold keys to this. A recording lives as long as its guard."""
_exported: WeakKeyDictionary[Any, list[Recording]] = WeakKeyDictionary()
"""torch.export drops the guards before it runs the graph, so there the graph's ShapeEnv keeps them."""


def _set_plan(context: ComptimeContext) -> None:
    """Runs as plain Python in the middle of tracing `_record`, and sets its variable `plan`."""
    tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    owners: Any = context.get_local("owners")._i_will_not_complain_if_bc_breaks_VariableTracker()
    try:
        guard = record_and_guard(tx, owners.items, context.get_local("call").as_proxy())
    except Exception as error:  # if the function itself is at fault, the eager call raises it
        return context.graph_break(f"roicomp cannot record this jit function: {error}")
    _recordings[handle := next(_handles)] = guard.recording
    if tx.export:
        _exported.setdefault(tx.output.shape_env, []).append(guard.recording)
    tx.symbolic_locals["plan"] = VariableTracker.build(tx, (handle, guard.paths, guard.recording.form))


@torch.compiler.allow_in_graph
def _replay(handle: int, arguments: list[Tensor], hidden: list[Tensor]) -> list[Tensor]:
    return _recordings[handle].replay(arguments, hidden)


@torch.compiler.allow_in_graph
def _call_op(module: str, name: str, args: Any, kwargs: Any) -> Any:
    return getattr(import_module(module), name)(*args, **kwargs)


@torch.compiler.disable(reason="roicomp records calls on tensors and numbers, other than rc.vjp")
def call_eagerly(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def record_call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_method = len(args) > 0 and isinstance(args[0], (Function, Compiled))
    return _record(function, args[:1], args[1:], kwargs) if is_method else _record(function, (), args, kwargs)


def record_method(function: Function, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _record(_call_method, (function, instance), args, kwargs)


def _call_method(function: Function, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function.__get__(instance)(*args, **kwargs)


def _record(function: Any, owners: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """torch.compile reads this function's bytecode, so it keeps to what that understands."""
    call = (args, kwargs)
    leaves = tree_leaves(call)
    recordable = all([x is None or isinstance(x, _RECORDABLE) for x in leaves])
    if not (recordable and torch.compiler.is_dynamo_compiling()):
        return call_eagerly(function, (*owners, *args), kwargs)
    if not owners:
        return _call_op(function.__module__, function.__name__, args, kwargs)
    plan: Any = None
    comptime(_set_plan)
    handle, paths, form = plan
    hidden = [follow(owners, path) for path in paths]
    return from_form(form, _replay(handle, [x for x in leaves if isinstance(x, Tensor)], hidden))


# If recording fails, the call runs eagerly. Resuming halfway would keep one call's plan for every later call.
skip_code(_record.__code__)
