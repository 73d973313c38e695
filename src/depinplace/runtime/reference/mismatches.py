"""Differences from the reference, in the user's terms."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from depinplace.runtime.reference import keys
from depinplace.runtime.reference.differences import Difference
from depinplace.runtime.reference.keys import Key

Spell = Callable[[str], str]
_MOST_NAMES = 3


class Mismatch(NamedTuple):
    key: Key
    how: str  # the rest of a sentence whose subject is the value
    difference: Difference | None = None


def how_it_differs(difference: Difference) -> str:
    if math.isinf(difference.gap.largest):
        return "differs from the reference"
    return f"differs from the reference by {difference.gap.largest:.2g} of its size"


def sentence(mismatch: Mismatch, spell: Spell) -> str:
    """Why an edit was rejected."""
    subject = _subject(mismatch.key, spell)
    if mismatch.key.kind in (keys.FINAL, *keys.STATE):
        return f"{subject} {mismatch.how}"
    return f"{subject} (time {mismatch.key.number}) {mismatch.how}"


def _subject(key: Key, spell: Spell) -> str:
    if key.kind == keys.ROOT:
        return f"the tensor that backward starts from{_place(key)}"
    if key.kind == keys.READ:
        return f"a value read{_place(key)}"
    if key.kind == keys.RETURNED:
        return f"a gradient computed{_place(key)}"
    if key.kind == keys.VARIABLE:
        return f"the final value of {key.name}"
    if key.kind in (keys.OUTPUT, keys.OTHER_MODE):
        return str(key.name)
    if key.kind == keys.INPUT:
        return f"{key.name} after the call"
    if key.kind in keys.GRADIENTS:
        return f"the gradient of {spell(key.name)}"
    if key.kind == keys.PARAMETER:
        return f"the parameter {spell(key.name)}"
    return f"the {key.kind} of {spell(key.name)}"


def _place(key: Key) -> str:
    if not key.name:
        return ""
    unit, line = key.name[0]
    return f" at {os.path.basename(unit.path)}:{line}"


def effect(
    mismatches: Sequence[Mismatch], lost: Collection[str], trained: Collection[str], spell: Spell
) -> str:
    """What an edit changes, by the values that a user looks at first. Empty if it changes none."""
    parts = []
    if result := _first_result(mismatches):
        parts.append(_movement(result, spell))
    if lost and mismatches:
        kept = [spell(name) for name in trained if name not in lost]
        parts.append(_without_gradient(sorted(map(spell, lost)), kept))
    elif not parts and mismatches:
        parts.append(_movement(_largest_gradient(mismatches) or mismatches[0], spell))
    return ", and ".join(parts)


def _first_result(mismatches: Sequence[Mismatch]) -> Mismatch | None:
    """An entry's outputs are also what its backward pass starts from."""
    for kind in (keys.OUTPUT, keys.ROOT):
        for mismatch in mismatches:
            if mismatch.key.kind == kind and mismatch.difference:
                return mismatch
    return None


def _largest_gradient(mismatches: Sequence[Mismatch]) -> Mismatch | None:
    """Of the earliest step in which one differs."""
    found: dict[tuple[int, float], Mismatch] = {}
    for mismatch in mismatches:
        if mismatch.key.kind in keys.GRADIENTS and mismatch.difference:
            found.setdefault((mismatch.key.number, -mismatch.difference.gap.largest), mismatch)
    if not found:
        return None
    return found[min(found)]


def _movement(mismatch: Mismatch, spell: Spell) -> str:
    difference, subject = mismatch.difference, _subject(mismatch.key, spell)
    if difference is None:
        return f"{subject} {mismatch.how}"
    if difference.numbers:
        if mismatch.key.kind == keys.ROOT:
            subject = "the loss"
        before, after = _told_apart(*difference.numbers)
        return f"{subject} moves from {before} to {after}"
    if math.isinf(difference.gap.largest):
        return f"{subject} changes"
    percent = float(f"{100 * difference.gap.largest:.2g}")
    return f"{subject} moves by {percent:g}%"


def _told_apart(first: float, second: float) -> tuple[str, str]:
    """With as few digits as show a difference, and at least three."""
    digits = 3
    while digits < 17 and f"{first:.{digits}g}" == f"{second:.{digits}g}":
        digits += 1
    return f"{first:.{digits}g}", f"{second:.{digits}g}"


def _without_gradient(lost: Sequence[str], kept: Sequence[str]) -> str:
    owners = list(dict.fromkeys(_largest_owner(name, kept) for name in lost))
    if len(owners) == 1:
        return f"{owners[0]} gets no gradient"
    if len(owners) > _MOST_NAMES:
        owners[_MOST_NAMES - 1 :] = [f"{len(owners) - _MOST_NAMES + 1} more"]
    return f"{', '.join(owners[:-1])} and {owners[-1]} get no gradient"


def _largest_owner(name: str, kept: Sequence[str]) -> str:
    """The outermost module around a parameter in which no other parameter keeps its gradient."""
    parts = name.split(".")
    for length in range(1, len(parts)):
        owner = ".".join(parts[:length])
        if not any(other.startswith(f"{owner}.") for other in kept):
            return owner
    return name
