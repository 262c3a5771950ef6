"""Memory in the DSL: buffers, their views, and the nests that fill them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from xdsl.dialects import memref
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Attribute, Block, Region, SSAValue

from roicomp.ir.builder import INDEX, building, emit
from roicomp.ir.dsl import Value, constant, index, result_of, unwrap, vector_of
from roicomp.ir.roles import Sampling
from roicomp_dialects import simd
from roicomp_dialects.syntax import Shape, element_of, shape_of

CACHE_LINE_BITS = 512


def _indices(at: Any) -> list[SSAValue]:
    return unwrap(at if isinstance(at, tuple | list) else [at])


def dense_type(element: Attribute, sizes: Sequence[Value], order: Sequence[int]) -> Attribute:
    shape = tuple(size.known for size in sizes)
    return simd.buffer_type(element, shape, simd.dense_strides(shape, order))


class Buffer:
    def __init__(self, ssa: SSAValue[Any]):
        self.ssa = ssa

    @classmethod
    def allocate(
        cls,
        name: str | None,
        element: Attribute,
        sizes: Sequence[Value | int],
        order: Sequence[int] | None = None,
        capacity: Value | None = None,
        overrun: int | None = None,
        stages: str | None = None,
    ) -> "Buffer":
        values = [index(size) for size in sizes]
        order = range(len(values)) if order is None else order
        limit = None if capacity is None else capacity.ssa
        op = simd.AllocOp.make(
            [dense_type(element, values, order)],
            sizes=unwrap(values),
            capacity=limit,
            order=order,
            overrun=overrun,
            stages=stages,
        )
        op.result.name_hint = name
        return cls(emit(op)[0])

    @classmethod
    def image(cls, batches: Sequence[SSAValue], number: SSAValue) -> "Buffer":
        def shared(shapes: Sequence[Shape]) -> Shape:
            return tuple(axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes))[1:]

        shape, strides = shared(list(map(shape_of, batches))), shared(list(map(simd.strides_of, batches)))
        op = simd.ImageOp.make(
            [simd.buffer_type(element_of(batches[0]), shape, strides)], batches=batches, index=number
        )
        op.result.name_hint = "image"
        return cls(emit(op)[0])

    @property
    def element(self) -> Any:
        return element_of(self.ssa)

    @property
    def shape(self) -> Shape:
        return shape_of(self.ssa)

    @property
    def strides(self) -> Shape:
        return simd.strides_of(self.ssa)

    def size(self, axis: int) -> Value:
        owner, static = self.ssa.owner, self.shape[axis]
        if static is not None:
            return constant(static)
        if isinstance(owner, simd.AllocOp | simd.ReshapeOp | simd.ViewOp):
            return Value(owner.sizes[axis])
        return result_of(memref.DimOp(self.ssa, constant(axis).ssa))

    def sizes(self) -> list[Value]:
        return [self.size(axis) for axis in range(len(self.shape))]

    def stride(self, axis: int) -> Value:
        if (static := self.strides[axis]) is not None:
            return constant(static)
        return result_of(simd.StrideOp.make([INDEX], source=self.ssa, axis=axis))

    def line_offset(self, at: Sequence[Value]) -> Value:
        return result_of(simd.LineOffsetOp.make([INDEX], source=self.ssa, at=unwrap(at)))

    def flat(self) -> "Buffer":
        """Its memory, to be indexed by the sum of each index times its `stride`."""
        return Buffer(
            emit(simd.FlatOp.make([simd.buffer_type(self.element, (None,), (1,))], source=self.ssa))[0]
        )

    def __getitem__(self, at: Any) -> Value:
        return result_of(
            memref.LoadOp.create(operands=[self.ssa, *_indices(at)], result_types=[self.element])
        )

    def __setitem__(self, at: Any, value: Value) -> None:
        emit(memref.StoreOp.get(value.to(self.element).ssa, self.ssa, _indices(at)))

    def _place(self, at: Sequence[Value], steps: Sequence[int], mask: Value | None) -> dict[str, Any]:
        ssa_mask = None if mask is None else mask.ssa
        return {"buffer": self.ssa, "at": unwrap(at), "steps": steps, "mask": ssa_mask}

    def load(self, at: Sequence[Value], steps: Sequence[int], lanes: int, mask: Value | None) -> Value:
        parts = self._place(at, steps, mask)
        return result_of(simd.LoadOp.make([vector_of(self.element, lanes)], **parts))

    def store(
        self,
        at: Sequence[Value],
        steps: Sequence[int],
        value: Value,
        mask: Value | None,
        stream: bool = False,
    ) -> None:
        parts = self._place(at, steps, mask)
        emit(
            simd.StoreOp.make(
                value=value.to(self.element).ssa, stream=UnitAttr() if stream else None, **parts
            )
        )

    def prefetch(self, at: Sequence[Value]) -> None:
        emit(simd.PrefetchOp.make(buffer=self.ssa, at=unwrap(at)))

    def view(
        self,
        offsets: Sequence[Value],
        sizes: Sequence[Value],
        steps: Sequence[int],
        axes: Sequence[int] | None = None,
    ) -> "Buffer":
        strides = self.strides if axes is None else [None if k < 0 else self.strides[k] for k in axes]
        strides = tuple(None if stride is None else stride * step for stride, step in zip(strides, steps))
        type = simd.buffer_type(self.element, tuple(size.known for size in sizes), strides)
        op = simd.ViewOp.make(
            [type], source=self.ssa, offsets=unwrap(offsets), sizes=unwrap(sizes), steps=steps, axes=axes
        )
        return Buffer(emit(op)[0])

    def reshaped(self, sizes: Sequence[Value], order: Sequence[int] | None = None) -> "Buffer":
        order = range(len(sizes)) if order is None else order
        type = dense_type(self.element, sizes, order)
        return Buffer(emit(simd.ReshapeOp.make([type], source=self.ssa, sizes=unwrap(sizes), order=order))[0])


@contextmanager
def nest(label: str, role: str | None = None, facts: Sampling | None = None) -> Iterator[None]:
    body = Block()
    with building(body):
        yield
    emit(simd.NestOp.make(label=label, role=role, sampling=facts and facts.attribute(), body=Region(body)))
