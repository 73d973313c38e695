"""Other sizes for the axes of an input."""

import math
import re
from itertools import product

from depinplace.runtime.inputs.guess.candidate import Shape
from depinplace.runtime.inputs.guess.changes import Changes, Situation, scaled, substituted, to_shape, to_size
from depinplace.runtime.inputs.guess.mismatch import layer_demand, numbers_in
from depinplace.runtime.inputs.guess.survey import shape_of

_USUAL_SIDES = (7, 8, 14, 28, 32, 48, 56, 64, 84, 96, 112, 128, 224, 227, 256, 299, 384, 512)
_TOO_SMALL = (
    r"too small|can't be greater than|more than 1 |[Pp]adding size|greater than 0|non-zero|k out of range"
    r"|output size|maximum size for|at least one|smaller than kernel|of 0 elements"
)


def to_suit_layer(now: Situation) -> Changes:
    operation = now.outcome.operation
    if operation is None or (demand := layer_demand(operation)) is None:
        return
    axis, size, rank = demand
    arrived, given = operation.operands[0].shape, now.shape
    if rank and rank != len(arrived):
        for cost, ours in ((0.8, rank), (0.5, max(len(given) + rank - len(arrived), 1))):
            yield cost, to_shape(shape_of(ours, size, channels_first=True))
            yield cost + 1, to_shape(shape_of(ours, size, channels_first=False))
    elif arrived == given:
        yield 0.2, to_size(axis, size)
    elif len(arrived) > max(axis, 0) and len(given) > max(axis, 0):
        # It was joined to something on the way.
        if len(now.chosen) > 1 and arrived[axis] and given[axis] * size % arrived[axis] == 0:
            yield 0.4, to_size(axis, given[axis] * size // arrived[axis])
        yield (
            1.3 - 0.8 * (len(operation.operands[0].sources) > 1),
            to_size(axis, given[axis] + size - arrived[axis]),
        )
    for other in (2, 3, 4) if size < 5000 else ():
        yield 3.5, to_shape(shape_of(other, size, channels_first=axis == 1))


def to_match_sizes(now: Situation) -> Changes:
    shape = now.shape
    for mismatch in now.mismatches:
        got, wanted = mismatch.got, mismatch.wanted
        if abs(got - wanted) == 1 and mismatch.cost < 1 and len(shape) > 2:  # two branches round differently
            for step in (1, -1, 2):
                yield mismatch.cost + 0.5, substituted(shape[-1], shape[-1] + step, 2)
        if got in shape[1:]:
            yield mismatch.cost + 0.7, substituted(got, wanted)
        for axis, size in enumerate(shape):
            cost = mismatch.cost + 1.5 * (axis == 0 and len(shape) > 1)
            if size == got:
                yield cost + 1, to_size(axis, wanted)
            elif size * wanted % got == 0:
                yield cost + 2.2, to_size(axis, size * wanted // got)
            if size != got and axis:  # it was joined to something, as a class token or a second input
                yield cost + 3, to_size(axis, size + wanted - got)
        if len(shape) > 2 and shape[-1] * wanted % got == 0:
            yield mismatch.cost + 1.8, scaled(got, wanted)
        for axis in (1, -1) if len(shape) > 3 else ():
            side = shape[axis] * math.sqrt(wanted / got)
            if side.is_integer():
                yield mismatch.cost + 1.5, substituted(shape[axis], int(side))


def to_flatten(now: Situation) -> Changes:
    """Image sizes that might flatten to the wanted size. Each failure narrows the next estimate."""
    shape, features = now.shape, now.outcome.flattened
    if len(shape) < 3 or not now.mismatches:
        return
    mismatch, side = now.mismatches[0], shape[-1]
    estimate = side * (mismatch.wanted / mismatch.got) ** (1 / (len(shape) - 2))
    cost = mismatch.cost + 2
    if (
        len(features) == len(shape)
        and math.prod(features[1:]) == mismatch.got
        and mismatch.wanted % features[1] == 0
    ):
        cost = 1
        for rank, target in enumerate(_grids(mismatch.wanted // features[1], len(shape) - 2)):
            for doubt, stride in enumerate(_strides(side, features[-1])):
                sizes = [
                    old + (a - b) * stride for old, a, b in zip(shape[2:], target, features[2:], strict=True)
                ]
                if len(set(sizes)) == 1 and (
                    usual := [s for s in _USUAL_SIDES if abs(s - sizes[0]) < stride]
                ):
                    yield 0.3 + doubt, to_shape(shape[:2] + (usual[0],) * len(sizes))
                yield 0.4 + rank + doubt, to_shape((*shape[:2], *sizes))
    nearest = sorted(_USUAL_SIDES, key=lambda size: abs(math.log(size / estimate)))
    for rank, size in enumerate(nearest[:3]):
        if 0.5 < size / estimate < 2 and (size > side) == (estimate > side):
            yield cost + 0.5 + 0.4 * rank, scaled(side, size)
    yield cost + 1, scaled(side, round(estimate))
    yield cost + 2, scaled(side, side + (1 if estimate > side else -1))


def to_flatten_along_one_axis(now: Situation) -> Changes:
    """Signals and spectrograms, where a kernel fixes one side and the flatten the other."""
    shape, features = now.shape, now.outcome.flattened[1:]
    if len(shape) < 4 or not (features and now.mismatches) or math.prod(features) != now.mismatches[0].got:
        return
    got, wanted = now.mismatches[0].got, now.mismatches[0].wanted
    cost = 4 if math.sqrt(wanted / features[0]).is_integer() else 1.2  # a square image would do
    for size in features[:0:-1]:
        if size * wanted % got == 0:
            for axis, doubt in product(range(2, len(shape)), range(5)):
                yield (
                    cost + 0.1 * doubt,
                    to_size(axis, shape[axis] + (size * wanted // got - size) * 2**doubt),
                )


def _grids(cells: int, rank: int) -> list[Shape]:
    """Feature maps with this many cells, the squarest first."""
    if rank == 1:
        return [(cells,)]
    heights = [h for h in range(math.isqrt(cells), 0, -1) if cells % h == 0][:2]
    if rank == 2:
        return [(height, cells // height) for height in heights]
    volumes: list[Shape] = [(cells // h**2, h, h) for h in range(32, 0, -1) if cells % h**2 == 0]
    return volumes[:2] if rank == 3 else []


def _strides(side: int, reduced: int) -> list[int]:
    ratio = max(side // max(reduced, 1), 1)
    power = 2 ** int(math.log2(ratio))
    return list(dict.fromkeys([power, max(power // 2, 1), ratio, max(power // 4, 1)]))


def resized(now: Situation) -> Changes:
    shape, outcome = now.shape, now.outcome
    cost = 0.5 if re.search(_TOO_SMALL, outcome.message) else 5
    if len(shape) == 4 and shape[1] == 3 and now.survey.is_large:
        for rank, side in enumerate((224, 256, 299)):
            yield 0.2 + rank + (side <= shape[-1]), to_shape((2, 3, side, side))
    if len(shape) > 2:
        for extra, factor in ((0, 2), (0.5, 4), (2, 14)):
            yield cost + extra, scaled(1, factor)
        yield 5, scaled(2, 1)
        yield cost + 1.5, to_size(-1, shape[-1] * 8)
    if len(shape) > 1:
        yield cost + 2, to_size(-1, 4000)
        for rank, size in enumerate((16, 64, 49, 17)):
            yield cost + 1 + 0.5 * rank, to_size(1, size)
        # A check in the model's own code: it wants a number from its message, its source or its attributes.
        checked = outcome.operation is None
        asked = numbers_in(outcome.message)[:4] if checked else []
        for rank, size in enumerate(dict.fromkeys([*asked, *now.survey.sizes])):
            price = min(cost + 1, 2.5 if checked else 4) + 0.2 * rank
            yield price, substituted(shape[-1], size, 2 if len(shape) > 3 else 1)
            yield price + 0.1, to_size(1, size)
            if len(shape) == 3 and size <= 64:
                yield price + 0.1, to_size(1, size * size)
        for size in (3, 1, 2, 4):
            yield from ((5, to_size(1, size)), (5.2, to_size(-1, size)))
    for size in (1, 2, 4):
        yield 7, to_size(0, size)
    if "view size is not compatible" in outcome.message:  # strides along an axis of size 1 do not matter
        yield 1, to_size(0, 1)
