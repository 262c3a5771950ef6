"""The contract between machine code and its callers: two entry points, on blocks of 64-bit words.

`prepare(sizes)` checks the inputs' sizes, writes those of the results and the workspace, and gives a status.

    sizes: threads, 3 failure values, workspace bytes; each array input's sizes, then its strides in
           elements; each result's sizes

`run(call)` does the work. Up to `threads` threads may call it on one block, and any number can finish it.

    call:  address of sizes, 3 failure values, status, address of the workspace; each input's address, or a
           float's bits; each result's address; COUNTERS zeros for each nest

A status is 0, or 1 + the position of a message in the signature. Failure values are float64.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from roicomp.runtime.arrays import Spec

PREPARE, RUN = "roicomp_prepare", "roicomp_run"

THREADS, FAILURE_VALUES, WORKSPACE_BYTES, FIRST_SIZE = 0, 1, 4, 5
SIZES, STATUS, WORKSPACE, FIRST_ARGUMENT = 0, 4, 5, 6
COUNTERS = 3
ALIGNMENT = 64
"""Of the workspace, in bytes."""


@dataclass(frozen=True)
class Signature:
    names: tuple[str, ...]
    inputs: tuple[Spec | None, ...]
    """None stands for a float."""
    outputs: tuple[Spec, ...]
    options: tuple[dict[str, Any], ...]
    """Each ROI op's name and attributes."""
    messages: tuple[str, ...]
    nests: int
    parallel: bool

    def failure(self, status: int, values: Sequence[float]) -> str:
        return re.sub(
            r"\{([012])\}", lambda field: f"{values[int(field[1])]:.16g}", self.messages[status - 1]
        )


@dataclass(frozen=True)
class Binary:
    """An object file, and what it takes and gives."""

    signature: Signature
    code: bytes

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self.signature)).encode() + b"\n" + self.code

    @classmethod
    def from_bytes(cls, data: bytes) -> "Binary":
        header, _, code = data.partition(b"\n")
        fields = json.loads(header)
        for group in ("inputs", "outputs"):
            fields[group] = [spec and Spec(**spec) for spec in fields[group]]
        fields.update({name: tuple(value) for name, value in fields.items() if isinstance(value, list)})
        return cls(Signature(**fields), code)
