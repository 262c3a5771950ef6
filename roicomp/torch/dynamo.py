"""Calls under torch.compile. Its bytecode tracer records each whole; the next stage runs it on fake tensors.

An op depends on its arguments alone. A jit function may read anything, so its graph holds a `Recording`,
and its guard traces the function again and compares. What cannot be recorded breaks the graph.
"""

import random
from collections.abc import Callable
from importlib import import_module
from itertools import count
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource, NumpyTensorSource
from torch._dynamo.variables import NewGlobalVariable, VariableTracker
from torch.fx import Proxy
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from roicomp.errors import TraceError
from roicomp.runtime.arrays import Spec
from roicomp.torch.closures import Path, Reach, follow
from roicomp.torch.recording import Recording, meta_like, rebuild, record
from roicomp.torch.tensors import describe
from roicomp.trace.functions import Compiled, Function
from roicomp.trace.pytorch import concrete

_handles = count()
_recordings: WeakValueDictionary[int, Recording] = WeakValueDictionary()
"""Graphs cannot hold Python objects, so they hold keys to this. A recording lives as long as its guard."""
_exported: WeakKeyDictionary[Any, list[Recording]] = WeakKeyDictionary()
"""torch.export drops the guards before it runs the graph, so there the graph's ShapeEnv keeps them."""


class _Guard:
    """Whether a jit function, called now, would do what it did when torch.compile recorded it."""

    def __init__(self, owners: tuple[Any, ...], call: Any, reach: Reach):
        """`call` has fake tensors and symbolic numbers. A trace cannot read a size, so any example serves."""
        examples = {id(x): _example(x) for x in tree_leaves(call)}  # a tensor that is passed twice stays one
        self.args, self.kwargs = tree_map(lambda x: examples[id(x)], call)
        self.tensors = [examples[id(x)] for x in tree_leaves(call) if isinstance(x, Tensor)]
        self.with_grad = torch.is_grad_enabled()
        self.recording, hidden = record(owners, self.args, self.kwargs, self.tensors)
        self.paths = tuple([_path_to(tensor, reach) for tensor in hidden])

    def holds(self, *owners: Any) -> bool:
        try:
            # Guards run with torch function modes turned off, and recording needs one.
            with torch.set_grad_enabled(self.with_grad), torch._C._EnableTorchFunction():
                recording, hidden = record(owners, self.args, self.kwargs, self.tensors)
            same = [follow(owners, path) is tensor for path, tensor in zip(self.paths, hidden, strict=True)]
            return all(same) and recording == self.recording
        except Exception:  # the call that follows raises it, or compiles for the new state
            return False

    def install(self, output: Any, sources: list[Any]) -> None:
        """PyTorch never frees a guard's closure, but it deletes a compiled function's globals with it."""
        output.install_global("__roicomp_guard", self)
        holds = WeakMethod(self.holds)

        def check(*owners: Any) -> bool:
            method = holds()
            return method is not None and method(*owners)

        def add(builder: Any, guard: Any) -> None:
            names = ", ".join(source.make_guard(add).name for source in sources)
            builder.add_python_lambda_leaf_guard_to_root(
                [f"___holds({names})"],
                [f"the roicomp function of {names} traces as it did before"],
                closure_vars={**_get_closure_vars(), "___holds": check},
            )

        install_guard(GlobalStateSource().make_guard(add))


def _example(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return concrete(value)
    shape, element, layout = describe(value, "an argument")
    if None in shape:
        return Spec(shape, element, layout)
    strides: Any = value.stride()
    return meta_like(shape, [n if type(n) is int else n.node.hint for n in strides], value.dtype)


def _path_to(tensor: Tensor, reach: Reach) -> Path:
    _, path = reach.objects.get(id(tensor), (None, None))
    if path is None:
        raise TraceError("it reads a tensor that cannot be found from it; pass the tensor as an argument")
    return path


def _has_pending_change(output: Any, reach: Reach) -> bool:
    """torch.compile makes changes only when its graph has run, so a trace would see the state before them."""
    effects = output.side_effects
    for kept in effects.keepalive:
        variable = effects.id_to_variable.get(id(kept))
        if variable is None or variable.source is None or not effects.is_modified(variable):
            continue
        if isinstance(variable, NewGlobalVariable) or isinstance(kept, ModuleType):
            if reach.names & effects.store_attr_mutations.get(variable, {}).keys():
                return True
        elif id(kept) in reach.objects:
            return True
    # Dynamo turns NumPy code into graph nodes, which may write to any array that the graph takes.
    takes_arrays = any(isinstance(source, NumpyTensorSource) for source in output.input_source_to_var)
    return takes_arrays and any(isinstance(value, np.ndarray) for value, _ in reach.objects.values())


def _random_states(reach: Reach) -> list[str]:
    """Two traces of a random function can agree by chance, and its guard would then change the odds."""
    found = [value for value, _ in reach.objects.values()]
    states: list[Any] = [random.getstate(), np.random.get_state(legacy=False)]
    states += [x.getstate() for x in found if type(x) is random.Random]
    states += [x.state for x in found if issubclass(type(x), np.random.BitGenerator)]
    return list(map(repr, states))


def _guarded(tx: Any, variables: list[Any], arguments: Any) -> _Guard:
    """Record and guard a call, given torch.compile's variables for its owners, and its proxies."""
    sources = [owner.realize().source for owner in variables]
    if None in sources:
        raise TraceError("it, or its `self`, is made inside the compiled code; make it beforehand")
    owners = tuple([owner.value for owner in variables])
    reach = Reach(owners)
    if _has_pending_change(tx.output, reach):
        raise TraceError("the compiled code has changed something that it can read; pass that as an argument")
    call = tree_map_only(Proxy, lambda x: x.node.meta["example_value"], arguments)
    random_states = _random_states(reach)
    guard = _Guard(owners, call, reach)
    if not guard.holds(*owners) or random_states != _random_states(reach):
        raise TraceError("it does something else in each call")
    guard.install(tx.output, sources)
    return guard


def _set_plan(context: ComptimeContext) -> None:
    tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    owners: Any = context.get_local("owners")._i_will_not_complain_if_bc_breaks_VariableTracker()
    try:
        guard = _guarded(tx, owners.items, context.get_local("call").as_proxy())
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
    recordable = all([x is None or isinstance(x, (Tensor, int, float, str, torch.Size)) for x in leaves])
    if not (recordable and torch.compiler.is_dynamo_compiling()):
        return call_eagerly(function, (*owners, *args), kwargs)
    if not owners:
        return _call_op(function.__module__, function.__name__, args, kwargs)
    plan: Any = None
    comptime(_set_plan)
    handle, paths, form = plan
    hidden = [follow(owners, path) for path in paths]
    return rebuild(form, _replay(handle, [x for x in leaves if isinstance(x, Tensor)], hidden))


# If recording fails, the call runs eagerly. Resuming halfway would keep one call's plan for every later call.
skip_code(_record.__code__)
