"""Another dtype, rank or order of axes for an input."""

import re
from dataclasses import replace
from itertools import combinations, permutations

from depinplace.runtime.inputs.guess.candidate import BATCH, LENGTH, WIDTH, Shape, TensorSpec
from depinplace.runtime.inputs.guess.changes import (
    Changes,
    Situation,
    scaled,
    to_kind,
    to_shape,
    to_tensor,
    with_time_axis,
)
from depinplace.runtime.inputs.guess.documented import asked_shapes
from depinplace.runtime.inputs.guess.survey import shape_of

_USUAL_FORMS = ((3, False), (4, True), (2, False), (3, True), (4, False), (5, True))  # rank, channels first
_WRONG_RANK = (
    r"Dimension|dimensions? of|dimensional|\dD\b|\d-D|unpack|indices for|dims|Wrong shape|subscripts|matrix"
    r"|tuple index"
)
_WRONG_DTYPE = r"dtype|scalar type|Long|Bool|Float|Byte|boolean|integ|index tensor|used as indices"
_OUT_OF_RANGE = r"index out of range in self|out of bounds|smaller than num_classes"
_NOT_A_PROBABILITY = r"between 0 and 1|constraint|negative|probabilit|\bnan"


def of_other_kind(now: Situation) -> Changes:
    result = now.result
    if result.says(_OUT_OF_RANGE):
        yield 0.5, lambda tensor: replace(tensor, high=2)
        yield 4, lambda tensor: replace(tensor, high=1)
    if result.says(_WRONG_DTYPE):
        yield from _of_other_dtype(now)
    if result.says(r"[Bb]ool"):
        yield 0.5, to_kind("binary")
    if result.says(_NOT_A_PROBABILITY):
        yield 0.5, to_kind("unit")
    if result.operation and re.search("cross_entropy|nll_loss", result.operation.name):
        scores = result.operands[0].shape
        yield 0.5 + 3 * now.has_first, to_tensor(scores[:1] + scores[2:], "ids")
    if result.says(r"[Ll]ength"):
        yield 1, to_tensor((BATCH,), "lengths", LENGTH)
    if not now.has_first:
        yield 2, lambda _: now.tensors[0]  # whatever its name suggested, it may be just like the first
        if result.says(r"[Ll]ength") or now.tensors[now.chosen[0]].kind == "lengths":
            for batch, length in permutations(now.tensors[0].shape[:3], 2):  # time may be any of the axes
                yield 1.5, to_tensor((batch,), "lengths", length)


def _of_other_dtype(now: Situation) -> Changes:
    result, shape = now.result, now.shape
    yield 0.7 + 0.5 * result.says("ool"), to_kind("ids")
    yield 0.9, to_kind("normal")
    yield 1.1, to_kind("mask")
    if result.operation and result.operation.name in ("embedding", "embedding_bag"):
        rows = 100
        for operand in result.operands:
            if len(operand.shape) == 2 and not operand.sources:
                rows = min(rows, operand.shape[0])
        yield 0.3, to_tensor((BATCH, LENGTH), "ids", rows)
        yield 0.5, to_tensor((BATCH,), "ids", rows)
    for smaller in (shape[:1], shape[:-1], shape[:1] + shape[2:]):
        yield 1.2, to_tensor(smaller, "ids")


def of_other_form(now: Situation) -> Changes:
    """Another rank or order of axes: the usual ones, and those that the error spells out."""
    own, result, width = now.shape, now.result, now.survey.widths[0]
    cost = 3.0
    if result.says(_WRONG_RANK) or isinstance(result.error, AssertionError):
        cost = 1.5
    stated = re.findall(r"(?<=expected )\d\b|\d(?=-?[dD])", result.message)
    for order, channels in enumerate(now.survey.widths):
        for position, (rank, channels_first) in enumerate(_USUAL_FORMS):
            is_asked_for = str(rank) in stated and rank != len(own)
            shape = shape_of(rank, channels, channels_first=channels_first)
            yield cost + 1.5 * order + 0.25 * position - is_asked_for, to_shape(shape)
    for left, right in result.compared:
        if own == left:
            yield 0.3, to_shape(right)
        elif own == right:
            yield 0.3, to_shape(left)
    yield cost - 0.2, with_time_axis  # one that is missing from one input is often missing from all
    for shape in asked_shapes(result.message, width):
        yield 0.8, to_shape(shape)
    for shape in _rarer_shapes(width):
        yield cost + 2.2, to_shape(shape)
    for shape in (own[:-1], own[:1] + own[2:], own[1:], (*own, 1), (1, *own), (*own[:1], 1, *own[1:])):
        yield cost + 1, to_shape(shape)


def _rarer_shapes(width: int) -> list[Shape]:
    heads, clips = (BATCH, 2, LENGTH, width), (BATCH, 4, width, 8, 8)
    return [heads, clips, (BATCH, LENGTH), (BATCH,), (width, width), (BATCH, 3, 32, 32), (5, 4), (5, 5), ()]


def to_suit_others(now: Situation) -> Changes:
    """The shapes that follow from the other inputs, and from the other operands of the operation that failed."""
    own, operands = now.shape, now.result.operands
    arrived = [operand.shape for operand in operands if operand.sources]
    if len(own) > 1 and (own[1:] in arrived or (1, *own[1:]) in arrived):
        # It was indexed, as the states of stacked layers are.
        yield 0.7, to_shape((2, *own))
        yield 1, to_shape((4, *own))
    beside = [operand.shape for operand in operands if operand.sources.isdisjoint(now.chosen)]
    for shape in beside[:2]:
        yield 1.7 + 1.5 * now.has_first, to_shape(shape)
    weight = next((operand.shape for operand in operands if not operand.sources), ())
    operation = now.result.operation
    if len(weight) > 2 and operation and "conv" not in operation.name:  # a bare parameter
        for sizes in combinations(weight[-4:], 2):
            yield 2, to_shape((BATCH, *sizes))
    if others := [tensor.shape for index, tensor in enumerate(now.tensors) if index not in now.chosen]:
        for order, other in enumerate(dict.fromkeys(others[:2] + beside[:1])):
            for position, shape in enumerate(_related(other)):
                yield 1.5 + 2 * now.has_first + order + 0.1 * position, to_shape(shape)


def _related(shape: Shape) -> list[Shape]:
    """The shapes of what goes with a tensor of this shape."""
    if len(shape) < 2:
        return [shape, (*shape, 1), (*shape, WIDTH)]
    batch, second, *rest = shape
    last = shape[-1]
    labels = [shape, shape[:-1], (batch,), (batch, *rest), (batch, last), (batch, second)]
    pairs = [(batch, second, second), (second, second), (batch, batch)]
    masks = [(batch, 1, *rest), (batch, 1, second), (batch, 1, 1, second), (batch, 1, second, second)]
    columns = [(batch, second, 1), (batch, 1)]
    states = [(1, batch, last), (2, batch, last), (1, second, last), (second, batch), (second, last)]
    skip_connections = [scaled(1, 2)(TensorSpec(shape)).shape, scaled(2, 1)(TensorSpec(shape)).shape]
    return [*labels, *pairs, *masks, *columns, *states, *skip_connections]
