"""Turns faults into findings: one for each line, with its places in the source."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from depinplace.diagnosis import messages
from depinplace.findings import Finding, Place
from depinplace.sources.documents import display
from depinplace_codemods.facts.faults import Fault, Kind, Stack
from depinplace_codemods.facts.places import Site, Unit
from depinplace_codemods.source.text import characters, split_lines

_IGNORE = re.compile(r"#.*\bdepinplace:\s*ignore\b")
_DOTTED = re.compile(r"[^\W\d][\w.]*")
_GRAVEST_FIRST = (
    Kind.PARAMETER,
    Kind.LEAF,
    Kind.VIEW,
    Kind.EXPANDED,
    Kind.INFERENCE_WRITE,
    Kind.INFERENCE_SAVED,
    Kind.STALE,
    Kind.ORDER,
    Kind.FREED,
    Kind.OVERWRITTEN,
    Kind.SILENT,
    Kind.UNTRACED,
)


def write_site(fault: Fault) -> Site | None:
    """A layer that only library code calls is known by the line that built it."""
    if fault.written:
        return fault.written[0].site
    if fault.write and fault.write.layer and fault.write.layer.built:
        return fault.write.layer.built[0]
    return None


def _innermost(stack: Stack) -> Site | None:
    return stack[0].site if stack else None


def _backward_site(fault: Fault) -> Site | None:
    return _innermost(fault.backward.stack) if fault.backward else None


def _main_site(fault: Fault) -> Site | None:
    return write_site(fault) or _innermost(fault.saved) or _backward_site(fault)


def line_of(fault: Fault) -> Hashable:
    site = _main_site(fault)
    return site and (site.unit, site.end_line)


def by_line(faults: Iterable[Fault]) -> list[list[Fault]]:
    groups = defaultdict(list)
    for fault in faults:
        groups[line_of(fault)].append(fault)
    return sorted(groups.values(), key=lambda group: _order(group[0]))


def _order(fault: Fault) -> tuple[str, int, int]:
    site = _main_site(fault)
    if site is None:
        return "", 0, 0
    return site.unit.path, site.unit.cell or 0, site.line


class Explainer:
    def __init__(
        self, read: Callable[[Unit], str], file_line: Callable[[Unit, int], int] | None = None
    ) -> None:
        self._read = read
        self._file_line = file_line
        self._lines: dict[Unit, list[str]] = {}

    def place(self, site: Site | None) -> Place | None:
        if site is None:
            return None
        unit = site.unit
        if unit not in self._lines:
            self._lines[unit] = [line.rstrip("\r\n") for line in split_lines(self._read(unit))]
        lines = self._lines[unit][site.line - 1 : site.end_line] or [""]
        start, end = _columns(site, lines)
        path = unit.path if unit.path.startswith("<") else display(unit.path)
        in_file = None
        if self._file_line and unit.cell:
            in_file = self._file_line(unit, site.line)
        return Place(path, site.line, site.end_line, start + 1, end + 1, unit.cell, "\n".join(lines), in_file)

    def is_suppressed(self, fault: Fault) -> bool:
        place = self.place(_main_site(fault))
        return place is not None and bool(_IGNORE.search(place.source))

    def finding(self, faults: Sequence[Fault]) -> Finding:
        fault = min(faults, key=_precedence)
        errors = [other.gradient_error for other in faults if other.gradient_error]
        error = max(errors, default=None)
        write = self.place(write_site(fault))
        written_name = _name_on_line(fault, write)
        filled_at = self.place(fault.details.filled_at)
        made_at = self.place(_innermost(fault.origin))
        return Finding(
            kind=fault.kind.value,
            message=messages.message(fault, error, written_name, filled_at, made_at),
            write=_call_in_chain(write) if write else None,
            saved=self.place(_innermost(fault.saved)),
            backward=self.place(_backward_site(fault)),
            operation=fault.write.operation if fault.write else "",
            saved_by=fault.saver,
            tensor="" if fault.kind is Kind.UNTRACED else fault.tensor,
            count=max(other.count for other in faults),
            gradient_error=error,
            library=self.place(fault.write.library) if fault.write else None,
            tensor_name=fault.details.tensor or written_name or messages.tensor_name(fault),
            only_on_gpu=all(other.only_on_gpu for other in faults),
        )


def _precedence(fault: Fault) -> tuple[int, bool, bool]:
    """Of the faults on one line, the least is shown. Among equals that is the first, which PyTorch would raise."""
    return _GRAVEST_FIRST.index(fault.kind), fault.only_on_gpu, not fault.saved


def _columns(site: Site, lines: list[str]) -> tuple[int, int]:
    if site.column is None or site.end_column is None:
        indent = len(lines[0]) - len(lines[0].lstrip())
        return indent, len(lines[-1].rstrip())
    return characters(lines[0], site.column), characters(lines[-1], site.end_column)


def _text(place: Place) -> str:
    last_line = place.source.rpartition("\n")[2]
    end = len(place.source) - len(last_line) + place.end_column - 1
    return place.source[place.column - 1 : end]


def _as_call(text: str) -> ast.Call | None:
    try:
        expression = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError):
        return None
    return expression if isinstance(expression, ast.Call) else None


def _call_in_chain(place: Place) -> Place:
    """Narrows `x.exp().mul_(2)` to `mul_(2)`."""
    text = _text(place)
    call = _as_call(text)
    match call:
        case ast.Call(func=ast.Attribute(value=receiver, attr=method, end_lineno=1, end_col_offset=int(end))):
            follows_a_call = any(isinstance(node, ast.Call) for node in ast.walk(receiver))
            if follows_a_call and method.endswith("_"):
                return replace(place, column=place.column + characters(text, end) - len(method))
    return place


def _name_on_line(fault: Fault, write: Place | None) -> str:
    """Of the names that hold the tensor, the first that the write itself spells."""
    if write is None or not fault.written:
        return ""
    holders = fault.written[0].holders or frozenset()
    for match in _DOTTED.finditer(_text(write)):
        dotted = match[0]
        while dotted and dotted not in holders:
            dotted = dotted.rpartition(".")[0]
        if dotted:
            return dotted
    return ""
