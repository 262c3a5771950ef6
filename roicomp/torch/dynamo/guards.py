"""Deciding whether a call of a jit function can be recorded, and whether its recording still holds."""

import random
from types import ModuleType
from typing import Any
from weakref import WeakMethod

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource, NumpyTensorSource
from torch._dynamo.variables import NewGlobalVariable
from torch.fx import Proxy
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from roicomp.errors import TraceError
from roicomp.runtime.arrays import Spec
from roicomp.torch.dynamo.closures import Path, Reach, follow
from roicomp.torch.dynamo.recording import meta_like, record
from roicomp.torch.tensors import describe
from roicomp.trace.pytorch import concrete


class Guard:
    """Whether a jit function, called now, would do what it did when torch.compile recorded it."""

    def __init__(self, owners: tuple[Any, ...], call: Any, reach: Reach):
        """`call` has fake tensors and symbolic numbers. The guard keeps plain examples in their place."""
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
        """PyTorch never frees a guard's closure, so the compiled function's globals own this object."""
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
    """Two traces of a random function can agree by chance, so look at the generators themselves."""
    found = [value for value, _ in reach.objects.values()]
    states: list[Any] = [random.getstate(), np.random.get_state(legacy=False)]
    states += [x.getstate() for x in found if type(x) is random.Random]
    states += [x.state for x in found if issubclass(type(x), np.random.BitGenerator)]
    return list(map(repr, states))


def record_and_guard(tx: Any, variables: list[Any], arguments: Any) -> Guard:
    """`variables` are torch.compile's for the function and any `self`. `arguments` hold its proxies."""
    sources = [owner.realize().source for owner in variables]
    if None in sources:
        raise TraceError("it, or its `self`, is made inside the compiled code; make it beforehand")
    owners = tuple([owner.value for owner in variables])
    reach = Reach(owners)
    if _has_pending_change(tx.output, reach):
        raise TraceError("the compiled code has changed something that it can read; pass that as an argument")
    call = tree_map_only(Proxy, lambda x: x.node.meta["example_value"], arguments)
    random_states = _random_states(reach)
    guard = Guard(owners, call, reach)
    if not guard.holds(*owners) or random_states != _random_states(reach):
        raise TraceError("it does something else in each call")
    guard.install(tx.output, sources)
    return guard
