"""The arguments and results of `roicomp run`, as .npy files."""

import io
import re
import sys

import numpy as np

from roicomp.errors import ArgumentError
from roicomp.runtime.arrays import FLOATS, Spec, as_array, numpy_dtype


def load(word: str, name: str, spec: Spec | None) -> np.ndarray:
    """An argument in the type that the program takes: boxes are often saved as float64 or int64."""
    dtype = numpy_dtype(spec.dtype if spec else "float64")
    if re.fullmatch(r"\d+(x\d+){3}", word):
        return _shape_carrier(word, name, spec)
    try:
        array = np.array(float(word))
    except ValueError:
        array = _read(word)
    if dtype.name == "bfloat16" and array.dtype == "V2":  # how NumPy saves it
        return array.view(dtype)
    array = as_array(array, f"{name} ({word})")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, copy=False)
    if dtype.name not in FLOATS and not np.array_equal(array, converted):
        raise ArgumentError(f"{name} must hold {dtype}, but {word} has {array.dtype} values that do not fit")
    return converted


def _shape_carrier(word: str, name: str, spec: Spec | None) -> np.ndarray:
    """`roi_align_backward` takes its `input_shape` as an array with no elements."""
    if spec is None or len(spec.shape) != 5:
        raise ArgumentError(f"{name} must be {spec or 'a number'}, got the shape {word}")
    try:
        return np.empty((*map(int, word.split("x")), 0), numpy_dtype(spec.dtype))
    except ValueError as error:
        raise ArgumentError(f"{name} cannot be {word}: {error}") from None


def _read(path: str) -> np.ndarray:
    with io.BytesIO(sys.stdin.buffer.read()) if path == "-" else open(path, "rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except Exception as error:  # a damaged header raises whatever Python's parser does
            raise ArgumentError(f"{path} must be an array of numbers from numpy.save: {error}") from None


def to_bytes(array: np.ndarray) -> bytes:
    """The format has no bfloat16, so that is widened, exactly."""
    file = io.BytesIO()
    np.save(file, array.astype(np.float32) if array.dtype.name == "bfloat16" else array)
    return file.getvalue()
