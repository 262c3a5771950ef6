"""What the launcher needs from the libraries whose arrays live on a GPU. It imports neither of them."""

import sys
from collections.abc import Sequence
from typing import Any

from roicomp.errors import ArgumentTypeError
from roicomp.runtime.arrays import CHANNELS_LAST, element_strides, numpy_dtype


class Torch:
    @staticmethod
    def device(x: Any) -> int | None:
        return x.device.index if x.is_cuda else None

    @staticmethod
    def element(x: Any) -> str:
        return str(x.dtype).removeprefix("torch.")

    @staticmethod
    def strides(x: Any) -> Sequence[int]:
        return x.stride()

    @staticmethod
    def address(x: Any) -> int:
        return x.data_ptr()

    @staticmethod
    def stream(like: Any) -> int:
        """torch.cuda.current_stream takes as long as a launch."""
        return sys.modules["torch"]._C._cuda_getCurrentRawStream(like.get_device())

    @staticmethod
    def upload(like: Any, scalar: Any) -> Any:
        """By a kernel, which neither waits for the device nor spoils a graph's capture."""
        return like.new_full((), scalar.item(), dtype=getattr(sys.modules["torch"], Torch.element(scalar)))

    @staticmethod
    def empty(like: Any, shape: Sequence[int], element: str, layout: str) -> Any:
        torch = sys.modules["torch"]
        order = torch.channels_last if layout == "channels_last" else torch.contiguous_format
        return torch.empty(shape, dtype=getattr(torch, element), device=like.device, memory_format=order)

    @staticmethod
    def copy(source: Any, target: Any) -> None:
        target.copy_(source)


class CuPy:
    strides = staticmethod(element_strides)

    @staticmethod
    def element(x: Any) -> str:
        return x.dtype.name

    @staticmethod
    def address(x: Any) -> int:
        return x.data.ptr

    @staticmethod
    def stream(like: Any) -> int:
        with like.device:
            return sys.modules["cupy"].cuda.get_current_stream().ptr

    @staticmethod
    def upload(like: Any, scalar: Any) -> Any:
        with like.device:
            return sys.modules["cupy"].full((), scalar.item(), scalar.dtype)

    @staticmethod
    def empty(like: Any, shape: Sequence[int], element: str, layout: str) -> Any:
        if layout == "channels_last":
            in_memory = [shape[axis] for axis in CHANNELS_LAST]
            return CuPy.empty(like, in_memory, element, "contiguous").transpose(0, 3, 1, 2)
        with like.device:
            return sys.modules["cupy"].empty(tuple(shape), numpy_dtype(element))

    @staticmethod
    def copy(source: Any, target: Any) -> None:
        with target.device:
            target[...] = source


Library = type[Torch] | type[CuPy]


def is_cupy_array(value: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def place_of(value: Any) -> tuple[Library, int] | None:
    """An array's library and device, if it is on a GPU."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return None if (device := Torch.device(value)) is None else (Torch, device)
    return (CuPy, value.device.id) if is_cupy_array(value) else None


def shared_place(named: Sequence[tuple[str, Any]]) -> tuple[Library, int]:
    """Of a call's arrays. A scalar, or an empty one, which just carries a shape, may be in host memory."""
    places = {
        place_of(x): name for name, x in reversed(named) if place_of(x) or (x.shape and 0 not in x.shape)
    }
    if len(places) == 1 and (place := next(iter(places))):
        return place
    found = " and ".join(
        f"{name} " + (f"on cuda:{place[1]} ({place[0].__name__})" if place else "in host memory")
        for place, name in reversed(places.items())
    )
    raise ArgumentTypeError(f"a CUDA kernel needs arrays of one library on one device, got {found or 'none'}")


def join_cupy_images(images: dict[int, Any]) -> tuple[Any, Any]:
    """The boxes of the numbered images as one table, and each row's image."""
    shared_place([(f"boxes[{image}]", table) for image, table in images.items()])
    cupy, tables = sys.modules["cupy"], {k: table for k, table in images.items() if is_cupy_array(table)}
    with next(iter(tables.values())).device:
        indices = [cupy.full(len(table), image, "int64") for image, table in tables.items()]
        return cupy.concatenate(list(tables.values())), cupy.concatenate(indices)
