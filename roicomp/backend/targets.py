"""The CPUs and GPUs that we compile for, and what schedules and the emitter need to know about them."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from roicomp.errors import ArgumentError

COMPUTE_CAPABILITIES = (70, 75, 80, 86, 89, 90)
"""A CUDA driver compiles PTX for any later GPU too."""

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_NVPTX = "nvptx64-nvidia-cuda"
_AVX2 = "+avx2,+bmi2,+fma,+f16c"


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str
    features: str
    tuned_for: str = ""
    """A CPU whose timings guide LLVM's choices, if not `cpu`."""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_windows(self) -> bool:
        return "-windows" in self.triple

    @property
    def is_gpu(self) -> bool:
        return self.triple == _NVPTX

    @property
    def vector_bits(self) -> int:
        return 512 if self.has("avx512vl") else 256 if self.has("avx2") else 128

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bits < 512 else 32

    @property
    def converts_half(self) -> bool:
        return not self.is_x86 or self.has("f16c")

    @property
    def runs_here(self) -> bool:
        host = find_target("cpu")
        return self.triple == host.triple and all(map(host.has, self.needs))

    @property
    def exported(self) -> "Target":
        """The target for code that leaves this process. It uses only features that the code can test for."""
        named = [each for each in map(find_target, _NAMED) if self.name == "cpu" and each.runs_here]
        if not named:
            return self
        byte_shuffles = ",+avx512vbmi" if self.has("avx512vbmi") else ""
        return replace(named[0], features=named[0].features + byte_shuffles, tuned_for=self.cpu)

    @property
    def needs(self) -> list[str]:
        """The features to test a CPU for. The others come with the architecture, or with AVX2."""
        listed = [feature[1:] for feature in self.features.split(",") if feature.startswith("+")]
        return [feature for feature in listed if feature not in ("sse2", "neon", "f16c")]

    def machine(self) -> Any:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        options = {"cpu": self.cpu, "features": self.features, "opt": 2, "reloc": "pic", "codemodel": "small"}
        if self.is_windows:  # its JIT linker may put code and constants over 2 GiB apart
            options |= {"reloc": "static", "codemodel": "large"}
        return llvm.Target.from_triple(self.triple).create_target_machine(**options)


_NAMED = {
    "cpu:avx512": (_X86, "x86-64-v4", f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"),
    "cpu:avx2": (_X86, "x86-64-v3", _AVX2),
    "cpu:sse2": (_X86, "x86-64", "+sse2"),
    "cpu:neon": (_ARM, "generic", "+neon"),
    **{f"cuda:sm_{number}": (_NVPTX, f"sm_{number}", "") for number in COMPUTE_CAPABILITIES},
}
TARGETS = ("cpu", *_NAMED)


@cache
def _host() -> Target:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if triple.startswith(("aarch64", "arm64")):  # every such CPU has it, but LLVM lists nothing for Apple's
        features["neon"] = True
    return Target("cpu", triple, llvm.get_host_cpu_name(), features.flatten())


def find_target(name: str) -> Target:
    """ "cpu" is this machine. Another of its architecture shares its operating system; the rest are Linux."""
    if not isinstance(name, str) or name not in TARGETS:
        raise ArgumentError(f"target must be one of {', '.join(TARGETS)}; got {name!r}")
    if name == "cpu":
        return _host()
    triple, cpu, features = _NAMED[name]
    same = _host().triple.replace("arm64", "aarch64").partition("-")[0] == triple.partition("-")[0]
    return Target(name, _host().triple if same else triple, cpu, features)
