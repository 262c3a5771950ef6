"""Which code this process runs, for the key of the kernel cache.

Modules are imported as they are needed, so the files describe the process only while they stay as they were
when roicomp was first imported. That is when this module notes their state.
"""

import fnmatch
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import all_suffixes
from typing import NamedTuple

_SUFFIXES = tuple(all_suffixes())


class Stamp(NamedTuple):
    """No tool can rewrite a file and keep all of these."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: str) -> "Stamp":
        status = os.stat(path)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _modules_in(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(_SUFFIXES) and entry.is_file():
            yield entry.path
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _modules_in(entry.path)


def code_files(package: str, whole: bool = True) -> list[str]:
    """The files that a package is loaded from, or unless `whole` just those of its first module."""
    spec = importlib.util.find_spec(package)
    if spec and spec.origin and os.path.isfile(spec.origin):
        return list(_modules_in(os.path.dirname(spec.origin))) if whole else [spec.origin]
    if archive := getattr(spec and spec.loader, "archive", None):
        return [os.path.abspath(archive)]
    if getattr(sys, "frozen", False):
        # PyInstaller keeps modules in the executable, or on request in a file beside it.
        return [sys.executable, *filter(os.path.isfile, [os.path.splitext(sys.executable)[0] + ".pkg"])]
    raise FileNotFoundError(f"no file holds the code of {package}")


def _first_stamps() -> dict[str, Stamp]:
    try:
        dialects = code_files("roicomp_dialects")
        paths = [*code_files("roicomp"), *dialects, *code_files("xdsl", whole=False)]
        stamps = {path: Stamp.of(path) for path in paths}
    except OSError:
        return {}
    # The dialects need no roicomp, so they may have been imported long before it.
    if early := sys.modules.get("roicomp_dialects"):
        imported = getattr(early, "IMPORTED_AT", 0)
        return stamps if all(stamps[path].changed < imported for path in dialects) else {}
    return stamps


_stamps = _first_stamps()
"""Empty if the code is unknown, or once it has changed."""


def is_unchanged() -> bool:
    """Whether every module so far came from the files as they are now."""
    global _stamps
    try:
        if any(Stamp.of(path) != stamp for path, stamp in _stamps.items()):
            _stamps = {}
    except OSError:
        _stamps = {}
    return bool(_stamps)


def xdsl_release() -> str:
    """The name of xDSL's metadata folder, which has its version. `importlib.metadata` is slow to import."""
    (first,) = code_files("xdsl", whole=False)
    site, package = os.path.split(os.path.dirname(first))
    names = os.listdir(site) if package == "xdsl" else []
    return " ".join(sorted(fnmatch.filter(names, "xdsl-*.dist-info")))


def fingerprint() -> bytes:
    """Of the files' contents, so that equal installations share kernels. Ask `is_unchanged` afterwards."""
    release = xdsl_release()  # a bundle or a clone has none
    digest, paths = hashlib.sha256(release.encode()), [*_stamps, *([] if release else code_files("xdsl"))]
    for path in dict.fromkeys(paths):
        with open(path, "rb", buffering=0) as file:
            while block := file.read(2**16):
                digest.update(block)
        digest.update(b"\0")
    return digest.digest()
