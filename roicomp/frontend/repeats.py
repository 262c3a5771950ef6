"""Recognising a call whose trace must equal an earlier one's, so that tracing can be skipped."""

import dis
from collections.abc import Hashable, Sequence
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from roicomp.frontend.tracing import is_ready

_PURE_BUILTINS = frozenset({"abs", "enumerate", "len", "list", "max", "min", "range", "sum", "tuple", "zip"})
_SIDE_EFFECTS = frozenset({"IMPORT_NAME", "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"})


class _Unknown(Exception):
    """A value that could change without our seeing it."""


@lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...] | None:
    """Those that the code and the functions inside it read; None if it does more than read."""
    instructions = list(dis.get_instructions(code))
    inner = [_global_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    if None in inner or any(each.opname in _SIDE_EFFECTS for each in instructions):
        return None
    own = [each.argval for each in instructions if each.opname == "LOAD_GLOBAL"]
    return tuple({*own, *(name for names in inner for name in names or ())})


def _constant(value: Any) -> Hashable:
    kind = type(value)
    if value is None or kind in (int, float, bool, str):
        return repr(value)  # unlike ==, repr tells 7 from 7.0, and 0.0 from -0.0
    if kind is tuple:
        return tuple(map(_constant, value))
    if kind is ModuleType and value.__name__ == "roicomp":
        return value
    raise _Unknown


def call_key(function: Any, args: Sequence[Any]) -> Hashable | None:
    """Equal for calls that trace alike. None unless the arguments are plain arrays and floats, and all that
    the function can reach besides is roicomp and immutable constants."""
    names = _global_names(function.__code__) if type(function) is FunctionType else None
    if names is None or function.__kwdefaults__:
        return None
    scope = function.__globals__
    try:
        return (
            function.__code__,
            _constant(function.__defaults__),
            *[_constant(cell.cell_contents) for cell in function.__closure__ or ()],
            *[
                _constant(scope[name]) if name in scope or name not in _PURE_BUILTINS else name
                for name in names
            ],
            *[(x.shape, x.strides, x.dtype) if is_ready(x) else _float(x) for x in args],
        )
    except (_Unknown, KeyError, ValueError):  # also a builtin with effects, or a variable not yet set
        return None


def _float(value: Any) -> Hashable:
    if type(value) is not float:
        raise _Unknown
    return value
