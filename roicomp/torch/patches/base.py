"""What the patches share: the record of their changes, and the means of standing in for another's code."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor

from roicomp.errors import ArgumentError, ArgumentTypeError
from roicomp.runtime.arrays import FLOATS
from roicomp.torch.dispatch import is_direct
from roicomp.torch.tensors import TORCH_DTYPES
from roicomp.trace.execution import call_op
from roicomp.trace.gradients import vjp
from roicomp.trace.pytorch import eager
from roicomp.trace.tracing import Trace

FLOAT_DTYPES = frozenset(TORCH_DTYPES[name] for name in FLOATS)

REFUSALS = (ArgumentError, ArgumentTypeError)
"""After one of these, a replacement calls the original. That takes more, or raises its own error."""


class Changes(ExitStack):
    """Makes replacements, and undoes them when it closes. `names` lists what users would call them."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute of a module or a class. If another library sets it later, undoing leaves that."""
        before = vars(owner).get(name)

        def undo() -> None:
            if vars(owner).get(name) is value:
                delattr(owner, name) if before is None else setattr(owner, name, before)

        self.callback(undo)
        setattr(owner, name, value)

    def override(self, op: str, key: str, kernel: Callable[..., Any]) -> None:
        """Replace a kernel in PyTorch's dispatcher by `kernel(original, keyset, *arguments)`."""
        namespace, _, name = op.partition("::")
        original = torch.library.get_kernel(op, key).call_boxed
        library = torch.library.Library(namespace, "IMPL")
        self.callback(library._destroy)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(name, partial(eager(kernel), original), key, with_keyset=True, allow_override=True)


def disguised(function: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Give it the original's name, for torch.fx and pickle, and make TorchScript compile the original."""
    update_wrapper(function, original, updated=())
    vars(function)["__prepare_scriptable__"] = lambda: original
    return function


def is_original(function: Any) -> bool:
    """False for a function that the program has put in a library's place, which a patch must not pass by."""
    library = str(getattr(function, "__module__", "")).partition(".")[0]
    return library in ("torchvision", "transformers") and not hasattr(function, "__wrapped__")


def are_tensors(values: Sequence[Any]) -> bool:
    """False for a subclass, whose `__torch_function__` must see the library's own calls."""
    return all([type(x) in (Tensor, torch.nn.Parameter) for x in values])


def are_plain(*tensors: Any) -> bool:
    """Whether these are CPU tensors that no tracer, compiler or transform is watching."""
    if torch.compiler.is_compiling() or not (are_tensors(tensors) and all([x.is_cpu for x in tensors])):
        return False
    return is_direct(tensors)


def is_within(coordinates: Tensor, limit: float) -> bool:
    """Whether no coordinate is NaN, or further than `limit` from 0."""
    return not coordinates.numel() or all(
        [abs(end.item()) <= limit for end in coordinates.detach().aminmax()]
    )


def is_being_saved() -> bool:
    """Whether a graph is recorded that may outlive the patch, and so must not need roicomp."""
    # Not `is_exporting()`: up to PyTorch 2.11, torch.compile takes that to be true.
    return torch.jit.is_tracing() or torch.compiler._is_exporting_flag


def _record_gradients(_: Trace, operands: dict[str, Any], op: Any, wanted: Any, *options: Any) -> Any:
    cotangent, *arrays = operands.values()
    return vjp(lambda *arrays: op(*arrays, *options), *arrays, argnums=wanted)[1](cotangent)


def gradients(
    op: Callable[..., Any], tensors: Sequence[Tensor], options: Any, grad: Tensor, needed: Sequence[bool]
) -> list[Tensor | None]:
    """The needed gradients of `op(*tensors, *options)`, from a kernel that does not compute its result."""
    wanted = tuple([k for k, is_needed in enumerate(needed) if is_needed])
    operands = {f"operand{k}": x.detach() if x.requires_grad else x for k, x in enumerate((grad, *tensors))}
    found = call_op(_record_gradients, operands, (op, wanted, *options)) if wanted else ()
    by_position = dict(zip(wanted, found if isinstance(found, tuple) else [found]))
    return [by_position.get(k) for k in range(len(tensors))]
