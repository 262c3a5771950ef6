"""What the commands share about passes: `--load`, and the list in their help."""

import dataclasses
import inspect
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path

from xdsl.ir import Dialect, Operation
from xdsl.passes import ModulePass
from xdsl.utils.hints import type_repr

from roicomp.ir.text.parsing import USERS_OPS
from roicomp.schedules.registry import PASSES, find_pass, register_pass


def add_load_option(parser: ArgumentParser) -> None:
    purpose = "run this Python file, and accept the passes and ops that it defines or imports"
    parser.add_argument("--load", action="append", default=[], metavar="FILE", help=purpose)


def load(paths: Iterable[str]) -> None:
    for path in paths:
        loader = SourceFileLoader(f"loaded_{Path(path).stem}", path)
        spec = spec_from_loader(loader.name, loader)
        assert spec is not None
        module = sys.modules[loader.name] = module_from_spec(spec)  # dataclasses look their module up
        sys.path.append(str(Path(path).resolve().parent))  # as for a script, its neighbours can be imported
        loader.exec_module(module)
        for value in vars(module).values():
            for each in value.operations if isinstance(value, Dialect) else [value]:
                _register(each)


def _register(kind: object) -> None:
    if not (isinstance(kind, type) and "name" in vars(kind)):
        return
    if kind.__module__.partition(".")[0] in ("roicomp", "roicomp_dialects", "xdsl"):
        return
    if issubclass(kind, ModulePass):
        register_pass(kind)
    elif issubclass(kind, Operation):
        USERS_OPS[kind.name] = kind


def list_passes(parser: ArgumentParser) -> None:
    """At the end of a command's help."""
    title = "roicomp's passes, as in -p 'roi-fuse,roi-tile{axis=c size=16}'. xDSL's own may stand among them:"
    parser.formatter_class = RawDescriptionHelpFormatter
    parser.epilog = "\n\n".join([title, *map(_describe, map(find_pass, PASSES))]).replace("%", "%%")


def _describe(kind: type[ModulePass]) -> str:
    options = [
        f"{option.name}: {type_repr(option.type)}"
        + ("" if option.default is dataclasses.MISSING else f" = {option.default!r}")
        for option in sorted(dataclasses.fields(kind), key=lambda option: option.kw_only is True)
    ]
    summary = (inspect.getdoc(kind) or "").partition("\n")[0]
    return f"  {kind.name}" + (f"{{{', '.join(options)}}}" if options else "") + f"\n      {summary}"
