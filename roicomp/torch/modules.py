"""The ops as modules. Those that torchvision has take its constructor and `forward` arguments."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from roicomp.errors import ArgumentError
from roicomp.frontend import box_ops, spatial_ops
from roicomp.frontend.box_ops import OutputSize
from roicomp.frontend.options import integer, positive_constant

Boxes = Tensor | Sequence[Tensor]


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


class RoIAlign(_Options):
    """See `roicomp.roi_align`."""

    def __init__(
        self, output_size: OutputSize, spatial_scale: float, sampling_ratio: int, aligned: bool = False
    ):
        super().__init__(
            output_size=output_size,
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
        )

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return box_ops.roi_align(input, rois, **self.options())


class RoIPool(_Options):
    """See `roicomp.roi_pool`."""

    def __init__(self, output_size: OutputSize, spatial_scale: float):
        super().__init__(output_size=output_size, spatial_scale=spatial_scale)

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return box_ops.roi_pool(input, rois, **self.options())


class PSRoIAlign(_Options):
    """See `roicomp.ps_roi_align`."""

    def __init__(self, output_size: OutputSize, spatial_scale: float, sampling_ratio: int):
        super().__init__(output_size=output_size, spatial_scale=spatial_scale, sampling_ratio=sampling_ratio)

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return box_ops.ps_roi_align(input, rois, **self.options())


class PSRoIPool(_Options):
    """See `roicomp.ps_roi_pool`."""

    def __init__(self, output_size: OutputSize, spatial_scale: float):
        super().__init__(output_size=output_size, spatial_scale=spatial_scale)

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return box_ops.ps_roi_pool(input, rois, **self.options())


class RoIAlignRotated(_Options):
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
            output_size=output_size,
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
            clockwise=clockwise,
        )

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return box_ops.roi_align_rotated(input, rois, **self.options())


class PreciseRoIPool(_Options):
    """See `roicomp.precise_roi_pool`."""

    def __init__(self, output_size: OutputSize, spatial_scale: float):
        super().__init__(output_size=output_size, spatial_scale=spatial_scale)

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return box_ops.precise_roi_pool(input, rois, **self.options())


class MultiScaleRoIAlign(_Options):
    """`roicomp.multiscale_roi_align` on the named maps of a dict, in the dict's order.

    As in torchvision, the first call sets `scales`: for each map, the power of two nearest to its height
    over the tallest image's. Assign `scales` to choose others.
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
            output_size=tuple(output_size) if isinstance(output_size, Sequence) else (output_size,) * 2,
            sampling_ratio=sampling_ratio,
            canonical_scale=canonical_scale,
            canonical_level=canonical_level,
        )
        self.featmap_names = featmap_names
        self.scales: list[float] | None = None

    def forward(
        self, x: Mapping[str, Tensor], boxes: Boxes, image_shapes: Sequence[tuple[int, int]]
    ) -> Tensor:
        maps = [features for name, features in x.items() if name in self.featmap_names]
        if not maps:
            raise ArgumentError(f"x must hold one of the maps {list(self.featmap_names)}, got {list(x)}")
        if self.scales is None:
            heights = [shape[0] for shape in image_shapes]
            if not heights or max(heights) <= 0:
                raise ArgumentError(f"image_shapes must hold each image's (H, W), got {image_shapes}")
            ratios = [max(int(features.shape[-2]), 1) / int(max(heights)) for features in maps]
            self.scales = [2.0 ** round(math.log2(ratio)) for ratio in ratios]
        return box_ops.multiscale_roi_align(maps, boxes, spatial_scales=self.scales, **self.options())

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
        start = torch.full(shape, math.log(positive_constant(temperature, "temperature")))
        self.log_temperature = nn.Parameter(start) if learnable else nn.Buffer(start)

    @property
    def temperature(self) -> Tensor:
        return self.log_temperature.exp()

    def forward(self, input: Tensor) -> Tensor:
        return spatial_ops.spatial_soft_argmax(input, self.temperature, **self.options())
