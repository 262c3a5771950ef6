"""Writing results to disk."""

import re
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from roicomp.ir.text.printing import to_text

if TYPE_CHECKING:
    from roicomp.compiler.driver import Lowered


def write_files(files: Mapping[Path, bytes]) -> list[Path]:
    """Write all of them, or leave none: a header without its object file would mislead a build."""
    opened = []
    try:
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                opened.append(path)
                file.write(data)
    except BaseException:
        for path in opened:
            if path.is_file() and not path.is_symlink():  # never /dev/stdout and its like
                path.unlink()
        raise
    return opened


def dump(lowered: "Lowered", folder: Path) -> None:
    """Save the IR after each pass, in a new folder inside `folder`."""
    texts = {"00-input.mlir": to_text(lowered.source)}
    for k, step in enumerate(lowered.steps, 1):
        name = re.sub(r"\W", "-", step.name.partition("{")[0])
        texts[f"{k:02}-{name}.mlir"] = step.ir
    texts |= {"kernel.ll": lowered.as_text("llvm"), "kernel.s": lowered.as_text("asm")}
    folder.mkdir(parents=True, exist_ok=True)
    own = Path(tempfile.mkdtemp(prefix=time.strftime("%H%M%S-"), dir=folder))
    write_files({own / name: text.encode() for name, text in texts.items()})
