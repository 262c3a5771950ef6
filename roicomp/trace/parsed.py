"""Kernels compiled from text."""

from typing import Any

from roicomp.trace.pytorch import is_torch_tensor


class ParsedKernel:
    """Like the kernel that it holds, but tensors in give tensors out. It has no graph, and so no autograd."""

    def __init__(self, kernel: Any):
        self.kernel = kernel

    def __call__(self, *args: Any, out: Any = None) -> Any:
        if any(map(is_torch_tensor, (*args, out))):
            from roicomp.torch.calls import run_without_graph

            return run_without_graph(self.kernel, args, out)
        return self.kernel(*args, out=out)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("kernel"), name)

    def __repr__(self) -> str:
        return repr(self.kernel)
