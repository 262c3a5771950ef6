"""The HTML report. Python lists the steps as JSON, and report.html shows them, always as text."""

import ast
import html
import json
import linecache
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xdsl.dialects.builtin import FileLineColLoc

from roicomp.compiler.steps import Step, marked, match
from roicomp.ir.text.locations import author_of, source_of

if TYPE_CHECKING:
    from roicomp.compiler.driver import Lowered


def page(lowered: "Lowered") -> str:
    # Most lines outlive most passes, so each is stored once.
    numbers: dict[str, int] = {}
    places: dict[tuple[str, int], int] = {}

    def rows(before: str, after: str) -> list[list[Any]]:
        old, new = before.splitlines(), after.splitlines()
        opcodes = match(old, new).get_opcodes() if old else [("equal", 0, 0, 0, len(new))]
        return [[mark, numbers.setdefault(line, len(numbers))] for mark, line in marked(old, new, opcodes)]

    def number_of(place: FileLineColLoc) -> int:
        return places.setdefault((place.filename.data, place.line.data), len(places))

    def located(before: str, step: Step) -> list[list[Any]]:
        """Rows of pseudocode, each with its places in the user's program, and one in the compiler."""
        found = rows(before, step.pseudocode)
        for row, line in zip((row for row in found if row[0] != "-"), step.lines):
            sources = {number_of(place) for place in map(source_of, line.locations) if place}
            row += [sorted(sources), (author := author_of(line.locations[0])) and number_of(author)]
        return found

    steps: list[dict[str, Any]] = []
    last = Step("", "", "", "", 0)
    for step in (Step.after("input", lowered.source, "", 0), *lowered.steps):
        views = {
            "ir": rows(last.ir if step.stage == last.stage else "", step.ir),  # a lowering changes every line
            "nest": rows(last.loop_nest, step.loop_nest),
            "pseudocode": located(last.pseudocode, step),
        }
        steps.append({"name": step.name, "stage": step.stage, "seconds": step.seconds, **views})
        last = step
    for name, stage, text, seconds in _machine_steps(lowered):
        steps.append({"name": name, "stage": stage, "seconds": seconds, "ir": rows("", text)})
    target, signature = lowered.target, lowered.generator.signature
    inputs = ", ".join(f"{name}: {spec or 'float'}" for name, spec in zip(signature.names, signature.inputs))
    hardware = "" if target.is_gpu else f" ({target.cpu}, {target.vector_bits}-bit vectors)"
    data = {
        "signature": f"({inputs}) → {', '.join(map(str, signature.outputs))}",
        "target": target.name + hardware,
        "schedule": repr(lowered.schedule),
        "steps": steps,
        "lines": list(numbers),
        "places": [(Path(file).name, line) for file, line in places],
        "source": [
            (Path(place[0]).name, place[1], text, places.get(place)) for place, text in _source(lowered)
        ],
    }
    # With no "<", no text can end the script.
    script = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return files(__package__).joinpath("report.html").read_text("utf-8").replace("$DATA", script)


def _source(lowered: "Lowered") -> Iterator[tuple[tuple[str, int], str]]:
    """The text that was parsed, or else the functions that were traced, and nothing else of their files."""
    if lowered.text:
        yield from (((lowered.text.name, k), text) for k, text in enumerate(lowered.text.text.split("\n"), 1))
        return
    used: dict[str, set[int]] = {}
    for place in filter(None, (source_of(op.location) for op in lowered.source.walk())):
        used.setdefault(place.filename.data, set()).add(place.line.data)
    for file, numbers in used.items():
        lines = linecache.getlines(file)
        for k in sorted({k for number in numbers for k in _function_around(number, "".join(lines))}):
            yield (file, k), linecache.getline(file, k).rstrip()


def _function_around(line: int, text: str) -> range:
    """The lines of the innermost function or lambda. The file may have changed since it was imported."""
    spans = []
    with suppress(SyntaxError):
        functions = (
            node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef | ast.Lambda)
        )
        spans = [range(node.lineno, (node.end_lineno or 0) + 1) for node in functions]
    return min((span for span in spans if line in span), key=len, default=range(line, line + 1))


def _machine_steps(lowered: "Lowered") -> Iterator[tuple[str, str, str, float]]:
    """On a generator of their own, since the program's may have done its work already."""
    start = time.perf_counter()
    generator = lowered.generate()
    work: list[tuple[str, str, Callable[[], Any]]] = [
        ("emit LLVM IR", "llvm", lambda: generator.module),
        ("LLVM's optimiser", "llvm", lambda: generator.optimized),
        ("code generation", "asm", generator.assembly),
    ]
    for name, stage, produce in work:
        yield name, stage, str(produce()), time.perf_counter() - start
        start = time.perf_counter()


def framed(report: str) -> str:
    """For a notebook, whose styles and scripts must not mix with the report's."""
    style = "width: 100%; height: 640px; border: 1px solid #8884; resize: vertical"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(report)}"></iframe>'
