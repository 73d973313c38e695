"""Diffs that `git apply` takes, and the same changes as replacements of lines."""

from __future__ import annotations

import difflib
import io
from collections.abc import Iterator, Sequence

from depinplace.findings import Replacement

_CONTEXT = 3
_Opcode = tuple[str, int, int, int, int]  # as difflib has them: a tag, a span of old lines and one of new


def unified(path: str, before: bytes, after: bytes) -> str:
    if before == after:
        return ""
    old, new = _lines(before), _lines(after)
    parts = [f"--- {_quoted(f'a/{path}')}\n+++ {_quoted(f'b/{path}')}\n"]
    for group in _Matcher(old, new).get_grouped_opcodes(_CONTEXT):
        parts += _hunk(group, old, new)
    return "".join(parts)


def replacements(path: str, before: bytes, after: bytes, encoding: str) -> tuple[Replacement, ...]:
    """One, from the first changed line to the last, so that no tool can apply a part of it."""
    if before == after:
        return ()
    old, new = _lines(before), _lines(after)
    head, tail = _common_ends(old, new)
    inserted = "".join(new[head : len(new) - tail]).encode("utf-8", "surrogateescape")
    return (Replacement(path, head + 1, len(old) - head - tail, inserted.decode(encoding)),)


def _lines(data: bytes) -> list[str]:
    """Lines as git sees them. Bytes that are not UTF-8 pass through as surrogates."""
    return io.StringIO(data.decode("utf-8", "surrogateescape"), newline="\n").readlines()


def _common_ends(old: list[str], new: list[str]) -> tuple[int, int]:
    """The numbers of equal lines at the start and at the end. No line counts for both."""
    shorter = min(len(old), len(new))
    head = tail = 0
    while head < shorter and old[head] == new[head]:
        head += 1
    while head + tail < shorter and old[-1 - tail] == new[-1 - tail]:
        tail += 1
    return head, tail


class _Matcher(difflib.SequenceMatcher[str]):
    """Compares only what lies between the common head and tail, as the general search is quadratic."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, [], [])
        head, tail = _common_ends(old, new)
        old_end, new_end = len(old) - tail, len(new) - tail
        self.opcodes: list[_Opcode] = []
        if head:
            self.opcodes.append(("equal", 0, head, 0, head))
        middle = difflib.SequenceMatcher(None, old[head:old_end], new[head:new_end])
        for tag, old_from, old_to, new_from, new_to in middle.get_opcodes():
            self.opcodes.append((tag, head + old_from, head + old_to, head + new_from, head + new_to))
        if tail:
            self.opcodes.append(("equal", old_end, len(old), new_end, len(new)))


def _hunk(group: Sequence[_Opcode], old: list[str], new: list[str]) -> Iterator[str]:
    _, old_start, _, new_start, _ = group[0]
    _, _, old_end, _, new_end = group[-1]
    yield f"@@ -{_range(old_start, old_end)} +{_range(new_start, new_end)} @@\n"
    for tag, old_from, old_to, new_from, new_to in group:
        if tag == "equal":
            yield from _marked(" ", old[old_from:old_to])
        else:
            yield from _marked("-", old[old_from:old_to])
            yield from _marked("+", new[new_from:new_to])


def _range(start: int, end: int) -> str:
    if start == end:  # an empty range names the line before it
        return f"{start},0"
    return f"{start + 1},{end - start}"


def _marked(mark: str, lines: list[str]) -> Iterator[str]:
    for line in lines:
        yield mark + line
        if not line.endswith("\n"):
            yield "\n\\ No newline at end of file\n"


def _quoted(name: str) -> str:
    """As git writes a file's name in a header."""
    escaped = "".join(map(_escaped, name))
    if escaped != name:
        return f'"{escaped}"'
    if " " in name:
        return f"{name}\t"
    return name


def _escaped(character: str) -> str:
    if character in '"\\' or character < " ":
        return f"\\{ord(character):03o}"
    return character
