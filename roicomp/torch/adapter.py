"""PyTorch's adapter, for tensors on the CPU and on CUDA."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _dispatch_keys

from roicomp.errors import ArgumentTypeError, GradientError
from roicomp.runtime.adapters import Adapter, Runner
from roicomp.runtime.arrays import HOST, ArrayInfo
from roicomp.runtime.checks import check_out
from roicomp.runtime.launch_cache import signatures_of
from roicomp.torch import openmp, tensors
from roicomp.torch.allocator import allocator
from roicomp.torch.dispatch import are_ordinary, is_direct, is_watched, needs_autograd, run, run_with_autograd
from roicomp.torch.tensors import TORCH_DTYPES, to_tensor
from roicomp.trace.execution import Program
from roicomp.trace.pytorch import is_exporting_onnx


class TorchAdapter(Adapter):
    name, array_name, array_type = "PyTorch", "a tensor", Tensor
    thread_pool = openmp

    def accept(self, value: Tensor, name: str) -> Tensor:
        return value

    def signature(self, x: Tensor) -> Hashable | None:
        return (x.shape, x.stride(), x.dtype, x.get_device()) if are_ordinary(_dispatch_keys(x)) else None

    def describe(self, x: Tensor, name: str) -> tuple[tuple[Any, ...], str, str]:
        return tensors.describe(x, name)

    def info(self, x: Tensor, name: str) -> ArrayInfo:
        tensors.require_readable(x, name)
        return ArrayInfo(tuple(x.shape), x.stride(), tensors.DTYPE_NAMES[x.dtype], self.device(x))

    def is_channels_last(self, x: Tensor) -> bool:
        return not x.is_contiguous() and bool(x.stride(1) == 1)

    def device(self, x: Tensor) -> str:
        return HOST if x.is_cpu else str(x.device)

    address = staticmethod(Tensor.data_ptr)  # type: ignore[assignment]
    allocator = staticmethod(allocator)

    def copy(self, source: Tensor, target: Tensor) -> None:
        target.copy_(source)

    def begin_write(self, out: Tensor) -> bool:
        _refuse_autograd([out])
        if direct := is_direct([out]):
            torch.autograd.graph.increment_version(out)
        return direct

    def dispatch(self, program: Program, examples: Sequence[Any]) -> Runner:
        if program.interpreted or signatures_of(examples) is None:
            return partial(run_in_pytorch, program)
        launch, all_tensors = None, not any([type(x) is np.ndarray for x in examples])

        def runner(*values: Any, out: Any = None) -> Sequence[Tensor]:
            nonlocal launch
            if not is_watched():
                if not needs_autograd(values):
                    # Only now, since autograd may run another kernel. A method is quicker to call.
                    launch = launch or program.bind(values).__call__  # type: ignore[operator]
                    return launch(*values, out=out)
                if all_tensors and out is None:
                    return run_with_autograd(program, values)
            return run_in_pytorch(program, *values, out=out)

        return runner

    def records(self, values: Sequence[Any]) -> bool:
        return is_watched() or signatures_of(values) is None

    def untracked(self, x: Tensor) -> Tensor:
        if needs_autograd([x]):
            raise GradientError("a kernel from rc.parse has no gradient; detach its arguments, or use rc.jit")
        return x.resolve_neg()

    def to_numpy(self, x: Tensor, name: str) -> np.ndarray:
        return tensors.to_numpy(x.resolve_neg())

    def state(self, x: Tensor, thorough: bool) -> tuple[Any, np.ndarray | None]:
        """An inference tensor has no version, and no version counts changes through `.data` or `.numpy()`."""
        version = None if x.is_inference() else x._version
        readable = (thorough or version is None) and x.is_cpu and is_direct([x])
        return version, tensors.to_numpy(x) if readable and x.data_ptr() else None

    def as_bool(self, x: Tensor) -> Tensor:
        return x != 0 if is_exporting_onnx() else x.view(torch.bool)  # ONNX has no view as another type

    def as_bytes(self, x: Tensor) -> Tensor:
        return x.view(torch.uint8)

    def shape_only(self, shape: Sequence[Any], like: Tensor) -> Tensor:
        return tensors.shape_only(shape, like)

    def join_images(self, images: dict[int, Any]) -> tuple[Tensor, Tensor]:
        tables = [x if isinstance(x, Tensor) else to_tensor(x, f"boxes[{k}]") for k, x in images.items()]
        if len({(table.device, table.dtype) for table in tables}) > 1:
            if any(table.device != tables[0].device for table in tables):
                raise ArgumentTypeError(f"boxes must be on one device, got {[str(t.device) for t in tables]}")
            tables = [table.double() for table in tables]  # PyTorch's own promotion could round to 16 bits
        joined = tables[0] if len(tables) == 1 else torch.cat(tables)
        if joined.is_cpu and is_direct([joined]):  # NumPy is several times quicker
            counts = [table.shape[0] for table in tables]
            return joined, torch.from_numpy(np.array(list(images), np.int64).repeat(counts))
        indices = [table.new_full(table.shape[:1], k, dtype=torch.int64) for k, table in zip(images, tables)]
        return joined, torch.cat(indices)

    def stream(self, number: int) -> int:
        """torch.cuda.current_stream takes as long as a launch."""
        return torch._C._cuda_getCurrentRawStream(number)

    def upload(self, dtype: str, device: str, scalar: Any) -> Tensor:
        return torch.full((), scalar.item(), dtype=TORCH_DTYPES[dtype], device=device)


TORCH = TorchAdapter()


def run_in_pytorch(program: Program, *given: Any, out: Any = None) -> Sequence[Tensor]:
    """Run a program so that autograd, modes and transforms see it. Its tensors need hold no data."""
    named = zip(program.graph.arguments, given)
    values = [float(x) if key is None else to_tensor(x, name) for (name, key), x in named]
    if out is None:
        return run(program, values)
    _refuse_autograd([out, *values])
    first, *others = run(program, values)
    check_out(TORCH, out, TORCH.info(first, "the result"))
    return [out.copy_(first), *others]


def _refuse_autograd(values: Sequence[Any]) -> None:
    if needs_autograd(values):
        raise GradientError("out= does not work with autograd; leave it out, or use torch.no_grad()")
