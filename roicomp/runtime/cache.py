"""The kernel cache, in memory and on disk. Any failure on disk only costs a compile."""

import hashlib
import os
import stat
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from roicomp.runtime import installation
from roicomp.runtime.abi import Binary
from roicomp.runtime.kernel import Kernel
from roicomp.runtime.locking import building_a_kernel

MOST_LOADED = 512
MOST_BYTES = 2**28
SUFFIX = ".kernel"
_DIGEST_SIZE = hashlib.sha256().digest_size


def cache_directory() -> Path | None:
    """None for a user with no home folder, as in many containers."""
    if chosen := os.environ.get("ROICOMP_CACHE_DIR"):
        return Path(chosen)
    with suppress(RuntimeError):
        folder = Path(platformdirs.user_cache_dir("roicomp"))
        if folder.is_absolute():  # older versions of platformdirs leave the ~ in place
            return folder
    return None


def entries() -> list[Path]:
    """The cache's own files, those that a killed process left half written included."""
    folder = cache_directory()
    return list(folder.glob(f"*{SUFFIX}")) if folder else []


@cache
def _environment() -> bytes:
    """Everything but the program that machine code depends on."""
    facts = [llvmlite.__version__, llvm.get_process_triple(), llvm.get_host_cpu_name()]
    return " ".join([*facts, llvm.get_host_cpu_features().flatten()]).encode() + installation.fingerprint()


def _entry_for(key: str) -> Path | None:
    """None if there is no folder, or no telling which code this process runs."""
    with suppress(OSError):
        if folder := cache_directory():
            name = hashlib.sha256(_environment() + key.encode()).hexdigest() + SUFFIX
            return folder / name if installation.is_unchanged() else None
    return None


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _is_trusted(status: os.stat_result) -> bool:
    """Entries are executed, so only this user's count, and those that none but root can have written.

    Windows reports no owner. There the folder's permissions decide, and the default one is private.
    """
    if not hasattr(os, "getuid") or status.st_uid == os.getuid():
        return True
    return status.st_uid == 0 and stat.S_ISREG(status.st_mode) and not status.st_mode & 0o022


def _is_for_all_users() -> bool:
    """Root fills a folder that it has named for others too, as when it builds an image."""
    return hasattr(os, "getuid") and os.getuid() == 0 and bool(os.environ.get("ROICOMP_CACHE_DIR"))


def _read(path: Path) -> Binary | None:
    with suppress(OSError), path.open("rb") as file:
        if _is_trusted(os.fstat(file.fileno())) and _is_trusted(path.lstat()):
            checksum, data = file.read(_DIGEST_SIZE), file.read()
            if checksum == _checksum(path, data):
                return Binary.from_bytes(data)
    return None


def _write(path: Path, binary: Binary) -> None:
    data = binary.to_bytes()
    with suppress(OSError):
        mode = 0o755 if _is_for_all_users() else 0o700
        path.parent.mkdir(mode, parents=True, exist_ok=True)
        temporary = path.with_name(uuid.uuid4().hex + SUFFIX)
        try:
            with open(temporary, "xb", opener=partial(os.open, mode=mode & 0o666)) as file:
                file.write(_checksum(path, data) + data)
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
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


def load_kernel(
    key: str,
    build: Callable[[], Binary],
    kind: type[Kernel] = Kernel,
    announce: Callable[[float], None] = lambda seconds: None,
) -> Kernel:
    """The kernel for a key that covers the program, its schedule and its target.

    If it has to be built, `announce` gets the seconds that that took.
    """
    with building_a_kernel():
        loaded = _slot(key)
        if not loaded:
            path = _entry_for(key)
            # A dump of the passes needs them to run.
            binary = _read(path) if path and not os.environ.get("ROICOMP_DUMP_DIR") else None
            start, is_new = time.perf_counter(), binary is None
            if binary is None:
                binary = build()
                if path and installation.is_unchanged():  # building imports the compiler
                    _write(path, binary)
            loaded.append(kind(binary))
            if is_new:  # last, since a warning may be raised
                announce(time.perf_counter() - start)
        return loaded[0]
