"""`precompile`: paying for every compile before the first real call."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from roicomp.runtime import launch_cache
from roicomp.trace.execution import BOUND, Program
from roicomp.trace.functions import require_callable

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def precompile(
    function: Callable[Parameters, Result], /, *args: Parameters.args, **kwargs: Parameters.kwargs
) -> Result:
    """Call any function, compile every variant of each kernel that it used, and give its result.

    After that, no number of boxes, batch size or map size makes those calls compile.
    """
    require_callable(function)
    bound: list[tuple[Program, str]] = []
    BOUND[id(bound)] = bound
    try:
        launch_cache.forget()  # or calls that have run before would go unseen
        result = function(*args, **kwargs)
    finally:
        del BOUND[id(bound)]
    for program, device in dict.fromkeys(bound):
        program.compile_variants(device)
    return result
