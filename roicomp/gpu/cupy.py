"""CuPy's adapter. Its arrays describe themselves as NumPy's do, but live on a GPU."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cupy  # type: ignore[import-not-found]
import numpy as np

from roicomp.errors import ArgumentTypeError
from roicomp.runtime.adapters import Adapter
from roicomp.runtime.arrays import CHANNELS_LAST, DTYPE_NAMES, DTYPES, numpy_dtype


def _on(device: str) -> Any:
    return cupy.cuda.Device(int(device.removeprefix("cuda:")))


class CuPyAdapter(Adapter):
    name, array_name, array_type = "CuPy", "a CuPy array", cupy.ndarray

    def accept(self, value: Any, name: str) -> Any:
        if value.dtype.kind == "b":
            return self.as_bytes(value)
        if value.dtype.name not in DTYPES:
            raise ArgumentTypeError(f"{name} must hold one of {', '.join(DTYPES)}; got {value.dtype}")
        DTYPE_NAMES[value.dtype] = value.dtype.name
        return value

    def signature(self, x: Any) -> Hashable | None:
        return (x.shape, x.strides, x.dtype, x.device.id) if x.dtype in DTYPE_NAMES else None

    def device(self, x: Any) -> str:
        return f"cuda:{x.device.id}"

    @staticmethod
    def address(x: Any) -> int:
        return x.data.ptr

    def allocator(self, shape: Sequence[int], dtype: str, layout: str, device: str) -> Callable[[], Any]:
        if layout == "channels_last":
            stored = self.allocator([shape[axis] for axis in CHANNELS_LAST], dtype, "contiguous", device)
            return lambda: stored().transpose(0, 3, 1, 2)

        def allocate() -> Any:
            with _on(device):
                return cupy.empty(tuple(shape), numpy_dtype(dtype))

        return allocate

    def copy(self, source: Any, target: Any) -> None:
        with target.device:
            target[...] = source

    def begin_write(self, out: Any) -> bool:
        return True

    def state(self, x: Any, thorough: bool) -> tuple[Any, np.ndarray | None]:
        return None, None  # reading the elements would wait for the device

    def join_images(self, images: dict[int, Any]) -> tuple[Any, Any]:
        tables = {k: x for k, x in images.items() if isinstance(x, cupy.ndarray) or len(x)}
        devices = [self.device(x) if isinstance(x, cupy.ndarray) else "host memory" for x in tables.values()]
        if len(set(devices)) > 1:
            raise ArgumentTypeError(f"boxes must be on one device, got {devices}")
        with _on(devices[0]):
            indices = [cupy.full(len(table), image, "int64") for image, table in tables.items()]
            return cupy.concatenate(list(tables.values())), cupy.concatenate(indices)

    def stream(self, number: int) -> int:
        with cupy.cuda.Device(number):
            return cupy.cuda.get_current_stream().ptr

    def upload(self, dtype: str, device: str, scalar: Any) -> Any:
        with _on(device):
            return cupy.full((), scalar.item(), numpy_dtype(dtype))


CUPY = CuPyAdapter()
