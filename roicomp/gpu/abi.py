"""What abi.py's contract becomes for CUDA. The host object has the same two entry points, and does no work.

`prepare(sizes)` is unchanged. `run(launches)` reads the first of these words and writes the rest:

    launches: address of sizes, address of the PTX; each nest's blocks, then its threads to a block

The PTX has a kernel for each nest, to be launched in order.
All kernels take one parameter, by value:

    words:    the sizes block; address of the workspace; each input's address (a float's bits); each result's
"""

from roicomp.runtime import abi

PTX, FIRST_LAUNCH = 1, 2
ARCHITECTURES = (70, 75, 80, 86, 89, 90)
"""A driver compiles PTX for any later GPU too."""


def kernel_name(nest: int) -> str:
    return f"roicomp_nest_{nest}"


def first_address(signature: abi.Signature) -> int:
    """The length of the sizes block."""
    inputs = sum(2 * len(spec.shape) for spec in signature.inputs if spec)
    return abi.FIRST_SIZE + inputs + sum(len(spec.shape) for spec in signature.outputs)
