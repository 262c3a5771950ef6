"""The HTML report. Python lists the steps as JSON, and report.html shows them, always as text."""

import html
import json
import time
from collections.abc import Callable, Iterator
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from roicomp.compiler.steps import marked, match
from roicomp.ir.outline import outline
from roicomp.ir.program import function_of, stage_of

if TYPE_CHECKING:
    from roicomp.compiler.driver import Lowered


def page(lowered: "Lowered") -> str:
    # Most lines outlive most passes, so each is stored once.
    numbers: dict[str, int] = {}

    def rows(before: str, after: str) -> list[tuple[str, int]]:
        old, new = before.splitlines(), after.splitlines()
        opcodes = match(old, new).get_opcodes() if old else [("equal", 0, 0, 0, len(new))]
        return [(mark, numbers.setdefault(line, len(numbers))) for mark, line in marked(old, new, opcodes)]

    stage, text = stage_of(lowered.source), str(lowered.source)
    nest = outline(function_of(lowered.source)) if stage == "loops" else ""
    steps: list[dict[str, Any]] = []
    steps.append({"name": "input", "stage": stage, "ir": rows("", text), "nest": rows("", nest)})
    for step in lowered.steps:
        before = step.before if step.stage == stage else ""  # a lowering changes every line
        views = {"ir": rows(before, step.ir), "nest": rows(nest, step.loop_nest)}
        steps.append({"name": step.name, "stage": step.stage, "seconds": step.seconds, **views})
        stage, nest = step.stage, step.loop_nest
    for name, stage, text, seconds in _machine_steps(lowered):
        steps.append({"name": name, "stage": stage, "seconds": seconds, "ir": rows("", text), "nest": []})
    target, signature = lowered.target, lowered.generator.signature
    inputs = ", ".join(f"{name}: {spec or 'float'}" for name, spec in zip(signature.names, signature.inputs))
    hardware = "" if target.is_gpu else f" ({target.cpu}, {target.vector_bits}-bit vectors)"
    data = {
        "signature": f"({inputs}) → {', '.join(map(str, signature.outputs))}",
        "target": target.name + hardware,
        "schedule": repr(lowered.schedule),
        "steps": steps,
        "lines": list(numbers),
    }
    # With no "<", no text can end the script.
    script = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return files(__package__).joinpath("report.html").read_text("utf-8").replace("$DATA", script)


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
