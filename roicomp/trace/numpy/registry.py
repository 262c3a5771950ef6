"""Which of NumPy's functions a graph can hold, and what the error says about the others."""

import inspect
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

from roicomp.errors import TraceError
from roicomp.trace.scope import trace_error, with_trace_errors

Implementation = TypeVar("Implementation", bound=Callable[..., Any])

FUNCTIONS: dict[object, Callable[..., Any]] = {}
"""Our implementation of each NumPy function or ufunc. It has only the parameters that a graph supports."""

_NO_SIZE = "the result's size would depend on the data. Keep the size with np.where(mask, x, 0)"

REMEDIES = {
    **dict.fromkeys(("nonzero", "flatnonzero", "argwhere", "unique", "compress", "extract"), _NO_SIZE),
    **dict.fromkeys(
        ("sort", "argsort", "partition", "argpartition", "topk"),
        "rc.nms(boxes, scores, 1.0, max_output=k) gives the k best in order, and argmax the best",
    ),
    **dict.fromkeys(
        ("matmul", "dot", "einsum", "tensordot", "inner", "outer", "vecdot"),
        "write a small product as (a[..., None] * b).sum(-2), and leave a large one to your framework",
    ),
    **dict.fromkeys(("std", "var"), "the variance is ((x - x.mean()) ** 2).mean()"),
    **dict.fromkeys(("left_shift", "right_shift"), "multiply by a power of 2, or use // with one"),
    **dict.fromkeys(("put", "fill", "place", "putmask"), "make a new array with np.where"),
    **dict.fromkeys(("item", "tolist"), "return the array, and convert it outside the function"),
    **dict.fromkeys(("tile", "meshgrid"), "use np.broadcast_to or np.repeat"),
    "tan": "write np.sin(x) / np.cos(x)",
    "hypot": "write np.sqrt(a * a + b * b)",
    "log1p": "write np.log(1 + x)",
    "expm1": "write np.exp(x) - 1",
    "reciprocal": "write 1 / x",
    "nan_to_num": "write np.where(np.isnan(x), 0, x)",
    "fix": "write np.trunc(x)",
    "fmod": "write a % b, which has the sign of b",
    "append": "use np.concatenate",
    **dict.fromkeys(("dsplit", "unstack", "chunk", "unbind"), "use np.split with an axis"),
    **dict.fromkeys(("atleast_1d", "atleast_2d", "atleast_3d", "unsqueeze"), "index with None"),
    "roll": "join two slices with np.concatenate",
    "unravel_index": "write divmod(index, width)",
    "rot90": "write np.flip(x, 1).swapaxes(0, 1)",
    "fabs": "use abs",
    "empty_like": "use np.zeros_like",
    "copyto": "give np.full like=x, or make a new array with np.where",
    **dict.fromkeys(("shape", "view"), "use reshape"),
    "reduce": "use sum, max, min, any or all",
    **dict.fromkeys(("expit", "sigmoid"), "use rc.sigmoid"),
    **dict.fromkeys(("to", "float", "double", "half", "long", "int"), "use astype"),
    **{name: f"use np.{name}" for name in ("abs", "exp", "log", "sqrt", "tanh", "sin", "cos", "floor")},
    "relu": "use rc.relu",
    "clamp": "use clip",
    "contiguous": "use copy",
}
"""What to write instead, by the name of a function or method that cannot be traced."""


def implements(*functions: object) -> Callable[[Implementation], Implementation]:
    def register(implementation: Implementation) -> Implementation:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def unsupported(what: str, name: str) -> TraceError:
    remedy = REMEDIES.get(name, "call it outside the function, before it or on what it returns")
    return trace_error(f"{what} cannot be traced: {remedy}")


def unsupported_arguments(what: str, keywords: Iterable[str], remedy: str) -> TraceError:
    given = ", ".join(f"{name}=" for name in keywords) or "so many arguments"
    return trace_error(f"{what} cannot be traced with {given}: {remedy}")


@cache
def _accepts(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def call_or_refuse(
    what: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """NumPy may take arguments that our implementation lacks, so passing one is a `TraceError`."""
    if _accepts(function, len(args), tuple(kwargs)):
        return with_trace_errors(function, *args, **kwargs)
    known = [name for name in inspect.signature(function).parameters if name != "self"]
    unknown = [name for name in kwargs if name not in known]
    raise unsupported_arguments(what, unknown, f"it takes {', '.join(known) or 'none'}")
