"""What only a fresh process can show: the time to a first result, and peak memory."""

import gc
import math
import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import roicomp as rc
from benchmarks.compare import Case, Settings
from benchmarks.ours import ours, program
from benchmarks.report import Row
from benchmarks.timing import Disagreement
from benchmarks.workloads import Problem, arrays
from roicomp.runtime.memory import release_memory

SCRIPT = """
import sys, numpy as np
{imports}
set_num_threads(1)
x, boxes = (wrap(np.load(path)) for path in sys.argv[1:])
y = roi_align(x, boxes, {p.size}, {p.scale}, {p.ratio}, True)
print(float(abs(y[-1]).sum()), flush=True)
"""
OUR_IMPORTS = "from roicomp import roi_align, set_num_threads; wrap = np.asarray"
THEIR_IMPORTS = "from torch import from_numpy as wrap, set_num_threads; from torchvision.ops import roi_align"
BYTES_PER_THREAD = 4e6
BYTES_PER_TAP = 8
LEAST_TAPS, BYTES_PER_BIN, BYTES_PER_BOX = 4, 4, 128


def _first_result(script: str, files: list[Path], cache: Path) -> tuple[float, float]:
    """The seconds until the script prints, which leaves out its exit, and what it printed."""
    command, environment = (
        [sys.executable, "-c", script, *files],
        os.environ | {"ROICOMP_CACHE_DIR": str(cache)},
    )
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as child:
        line = child.stdout.readline()
        return time.perf_counter() - start, float(line)


def start_up(case: Case, settings: Settings, row: Row) -> None:
    p, warm = case.problem, "warm" in case.label
    our_script, their_script = (SCRIPT.format(imports=text, p=p) for text in (OUR_IMPORTS, THEIR_IMPORTS))
    our_times, their_times = [], []
    with tempfile.TemporaryDirectory() as name:
        folder, data = Path(name), arrays(p)
        files = [folder / "x.npy", folder / "boxes.npy"]
        for file, array in zip(files, (data.maps[0], data.boxes)):
            np.save(file, array)
        if warm:
            _first_result(our_script, files, folder / "warm")
        for number in range(settings.effort.least_rounds):
            seconds, value = _first_result(our_script, files, folder / ("warm" if warm else f"empty{number}"))
            our_times.append(seconds)
            if settings.peers:
                seconds, expected = _first_result(their_script, files, folder)
                their_times.append(seconds)
                if not math.isclose(value, expected, rel_tol=1e-4):
                    raise Disagreement(f"our script printed {value}, and torchvision's {expected}")
    row.ours = statistics.median(our_times)
    row.rivals = {"torchvision": statistics.median(their_times)} if their_times else {}


def workspace_size(p: Problem) -> int:
    function, arguments = program(p)
    rc.set_num_threads(p.threads)
    return rc.jit(function).lower(*arguments).compile().workspace_size(*arguments)


def scratch_bound(p: Problem) -> float:
    """A copy of the maps in the sums' type, each box's taps along each axis, and 4 MB a thread.

    A bin's taps are the pixels that it spans, or two for each of a fixed number of samples, and count as at
    least four. An index costs a few bytes more for each bin and box.
    """
    corners = arrays(p).corners
    bins = np.array(p.size[::-1])
    pixels = (corners[:, 3:] - corners[:, 1:3]) * p.scale
    taps = np.full_like(pixels, 2 * p.ratio) if p.ratio > 0 else np.ceil(pixels / bins) + 1
    plans = (bins * (BYTES_PER_TAP * np.maximum(taps, LEAST_TAPS) + BYTES_PER_BIN)).sum()
    plans += BYTES_PER_BOX * p.boxes
    maps = sum(map(math.prod, p.map_shapes)) * (8 if p.dtype == "float64" else 4)
    return float(maps + plans + p.threads * BYTES_PER_THREAD)


def scratch_memory(case: Case, _: Settings, row: Row) -> None:
    p, row.unit = case.problem, "B"
    row.beside = {"workspace_size": workspace_size(p)}
    if sys.platform == "linux":
        # Freed blocks must go back to the system, or the measured call would find them resident.
        environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "NUMPY_MADVISE_HUGEPAGE": "0"}
        printed = subprocess.check_output(
            [sys.executable, "-m", __name__],
            input=pickle.dumps(p),
            env=environment,
            cwd=Path(__file__).parents[1],
        )
        row.beside["peak RSS less the result"] = int(printed)
    row.ours, row.rivals = max(*row.beside.values(), 1), {"bound": scratch_bound(p)}


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _peak_growth(p: Problem) -> int:
    us = ours(p)
    us.result()  # compiling takes memory too
    time.sleep(0.1)  # a thread that woke late still holds that call's memory
    gc.collect()
    release_memory()
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak again from the present size
    before = _peak_bytes()
    result = us.call()
    results = result if isinstance(result, list) else [result]
    return max(_peak_bytes() - before - sum(part.nbytes for part in results), 0)


if __name__ == "__main__":
    print(_peak_growth(pickle.load(sys.stdin.buffer)))
