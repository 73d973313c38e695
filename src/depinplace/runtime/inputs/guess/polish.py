"""Improves inputs that run but would prove little: NaN outputs, a missing batch, axes of equal size."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from depinplace.runtime.inputs.guess.candidate import BATCH, LENGTH, Candidate, Content, Shape
from depinplace.runtime.inputs.guess.changes import reshaped, scaled, to_shape, with_time_axis

_TAME_KINDS: tuple[Content, ...] = ("ids", "unit")


def without_flaws(candidate: Candidate, flaws: set[str]) -> Iterator[Candidate]:
    everything = range(len(candidate.tensors))
    if "not finite" in flaws:
        floats = candidate.positions(lambda tensor: tensor.kind in ("normal", "mask"))
        yield candidate.with_tensors(floats, partial(replace, kind="unit"))
        for index in floats:
            yield candidate.with_tensors([index], partial(replace, kind="unit"))
    if "lucky" in flaws:
        if ids := candidate.positions(lambda tensor: tensor.kind == "ids"):
            cyclic = candidate.with_tensors(ids, partial(replace, kind="cycle"))
            yield cyclic.with_tensors(everything, reshaped(_larger_batch))
            yield cyclic
        for kind, index in product(_TAME_KINDS, reversed(everything)):
            yield candidate.with_tensors([index], partial(replace, kind=kind, high=2))
    if "no gradient" in flaws:
        yield candidate.with_tensors([0], partial(replace, kind="normal"))
    if "unbatched" in flaws:
        yield candidate.with_tensors(everything, with_time_axis)
        yield candidate.with_tensors(everything, reshaped(lambda shape: (BATCH, *shape)))
    if flaws & {"collapsed", "empty", "not finite"}:
        for factor in (2, 4):
            yield candidate.with_tensors(everything, scaled(1, factor))


def _larger_batch(shape: Shape) -> Shape:
    """A metric loss wants each label more than once."""
    if shape[:1] == (BATCH,):
        return (8, *shape[1:])
    return shape


def undone(candidate: Candidate, first: Candidate) -> Iterator[Candidate]:
    """Takes back each change to the constructor arguments, as the search may not have needed it."""
    for path, value in candidate.init.items():
        if path not in first.init and len(path) == 1:
            others = {other: text for other, text in candidate.init.items() if other[0] != path[0]}
            yield replace(candidate, init=others)
        elif first.init.get(path, value) != value:
            yield candidate.with_init({path: first.init[path]})


def as_sequence(candidate: Candidate) -> Iterator[Candidate]:
    """Gives a time axis to an input that is a single matrix."""
    tensors = candidate.tensors
    if len(tensors) == 1 and len(tensors[0].shape) == 2 and tensors[0].kind == "normal":
        batch, width = tensors[0].shape
        length = LENGTH
        if width == LENGTH:
            length -= 1
        yield candidate.with_tensors([0], to_shape((batch, length, width)))


def with_distinct_sizes(candidate: Candidate, axis: int) -> Iterator[Candidate]:
    """Changes an axis that is 1 or equal to another, where a transposition or a broadcast could hide."""
    tensors = candidate.tensors
    if not tensors or not _has_axis(tensors[0].shape, axis):
        return
    main = tensors[0].shape
    old = main[axis]
    new = _distinct_size(main, axis)
    if new is None or (old > 1 and main.count(old) == 1):
        return

    def changed(shape: Shape) -> Shape:
        if not _has_axis(shape, axis) or (shape[axis] != old and len(shape) != len(main)):
            return shape
        resized = list(shape)
        resized[axis] = shape[axis] * new // old
        return tuple(resized)

    yield candidate.with_tensors(range(len(tensors)), reshaped(changed))


def _has_axis(shape: Shape, axis: int) -> bool:
    return -len(shape) <= axis < len(shape)


def _distinct_size(shape: Shape, axis: int) -> int | None:
    old = shape[axis]
    if axis == 0 and len(shape) > 3 and shape[-1] >= 64:
        sizes = [2, 3, 5]
    elif axis == 0:
        sizes = [4, 5, 7]
    elif old < 64:
        sizes = [old + max(old // 2, 2), old * 2]
    else:
        return None  # too costly a run for what it adds
    return next((size for size in sizes if size not in shape), None)
