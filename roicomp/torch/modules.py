"""The ops as modules. Those that torchvision has take its constructor and `forward` arguments."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from roicomp.errors import TraceError
from roicomp.ops.box_ops import (
    precise_roi_pool,
    ps_roi_align,
    ps_roi_pool,
    roi_align,
    roi_align_rotated,
    roi_pool,
)
from roicomp.ops.spatial_ops import spatial_soft_argmax
from roicomp.ops.types import OutputSize
from roicomp.torch.pyramids import Boxes, pool_pyramid
from roicomp.trace.options import constant, integer, pair
from roicomp_dialects.declarations import sampling_ops as declared
from roicomp_dialects.declarations.sampling import SamplingDef


def _temperature(log_temperature: Tensor) -> Tensor:
    """In at least float32, since a 16-bit `exp` would round again, and soon reach 0 or infinity."""
    return log_temperature.to(torch.promote_types(log_temperature.dtype, torch.float32)).exp()


def _soft_argmax(input: Tensor, log_temperature: Tensor, **options: Any) -> Tensor:
    """The `exp` is inside this call, because torch.fx would turn that of a buffer into a constant."""
    return spatial_soft_argmax(input, _temperature(log_temperature), **options)


# torch.fx records these calls whole.
for _op in (roi_align, roi_pool, ps_roi_align, ps_roi_pool, roi_align_rotated, precise_roi_pool):
    torch.fx.wrap(_op.__name__)
torch.fx.wrap(pool_pyramid)
torch.fx.wrap(_soft_argmax)


class _Options(nn.Module):
    """A module whose options are attributes, shown by `repr`."""

    def __init__(self, **options: Any):
        super().__init__()
        self._option_names = tuple(options)
        vars(self).update(options)

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options().items())

    def __prepare_scriptable__(self) -> NoReturn:
        raise TraceError(
            f"TorchScript cannot compile roicomp's {type(self).__name__}; script torchvision's module and "
            "call roicomp.torch.patch(), or use torch.export"
        )


class _BoxModule(_Options):
    """Its options are the output size, the scale, and as many of the op's declared ones as it is given."""

    def __init__(self, definition: SamplingDef, *values: Any):
        names = ("output_size", "spatial_scale", *(option.keyword for option in definition.options))
        super().__init__(**dict(zip(names, values)))


class RoIAlign(_BoxModule):
    """See `roicomp.roi_align`."""

    def __init__(
        self, output_size: OutputSize, spatial_scale: float, sampling_ratio: int, aligned: bool = False
    ):
        super().__init__(declared.ALIGN, output_size, spatial_scale, sampling_ratio, aligned)

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return roi_align(input, rois, **self.options())


class RoIPool(_BoxModule):
    """See `roicomp.roi_pool`."""

    def __init__(self, output_size: OutputSize, spatial_scale: float):
        super().__init__(declared.POOL, output_size, spatial_scale)

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return roi_pool(input, rois, **self.options())


class PSRoIAlign(_BoxModule):
    """See `roicomp.ps_roi_align`."""

    def __init__(self, output_size: OutputSize, spatial_scale: float, sampling_ratio: int):
        super().__init__(declared.PS_ALIGN, output_size, spatial_scale, sampling_ratio)

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return ps_roi_align(input, rois, **self.options())


class PSRoIPool(_BoxModule):
    """See `roicomp.ps_roi_pool`."""

    def __init__(self, output_size: OutputSize, spatial_scale: float):
        super().__init__(declared.PS_POOL, output_size, spatial_scale)

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return ps_roi_pool(input, rois, **self.options())


class RoIAlignRotated(_BoxModule):
    """See `roicomp.roi_align_rotated`."""

    def __init__(
        self,
        output_size: OutputSize,
        spatial_scale: float,
        sampling_ratio: int = -1,
        aligned: bool = True,
        *,
        clockwise: bool = False,
    ):
        super().__init__(
            declared.ALIGN_ROTATED, output_size, spatial_scale, sampling_ratio, aligned, clockwise
        )

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return roi_align_rotated(input, rois, **self.options())


class PreciseRoIPool(_BoxModule):
    """See `roicomp.precise_roi_pool`."""

    def __init__(self, output_size: OutputSize, spatial_scale: float):
        super().__init__(declared.PRECISE_POOL, output_size, spatial_scale)

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return precise_roi_pool(input, rois, **self.options())


class MultiScaleRoIAlign(_Options):
    """`roicomp.multiscale_roi_align` on the named maps of a dict, in the dict's order.

    Each call infers the maps' scales, as powers of two, from their sizes and the images'. Assign `scales`
    to fix them instead. Boxes go to the levels that torchvision would choose.
    """

    def __init__(
        self,
        featmap_names: Sequence[str],
        output_size: OutputSize,
        sampling_ratio: int,
        *,
        canonical_scale: int = 224,
        canonical_level: int = 4,
    ):
        super().__init__(
            output_size=tuple(pair(output_size, "output_size")),
            sampling_ratio=sampling_ratio,
            canonical_scale=canonical_scale,
            canonical_level=canonical_level,
        )
        self.featmap_names = featmap_names
        self.scales: list[float] | None = None

    def forward(
        self, x: Mapping[str, Tensor], boxes: Boxes, image_shapes: Sequence[tuple[int, int]]
    ) -> Tensor:
        return pool_pyramid(x, boxes, image_shapes, self.featmap_names, self.scales, **self.options())

    def extra_repr(self) -> str:
        return f"featmap_names={self.featmap_names}, {super().extra_repr()}"


class SpatialSoftArgmax(_Options):
    """`roicomp.spatial_soft_argmax` with a temperature of its own: one, or one for each of `fields` maps.

    The parameter is `log_temperature`, so that no step can make the temperature negative. Unless
    `learnable`, it is a buffer.
    """

    def __init__(
        self,
        temperature: float = 1.0,
        *,
        fields: int | None = None,
        learnable: bool = True,
        joint: bool = False,
        normalized: bool = True,
        order: str = "xy",
    ):
        super().__init__(joint=joint, normalized=normalized, order=order)
        shape = () if fields is None else (integer(fields, "fields", 1, 2**31 - 1),)
        start = torch.full(shape, math.log(constant(temperature, "temperature", above=0)))
        self.log_temperature = nn.Parameter(start) if learnable else nn.Buffer(start)

    @property
    def temperature(self) -> Tensor:
        return _temperature(self.log_temperature)

    def forward(self, input: Tensor) -> Tensor:
        return _soft_argmax(input, self.log_temperature, **self.options())
