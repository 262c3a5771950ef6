"""Linking kernels into a shared library, with the system's C compiler."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from roicomp.backend.targets import Target, find_target
from roicomp.errors import Error


class LinkError(Error, RuntimeError):
    """There is no C compiler for the target, or it failed."""


def _compiler(target: Target) -> list[str]:
    native = target.triple == find_target("cpu").triple
    default = "cc" if native else f"{target.triple.replace('-unknown', '')}-gcc"
    command = shlex.split(os.environ.get("CC", ""), posix=os.name == "posix") or [default]
    if not shutil.which(command[0]):
        raise LinkError(
            f"a shared library for {target.name} needs the C compiler {command[0]}; install it, or set CC"
        )
    return command


def link(objects: Sequence[bytes], target: Target, source: bytes = b"") -> bytes:
    """A shared library of these object files, and of any C source that goes with them."""
    files = {f"{k}.o": code for k, code in enumerate(objects)} | ({"source.c": source} if source else {})
    command = [*_compiler(target), "-shared", "-fPIC", "-O1"]
    with tempfile.TemporaryDirectory(prefix="roicomp-") as folder:
        paths, library = [Path(folder, name) for name in files], Path(folder, "library.so")
        for path, data in zip(paths, files.values()):
            path.write_bytes(data)
        done = subprocess.run([*command, *paths, "-lm", "-o", library], capture_output=True)
        if done.returncode:
            raise LinkError(
                f"{command[0]} could not link the library: {done.stderr.decode(errors='replace')}"
            )
        return library.read_bytes()
