"""The types in the public functions' signatures."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, TypeVar


class Array(Protocol):
    """A NumPy or CuPy array, a PyTorch tensor, or a traced value."""

    @property
    def shape(self) -> Sequence[Any]: ...

    @property
    def dtype(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=Array)
"""A result is an array of the same library as the input."""

ArrayLike: TypeAlias = Array | Sequence["float | ArrayLike"]
Scalar: TypeAlias = float | Array
OutputSize: TypeAlias = int | Sequence[int]
