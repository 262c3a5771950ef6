"""All that tracing a call can read: its arguments, and whatever its code reaches through names.

Tracing is ordinary Python, so two calls that reach equal values, and nothing with an effect, trace alike.
Only what is listed here counts as known. Anything else raises `Unknown`, and the call is traced.
"""

import builtins
import dis
import functools
import math
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Iterator
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from roicomp.frontend.pytorch import PUBLIC, is_torch_tensor
from roicomp.frontend.trees import is_table

MAX_KEY = 512
"""Reading more than this takes as long as tracing."""
MAX_CODES = 1024

Uses = dict[str, Any] | None
"""The attributes that code reads from a value, each with its own uses. None if it takes the value itself."""


class Unknown(Exception):
    """A value that could change unseen, or code that may have an effect."""


class Wrapper:
    """A callable whose calls depend on nothing but `function` and `settings`."""

    __slots__ = ("__dict__", "__weakref__", "function", "settings")
    function: Any
    settings: Any

    def around(self, function: Any) -> Any:
        raise NotImplementedError


# Nothing here may tell an array from a `Sealed` one, as type, hasattr or np.ndarray would.
_PURE_NAMES = {
    builtins: "abs all any bool dict divmod enumerate filter float int isinstance len list map max min pow "
    "range reversed round slice sorted str sum tuple zip AssertionError TypeError ValueError",
    functools: "partial reduce",
    math: " ".join(name for name in vars(math) if callable(getattr(math, name)) and name[0] != "_"),
    np: "arange array asarray clip concatenate dtype expand_dims eye full linspace max mean min ndim ones "
    "prod reshape shape stack sum transpose zeros",
}
_PURE = {
    id(value): value
    for value in (
        *[getattr(module, name) for module, names in _PURE_NAMES.items() for name in names.split()],
        *[value for value in vars(np).values() if isinstance(value, np.ufunc)],
        *[np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]],
    )
}
_REFUSED = {
    *("IMPORT_NAME", "LOAD_BUILD_CLASS", "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR"),
    "PUSH_EXC_INFO",  # an `except` could hide that an array was read, or that a check failed
}
_CELL_WRITES = {"STORE_DEREF", "DELETE_DEREF"}
_ESCAPES = {"at", "base", "dump", "tofile", "number"}
"""Attributes of known values that write through read-only arrays, or lead to what is not in the key."""
_CONSTANTS = {int, float, bool, str, type(None)}
_METADATA = {*functools.WRAPPER_ASSIGNMENTS, "__wrapped__"}
_Pair = namedtuple("_Pair", "first")
_TUPLE_MEMBERS = {
    *vars(_Pair),
    "__annotations__",
    "__orig_bases__",
    "__firstlineno__",
    "__static_attributes__",
}
_PLAIN_LOOKUPS = (object.__getattribute__, tuple.__getattribute__, SimpleNamespace.__getattribute__)
_PLAIN_MEMBERS = (FunctionType, Wrapper, staticmethod, MemberDescriptorType, type(vars(_Pair)["first"]))


class _Reads(NamedTuple):
    code: CodeType
    """Kept alive, since its id finds this."""
    token: object
    """Stands for the code in a key, as hashing code is slow. None if the code may have an effect."""
    names: list[tuple[str, Uses]]
    cells: list[Uses]
    first: Uses
    """Of the first parameter, which is `self` in a method."""


_reads: dict[int, _Reads] = {}


def _paths(code: CodeType, outside: tuple[str, ...]) -> Iterator[list[Any]]:
    """Each use of a variable, inner functions' too: whether it is global, its name, then its attributes."""
    path: list[Any] = []
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if step.argval in _ESCAPES or step.argval.startswith("__"):
                raise Unknown
            if path:
                path.append(step.argval)
        elif step.opname in _REFUSED or (step.opname in _CELL_WRITES and step.argval in outside):
            raise Unknown
        elif step.opname != "EXTENDED_ARG":
            if path:
                yield path
            path = []
            is_global = step.opname == "LOAD_GLOBAL"
            is_local = step.opcode in (*dis.haslocal, *dis.hasfree) and step.opname != "LOAD_CLOSURE"
            if "LOAD" in step.opname and (is_global or is_local):
                # Newer Pythons load two variables in one step.
                *others, name = step.argval if type(step.argval) is tuple else (step.argval,)
                yield from ([False, other] for other in others)
                path = [is_global, name]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _paths(inner, outside)


