"""Changes to which arguments `forward` gets, and whether each is a tensor, a container or a plain value."""

import keyword
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from inspect import Parameter

from depinplace.runtime.inputs.guess.candidate import BATCH, LENGTH, SIDE, Argument, Candidate, Move, Tensor
from depinplace.runtime.inputs.guess.changes import reshaped, to_size
from depinplace.runtime.inputs.guess.first_inputs import first_argument, first_tensor
from depinplace.runtime.inputs.guess.mismatch import mismatches, numbers_in
from depinplace.runtime.inputs.guess.parameters import literal
from depinplace.runtime.inputs.guess.reading import blamed_names
from depinplace.runtime.inputs.guess.survey import Survey, shape_of
from depinplace.runtime.inputs.guess.trial import Outcome

_LITERALS = (
    *("None", "2", "4", "1", "0", "0.5", "False", "True", "(4, 4)", "8"),
    *(
        str(SIDE),
        f"({SIDE}, {SIDE})",
        str(LENGTH),
        str(BATCH),
        str([LENGTH] * BATCH),
        "(2, 4, 4)",
        f"({BATCH}, {SIDE}, {SIDE})",
    ),
)
_ABOUT_TYPE = r"unpack|ambiguous|Scalar|\btuple\b(?! index)|(?<!the )\blist\b|hx|hidden\[|Python scalar"


def argument_moves(candidate: Candidate, outcome: Outcome, survey: Survey) -> Iterator[Move]:
    message, inputs = outcome.message, candidate.inputs or ()
    blame = blamed_names(outcome.lines, (), re.findall(r"\w+", message))
    about_type = isinstance(outcome.error, TypeError | AttributeError | KeyError) or re.search(
        _ABOUT_TYPE, message
    )
    main = next(iter(candidate.tensors), Tensor(shape_of(3, survey.widths[0], channels_first=False)))
    for index, argument in enumerate(inputs):
        base = (1 if about_type else 4) + min(blame.get(argument.name, 3), 3) * 0.7
        for cost, other in _containers(argument, main, outcome, survey):
            yield base + cost, partial(candidate.with_argument, index, other)
        for cost, text in _literals(argument, outcome):
            other = replace(argument, tensors=(), layout="literal", literal=text)
            yield base + cost + 3 * (index == 0), partial(candidate.with_argument, index, other)
    if any(argument.layout == "literal" for argument in inputs) and candidate.tensors and len(main.shape) > 2:
        for rank, side in enumerate(
            dict.fromkeys([4, 8, 16, *(n for n in [*numbers_in(message), *survey.sizes] if 4 < n <= 64)])
        ):
            yield 1 + 0.5 * rank, partial(_on_grid, candidate, side, 0)
            yield 2 + 0.5 * rank, partial(_on_grid, candidate, side, 1)
    if sum(len(tensor.shape) == 4 for tensor in candidate.tensors) > 2 and "must match" in message:
        yield from ((1, partial(_as_pyramid, candidate, 1)), (1.2, partial(_as_pyramid, candidate, -1)))
    for cost, more in _more_arguments(inputs, message, blame, survey):
        yield cost, partial(replace, candidate, inputs=more)


def _as_pyramid(candidate: Candidate, direction: int) -> Candidate:
    """The skip connections of an encoder: each feature map has twice the side of the next."""
    maps = [index for index, tensor in enumerate(candidate.tensors) if len(tensor.shape) == 4]
    for level, index in enumerate(maps[::-direction]):
        for axis in (2, 3):
            candidate = candidate.with_tensors([index], to_size(axis, 4 << level))
    return candidate


def _on_grid(candidate: Candidate, side: int, extra: int) -> Candidate:
    """`forward(x, H, W)` on H * W tokens, and `extra` class tokens."""
    tensors = candidate.tensors
    alike = [index for index, tensor in enumerate(tensors) if tensor.shape[:2] == tensors[0].shape[:2]]
    is_map = len(tensors[0].shape) == 4 and not extra
    change = reshaped(lambda shape: (*shape[:2], side, side)) if is_map else to_size(1, side * side + extra)
    inputs = candidate.with_tensors(alike, change).inputs or ()
    return replace(
        candidate,
        inputs=tuple(replace(a, literal=re.sub(r"\b(4|8|16)\b", str(side), a.literal)) for a in inputs),
    )


