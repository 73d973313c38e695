"""Turns faults into findings: one for each line, in words, with its places in the source."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from depinplace.findings import Finding, Place
from depinplace.sources.documents import display
from depinplace_codemods.facts.faults import PIECE_MAKERS, Fault, Kind, Stack
from depinplace_codemods.facts.places import Site, Unit
from depinplace_codemods.source.text import characters, split_lines

_IGNORE = re.compile(r"#.*\bdepinplace:\s*ignore\b")
_GRAVEST_FIRST = (
    *(Kind.PARAMETER, Kind.LEAF, Kind.VIEW, Kind.EXPANDED, Kind.STALE, Kind.ORDER),
    *(Kind.OVERWRITTEN, Kind.SILENT, Kind.UNTRACED),
)


def write_site(fault: Fault) -> Site | None:
    """A layer that only library code calls is known by the line that built it."""
    layer = fault.write.layer if fault.write else None
    return _innermost(fault.written) or next(iter(layer.built if layer else ()), None)


def _innermost(stack: Stack) -> Site | None:
    return stack[0].site if stack else None


def line_of(fault: Fault) -> Hashable:
    site = write_site(fault) or _innermost(fault.saved)
    return site and (site.unit, site.end_line)


def by_line(faults: Iterable[Fault]) -> list[list[Fault]]:
    groups = defaultdict(list)
    for fault in faults:
        groups[line_of(fault)].append(fault)
    return [groups[line] for line in sorted(groups, key=lambda line: _order(groups[line][0]))]


def _order(fault: Fault) -> tuple[str, int, int]:
    site = write_site(fault) or _innermost(fault.saved)
    return (site.unit.path, site.unit.cell or 0, site.line) if site else ("", 0, 0)


class Explainer:
    def __init__(
        self, read: Callable[[Unit], str], file_line: Callable[[Unit, int], int] | None = None
    ) -> None:
        self._read, self._file_line = read, file_line
        self._lines: dict[Unit, list[str]] = {}

    def place(self, site: Site | None) -> Place | None:
        if site is None:
            return None
        if site.unit not in self._lines:
            self._lines[site.unit] = [line.rstrip("\r\n") for line in split_lines(self._read(site.unit))]
        lines = self._lines[site.unit][site.line - 1 : site.end_line] or [""]
        start = (
            len(lines[0]) - len(lines[0].lstrip())
            if site.column is None
            else characters(lines[0], site.column)
        )
        end = len(lines[-1].rstrip()) if site.end_column is None else characters(lines[-1], site.end_column)
        path = site.unit.path if site.unit.path.startswith("<") else display(site.unit.path)
        in_file = self._file_line(site.unit, site.line) if self._file_line and site.unit.cell else None
        return Place(
            path, site.line, site.end_line, start + 1, end + 1, site.unit.cell, "\n".join(lines), in_file
        )

    def is_suppressed(self, fault: Fault) -> bool:
        place = self.place(write_site(fault) or _innermost(fault.saved))
        return place is not None and bool(_IGNORE.search(place.source))

    def finding(self, faults: Sequence[Fault]) -> Finding:
        # The widest site on the line is the whole of `x[i] += v`, not its target.
        fault = min(faults, key=lambda f: (_GRAVEST_FIRST.index(f.kind), not f.saved, -_width(write_site(f))))
        error = max(filter(None, (other.gradient_error for other in faults)), default=None)
        return Finding(
            kind=fault.kind.value,
            message=_message(fault, error),
            write=self.place(write_site(fault)),
            saved=self.place(_innermost(fault.saved)),
            backward=self.place(_innermost(fault.backward.stack) if fault.backward else None),
            operation=fault.write.operation if fault.write else "",
            saved_by=fault.saver,
            tensor="" if fault.kind is Kind.UNTRACED else fault.tensor,
            count=max(other.count for other in faults),
            gradient_error=error,
            library=self.place(fault.write.library if fault.write else None),
        )


def _width(site: Site | None) -> int:
    return (site.end_column or 0) - (site.column or 0) if site else 0


def _message(fault: Fault, error: float | None) -> str:
    write = fault.write
    writer = "A write that was not seen"
    if write is not None:
        writer = f"The in-place {write.layer.name}" if write.layer else f"This write ({write.operation})"
    saved = f"a tensor ({fault.tensor}) that {fault.saver or 'an operation'} saved for backward"
    if fault.is_gradient:
        saved = f"the gradient ({fault.tensor}) that {fault.saver} was given, which other branches share"
    elif fault.kind is Kind.SILENT and not fault.bridged:
        saved = "what a checkpointed function reads, so that it computes another result in backward"
    as_copy = "The reference is a write to a differentiable copy."
    if not fault.bridged:
        as_copy = "There are no reference gradients past it, only forward values."
    match fault.kind:
        case Kind.OVERWRITTEN:
            return f"{writer} overwrites {saved}."
        case Kind.SILENT:
            size = f"{error:.2g} times" if error and error >= 9.9 else f"{(error or 0) * 100:.3g}% of"
            damage = f"off by up to {size} their size" if error else "wrong"
            return f"{writer} changes {saved}. PyTorch raises nothing, and today's gradients are {damage}."
        case Kind.ORDER:
            return (
                f"This update changes a parameter before the backward pass that needs its old value: {saved}."
            )
        case Kind.STALE:
            carriers = ", ".join(dict.fromkeys(f"`{carrier.name}`" for carrier in fault.carriers))
            return (
                "The next backward pass goes through the graph from before this step, whose weights have changed."
                + (f" That graph is carried by {carriers}." if carriers else "")
            )
        case Kind.LEAF:
            return f"{writer} goes to a leaf that requires grad, or to a view of one, which PyTorch refuses. {as_copy}"
        case Kind.PARAMETER:
            return (
                f"{writer} goes to a parameter outside torch.no_grad(), which PyTorch refuses. "
                "The reference is the same write under no_grad."
            )
        case Kind.VIEW:
            maker = f"a view made by {fault.saver}" if fault.saver else "a restricted view"
            as_view = "The reference is a write through ordinary views of the same elements."
            is_piece = fault.bridged and fault.saver in PIECE_MAKERS
            return f"{writer} changes {maker}, which PyTorch refuses. {as_view if is_piece else as_copy}"
        case Kind.EXPANDED:
            return f"{writer} goes to an expanded tensor, whose elements share memory. {as_copy}"
    return (
        "This backward pass fails inside torch.func or a graph from torch.compile, where the write cannot be "
        f"traced. PyTorch says: {fault.tensor}"
    )
