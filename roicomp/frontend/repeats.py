"""Skipping the trace of a call that must trace like an earlier one."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from roicomp.frontend.execution import Launch, Results, forms_of, launch_for, recall, remember
from roicomp.frontend.reach import Reach, Replica, Unknown
from roicomp.frontend.tracing import Sealed, Trace, check_again
from roicomp.frontend.trees import map_leaves

MAX_BYTES = 2**14
"""Of the arrays that a repeat compares at each call, and of those that it keeps."""


class Traced:
    """A finished trace. Once it has its `launch`, it holds no arrays. `pull` is for `vjp`."""

    launch: Launch
    pull: Any

    def __init__(self, trace: Trace, results: Results, interpreted: bool, schedule: Any = None):
        self.trace, self.results, self.interpreted, self.schedule = trace, results, interpreted, schedule
        self.graph = trace.graph(results.tensors)


Record = Callable[[Any, tuple[Any, ...], dict[str, Any]], Traced]
"""Traces a function on positional and keyword arguments."""


class _Repeat(NamedTuple):
    """What is known of the calls with one key."""

    contents: dict[int, bytes]
    """The elements of the closed-over arrays that Python reads while tracing, by their positions."""
    traced: Traced | None = None
    hidden: Sequence[Any] = ()
    """For each hidden argument, its position among the closed-over arrays, or an array that tracing made."""
    settled: bool = True
    """False while a probe is still to come."""


def key_of(
    settings: Hashable, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], more: Sequence[Any] = ()
) -> tuple[Hashable, Reach | None]:
    """Equal for calls that differ only in arrays' elements and float arguments. None if that is unsure."""
    try:
        reach = Reach(function, args, kwargs)
    except Unknown:
        return None, None
    forms = forms_of([*reach.arguments, *reach.held, *more])
    return (None, None) if forms is None else ((settings, forms, *reach.key), reach)


def trace_or_repeat(
    record: Record, settings: Hashable, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Traced, list[Any]]:
    """A call's trace, and the values to launch it on. `settings` is all else that `record` depends on."""
    key, reach = key_of(settings, function, args, kwargs)
    known: _Repeat | None = recall(key)
    if reach and known:
        if known.contents and (contents := _contents(reach, known.contents)) != known.contents:
            # They may change at every call, so probe again only once they have stayed the same.
            remember(key, _Repeat(contents, settled=False))
            reach = None
        elif known.traced:
            values = reach.arguments
            if known.hidden:
                values += [reach.held[x] if type(x) is int else x for x in known.hidden]
            if checks := known.traced.trace.checks:
                check_again(checks, values)
            return known.traced, values
    traced = record(function, args, kwargs)
    traced.launch = launch_for(traced.graph, traced.trace, traced.interpreted, traced.schedule)
    values = traced.trace.release()
    if not reach or (known and known.settled) or not _may_repeat(traced):
        return traced, values
    if _is_unchanged(key, reach, *key_of(settings, function, args, kwargs)):
        if not reach.held:
            remember(key, _repeat(traced, {}, values, reach))
        elif known:
            remember(key, _probe(record, (function, args, kwargs), reach, traced, values))
        else:  # a probe costs another trace, which a call that never repeats should not pay
            remember(key, _Repeat({}, settled=False))
    return traced, values


def _contents(reach: Reach, positions: Any) -> dict[int, bytes]:
    return {position: reach.held[position].tobytes() for position in positions}


def _may_repeat(traced: Traced) -> bool:
    """The interpreter is the reference, so it always traces. Repeats would share a returned table."""
    return not traced.interpreted and not any(isinstance(leaf, list) for leaf in traced.results.leaves)


def _is_unchanged(key: Hashable, before: Reach, later_key: Hashable, later: Reach | None) -> bool:
    """Whether tracing left alone the containers that it reached. If not, it must run at every call."""
    return later is not None and later_key == key and later.seen == before.seen


def _repeat(traced: Traced, contents: dict[int, bytes], values: list[Any], reach: Reach) -> _Repeat:
    positions = {id(array): position for position, array in enumerate(reach.held)}
    hidden = [positions.get(id(array), array) for array in values[len(reach.arguments) :]]
    small = sum(x.nbytes for x in hidden if not isinstance(x, int)) <= MAX_BYTES
    return _Repeat(contents, traced, hidden) if small else _Repeat(contents)


def _probe(record: Record, call: tuple[Any, ...], reach: Reach, traced: Traced, values: list[Any]) -> _Repeat:
    """Find the closed-over arrays that Python reads, as in `1 / std`, by tracing a replica that lacks them.

    Each array starts sealed. One that is opened becomes a read-only copy, so that what is computed from it
    shares no memory with the original, and a function that writes to it fails.
    """
    contents: dict[int, bytes] = {}
    while True:
        stand_ins = [
            np.frombuffer(contents[k], x.dtype).reshape(x.shape) if k in contents else Sealed(x)
            for k, x in enumerate(reach.held)
        ]
        replica = Replica(dict(zip(map(id, reach.held), stand_ins)))
        try:
            again = record(*map_leaves(replica.argument, call))
        except Exception:
            again = None
        opened = [k for k, x in enumerate(stand_ins) if type(x) is Sealed and x.opened]
        if not opened:
            break
        arrays = [reach.held[k] for k in (*contents, *opened)]
        if any(type(x) is not np.ndarray for x in arrays) or sum(x.nbytes for x in arrays) > MAX_BYTES:
            return _Repeat(contents)
        contents |= _contents(reach, opened)
    if again is None or again.graph != traced.graph or not _are_alike(again.trace.values, values, reach):
        return _Repeat(contents)
    again.launch = traced.launch
    return _repeat(again, contents, again.trace.release(), reach)


def _are_alike(probed: list[Any], real: list[Any], reach: Reach) -> bool:
    """Whether the replica gave the kernel the same closed-over arrays, and made equal arrays of its own."""
    held = set(map(id, reach.held))
    return forms_of(probed) == forms_of(real) and all(
        x is y or (id(x) not in held and x.tobytes() == y.tobytes())
        for x, y in zip(probed[len(reach.arguments) :], real[len(reach.arguments) :])
    )
