"""RoI pooling: each bin is a window of whole pixels, and every pixel in it is a sample."""

from roicomp.ir.builder import INDEX
from roicomp.ir.dsl import Value, ceil, clamp, index, maximum
from roicomp.lowering.geometries.filters import round_half_away
from roicomp.lowering.geometry import Sample, Separable, Span, geometry_of
from roicomp_dialects.declarations.sampling_ops import POOL, POOL_ANY_SIZE, PS_POOL


def window(span: Span, p: Value, inclusive: bool, limit: Value) -> tuple[Value, Value]:
    """A bin's first pixel and its length. The edges are computed in floats, as torchvision's are."""
    start = round_half_away(span.start)
    width = maximum(round_half_away(span.end) - start + int(inclusive), 1) / index(span.bins).to(start.type)
    edges = (p.to(start.type) * width).floor(), ceil((p + 1).to(start.type) * width)
    first, stop = (clamp(edge.to(INDEX) + start.to(INDEX), 0, limit) for edge in edges)
    return first, stop - first


@geometry_of(POOL, POOL_ANY_SIZE)
class Pool(Separable):
    def along(self, span: Span, p: Value, u: Value) -> Sample:
        first, count = window(span, p, inclusive=True, limit=span.size)
        return Sample(count, [(first + u, None)])


@geometry_of(PS_POOL)
class PositionSensitivePool(Separable):
    def along(self, span: Span, p: Value, u: Value) -> Sample:
        # torchvision never reads the last row or column here.
        first, count = window(span, p, inclusive=False, limit=span.size - 1)
        return Sample(count, [(first + u, 1 / count.to(span.start.type))])
