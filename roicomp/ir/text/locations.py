"""Where ops came from. Finding that out is slow, so only IR that is built for people to read has it.

An op's location is `callsite(A at B)`: A is the line of the lowering or pass that emitted it, and B is the
line of the user's program that it serves.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import FrameType

from xdsl.context import Context
from xdsl.dialects.builtin import UNKNOWN_LOC, CallSiteLoc, FileLineColLoc, LocationAttr, ModuleOp
from xdsl.ir import Attribute, Operation
from xdsl.passes import ModulePass

from roicomp.ir.builder import ON_INSERT
from roicomp.ir.text.names import name_after_variables
from roicomp_dialects.syntax import location, walk

PLUMBING = ("roicomp.ir.", "contextlib", "xdsl.")
"""Modules that emit ops on their callers' behalf."""


def source_of(where: Attribute) -> FileLineColLoc | None:
    """The place in the user's program."""
    while isinstance(where, CallSiteLoc):
        where = where.caller
    return where if isinstance(where, FileLineColLoc) else None


def author_of(where: Attribute) -> FileLineColLoc | None:
    """The place in a lowering or a pass."""
    return source_of(where.callee) if isinstance(where, CallSiteLoc) else None


def apply_with_notes(each: ModulePass, context: Context, module: ModuleOp) -> None:
    """Apply a pass, and give the ops that it adds their locations and their values names."""
    with _noting(sys._getframe()):
        each.apply(context, module)
    _fill_gaps(module)


@contextmanager
def _noting(outermost: FrameType) -> Iterator[None]:
    def note(op: Operation, origin: LocationAttr) -> None:
        if op.location is not UNKNOWN_LOC:  # a clone
            return
        frames = list(_authors(sys._getframe(1), outermost))
        for frame in frames:
            name_after_variables(frame)
        if frames and (source := source_of(origin)):
            op.location = _call_site(location(frames[0].f_code.co_filename, frames[0].f_lineno), source)

    token = ON_INSERT.set(note)
    try:
        yield
    finally:
        ON_INSERT.reset(token)


_call_site = lru_cache(maxsize=4096)(CallSiteLoc)


def _authors(frame: FrameType | None, outermost: FrameType) -> Iterator[FrameType]:
    while frame is not None and frame is not outermost:
        if not frame.f_globals.get("__name__", "").startswith(PLUMBING):
            yield frame
        frame = frame.f_back


def _fill_gaps(module: ModuleOp) -> None:
    """An op that was not made through our builder takes the place of a user, or failing that a neighbour."""
    ops = walk(module)[1:]
    for op in (*reversed(ops), *ops):
        if source_of(op.location) is None:
            users = [use.operation for result in op.results for use in result.uses]
            near = (*users, op.next_op, op.prev_op, op.parent_op())
            found = (source_of(other.location) for other in near if other is not None)
            op.location = next(filter(None, found), op.location)
