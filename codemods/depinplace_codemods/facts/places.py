"""Places in the user's source."""

from __future__ import annotations

from typing import NamedTuple


class Unit(NamedTuple):
    """A Python file, or one cell of a notebook. The path is absolute."""

    path: str
    cell: int | None = None


Line = tuple[Unit, int]


class Site(NamedTuple):
    """An expression, as `co_positions()` gives it: lines from 1, columns in UTF-8 bytes from 0.

    TorchScript frames have no columns.
    """

    unit: Unit
    line: int
    end_line: int
    column: int | None = None
    end_column: int | None = None
    function: str = ""

    @property
    def span(self) -> tuple[Unit, int, int, int | None, int | None]:
        """Without the function, whose name holds a line number that an edit can shift."""
        return self.unit, self.line, self.end_line, self.column, self.end_column
