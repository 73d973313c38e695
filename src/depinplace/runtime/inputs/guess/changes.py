"""A change to input tensors, and the situation in which one is chosen."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from depinplace.runtime.inputs.guess.candidate import LENGTH, Content, Shape, TensorSpec
from depinplace.runtime.inputs.guess.mismatch import Mismatch
from depinplace.runtime.inputs.guess.survey import Survey
from depinplace.runtime.inputs.guess.trial import TrialResult

Change = Callable[[TensorSpec], TensorSpec]
Changes = Iterator[tuple[float, Change]]
"""Each with its cost, as for a move."""


@dataclass(frozen=True)
class Situation:
    tensors: list[TensorSpec]
    chosen: tuple[int, ...]
    """The tensors that change together."""
    result: TrialResult
    survey: Survey
    mismatches: list[Mismatch]

    @property
    def shape(self) -> Shape:
        return self.tensors[self.chosen[0]].shape

    @property
    def has_first(self) -> bool:
        """The first input is more often right than the others, so changing it costs more."""
        return 0 in self.chosen


def reshaped(change: Callable[[Shape], Shape]) -> Change:
    return lambda tensor: TensorSpec(change(tensor.shape), tensor.kind, tensor.high)


def to_shape(shape: Shape) -> Change:
    return reshaped(lambda _: shape)


def to_size(axis: int, size: int) -> Change:
    def change(shape: Shape) -> Shape:
        sizes = list(shape)
        if -len(shape) <= axis < len(shape):
            sizes[axis] = size
        return tuple(sizes)

    return reshaped(change)


def scaled(old: int, new: int) -> Change:
    """Scales every axis after the batch and the channels."""
    return reshaped(lambda shape: shape[:2] + tuple(max(1, size * new // old) for size in shape[2:]))


def substituted(old: int, new: int, start: int = 1) -> Change:
    def change(shape: Shape) -> Shape:
        sizes = list(shape)
        for axis in range(start, len(shape)):
            if sizes[axis] == old:
                sizes[axis] = new
        return tuple(sizes)

    return reshaped(change)


def with_time_axis(tensor: TensorSpec) -> TensorSpec:
    return replace(tensor, shape=(*tensor.shape[:1], LENGTH, *tensor.shape[1:]))


def to_kind(kind: Content, high: int = 2) -> Change:
    return lambda tensor: TensorSpec(tensor.shape, kind, high)


def to_tensor(shape: Shape, kind: Content, high: int = 2) -> Change:
    return lambda _: TensorSpec(shape, kind, high)