def _merged(paths: list[list[Any]]) -> Any:
    if [] in paths:
        return None
    return {name: _merged([p[1:] for p in paths if p[0] == name]) for name in {p[0]: 0 for p in paths}}


def _reads_of(code: CodeType) -> _Reads:
    if reads := _reads.get(id(code)):
        return reads
    try:
        uses = _merged(list(_paths(code, code.co_freevars)))
        names, local = uses.get(True, {}), uses.get(False, {})
        first = local.get(code.co_varnames[0], {}) if code.co_argcount else None
        cells = [local.get(name, {}) for name in code.co_freevars]
        reads = _Reads(code, object(), list(names.items()), cells, first)
    except Unknown:
        reads = _Reads(code, None, [], [], None)
    if len(_reads) >= MAX_CODES:
        _reads.clear()
    _reads[id(code)] = reads
    return reads


def _attribute(owner: Any, name: str) -> Any:
    """An attribute that is stored. Properties and `__getattr__` could compute anything."""
    kind: Any = type(owner)
    if kind.__getattribute__ not in _PLAIN_LOOKUPS:
        raise Unknown
    for base in kind.__mro__:
        if name in base.__dict__:
            member = base.__dict__[name]
            if hasattr(member, "__get__") and not isinstance(member, _PLAIN_MEMBERS):
                raise Unknown
            break
    else:
        # A PyTorch module keeps its parameters, buffers and children apart.
        if name not in owner.__dict__ and kind.__getattr__ is not sys.modules["torch"].nn.Module.__getattr__:
            raise Unknown
    return getattr(owner, name)


def _is_record(kind: Any) -> bool:
    """Whether the class is a named tuple with no methods of its own."""
    members = vars(kind)
    return kind.__bases__ == (tuple,) and members.keys() <= {*_TUPLE_MEMBERS, *members.get("_fields", ())}


class Reach:
    """What a call reaches. Of two with equal keys, only the arrays and the float arguments differ."""

    __slots__ = ("arguments", "held", "key", "seen")

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]):
        self.key: list[Any] = []
        self.arguments: list[Any] = []
        """The arrays and floats among the arguments, in the order in which tracing takes them."""
        self.held: list[Any] = []
        """The closed-over arrays."""
        self.seen: dict[int, int] = {}
        """By id, where each container, function and array first came in the key."""
        try:
            self._arguments(args)
            if kwargs:
                names = sorted(kwargs)
                self.key.append(tuple(names))
                self._arguments([kwargs[name] for name in names])
            self._read(function, None)
        except (AttributeError, KeyError, ValueError, RecursionError):  # such as a name that is not yet set
            raise Unknown from None

    def _arguments(self, values: Any) -> None:
        key = self.key
        for value in values:
            kind = type(value)
            if kind is np.ndarray or kind is float or is_torch_tensor(value):
                key.append(...)
                self.arguments.append(value)
            elif kind is int:
                key += (int, value)
            elif isinstance(value, (tuple, list, dict)):
                if type(value) is list and is_table(value):
                    raise Unknown
                self._arguments(self._items(value))
            elif isinstance(value, np.floating):
                key.append(...)
                self.arguments.append(np.asarray(value))
            else:
                self._read(value, None)

    def _items(self, value: Any) -> Any:
        kind = type(value)
        self.key += (kind, len(value))
        if len(self.key) + len(value) > MAX_KEY:
            raise Unknown
        if kind is dict or kind is OrderedDict:
            for name in value:
                self._read(name, None)
            return value.values()
        if kind is not tuple and kind is not list and not _is_record(kind):
            raise Unknown
        return value

    def _read(self, value: Any, uses: Uses) -> None:
        kind, key = type(value), self.key
        if kind is ModuleType and uses is not None:
            for name, inner in uses.items():
                self._read(value.__dict__[name], inner)
        elif kind in _CONSTANTS:
            key += (kind, value.hex() if kind is float else value)  # 0.0 == -0.0, and NaN != NaN
        elif (identity := id(value)) in PUBLIC or identity in _PURE:
            key += (id, identity)
        elif identity in self.seen:
            key += ("again", self.seen[identity])
        elif kind is FunctionType:
            self.seen[identity] = len(key)
            self._function(value)
        elif kind is np.ndarray or is_torch_tensor(value):
            self.seen[identity] = len(key)
            key.append("held")
            self.held.append(value)
        elif isinstance(value, Wrapper):
            if not value.__dict__.keys() <= _METADATA:
                raise Unknown
            key += (kind, value.settings)
            self._read(value.function, None)
        elif kind in (tuple, list, dict, OrderedDict) or (uses is None and isinstance(value, tuple)):
            self.seen[identity] = len(key)
            for item in self._items(value):
                self._read(item, None)
        elif kind is MethodType and type(value.__func__) is FunctionType:
            key.append(kind)
            self._read(value.__self__, self._function(value.__func__).first)
        elif kind is functools.partial and not value.__dict__:
            key.append(kind)
            for part in (value.func, value.args, value.keywords):
                self._read(part, None)
        elif isinstance(value, (np.number, np.bool_)):
            key += (kind, value.dtype, value.tobytes())
        elif isinstance(value, np.dtype):
            key += (kind, value)
        elif kind is type and _is_record(value) and not value._field_defaults:
            key += (type, value)
        elif uses is None:
            raise Unknown
        else:
            key.append(object)
            for name, inner in uses.items():
                self._read(_attribute(value, name), inner)

    def _function(self, function: Any) -> _Reads:
        reads = _reads_of(function.__code__)
        if reads.token is None or len(self.key) > MAX_KEY or not function.__dict__.keys() <= _METADATA:
            raise Unknown
        self.key.append(reads.token)
        scope = function.__globals__
        for name, uses in reads.names:
            self._read(scope[name] if name in scope else function.__builtins__[name], uses)
        if reads.cells:
            for cell, uses in zip(function.__closure__, reads.cells):
                self._read(cell.cell_contents, uses)
        if function.__defaults__ or function.__kwdefaults__:
            self.key.append("defaults")
            self._read(function.__defaults__, None)
            self._read(function.__kwdefaults__, None)
        return reads


