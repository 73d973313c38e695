"""A change to input tensors, and the situation in which one is chosen."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from depinplace.runtime.inputs.guess.candidate import Kind, Shape, Tensor
from depinplace.runtime.inputs.guess.mismatch import Mismatch
from depinplace.runtime.inputs.guess.survey import Survey
from depinplace.runtime.inputs.guess.trial import Outcome

Change = Callable[[Tensor], Tensor]
Changes = Iterator[tuple[float, Change]]


@dataclass(frozen=True)
class Situation:
    tensors: list[Tensor]
    chosen: tuple[int, ...]
    """The tensors that change together."""
    outcome: Outcome
    survey: Survey
    mismatches: list[Mismatch]

    @property
    def shape(self) -> Shape:
        return self.tensors[self.chosen[0]].shape


def reshaped(change: Callable[[Shape], Shape]) -> Change:
    return lambda tensor: Tensor(change(tensor.shape), tensor.kind, tensor.high)


def to_shape(shape: Shape) -> Change:
    return reshaped(lambda _: shape)


def to_size(axis: int, size: int) -> Change:
    return reshaped(lambda s: tuple(size if i in (axis, axis + len(s)) else old for i, old in enumerate(s)))


def scaled(old: int, new: int) -> Change:
    """Scales every axis after the batch and the channels."""
    return reshaped(lambda shape: shape[:2] + tuple(max(1, size * new // old) for size in shape[2:]))


def substituted(old: int, new: int, start: int = 1) -> Change:
    return reshaped(
        lambda shape: shape[:start] + tuple(new if size == old else size for size in shape[start:])
    )


def to_kind(kind: Kind, high: int = 2, shape: Shape | None = None) -> Change:
    return lambda tensor: Tensor(tensor.shape if shape is None else shape, kind, high)
