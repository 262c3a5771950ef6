"""The contract of runtime/abi.py for CUDA. The host object has the same two entry points, and does no work.

`prepare(sizes)` is unchanged. `run(launches)` reads the first of these words and writes the rest:

    launches: address of sizes, address of the PTX; each nest's blocks, then its threads to a block

The PTX has a kernel for each nest, to be launched in order.
All kernels take one parameter, by value:

    words:    the sizes block; the call block, from the workspace's address to the last result's
"""

PTX, FIRST_LAUNCH = 1, 2


def kernel_name(nest: int) -> str:
    return f"roicomp_nest_{nest}"