def _literals(argument: Argument, outcome: Outcome) -> Iterator[tuple[float, str]]:
    yield from ((1 + 0.3 * rank, text) for rank, text in enumerate(_LITERALS))
    if "not callable" in outcome.message:
        yield -1, "PassThrough()"
    if argument.layout == "literal" and isinstance(literal(argument.literal), int | tuple):
        for mismatch in mismatches(outcome):
            yield mismatch.cost - 1, re.sub(rf"\b{mismatch.got}\b", str(mismatch.wanted), argument.literal)


def _containers(
    argument: Argument, main: Tensor, outcome: Outcome, survey: Survey
) -> Iterator[tuple[float, Argument]]:
    tensor, message = argument.tensors[0] if argument.tensors else main, outcome.message
    yield 0, replace(argument, tensors=(tensor,), layout="tensor", keys=())
    missing = re.search(r"^'([^']+)'$|has no (?:field|attribute) '(\w+)'", message)
    if missing and (key := missing[1] or missing[2]) not in argument.keys:
        if argument.layout in ("dict", "records", "object"):
            tensors = (*argument.tensors, first_tensor(key, survey, main))
            yield -1, replace(argument, tensors=tensors, keys=(*argument.keys, key))
        elif argument.layout == "tensor" and "'Tensor' object" in message:
            yield 0.5, replace(argument, layout="object", keys=(key,))
    if outcome.operation and outcome.operation.key is not None:
        if argument.layout not in ("dict", "records"):
            keyed = replace(argument, tensors=(tensor,), keys=(outcome.operation.key,))
            yield from ((-3, replace(keyed, layout="dict")), (-2.5, replace(keyed, layout="records")))
    elif re.search(r"'(keys|items|values)'", message):
        yield 0, replace(argument, tensors=(tensor, tensor), layout="dict", keys=("0", "1"))
    yield 0.3, replace(argument, tensors=(tensor, tensor), layout="tuple")
    is_list = argument.layout in ("list", "tuple")
    if re.search(r"unpack|hx|hidden\[", message):
        if is_list:
            yield 0, replace(argument, tensors=(tensor, *argument.tensors[-1:] * 2), layout="nested")
        yield 0.5, replace(argument, tensors=(tensor,) * 4, layout="pairs")
    too_short = is_list and isinstance(outcome.error, IndexError | AssertionError | ValueError)
    for count in (2, 3, 4, 5, 1):
        cost = 0.3 + 0.2 * count - 3 * too_short
        items = (argument.tensors + (tensor,) * count)[:count]
        yield cost, replace(argument, tensors=items, layout="list")
        if len(tensor.shape) == 4 and count > 1:
            halving = [2 * SIDE >> level for level in range(count)]
            for extra, sides in ((0.5, halving), (1, halving[::-1]), (1, [SIDE] * count)):
                maps = [
                    replace(t, shape=(*t.shape[:2], side, side)) for t, side in zip(items, sides, strict=True)
                ]
                yield cost + extra - 3 * is_list, replace(argument, tensors=tuple(maps), layout="list")


def _more_arguments(
    inputs: tuple[Argument, ...], message: str, blame: dict[str, int], survey: Survey
) -> Iterator[tuple[float, tuple[Argument, ...]]]:
    """A parameter with a default that the model cannot do without, or more values for `*args`."""
    for parameter in survey.parameters:
        if parameter.kind is Parameter.VAR_POSITIONAL:
            cost = 0.5 if re.search(r"missing \d|unpack|tuple index", message) else 6
            yield cost, (*inputs, *inputs[-1:])
            yield cost + 0.5, (*inputs, *inputs[-1:] * 2)
        elif parameter.kind is not Parameter.VAR_KEYWORD and all(a.name != parameter.name for a in inputs):
            cost = (0.5 if "none" in message.lower() else 3) + min(blame.get(parameter.name, 4), 4)
            yield cost, (*inputs, first_argument(parameter, survey, inputs))
    if "takes 1 positional argument" in message:
        yield 1, ()
    if (match := re.fullmatch(r"'([A-Za-z]\w*)'", message)) and not keyword.iskeyword(
        match[1]
    ):  # `kwargs["mask"]`
        yield 1, (*inputs, first_argument(Parameter(match[1], Parameter.KEYWORD_ONLY), survey, inputs))
