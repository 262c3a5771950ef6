"""Machine code, loaded and callable on arrays."""

import ctypes
import struct
import sys
import uuid
from collections.abc import Sequence
from functools import lru_cache
from itertools import count
from typing import Any

import llvmlite.binding as llvm

from roicomp.errors import ArgumentTypeError
from roicomp.runtime import abi
from roicomp.runtime.adapters import adapter_of
from roicomp.runtime.checks import to_argument
from roicomp.runtime.launch import Launch
from roicomp.runtime.launch_cache import cached
from roicomp.runtime.locking import compiling

KERNELS_PER_LINKER = 16
"""A linker keeps 10 KB for each library that it has ever held, and goes with the last of its kernels."""
_links = count()


def linker() -> Any:
    return _new_linker(next(_links) // KERNELS_PER_LINKER)


@lru_cache(maxsize=1)
def _new_linker(number: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps code and constants separately. In a process as large as PyTorch's they can land
    # over 2 GiB apart, and it aborts. JITLink keeps them together.
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")


class Kernel:
    """A compiled program. `inputs` (None for a float), `outputs` and `options` describe it."""

    def __init__(self, binary: abi.Binary):
        self.binary, self.signature = binary, binary.signature
        self.inputs, self.outputs = self.signature.inputs, self.signature.outputs
        self.options = self.signature.options
        builder = llvm.JITLibraryBuilder().add_object_img(binary.code).add_current_process()
        with compiling:
            # The code stays mapped while this is referenced.
            self.library = (
                builder.export_symbol(abi.PREPARE).export_symbol(abi.RUN).link(linker(), uuid.uuid4().hex)
            )
        self.prepare = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(self.library[abi.PREPARE])
        self.run: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.library[abi.RUN])
        vars(self.run)["library"] = self.library  # a late thread may outlive the kernel
        offsets = self.signature.offsets
        self.sizes_block: Any = ctypes.c_int64 * offsets.size_words
        self.call_block = ctypes.c_int64 * offsets.call_words
        self.call_format = struct.Struct(f"Q{8 * (abi.WORKSPACE - 1)}x{offsets.address_format}")

    def __reduce__(self) -> Any:
        raise ArgumentTypeError(
            "machine code suits one CPU and cannot be pickled; pickle the rc.jit function"
        )

    def __repr__(self) -> str:
        inputs = ", ".join(
            f"{name}: {spec or 'float'}" for name, spec in zip(self.signature.names, self.inputs)
        )
        return f"<{type(self).__name__} ({inputs}) -> {', '.join(map(str, self.outputs))}>"

    def __call__(self, *args: Any, out: Any = None) -> Any:
        """The results are in the arguments' library. With no graph, there is no autograd."""
        values = [adapter_of(x).untracked(x) for x in self.arguments(args)]
        results = cached(self.bind, values)(*values, out=out)
        return results[0] if len(results) == 1 else tuple(results)

    def workspace_size(self, *args: Any) -> int:
        """The bytes of scratch that a call on these arguments needs, at the current number of threads."""
        return self.bind(self.arguments(args)).workspace_size()

    def arguments(self, args: Sequence[Any]) -> list[Any]:
        """A caller's values as the arrays and floats that `bind` and its launch take."""
        if len(args) != len(self.inputs):
            raise ArgumentTypeError(f"{self!r} takes {len(self.inputs)} arguments, got {len(args)}")
        return list(map(to_argument, args, self.signature.names, self.inputs))

    def bind(self, examples: Sequence[Any]) -> Launch:
        return Launch(self, examples)
