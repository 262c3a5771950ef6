"""The contract between machine code and its callers: two entry points, on blocks of 64-bit words.

`prepare(sizes)` checks the inputs' sizes, writes those of the results and the workspace, and gives a status.

    sizes: threads, 3 failure values, workspace bytes; each array input's sizes, then its strides in
           elements; each result's sizes; in a kernel that has variants, the one that `prepare` chose

`run(call)` does the work. Up to `threads` threads may call it on one block, and any number can finish it.

    call:  address of sizes, 3 failure values, status, address of the workspace; each input's address, or a
           float's bits; each result's address; COUNTERS zeros for each nest

A status is 0, or 1 + the position of a message in the signature. Failure values are float64.
The constants below give the positions that are fixed, and `Offsets` those that depend on the signature.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from roicomp.runtime.arrays import Spec

PREPARE, RUN = "roicomp_prepare", "roicomp_run"

THREADS, FAILURE_VALUES, WORKSPACE_BYTES, FIRST_SIZE = 0, 1, 4, 5
SIZES, STATUS, WORKSPACE, FIRST_ARGUMENT = 0, 4, 5, 6
COUNTERS = 3
ALIGNMENT = 64
"""Of the workspace, in bytes."""
FAILURE_FIELD = re.compile(r"\{([012])\}")
"""In a message, the place of a failure value."""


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
    has_variants: bool = False

    @cached_property
    def offsets(self) -> "Offsets":
        return Offsets(self)

    def failure(self, status: int, values: Sequence[float]) -> str:
        return FAILURE_FIELD.sub(lambda field: f"{values[int(field[1])]:.16g}", self.messages[status - 1])


class Offsets:
    """Where a signature's values lie in the two blocks, in words."""

    def __init__(self, signature: Signature):
        self.size_words = FIRST_SIZE
        ranks = {k: len(spec.shape) for k, spec in enumerate(signature.inputs) if spec}
        self.input_shapes: dict[int, slice] = {}
        self.input_strides: dict[int, slice] = {}
        """Both by an array's position among the inputs."""
        for k, rank in ranks.items():
            self.input_shapes[k], self.input_strides[k] = self._reserve(rank), self._reserve(rank)
        self.result_shapes = [self._reserve(len(spec.shape)) for spec in signature.outputs]
        self.variant = self._reserve(signature.has_variants).start

        self.first_result = FIRST_ARGUMENT + len(signature.inputs)
        self.first_counter = self.first_result + len(signature.outputs)
        self.call_words = self.first_counter + COUNTERS * signature.nests
        inputs = "".join("Q" if spec else "d" for spec in signature.inputs)
        self.address_format = f"Q{inputs}{len(signature.outputs)}Q"
        """For `struct`: the words from WORKSPACE to the last result."""

    def _reserve(self, words: int) -> slice:
        self.size_words += words
        return slice(self.size_words - words, self.size_words)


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
