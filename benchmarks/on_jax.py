"""The box workload on JAX arrays, beside the same call on NumPy arrays: `python -m benchmarks.on_jax`."""

import jax
from tabulate import tabulate

import roicomp as rc
from benchmarks.ours import program
from benchmarks.timing import FULL, Contender, check, medians
from benchmarks.workloads import WORKLOADS


def main() -> None:
    rc.set_num_threads(1)
    function, arrays = program(WORKLOADS["box"])
    placed, staged = list(map(jax.device_put, arrays)), jax.jit(function)
    numpy, *others = contenders = [
        Contender("NumPy", lambda: function(*arrays)),
        Contender("JAX", lambda: jax.device_get(function(*placed))),
        Contender("jax.jit", lambda: jax.device_get(staged(*placed))),
    ]
    for other in others:
        check(numpy.result(), other)
    seconds = medians(contenders, FULL)
    rows = [
        (name, f"{1e3 * time:.1f} ms", f"{time / seconds['NumPy']:.2f}×") for name, time in seconds.items()
    ]
    print(tabulate(rows, ("Call", "Time", "Of NumPy's"), "github"))


if __name__ == "__main__":
    main()
