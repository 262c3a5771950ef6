"""Recognising PyTorch's values without importing it. If the caller has not imported torch, it has none."""

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

Entry = TypeVar("Entry", bound=Callable[..., Any])

load_dynamo: Callable[[], Any] = NotImplemented
"""Gives the module that records calls under torch.compile. `plugins.py` sets it."""


def is_torch_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_symbolic(value: Any) -> bool:
    """Whether the value is a number that torch.compile or torch.export is tracing."""
    torch = sys.modules.get("torch")
    return isinstance(value, (getattr(torch, "SymInt", ()), getattr(torch, "SymFloat", ())))


def keep_symbolic(table: Any) -> Any:
    """Rows that hold symbolic sizes become a tensor, which keeps them symbolic. Other values pass through."""
    rows = table if isinstance(table, list | tuple) else ()
    if any([is_symbolic(size) for row in rows if isinstance(row, list | tuple) for size in row]):
        torch = sys.modules["torch"]  # `torch.tensor` would fix each size at its present value
        number = partial(torch.scalar_tensor, dtype=torch.int64, device="cpu")
        return torch.stack([torch.stack(list(map(number, row))) for row in rows])
    return table


def concrete(value: Any) -> Any:
    """A plain number for a symbolic one, which makes PyTorch guard on it. Other values pass through."""
    if not is_symbolic(value):
        return value
    return float(value) if value.node.is_float() else int(value)


def dynamo_is_tracing() -> bool:
    """Whether torch.compile is reading the caller's bytecode, rather than Python running it."""
    torch = sys.modules.get("torch")
    try:
        return torch is not None and torch.compiler.is_dynamo_compiling()
    except AttributeError:  # PyTorch before 2.3, or one that another thread is still importing
        return False


def is_exporting_onnx() -> bool:
    """Whether any thread is inside torch.onnx.export."""
    onnx = sys.modules.get("torch.onnx")
    return onnx is not None and onnx.is_in_onnx_export()


def opaque(function: Entry) -> Entry:
    """Mark a public function, so that torch.compile does not read our bytecode.

    torch.compile then records each call as one op. Where it cannot, it breaks its graph and calls eagerly.
    """
    return _hidden(function, recordable=True)


def _hidden(function: Entry, recordable: bool) -> Entry:
    @wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        if dynamo_is_tracing():
            dynamo = load_dynamo()
            return (dynamo.record_call if recordable else dynamo.call_eagerly)(function, args, kwargs)
        return function(*args, **kwargs)

    return entry  # type: ignore[return-value]


def eager(function: Entry) -> Entry:
    """Keep torch.compile out of a function that it cannot record, or that PyTorch calls back."""
    return _hidden(function, recordable=False)
