"""Export a graph, and call it from a C program that needs neither Python nor LLVM. Needs a C compiler, cc."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

import roicomp as rc

CALLER = r"""
#include <stdlib.h>
#include "head.h"

int main(void) {
    static float x[1][4][16][16];
    for (int k = 0; k < 4 * 16 * 16; k++) ((float *)x)[k] = k % 37 - 9;
    float boxes[2][5] = {{0, 4, 4, 40, 28}, {0, 20, 8, 60, 60}};

    head_call call = {.in_x = {(float *)x, {1, 4, 16, 16}}, .in_boxes = {(float *)boxes, {2, 5}}};
    if (head_prepare(&call, 1)) return fprintf(stderr, "%s\n", call.error), 1;

    call.out_0.data = malloc(call.out_0.count * sizeof(float));
    void *workspace = malloc(call.workspace_bytes);
    if (head_run(&call, workspace)) return fprintf(stderr, "%s\n", call.error), 1;

    for (int k = 0; k < call.out_0.count; k++) printf("%f ", call.out_0.data[k]);
    free(workspace);
    free(call.out_0.data);
    return 0;
}
"""


@rc.jit
def head(x, boxes):
    return rc.relu(rc.roi_align(x, boxes, 7, 0.25, 2)).mean(axis=(2, 3))


# Sizes of None are the C program's to choose. Add target="cpu:neon" to export for a 64-bit Arm CPU.
lowered = head.lower(rc.Spec((None, 4, None, None)), rc.Spec((None, 5)))

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    for path in lowered.export(folder / "head"):
        print(f"{path.name}: {path.stat().st_size} bytes")
    (folder / "main.c").write_text(CALLER)
    subprocess.run(["cc", "main.c", "head.o", "-lm", "-o", "main"], cwd=folder, check=True)
    from_c = np.array(subprocess.check_output([folder / "main"]).split(), float).reshape(2, 4)

x = (np.arange(4 * 16 * 16, dtype="float32") % 37 - 9).reshape(1, 4, 16, 16)
from_python = rc.interpret(head)(x, [[0, 4, 4, 40, 28], [0, 20, 8, 60, 60]])
print(f"from C:\n{from_c}\nfrom the interpreter:\n{from_python}")
np.testing.assert_allclose(from_c, from_python, rtol=1e-4)
