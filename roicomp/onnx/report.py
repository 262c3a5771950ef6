"""What `optimize` did. Names from the model are shown quoted, with any control character escaped."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Replaced:
    operator: str
    samplers: tuple[str, ...]
    """The names of the RoiAlign, MaxRoiPool or GridSample nodes whose work it does."""
    nodes: int
    """How many nodes it stands for in all."""
    guarded: bool
    """Whether those stay in the model, to run if a check of the sizes should fail."""

    def __str__(self) -> str:
        others = (
            f" and {self.nodes - len(self.samplers)} more nodes" if self.nodes > len(self.samplers) else ""
        )
        guard = ", behind a check of the sizes" if self.guarded else ""
        return f"replaced {', '.join(map(repr, self.samplers))}{others} by {self.operator}{guard}"


@dataclass(frozen=True)
class Left:
    subject: str
    """An op's type, or the kind of subgraph that the node seemed to end."""
    node: str
    reason: str

    def __str__(self) -> str:
        return f"left the {self.subject} at {self.node!r}: {self.reason}"


@dataclass(frozen=True)
class Report:
    model: Path
    library: Path
    target: str
    replaced: tuple[Replaced, ...]
    left: tuple[Left, ...]

    def __str__(self) -> str:
        lines = [*map(str, self.replaced + self.left)] or ["found no RoiAlign, MaxRoiPool or GridSample"]
        return "\n".join([*lines, f"wrote {self.model}, and {self.library} for {self.target}"])
