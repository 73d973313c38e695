"""Another dtype, rank or order of axes for an input."""

import re
from itertools import combinations, permutations

from depinplace.runtime.inputs.guess.candidate import BATCH, LENGTH, WIDTH, Shape, Tensor
from depinplace.runtime.inputs.guess.changes import Changes, Situation, reshaped, scaled, to_kind, to_shape
from depinplace.runtime.inputs.guess.documented import asked_shapes
from depinplace.runtime.inputs.guess.survey import shape_of

_USUAL_FORMS = ((3, False), (4, True), (2, False), (3, True), (4, False), (5, True))
_WRONG_RANK = (
    r"Dimension|dimensions? of|dimensional|\dD\b|\d-D|unpack|indices for|dims|Wrong shape|subscripts|matrix"
    r"|tuple index"
)
_WRONG_DTYPE = r"dtype|scalar type|Long|Bool|Float|Byte|boolean|integ|index tensor|used as indices"
_OUT_OF_RANGE = r"index out of range in self|out of bounds|smaller than num_classes"


def of_other_kind(now: Situation) -> Changes:
    shape, message, operation = now.shape, now.outcome.message, now.outcome.operation
    if re.search(_OUT_OF_RANGE, message):
        yield 0.5, lambda tensor: Tensor(tensor.shape, tensor.kind, 2)
        yield 4, lambda tensor: Tensor(tensor.shape, tensor.kind, 1)
    cost = 0.7 if re.search(_WRONG_DTYPE, message) else 6
    yield cost + 0.5 * ("ool" in message), to_kind("ids")
    yield cost + 0.2, to_kind("normal")
    yield cost + 0.4, to_kind("mask")
    yield 0.5 if re.search(r"[Bb]ool", message) else 6, to_kind("binary")
    yield (
        0.5 if re.search(r"between 0 and 1|constraint|negative|probabilit|\bnan", message) else 5,
        to_kind("unit"),
    )
    if operation and operation.name in ("embedding", "embedding_bag") and cost < 1:
        tables = [
            operand.shape[0]
            for operand in operation.operands
            if len(operand.shape) == 2 and not operand.sources
        ]
        for price, ids in ((0.3, (BATCH, LENGTH)), (0.5, (BATCH,))):
            yield price, to_kind("ids", min([*tables, 100]), ids)
    if operation and re.search("cross_entropy|nll_loss", operation.name):
        scores = operation.operands[0].shape
        yield 0.5 + 3 * (0 in now.chosen), to_kind("ids", 2, scores[:1] + scores[2:])
    for smaller in (shape[:1], shape[:-1], shape[:1] + shape[2:]):
        yield cost + 0.5, to_kind("ids", 2, smaller)
    if now.chosen[0]:  # whatever its name suggested, it may be just like the first
        yield 2, lambda _: now.tensors[0]
    if re.search(r"[Ll]ength", message):
        yield 1, to_kind("lengths", LENGTH, (BATCH,))
    if now.chosen[0] and (re.search(r"[Ll]ength", message) or now.tensors[now.chosen[0]].kind == "lengths"):
        for batch, length in permutations(now.tensors[0].shape[:3], 2):  # time may be any of the axes
            yield 1.5, to_kind("lengths", length, (batch,))


def of_other_form(now: Situation) -> Changes:
    """Another rank or order of axes: the usual ones, and those that follow from the other tensors."""
    own, outcome, widths = now.shape, now.outcome, now.survey.widths
    cost = 1.5 if re.search(_WRONG_RANK, outcome.message) or isinstance(outcome.error, AssertionError) else 3
    stated = [int(a or b) for a, b in re.findall(r"expected (\d)\b|(\d)-?[dD]", outcome.message)]
    for order, width in enumerate(widths):
        for position, (rank, first) in enumerate(_USUAL_FORMS):
            price = cost + 1.5 * order + 0.25 * position - (rank in stated and rank != len(own))
            yield price, to_shape(shape_of(rank, width, channels_first=first))
    if all(set(tensor.shape) == {4} for tensor in now.tensors):  # only the ranks can be wrong
        yield from ((0.6, to_shape((4,) * rank)) for rank in range(1, 6))
    for left, right in outcome.compared:
        if own in (left, right):
            yield 0.3, to_shape(right if own == left else left)
    # A time axis that is missing from one input is often missing from all.
    yield cost - 0.2, reshaped(lambda shape: (*shape[:1], LENGTH, *shape[1:]))
    width = widths[0]
    yield from ((0.8, to_shape(shape)) for shape in asked_shapes(outcome.message, width))
    rare = [
        (BATCH, 2, LENGTH, width),
        (BATCH, 4, width, 8, 8),
        (BATCH, LENGTH),
        (BATCH,),
        (width,),
        (width, width),
    ]
    for shape in (
        *rare,
        (BATCH, width, width),
        (BATCH, 3, 32, 32),
        (BATCH, 4, 8, 8, width),
        (5, 4),
        (5, 5),
        (),
    ):
        yield cost + 2.2, to_shape(shape)
    for shape in (own[:-1], own[:1] + own[2:], own[1:], (*own, 1), (1, *own), (*own[:1], 1, *own[1:])):
        yield cost + 1, to_shape(shape)
    operands = outcome.operation.operands if outcome.operation else ()
    if len(own) > 1 and any(o.shape in (own[1:], (1, *own[1:])) and o.sources for o in operands):
        # It was indexed, as the states of stacked layers are.
        yield from ((0.7, to_shape((2, *own))), (1, to_shape((4, *own))))
    if len(own) > 2:
        yield 2.8, reshaped(lambda shape: shape[1::-1] + shape[2:])
        yield 2.8, reshaped(lambda shape: shape[:1] + shape[-1:] + shape[1:-1])
    beside = [operand.shape for operand in operands if not operand.sources & set(now.chosen)]
    for shape in beside[:2]:
        yield 1.7 + 1.5 * (0 in now.chosen), to_shape(shape)
    for weight in [operand.shape for operand in operands if not operand.sources][:1]:
        if len(weight) > 2 and outcome.operation and "conv" not in outcome.operation.name:  # a bare parameter
            yield from ((2, to_shape((BATCH, *sizes))) for sizes in combinations(weight[-4:], 2))
    others = [tensor.shape for index, tensor in enumerate(now.tensors) if index not in now.chosen]
    for order, other in enumerate(dict.fromkeys(others[:2] + beside[:1]) if others else ()):
        for position, shape in enumerate(_related(other)):
            yield 1.5 + 2 * (0 in now.chosen) + order + 0.1 * position, to_shape(shape)


def _related(shape: Shape) -> list[Shape]:
    """Masks, states, labels, conditions and skip connections that go with a tensor of this shape."""
    if len(shape) < 2:
        return [shape, (*shape, 1), (*shape, WIDTH)]
    batch, second, *rest = shape
    return [
        *(shape, shape[:-1], (batch,), (batch, *rest), (batch, shape[-1]), (batch, second)),
        *((batch, second, second), (second, second), (batch, batch), (batch, 1, *rest), (batch, 1, second)),
        *((batch, 1, 1, second), (batch, 1, second, second), (batch, second, 1), (batch, 1)),
        *(
            (1, batch, shape[-1]),
            (2, batch, shape[-1]),
            (1, second, shape[-1]),
            (second, batch),
            (second, shape[-1]),
        ),
        *(scaled(1, 2)(Tensor(shape)).shape, scaled(2, 1)(Tensor(shape)).shape),
    ]
