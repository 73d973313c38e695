"""Improves inputs that run but would prove little: NaN outputs, a missing batch, axes of equal size."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from depinplace.runtime.inputs.guess.candidate import BATCH, LENGTH, Candidate, Kind, Shape
from depinplace.runtime.inputs.guess.changes import reshaped, scaled

_TAME_KINDS: tuple[Kind, ...] = ("ids", "unit")


def without_flaws(candidate: Candidate, flaws: set[str]) -> Iterator[Candidate]:
    everything = range(len(candidate.tensors))
    if "not finite" in flaws:
        floats = [
            index for index, tensor in enumerate(candidate.tensors) if tensor.kind in ("normal", "mask")
        ]
        for chosen in (floats, *([index] for index in floats)):
            yield candidate.with_tensors(chosen, partial(replace, kind="unit"))
    if "lucky" in flaws:
        ids = [index for index, tensor in enumerate(candidate.tensors) if tensor.kind == "ids"]
        cyclic = candidate.with_tensors(ids, partial(replace, kind="cycle"))
        if ids:  # a metric loss wants each label more than once
            larger = reshaped(lambda shape: (8, *shape[1:]) if shape[:1] == (BATCH,) else shape)
            yield from (cyclic.with_tensors(everything, larger), cyclic)
        for kind, index in product(_TAME_KINDS, reversed(everything)):
            yield candidate.with_tensors([index], partial(replace, kind=kind, high=2))
    if "no gradient" in flaws:
        yield candidate.with_tensors([0], partial(replace, kind="normal"))
    if "unbatched" in flaws:
        yield candidate.with_tensors(everything, reshaped(lambda shape: (*shape[:1], LENGTH, *shape[1:])))
        yield candidate.with_tensors(everything, reshaped(lambda shape: (BATCH, *shape)))
    if flaws & {"collapsed", "empty", "not finite"}:
        for factor in (2, 4):
            yield candidate.with_tensors(everything, scaled(1, factor))


def undone(candidate: Candidate, first: Candidate) -> Iterator[Candidate]:
    """Takes back each change to the constructor arguments, as the search may not have needed it."""
    for path, value in candidate.init.items():
        if path not in first.init and len(path) == 1:
            yield replace(candidate, init={p: v for p, v in candidate.init.items() if p[0] != path[0]})
        elif first.init.get(path, value) != value:
            yield candidate.with_init({path: first.init[path]})


def as_sequence(candidate: Candidate) -> Candidate:
    return candidate.with_tensors(
        [0], reshaped(lambda shape: (shape[0], LENGTH - (shape[1] == LENGTH), shape[1]))
    )


def with_distinct_sizes(candidate: Candidate, axis: int) -> Candidate | None:
    """Changes an axis that is 1 or equal to another, where a transposition or a broadcast could hide."""
    tensors = candidate.tensors
    if not tensors or not -len(tensors[0].shape) <= axis < len(tensors[0].shape):
        return None
    main = tensors[0].shape
    old = main[axis]
    if old > 1 and main.count(old) == 1:
        return None
    if axis == 0:
        sizes: tuple[int, ...] = (2, 3, 5) if len(main) > 3 and main[-1] >= 64 else (4, 5, 7)
    elif old >= 64:
        return None  # too costly a run for what it adds
    else:
        sizes = (old + max(old // 2, 2), old * 2)
    new = next((size for size in sizes if size not in main), old)

    def changed(shape: Shape) -> Shape:
        if not -len(shape) <= axis < len(shape) or (shape[axis] != old and len(shape) != len(main)):
            return shape
        resized = list(shape)
        resized[axis] = shape[axis] * new // old
        return tuple(resized)

    return candidate.with_tensors(range(len(tensors)), reshaped(changed))
