"""Turning the patches on and off. A library is patched once it is imported; the patch never imports it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Self

from roicomp.torch import allocator
from roicomp.torch.patches import attention, attention_layers, detections, grid, vision
from roicomp.torch.patches.base import Changes
from roicomp.torch.versions import require_supported_torch

INSTALLERS: list[tuple[str, Callable[[Changes, ModuleType], None]]] = [
    ("torch", grid.install),
    ("torchvision", vision.install),
    ("torchvision", detections.install),
    *attention.INSTALLERS,
    *attention_layers.INSTALLERS,
]
"""Each with the name of the module that it waits for."""

_MODULES = dict(INSTALLERS).keys()
_changes: Changes | None = None


def _install(changes: Changes, name: str) -> None:
    for module, install in INSTALLERS:
        if module == name:
            install(changes, sys.modules[name])


class _ImportHook:
    """A finder that leaves the finding to the others, and wraps the loader that they choose."""

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if name in _MODULES else ():
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, *where)) is not None:
                spec.loader = spec.loader and _PatchingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _PatchingLoader:
    def __init__(self, loader: Any):
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if _changes is not None:
            _install(_changes, module.__name__)


class Patch:
    """What `patch()` returns. At the end of a `with` block, it restores the state from before that call."""

    def __init__(self, was_patched: bool):
        self._was_patched = was_patched

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._was_patched:
            unpatch()


def patch() -> Patch:
    """Make `F.grid_sample`, torchvision's ROI ops and transformers' deformable attention use roicomp.

    It holds for CPU tensors in every thread, at once or from when each library is imported, and lasts until
    `unpatch()` or the end of a `with` block.
    """
    global _changes
    if _changes is not None:
        return Patch(was_patched=True)
    require_supported_torch()
    with Changes() as changes:
        changes.set(allocator, "gradients_may_grow", True)
        for name in filter(sys.modules.get, _MODULES):
            _install(changes, name)
        sys.meta_path.insert(0, hook := _ImportHook())
        changes.callback(lambda: hook in sys.meta_path and sys.meta_path.remove(hook))  # type: ignore[func-returns-value]
        _changes = changes.pop_all()
        _changes.names = changes.names
    return Patch(was_patched=False)


def unpatch() -> None:
    """Give every library its own code back. This does nothing if there is no patch."""
    global _changes
    if _changes is not None:
        _changes.close()
        _changes = None


def is_patched() -> bool:
    return _changes is not None


def patched() -> list[str]:
    """The full names of the functions that use roicomp now. It grows as further libraries are imported."""
    return [] if _changes is None else list(_changes.names)
