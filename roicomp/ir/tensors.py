"""Tensors in the DSL: reading their elements, and defining new ones element by element."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import Rewriter

from roicomp.ir.buffers import Buffer, dense_type
from roicomp.ir.builder import INDEX, building, emit
from roicomp.ir.dsl import Value, arithmetic_type, constant, flatten, require, result_of, unflatten, unwrap
from roicomp.ir.roles import declared
from roicomp_dialects import taps
from roicomp_dialects.roi.types import layout_of, tensor_type
from roicomp_dialects.syntax import element_of, shape_of


@dataclass(frozen=True, eq=False)
class Tensor:
    ssa: SSAValue[Any]
    sizes: tuple[Value, ...]

    @classmethod
    def of(cls, ssa: SSAValue) -> "Tensor":
        if isinstance(ssa.owner, taps.MapOp | taps.ReshapeOp | taps.ViewOp):
            return cls(ssa, tuple(map(Value, ssa.owner.sizes)))
        sizes = [
            result_of(taps.DimOp.make([INDEX], tensor=ssa, axis=axis)) if size is None else constant(size)
            for axis, size in enumerate(shape_of(ssa))
        ]
        return cls(ssa, tuple(sizes))

    @property
    def element(self) -> Any:
        return element_of(self.ssa)

    @property
    def layout(self) -> str:
        return layout_of(self.ssa)

    def __getitem__(self, at: Any) -> Value:
        indices = unwrap(at if isinstance(at, tuple | list) else [at])
        return result_of(taps.ReadOp.make([self.element], tensor=self.ssa, at=indices))

    def widened(self, *at: Value | int) -> Value:
        """An element, in the type that arithmetic uses."""
        return self[at].to(arithmetic_type(self.element))

    def reshaped(self, sizes: Sequence[Value], layout: str | None = None) -> "Tensor":
        """The same memory under another shape."""
        type = sized_type(self.element, sizes, layout or self.layout)
        return Tensor(
            emit(taps.ReshapeOp.make([type], tensor=self.ssa, sizes=unwrap(sizes)))[0], tuple(sizes)
        )

    def copied(self, layout: str) -> "Tensor":
        return generate("copy", self.sizes, lambda *at: self[at], layout=layout, role="copy")


def sized_type(element: Attribute, sizes: Sequence[Value], layout: str) -> Attribute:
    return tensor_type(element, tuple(size.known for size in sizes), layout)


def index_block(axes: Sequence[str]) -> Block:
    block = Block(arg_types=[INDEX] * len(axes))
    for argument, axis in zip(block.args, axes):
        argument.name_hint = str(axis)
    return block


def generate_many(
    label: str,
    sizes: Sequence[Value],
    elements: Callable[..., Sequence[Value]],
    axes: Sequence[str] | None = None,
    layout: str = "contiguous",
    role: str | None = None,
) -> list[Tensor]:
    """Tensors of one shape, whose elements at each index are `elements(*index)`."""
    axes = [f"d{axis}" for axis in range(len(sizes))] if axes is None else list(axes)
    body = index_block(axes)
    with building(body):
        values = elements(*map(Value, body.args))
        emit(taps.YieldOp.make(values=unwrap(values)))
    types = [sized_type(value.type, sizes, layout) for value in values]
    op = taps.MapOp.make(
        types, sizes=unwrap(sizes), label=label, role=role, body=Region(body), **declared(axes)
    )
    for result in op.results:
        result.name_hint = label
    return [Tensor(result, tuple(sizes)) for result in emit(op)]


def generate(
    label: str,
    sizes: Sequence[Value],
    element: Callable[..., Value],
    axes: Sequence[str] | None = None,
    layout: str = "contiguous",
    role: str | None = None,
) -> Tensor:
    return generate_many(label, sizes, lambda *at: [element(*at)], axes, layout, role)[0]


def fill_many(
    label: str,
    role: str,
    elements: Sequence[Attribute],
    shapes: Sequence[Sequence[Value]],
    fill: Callable[..., None],
) -> list[Tensor]:
    """Contiguous tensors, to all of whose elements `fill(*buffers)` stores."""
    body = Block(arg_types=[dense_type(e, sizes, range(len(sizes))) for e, sizes in zip(elements, shapes)])
    with building(body):
        fill(*map(Buffer, body.args))
    types = [sized_type(element, sizes, "contiguous") for element, sizes in zip(elements, shapes)]
    sizes = unwrap([size for shape in shapes for size in shape])
    op = taps.FillOp.make(types, shapes=sizes, label=label, role=role, body=Region(body))
    for result in op.results:
        result.name_hint = label
    return [Tensor(result, tuple(shape)) for result, shape in zip(emit(op), shapes)]


def serial(label: str, element: Attribute, sizes: Sequence[Value], fill: Callable[[Buffer], None]) -> Tensor:
    """A tensor that sequential code fills."""
    return fill_many(label, "serial", [element], [sizes], fill)[0]


def retype(
    result: SSAValue, element: Attribute, sizes: Sequence[Value], restore: Callable[[Tensor], Tensor]
) -> None:
    """Change the type of an op's result. Its users get what `restore` makes of the new tensor."""
    op, users = result.owner, list(result.uses)
    assert isinstance(op, Operation) and op.next_op is not None
    changed = Rewriter.replace_value_with_new_type(result, sized_type(element, sizes, layout_of(result)))
    with building(op.next_op):
        restored = restore(Tensor(changed, tuple(sizes)))
    for use in users:
        use.operation.operands[use.index] = restored.ssa


def reindex(at: Sequence[Value], new: Sequence[Value], old: Sequence[Value]) -> list[Value]:
    """Where the element `at` of a reshape lay before. Axes at either end that stay need no division."""
    if new and old and are_same(new[0], old[0]):
        return [at[0], *reindex(at[1:], new[1:], old[1:])]
    if new and old and are_same(new[-1], old[-1]):
        return [*reindex(at[:-1], new[:-1], old[:-1]), at[-1]]
    return unflatten(flatten(at, new), old)


def are_same(a: Value, b: Value) -> bool:
    """Whether two sizes are known to be equal."""
    return a.ssa is b.ssa or (a.known is not None and a.known == b.known)


def same_size(a: Value, b: Value, what: str) -> Value:
    """Check two sizes against each other, at run time if need be, and give the more definite one."""
    require(a.equals(b), f"{what} must agree, got {{0}} and {{1}}", a, b)
    return a if b.known is None else b
