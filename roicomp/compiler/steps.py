"""One step of a compilation, and what it changed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from xdsl.dialects.builtin import ModuleOp

from roicomp.ir.program import function_of, stage_of
from roicomp.ir.text.outline import outline
from roicomp.ir.text.printing import to_text
from roicomp.ir.text.pseudocode import Line, pseudocode

Opcode = tuple[str, int, int, int, int]

_VALUE = re.compile(r"%[\w$.-]+")
_SUFFIX = re.compile(r"(?<=\w)_\d+\b|(?<=\bt)\d+\b")
"""What tells a variable of pseudocode from others of its name."""
_OP_NAME = re.compile(r"\b[a-z]+\.\w+")


@dataclass(frozen=True)
class Step:
    """One pass or lowering, with the IR before and after it, and an outline and pseudocode of any loops."""

    name: str
    stage: str
    before: str
    ir: str
    seconds: float
    loop_nest: str = ""
    lines: Sequence[Line] = ()
    """Of its pseudocode."""

    @classmethod
    def after(cls, name: str, module: ModuleOp, before: str, seconds: float) -> "Step":
        stage, function = stage_of(module), function_of(module)
        views = (outline(function), pseudocode(module)) if stage == "loops" else ("", [])
        return cls(name, stage, before, to_text(module), seconds, *views)

    @property
    def pseudocode(self) -> str:
        return "\n".join(map(str, self.lines))

    @property
    def diff(self) -> str:
        """A unified diff. Lines that were only renumbered or indented count as unchanged."""
        old, new, lines = self.before.splitlines(), self.ir.splitlines(), []
        for group in match(old, new).get_grouped_opcodes():
            (_, i, _, j, _), (_, _, i_end, _, j_end) = group[0], group[-1]
            lines.append(f"@@ -{i + 1},{i_end - i} +{j + 1},{j_end - j} @@")
            lines += [mark + line for mark, line in marked(old, new, group)]
        return "\n".join(["--- before", f"+++ {self.name}", *lines]) if lines else ""

    def __repr__(self) -> str:
        return f"<Step {self.name}: {self.stage}, {self.seconds * 1e3:.1f} ms>"


def match(old: list[str], new: list[str]) -> "SequenceMatcher[str]":
    """One new op renumbers every later value, so numbers count only when nothing else differs."""
    keys = _without_numbers(old), _without_numbers(new)
    return SequenceMatcher(None, *(keys if keys[0] != keys[1] else (old, new)))


def marked(old: list[str], new: list[str], opcodes: Sequence[Opcode]) -> Iterator[tuple[str, str]]:
    """Each line, after " ", "-" or "+"."""
    for tag, i, i_end, j, j_end in opcodes:
        if tag != "equal":
            yield from (("-", line) for line in old[i:i_end])
        yield from ((" " if tag == "equal" else "+", line) for line in new[j:j_end])


def _without_numbers(lines: list[str]) -> list[str]:
    """A value goes by its name's stem and the kind of op on the line where it first appears."""
    aliases: dict[str, str] = {}
    for line in lines:
        kind = "".join(_OP_NAME.findall(line)[:1])
        for value in _VALUE.findall(line):
            aliases.setdefault(value, value.rstrip("0123456789_") + kind)
    return [_SUFFIX.sub("", _VALUE.sub(lambda value: aliases[value[0]], line.strip())) for line in lines]
