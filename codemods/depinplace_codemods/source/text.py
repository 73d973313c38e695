"""Edits as changes to lines of text. Everything that they do not name keeps its bytes."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator

from depinplace_codemods.edits import Change, Insert, Move, Splice
from depinplace_codemods.facts.places import Site


def split_lines(text: str) -> list[str]:
    """As Python counts lines: a form feed ends none."""
    return list(io.StringIO(text, newline=""))


def characters(line: str, byte_column: int) -> int:
    return len(line.encode("utf-8", "surrogatepass")[:byte_column].decode("utf-8", "ignore"))


def _in_order(splices: list[Splice]) -> list[Splice]:
    ordered: list[Splice] = []
    for splice in sorted(splices, key=lambda splice: (splice.start, splice.end, splice.order)):
        if ordered and ordered[-1].separator and ordered[-1].start == splice.start:
            splice = splice._replace(text=splice.separator + splice.text)
        ordered.append(splice)
    return ordered


class Edited:
    """A text with changes made, which can say where each piece came from."""

    def __init__(self, original: str, changes: Iterable[Change]) -> None:
        self._lines = split_lines(original)
        self._splices: dict[int, list[Splice]] = defaultdict(list)
        self._beside: dict[tuple[int, bool], list[Insert | Move]] = defaultdict(list)
        self._moved: set[int] = set()
        for change in dict.fromkeys(changes):
            self._note(change)
        for number, splices in self._splices.items():
            self._splices[number] = _in_order(splices)
        self._new_lines: list[str] = []
        self._inserted: set[int] = set()
        self.origins = self._assemble()  # for each new line, the number of the old one
        self.text = "".join(self._new_lines)
        if not original.endswith(("\n", "\r")):
            self.text = self.text.removesuffix("\n").removesuffix("\r")

    def _note(self, change: Change) -> None:
        if isinstance(change, Splice):
            self._splices[change.line].append(change)
            return
        self._beside[change.line, change.before].append(change)
        if isinstance(change, Move):
            self._moved.update(range(change.first, change.last + 1))

    def _assemble(self) -> tuple[int, ...]:
        """Each finding has its own diff, so the lines between changes are copied in one piece."""
        origins: list[int] = []
        anchors = {line for line, _ in self._beside}
        done = 0
        for number in sorted({*self._splices, *anchors, *self._moved} - {0}):
            self._new_lines += self._lines[done : number - 1]
            origins += range(done + 1, number)
            done = number
            if number in self._moved:
                continue
            for line, origin, is_inserted in self._rows(number):
                self._new_lines.append(line)
                origins.append(origin)
                if is_inserted:
                    self._inserted.add(len(origins))
        self._new_lines += self._lines[done:]
        origins += range(done + 1, len(self._lines) + 1)
        return tuple(origins)

    def _ending(self, number: int) -> str:
        """The last line may have none, and then takes that of the line above."""
        for line in reversed(self._lines[max(number - 2, 0) : number]):
            if ending := line[len(line.rstrip("\r\n")) :]:
                return ending
        return "\n"

    def _rows(self, number: int) -> Iterator[tuple[str, int, bool]]:
        yield from self._neighbours(number, before=True)
        text = self._lines[number - 1].rstrip("\r\n")
        for splice in reversed(self._splices.get(number, ())):
            text = text[: splice.start] + splice.text + text[splice.end :]
        yield text + self._ending(number), number, False
        yield from self._neighbours(number, before=False)

    def _neighbours(self, number: int, before: bool) -> Iterator[tuple[str, int, bool]]:
        changes = self._beside.get((number, before), ())
        for change in sorted(changes, key=lambda change: change.first if isinstance(change, Move) else 0):
            if isinstance(change, Insert):
                yield from ((line + self._ending(number), change.origin, True) for line in change.lines)
            else:
                for moved in range(change.first, change.last + 1):
                    yield from self._rows(moved)

    def original_site(self, site: Site) -> Site:
        line, end_line = (self.origins[min(n, len(self.origins)) - 1] for n in (site.line, site.end_line))
        function = site.function
        if site.column is None or site.end_column is None or site.line in self._inserted:
            return Site(site.unit, line, max(line, end_line), function=function)
        columns = (
            self._column(site.line, site.column, False),
            self._column(site.end_line, site.end_column, True),
        )
        return Site(site.unit, line, end_line, *columns, function)

    def _column(self, new_line: int, byte_column: int, is_end: bool) -> int:
        number = self.origins[new_line - 1]
        column, shift = characters(self._new_lines[new_line - 1], byte_column), 0
        for splice in self._splices.get(number, ()):
            start = splice.start + shift
            if column < start or (is_end and column == start):
                break
            if column < start + len(splice.text):
                column, shift = splice.end if is_end else splice.start, 0
                break
            shift += len(splice.text) - (splice.end - splice.start)
        return len(self._lines[number - 1][: column - shift].encode("utf-8", "surrogatepass"))