class Replica:
    """Copies what a `Reach` has read, with a stand-in for each closed-over array, found by the array's id."""

    def __init__(self, stand_ins: dict[int, Any]):
        self.copies = dict(stand_ins)

    def argument(self, leaf: Any, name: str) -> Any:
        """A leaf of a call. Of those that a `Reach` accepts, only functions can hold arrays."""
        return self.copy(leaf) if callable(leaf) else leaf

    def copy(self, value: Any, uses: Uses = None) -> Any:
        kind = type(value)
        if id(value) in self.copies:
            return self.copies[id(value)]
        if id(value) in PUBLIC:
            return value
        if kind is FunctionType:
            return self._function(value)
        if isinstance(value, Wrapper):
            return value.around(self.copy(value.function))
        if kind is MethodType:
            first = _reads_of(value.__func__.__code__).first
            return MethodType(self.copy(value.__func__), self.copy(value.__self__, first))
        if kind is functools.partial:
            return kind(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        if kind is list:
            self.copies[id(value)] = items = list[Any]()
            items += map(self.copy, value)
            return items
        if kind is dict or kind is OrderedDict:
            entries: dict[Any, Any] = kind()
            self.copies[id(value)] = entries
            entries.update((self.copy(name), self.copy(item)) for name, item in value.items())
            return entries
        if kind is tuple or (uses is None and isinstance(value, tuple)):
            return tuple.__new__(kind, map(self.copy, value))
        if uses is None or id(value) in _PURE or isinstance(value, (*_CONSTANTS, np.generic, np.dtype, type)):
            return value
        return SimpleNamespace(**{name: self.copy(getattr(value, name), uses[name]) for name in uses})

    def _function(self, function: Any) -> Any:
        reads = _reads_of(function.__code__)
        scope, cells = {"__builtins__": function.__builtins__}, tuple(CellType() for _ in reads.cells)
        self.copies[id(function)] = copy = FunctionType(reads.code, scope, closure=cells)
        for name, uses in reads.names:
            if name in function.__globals__:
                scope[name] = self.copy(function.__globals__[name], uses)
        for new, old, uses in zip(cells, function.__closure__ or (), reads.cells):
            new.cell_contents = self.copy(old.cell_contents, uses)
        copy.__defaults__ = self.copy(function.__defaults__)
        copy.__kwdefaults__ = self.copy(function.__kwdefaults__)
        return copy
