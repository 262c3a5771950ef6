"""Telling the user about compiles: a log line for each, and a warning when one cause keeps recurring."""

import logging
import warnings
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import lru_cache

from roicomp.graph.graph import Graph, Node
from roicomp.graph.sharing import MOVES
from roicomp.trace.scope import user_place

LOGGER = logging.getLogger("roicomp")

MANY = 5
"""Compiles for one cause, after the first."""
VARIANT = "the size class"
"""No cause for a warning, since there are only a few."""

Facts = dict[str, str]
"""What a kernel was compiled for, by the words for each thing."""


@dataclass
class _History:
    """Of the graphs that have the same ops."""

    kernels: deque[Facts] = field(default_factory=lambda: deque(maxlen=64))
    causes: Counter[tuple[str, tuple[str, int]]] = field(default_factory=Counter)
    """Each with the line that made the call, since different functions may have the same ops."""
    warned: bool = False


@lru_cache(maxsize=256)
def _history(ops: tuple[str, ...]) -> _History:
    return _History()


def announce(graph: Graph, variant: str, schedule: object, target: str, seconds: float) -> None:
    ops = tuple(_name(node) for node in graph.nodes if node.op not in (*MOVES, "watch", "save", "restore"))
    facts = _facts(graph) | {
        VARIANT: variant,
        "the target": target,
        "the schedule": str(schedule or "default"),
    }
    history, what = (
        _history(ops),
        ", ".join(name for name in dict.fromkeys(ops) if name != "constant") or "a copy",
    )
    earlier = min(history.kernels, key=lambda other: len(_differences(facts, other)), default=None)
    history.kernels.append(facts)
    if earlier is None:
        LOGGER.info("compiled %s in %.2f s, for the first time", what, seconds)
        return
    causes = _differences(facts, earlier)
    news = "; ".join(
        f"{key} is {facts.get(key, 'dynamic')}, not {earlier.get(key, 'dynamic')}" for key in causes[:3]
    )
    LOGGER.info("compiled %s in %.2f s, since %s", what, seconds, news or "the graph has changed")
    place = user_place()
    history.causes.update((cause, place) for cause in causes if cause != VARIANT)
    for (cause, _), count in history.causes.most_common(1):
        if count >= MANY and not history.warned:
            history.warned = True
            message = (
                f"roicomp has compiled {what} {count + 1} times, since {cause} keeps changing."
                " Each new value costs a compile: keep to a few, and pass floats that vary as arguments."
            )
            warnings.warn_explicit(message, RuntimeWarning, *place)


def _name(node: Node) -> str:
    name = str(getattr(node.op, "name", node.op)).removeprefix("roi.")
    name = {"full": "constant", "pull": "gradient"}.get(name, name).replace("_any_size", " for any size")
    return f"the gradient of {name}" if "wrt" in node.options else name


def _differences(a: Facts, b: Facts) -> list[str]:
    return [key for key in a | b if a.get(key) != b.get(key)]


def _facts(graph: Graph) -> Facts:
    facts, seen = {}, Counter[str]()
    for name, key in graph.arguments:
        shape, facts[f"the type of {name}"], facts[f"the layout of {name}"] = key or ((), "float", "a number")
        facts |= {
            f"axis {axis} of {name}": str(size) for axis, size in enumerate(shape) if isinstance(size, int)
        }
    for node in graph.nodes:
        seen[name := _name(node)] += 1
        name += f" number {seen[name]}" * (seen[name] > 1)
        sizes = [(key, size) for key, size in node.sizes if isinstance(size, int)]
        facts |= {f"the {key} of {name}": str(value) for key, value in (*node.attributes, *sizes)}
    return facts
