"""A kernel for C programs: an object file, and a typed header for its entry points (runtime/abi.py)."""

import hashlib
import re
from collections.abc import Iterator
from importlib.resources import files
from string import Template

from roicomp.backend.codegen import CodeGenerator
from roicomp.backend.linker import link
from roicomp.backend.targets import Target
from roicomp.errors import ArgumentError
from roicomp.runtime import abi
from roicomp.runtime.arrays import CHANNELS_LAST, Spec

LIBRARY_SUFFIXES = (".so", ".dylib", ".dll")
C_TYPES = {"float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t"}
UNIT_AXES = {"strided_rows": -1, "strided_channels": 1}


def export(generator: CodeGenerator, name: str, suffix: str) -> dict[str, bytes]:
    """The contents of the files, by their suffixes: the header, and an object file or a shared library."""
    if not isinstance(name, str) or not re.fullmatch(r"(?!roicomp)[A-Za-z][A-Za-z0-9_]*", name):
        raise ArgumentError(
            "name must be ASCII letters, digits and _, starting with a letter and not with 'roicomp';"
            f" got {name!r}"
        )
    signature, target = generator.signature, generator.target
    # A header then links only with an object file whose blocks it lays out rightly.
    symbol = f"roicomp_{name}_{hashlib.sha256(repr(signature).encode()).hexdigest()[:8]}"
    code = generator.binary({abi.PREPARE: f"{symbol}_prepare", abi.RUN: f"{symbol}_run"}).code
    parts = _Header(name, signature)
    header = Template(files(__package__).joinpath("export.h.in").read_text("utf-8")).substitute(
        {key: value for key, value in vars(abi).items() if key.isupper()},
        name=name,
        symbol=symbol,
        target=f"{target.triple}, for the CPU {target.cpu}",
        cpu_test=cpu_test(target),
        wrong_cpu=_literal(wrong_cpu(target)),
        size_words=signature.offsets.size_words,
        call_words=signature.offsets.call_words,
        fields="\n    ".join(parts.fields),
        messages="\n        ".join(f"{_literal(message)}," for message in signature.messages),
        describe="\n    ".join(parts.describe),
        measure="\n    ".join(parts.measure),
        checks="\n    ".join(parts.checks),
        arguments="\n    ".join(parts.arguments),
    )
    if suffix in LIBRARY_SUFFIXES:
        code = link([code], target, f"#define ROICOMP_{name}_API\n{header}".encode())
    return {suffix: code, ".h": header.encode()}


def cpu_test(target: Target) -> str:
    """A C expression for GCC and Clang: whether the CPU that it runs on can run the target's code."""
    tests = " && ".join(f'__builtin_cpu_supports("{feature}")' for feature in target.needs)
    return f"(__builtin_cpu_init(), {tests})" if target.is_x86 and tests else "1"


def wrong_cpu(target: Target) -> str:
    return f"this code needs a CPU with {', '.join(target.needs)}. Build it for an older target"


class _Header:
    """The lines of the header that depend on the signature, by the place in export.h.in where they go."""

    def __init__(self, name: str, signature: abi.Signature):
        self.name, offsets = name, signature.offsets
        self.fields: list[str] = []
        self.describe: list[str] = []
        self.measure: list[str] = []
        self.checks: list[str] = []
        self.arguments: list[str] = []
        for k, (field, spec) in enumerate(zip(_field_names(signature.names), signature.inputs)):
            if spec is None:
                self.add_float(field)
            else:
                self.add_array(field, spec, offsets.input_shapes[k].start, offsets.input_strides[k].start)
        for k, spec in enumerate(signature.outputs):
            self.add_result(f"out_{k}", spec, offsets.result_shapes[k].start)

    def add_float(self, field: str) -> None:
        self.fields.append(f"double {field};")
        self.pass_word(f"call->{field}")

    def add_array(self, field: str, spec: Spec, sizes: int, strides: int) -> None:
        rank, strided = len(spec.shape), spec.layout.startswith("strided")
        given = {"shape": sizes, "strides": strides} if strided else {"shape": sizes}
        count = f"roicomp_{self.name}_count(call->{field}.shape, {rank})" if rank else "1"
        self.declare(field, spec, "const ", [f"{member}[{rank}]" for member in given if rank], count)
        if not rank:
            return
        shape = [f"call->{field}.shape[{axis}]" for axis in range(rank)]
        if wrong := [f"{found} != {size}" for found, size in zip(shape, spec.shape) if size is not None]:
            self.describe += self.refusal(" || ".join(wrong), f"{field} must be {spec}")
        message = f"{field} must have sizes of 0 or more, and at most 2^48 elements"
        self.describe += self.refusal(f"{count} < 0", message)
        for member, position in given.items():
            operands = f"sizes + {position}, call->{field}.{member}, {8 * rank}"
            self.describe.append(f"memcpy({operands});")
            self.checks += self.refusal(f"memcmp({operands})", f"{field}.{member} has changed; prepare again")
        if spec.layout in UNIT_AXES:
            axis = UNIT_AXES[spec.layout] % rank
            gaps = f"{shape[axis]} > 1 && call->{field}.strides[{axis}] != 1"
            self.describe += self.refusal(gaps, f"{field} must have a stride of 1 along axis {axis}")
        if not strided:
            stride = "1"
            for axis in reversed(CHANNELS_LAST if spec.layout == "channels_last" else range(rank)):
                self.describe.append(f"sizes[{strides + axis}] = {stride};")
                stride = f"sizes[{strides + axis}] * sizes[{sizes + axis}]"

    def add_result(self, field: str, spec: Spec, position: int) -> None:
        rank, sizes, count = len(spec.shape), f"sizes + {position}", f"call->{field}.count"
        self.declare(field, spec, "", [f"shape[{rank}]", "count"] if rank else ["count"], count)
        if rank:
            self.measure.append(f"memcpy(call->{field}.shape, {sizes}, {8 * rank});")
        self.measure.append(f"{count} = roicomp_{self.name}_count({sizes}, {rank});")

    def declare(self, field: str, spec: Spec, qualifier: str, numbers: list[str], count: str) -> None:
        members = f"{qualifier}{C_TYPES.get(spec.dtype, f'{spec.dtype}_t')} *data;"
        members += f" int64_t {', '.join(numbers)};" if numbers else ""
        self.fields.append(f"struct {{ {members} }} {field}; /* {spec} */")
        self.checks += self.refusal(f"!call->{field}.data && {count} > 0", f"{field}.data is NULL")
        self.pass_word(f"call->{field}.data")

    def pass_word(self, value: str) -> None:
        self.arguments.append(f"memcpy(block + {abi.FIRST_ARGUMENT + len(self.arguments)}, &{value}, 8);")

    def refusal(self, condition: str, message: str) -> list[str]:
        return [
            f"if ({condition})",
            f"    return roicomp_{self.name}_fail(call, {_literal(message)}, sizes);",
        ]


def _field_names(names: tuple[str, ...]) -> Iterator[str]:
    """The prefix keeps a user's name from being a keyword or a macro."""
    taken = set()
    for name in names:
        field = "in_" + re.sub(r"\W", "_", name, flags=re.ASCII)
        while field in taken:
            field += "_"
        taken.add(field)
        yield field


def _literal(text: str) -> str:
    """A C string. A question mark after another would start a trigraph."""
    escaped = re.sub(rb'[^ -~]|["\\]|(?<=\?)\?', lambda byte: b"\\%03o" % byte[0][0], text.encode())
    return f'"{escaped.decode()}"'
