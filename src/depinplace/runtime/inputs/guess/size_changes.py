"""Other sizes for the axes of an input."""

import math

from depinplace.runtime.inputs.guess.candidate import Shape
from depinplace.runtime.inputs.guess.changes import Changes, Situation, scaled, substituted, to_shape, to_size
from depinplace.runtime.inputs.guess.mismatch import layer_demand, numbers_in
from depinplace.runtime.inputs.guess.survey import shape_of

_USUAL_SIDES = (7, 8, 14, 28, 32, 48, 56, 64, 84, 96, 112, 128, 224, 227, 256, 299, 384, 512)
_AUDIO_SAMPLES = 4000
_TOO_SMALL = (
    r"too small|can't be greater than|more than 1 |[Pp]adding size|greater than 0|non-zero|k out of range"
    r"|output size|maximum size for|at least one|smaller than kernel|of 0 elements"
)


def to_suit_layer(now: Situation) -> Changes:
    demand = layer_demand(now.result.operation)
    if demand is None:
        return
    axis, size, rank = demand
    operand, given = now.result.operands[0], now.shape
    arrived = operand.shape
    if rank and rank != len(arrived):
        for cost, our_rank in ((0.8, rank), (0.5, max(len(given) + rank - len(arrived), 1))):
            yield cost, to_shape(shape_of(our_rank, size, channels_first=True))
            yield cost + 1, to_shape(shape_of(our_rank, size, channels_first=False))
    elif arrived == given:
        yield 0.2, to_size(axis, size)
    elif min(len(arrived), len(given)) > max(axis, 0):  # it was joined to something on the way
        if len(now.chosen) > 1 and arrived[axis] and given[axis] * size % arrived[axis] == 0:
            yield 0.4, to_size(axis, given[axis] * size // arrived[axis])
        yield 1.3 - 0.8 * (len(operand.sources) > 1), to_size(axis, given[axis] + size - arrived[axis])


def to_match_sizes(now: Situation) -> Changes:
    shape = now.shape
    for mismatch in now.mismatches:
        got, wanted = mismatch.got, mismatch.wanted
        if got in shape[1:]:
            yield mismatch.cost + 0.7, substituted(got, wanted)
        for axis, size in enumerate(shape):
            is_batch = axis == 0 and len(shape) > 1
            cost = mismatch.cost + 1.5 * is_batch
            if size == got:
                yield cost + 1, to_size(axis, wanted)
            elif size * wanted % got == 0:
                yield cost + 2.2, to_size(axis, size * wanted // got)
            if size != got and axis:  # it was joined to something, as a class token or a second input
                yield cost + 3, to_size(axis, size + wanted - got)
        if len(shape) > 2 and shape[-1] * wanted % got == 0:
            yield mismatch.cost + 1.8, scaled(got, wanted)
        if len(shape) > 3:  # the sizes may be areas
            for old in (shape[1], shape[-1]):
                side = old * math.sqrt(wanted / got)
                if side.is_integer():
                    yield mismatch.cost + 1.5, substituted(old, int(side))


def to_flatten(now: Situation) -> Changes:
    """Image sizes that might flatten to the wanted size. Each failure narrows the next estimate."""
    shape, features = now.shape, now.result.flattened
    if len(shape) < 3 or not now.mismatches:
        return
    mismatch, side = now.mismatches[0], shape[-1]
    cost = mismatch.cost + 2
    was_flattened = len(features) == len(shape) and math.prod(features[1:]) == mismatch.got
    if was_flattened and mismatch.wanted % features[1] == 0:
        cost = 1
        yield from _to_cells(shape, features, mismatch.wanted // features[1])
    estimate = side * (mismatch.wanted / mismatch.got) ** (1 / (len(shape) - 2))
    nearest = sorted(_USUAL_SIDES, key=lambda size: abs(math.log(size / estimate)))
    for rank, size in enumerate(nearest[:3]):
        if 0.5 < size / estimate < 2 and (size > side) == (estimate > side):
            yield cost + 0.5 + 0.4 * rank, scaled(side, size)
    yield cost + 1, scaled(side, round(estimate))


def _to_cells(shape: Shape, features: Shape, cells: int) -> Changes:
    """An image of `shape` gave a feature map of `features`, which should have had this many cells."""
    for rank, grid in enumerate(_grids(cells, len(shape) - 2)):
        for doubt, stride in enumerate(_strides(shape[-1], features[-1])):
            sides = []
            for side, wanted, got in zip(shape[2:], grid, features[2:], strict=True):
                sides.append(side + (wanted - got) * stride)
            usual = [side for side in _USUAL_SIDES if abs(side - sides[0]) < stride]
            if usual and len(set(sides)) == 1:
                yield 0.3 + doubt, to_shape(shape[:2] + (usual[0],) * len(sides))
            yield 0.4 + rank + doubt, to_shape((*shape[:2], *sides))


def _grids(cells: int, rank: int) -> list[Shape]:
    """Feature maps with this many cells, the squarest first."""
    grids: list[Shape] = []
    if rank == 1:
        grids.append((cells,))
    for side in range(math.isqrt(cells), 0, -1):
        if rank == 2 and cells % side == 0:
            grids.append((side, cells // side))
        elif rank == 3 and side <= 32 and cells % side**2 == 0:
            grids.append((cells // side**2, side, side))
    return grids[:2]


def _strides(side: int, reduced: int) -> list[int]:
    ratio = max(side // max(reduced, 1), 1)
    power = 2 ** int(math.log2(ratio))
    return list(dict.fromkeys([power, max(power // 2, 1), ratio, max(power // 4, 1)]))


def enlarged(now: Situation) -> Changes:
    shape = now.shape
    too_small = now.result.says(_TOO_SMALL)
    if len(shape) == 4 and shape[1] == 3 and now.survey.is_large:
        for rank, side in enumerate((224, 256, 299)):
            yield 0.2 + rank + (side <= shape[-1]), to_shape((2, 3, side, side))
    if len(shape) > 2:
        for cost, factor in ((0.5, 2), (1, 4), (2.5, 14)):
            yield cost + 4.5 * (not too_small), scaled(1, factor)
    if len(shape) > 1 and too_small:
        yield 1.5, to_size(1, 16)
        yield 2, to_size(-1, shape[-1] * 8)
        yield 2.5, to_size(-1, _AUDIO_SAMPLES)


def to_own_numbers(now: Situation) -> Changes:
    """A check in the model's own code wants a number from its message or from the model's attributes."""
    shape = now.shape
    if len(shape) < 2:
        return
    cost, sizes = 4.0, list(now.survey.sizes)
    if now.result.operation is None:
        cost, sizes = 2.5, numbers_in(now.result.message)[:4] + sizes
    first_axis = 2 if len(shape) > 3 else 1  # an image keeps its channels
    for rank, size in enumerate(dict.fromkeys(sizes)):
        price = cost + 0.2 * rank
        yield price, substituted(shape[-1], size, first_axis)
        yield price + 0.1, to_size(1, size)
        if len(shape) == 3 and size <= 64:  # the tokens of a square grid
            yield price + 0.1, to_size(1, size * size)
