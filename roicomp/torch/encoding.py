"""A program as a string, so that it can be an argument of a PyTorch op and be saved in an exported model."""

import json
import uuid
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

from roicomp.errors import ArgumentError
from roicomp.graph.graph import Exact, Graph, Node
from roicomp.trace.execution import Program, program_for

FORMAT = 1

_local: WeakValueDictionary[str, Program] = WeakValueDictionary()
"""Programs with parts that text cannot hold: a user's op or pass, or a kernel compiled by hand.

The caches of `encode` and `decode` keep those that were used last."""


def _pack(value: Any) -> Any:
    if isinstance(value, Exact):
        return {"exact": value.value}
    return list(map(_pack, value)) if isinstance(value, tuple) else value


def _unpack(value: Any) -> Any:
    if isinstance(value, dict):
        return Exact(value["exact"])
    return tuple(map(_unpack, value)) if isinstance(value, list) else value


@lru_cache(maxsize=1024)
def encode(program: Program) -> str:
    own_ops = all(isinstance(node.op, str) for node in program.graph.nodes)
    own_passes = all(type(each).__module__.startswith("roicomp.") for each in program.schedule or ())
    if not (own_ops and own_passes) or program.kernel:
        text = json.dumps({"local": uuid.uuid4().hex})
        _local[text] = program
        return text
    schedule = None if program.schedule is None else str(program.schedule)
    fields = {"format": FORMAT, "schedule": schedule, "interpreted": program.interpreted}
    return json.dumps(fields | {"graph": _pack(program.graph)}, separators=(",", ":"))


@lru_cache(maxsize=1024)
def decode(text: str) -> Program:
    if program := _local.get(text):
        return program
    fields = json.loads(text)
    if "local" in fields:
        raise ArgumentError(
            "this model holds a custom roicomp op, pass or kernel, so it runs only in the process that "
            "exported it, while that keeps the program; export it again here"
        )
    if fields.get("format") != FORMAT:
        raise ArgumentError("this model was exported with another version of roicomp; export it again")
    arguments, sizes, nodes, outputs = _unpack(fields["graph"])
    schedule = fields["schedule"]
    if schedule is not None:
        from roicomp.schedules.schedule import Schedule

        schedule = Schedule.parse(schedule, only_ours=True)
    graph = Graph(arguments, sizes, tuple(map(Node._make, nodes)), outputs)
    return program_for(graph, schedule, fields["interpreted"])
