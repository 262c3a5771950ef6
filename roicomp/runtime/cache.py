"""The kernel cache, in memory and on disk. Any failure on disk only costs a compile."""

import hashlib
import importlib.util
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from roicomp.runtime.abi import Binary
from roicomp.runtime.kernel import Kernel
from roicomp.runtime.locking import compiling

MOST_LOADED = 512
MOST_BYTES = 2**28
SUFFIX = ".kernel"
_DIGEST_SIZE = hashlib.sha256().digest_size


def cache_directory() -> Path:
    return Path(os.environ.get("ROICOMP_CACHE_DIR") or platformdirs.user_cache_dir("roicomp"))


def entries() -> list[Path]:
    """The cache's own files, those that a killed process left half written included."""
    return list(cache_directory().glob(f"*{SUFFIX}"))


def _package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


@cache
def _environment() -> bytes:
    """Everything but the program that machine code depends on."""
    from importlib.metadata import version

    facts = [llvmlite.__version__, version("xdsl"), llvm.get_process_triple(), llvm.get_host_cpu_name()]
    digest = hashlib.sha256(" ".join([*facts, llvm.get_host_cpu_features().flatten()]).encode())
    for package in ("roicomp", "roicomp_dialects"):
        for source in sorted(_package_folder(package).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.digest()


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _read(path: Path) -> Binary | None:
    with suppress(OSError), path.open("rb") as file:
        # Entries are executed, so those of other users are not trusted.
        if not hasattr(os, "getuid") or os.fstat(file.fileno()).st_uid == os.getuid():
            checksum, data = file.read(_DIGEST_SIZE), file.read()
            if checksum == _checksum(path, data):
                return Binary.from_bytes(data)
    return None


def _write(path: Path, binary: Binary) -> None:
    data = binary.to_bytes()
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(SUFFIX, dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(path, data) + data)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)
        _trim()


def _trim() -> None:
    """Drop the oldest entries."""
    total = 0
    for status, path in sorted(((path.stat(), path) for path in entries()), key=lambda e: -e[0].st_mtime):
        total += status.st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)


@lru_cache(MOST_LOADED)
def _slot(key: str) -> list[Kernel]:
    """Holds a key's kernel once it is loaded. `load_kernel` itself cannot be cached: `build` is no key."""
    return []


def load_kernel(key: str, build: Callable[[], Binary]) -> Kernel:
    """The host's kernel for a key that covers the program and its schedule."""
    with compiling:
        loaded = _slot(key)
        if not loaded:
            path = cache_directory() / (hashlib.sha256(_environment() + key.encode()).hexdigest() + SUFFIX)
            # A dump of the passes needs them to run.
            binary = None if os.environ.get("ROICOMP_DUMP_DIR") else _read(path)
            if binary is None:
                binary = build()
                _write(path, binary)
            loaded.append(Kernel(binary))
        return loaded[0]
