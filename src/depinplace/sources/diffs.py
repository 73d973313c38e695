"""Diffs that `git apply` takes."""

from __future__ import annotations

import difflib
import io
import itertools
import operator
from collections.abc import Iterator

from depinplace.findings import Replacement

_CONTEXT = 3


def _lines(data: bytes) -> list[str]:
    """Lines as git sees them. Bytes that are not UTF-8 pass through as surrogates."""
    return io.StringIO(data.decode("utf-8", "surrogateescape"), newline="\n").readlines()


def _common(old: list[str], new: list[str]) -> int:
    """The number of equal lines at the start."""
    return operator.indexOf(itertools.chain(map(operator.eq, old, new), [False]), False)


class _Matcher(difflib.SequenceMatcher[str]):
    """Compares only what lies between the common head and tail, as the general search is quadratic."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, [], [])
        shorter = min(len(old), len(new))
        head = _common(old, new)
        tail = min(_common(old[::-1], new[::-1]), shorter - head)
        middle = difflib.SequenceMatcher(None, old[head : len(old) - tail], new[head : len(new) - tail])
        codes = [(tag, *(index + head for index in span)) for tag, *span in middle.get_opcodes()]
        before = [("equal", 0, head, 0, head)] if head else []
        after = [("equal", len(old) - tail, len(old), len(new) - tail, len(new))] if tail else []
        self.opcodes = [*before, *codes, *after]


def _quoted(name: str) -> str:
    if not any(character in '"\\' or character < " " for character in name):
        return f"{name}\t" if " " in name else name
    return '"' + "".join(f"\\{ord(c):03o}" if c in '"\\' or c < " " else c for c in name) + '"'


def _range(start: int, end: int) -> str:
    return f"{start + 1 if end > start else start},{end - start}"


def _marked(mark: str, lines: list[str]) -> Iterator[str]:
    for line in lines:
        yield mark + (line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n")


def unified(path: str, before: bytes, after: bytes) -> str:
    old, new = _lines(before), _lines(after)
    parts = [f"--- {_quoted(f'a/{path}')}\n+++ {_quoted(f'b/{path}')}\n"]
    for group in _Matcher(old, new).get_grouped_opcodes(_CONTEXT):
        parts.append(f"@@ -{_range(group[0][1], group[-1][2])} +{_range(group[0][3], group[-1][4])} @@\n")
        for tag, i, j, k, m in group:
            parts += _marked(" " if tag == "equal" else "-", old[i:j])
            parts += _marked("+", [] if tag == "equal" else new[k:m])
    return "".join(parts) if before != after else ""


def replacements(path: str, before: bytes, after: bytes, encoding: str) -> tuple[Replacement, ...]:
    old, new = _lines(before), _lines(after)
    return tuple(
        Replacement(path, i + 1, j - i, "".join(new[k:m]).encode("utf-8", "surrogateescape").decode(encoding))
        for tag, i, j, k, m in _Matcher(old, new).get_opcodes()
        if tag != "equal"
    )
