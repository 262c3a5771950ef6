"""Results that print as tables, in a terminal and in a notebook."""

from collections.abc import Sequence

from tabulate import tabulate


class Table:
    """Put it first among a class's bases, so that its `repr` wins."""

    def rows(self) -> Sequence[Sequence[str]]:
        """The headers, and then the rest."""
        raise NotImplementedError

    ALIGNMENT: Sequence[str] = ()

    def _format(self, style: str) -> str:
        headers, *rows = self.rows()
        return tabulate(
            rows, headers, style, disable_numparse=True, colalign=self.ALIGNMENT if rows else None
        )

    def __repr__(self) -> str:
        return self._format("simple")

    def _repr_html_(self) -> str:
        return self._format("html")
