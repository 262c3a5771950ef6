"""What tracing records: plain tuples that hash quickly, and whose repr is the key of the kernel cache."""

from typing import Any, NamedTuple, Self

from roicomp_dialects.declarations.sizes import SIZE_OPS

SizeKey = int | tuple[int, ...]
"""A static size, `(argument, axis)` for an argument's size, or `(row,)` for a row of `Graph.sizes`."""

TensorKey = tuple[tuple[SizeKey, ...], str, str]
"""Shape, element type and layout."""

FOLD = {name: op.fold for name, op in SIZE_OPS.items()}


def as_argument(key: TensorKey, position: int) -> TensorKey:
    """A type for the argument at this position, whose dynamic sizes are then its own."""
    shape, element, layout = key
    sizes = tuple(size if type(size) is int else (position, axis) for axis, size in enumerate(shape))
    return sizes, element, layout


class Exact(str):
    """A value that compares by repr, since 0.0 == -0.0, True == 1 and NaN != NaN mislead a cache."""

    value: Any

    def __new__(cls, value: Any) -> Self:
        self = str.__new__(cls, repr(value))
        self.value = value
        return self


class Node(NamedTuple):
    """One `roi` op, or one of these markers.

    - "watch" copies a value, so that the copy's gradient leaves out the value's other uses.
    - "pull" gives the gradients of its `inputs`, from the `cotangents` of its `outputs`.
    - "save" and "restore" carry an op's residual from a forward graph to a backward one. See `vjp.py`.
    - "version" computes nothing. It makes the graph differ when a user's op or pass has changed.

    Operands are ids of values: ~k is argument k, and the ids from 0 up are the nodes' results, in order.
    """

    op: str | type
    """A name, or the class of an op from outside the package."""
    operands: tuple[tuple[str, tuple[int, ...]], ...]
    attributes: tuple[tuple[str, Any], ...]
    sizes: tuple[tuple[str, SizeKey], ...]
    """Index operands, other than those that the result's shape implies."""
    results: tuple[TensorKey, ...]

    @property
    def options(self) -> dict[str, Any]:
        return {name: value.value if isinstance(value, Exact) else value for name, value in self.attributes}


class Graph(NamedTuple):
    arguments: tuple[tuple[str, TensorKey | None], ...]
    """Each argument's name and type; a float has no type."""
    sizes: tuple[tuple[str, SizeKey, SizeKey], ...]
    """Arithmetic on sizes: an operation and its operands."""
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]


def value_types(graph: Graph) -> list[Any]:
    """The type of each value, indexed by its id: the arguments are at the end, where ~k finds them."""
    results = [result for node in graph.nodes for result in node.results]
    return results + [key for _, key in reversed(graph.arguments)]
