"""Changes to which arguments `forward` gets, and whether each is a tensor, a container or a plain value."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from inspect import Parameter

from depinplace.runtime.inputs.guess.candidate import (
    BATCH,
    LENGTH,
    SIDE,
    Candidate,
    InputSpec,
    Move,
    TensorSpec,
)
from depinplace.runtime.inputs.guess.changes import reshaped, to_size
from depinplace.runtime.inputs.guess.first_inputs import first_argument, first_tensor
from depinplace.runtime.inputs.guess.mismatch import numbers_in
from depinplace.runtime.inputs.guess.reading import blamed_names
from depinplace.runtime.inputs.guess.survey import Survey, shape_of
from depinplace.runtime.inputs.guess.trial import TrialResult

_Choices = Iterator[tuple[float, InputSpec]]
_LITERALS = ("None", "2", "4", "1", "0", "0.5", "False", "True", "(4, 4)", str([LENGTH] * BATCH), "(2, 4, 4)")
_ABOUT_TYPE = r"unpack|ambiguous|Scalar|\btuple\b(?! index)|(?<!the )\blist\b|hx|hidden\[|Python scalar"


def argument_moves(candidate: Candidate, result: TrialResult, survey: Survey) -> Iterator[Move]:
    inputs, tensors = candidate.inputs or (), candidate.tensors
    blame = blamed_names(result.lines, (), re.findall(r"\w+", result.message))
    about_type = isinstance(result.error, TypeError | AttributeError | KeyError) or result.says(_ABOUT_TYPE)
    main = next(iter(tensors), TensorSpec(shape_of(3, survey.widths[0], channels_first=False)))
    for index, argument in enumerate(inputs):
        base = 4 - 3 * about_type + 0.7 * min(blame.get(argument.name, 3), 3)
        tensor = next(iter(argument.tensors), main)
        yield (
            base,
            partial(candidate.with_argument, index, replace(argument.holding("tensor", tensor), keys=())),
        )
        for cost, other in (
            *_keyed(argument, tensor, main, result, survey),
            *_listed(argument, tensor, result),
        ):
            yield base + cost, partial(candidate.with_argument, index, other)
        for cost, other in _literals(argument, result):
            yield base + cost + 3 * (index == 0), partial(candidate.with_argument, index, other)
    if tensors and len(main.shape) > 2 and any(argument.layout == "literal" for argument in inputs):
        named = [size for size in (*numbers_in(result.message), *survey.sizes) if 4 < size <= 64]
        for rank, side in enumerate(dict.fromkeys([4, 8, 16, *named])):
            yield 1 + 0.5 * rank, partial(_on_grid, candidate, side, 0)
            yield 2 + 0.5 * rank, partial(_on_grid, candidate, side, 1)
    maps = candidate.positions(lambda tensor: len(tensor.shape) == 4)
    if len(maps) > 2 and result.says("must match"):
        yield 1, partial(_as_pyramid, candidate, maps[::-1])
        yield 1.2, partial(_as_pyramid, candidate, maps)
    for cost, more in _more_arguments(inputs, result, blame, survey):
        yield cost, partial(replace, candidate, inputs=(*inputs, *more))


def _as_pyramid(candidate: Candidate, maps: tuple[int, ...]) -> Candidate:
    """The skip connections of an encoder: each feature map has twice the side of the one before."""
    for level, index in enumerate(maps):
        for axis in (2, 3):
            candidate = candidate.with_tensors([index], to_size(axis, 4 << level))
    return candidate


def _on_grid(candidate: Candidate, side: int, class_tokens: int) -> Candidate:
    """For `forward(x, H, W)` on H * W tokens."""
    main = candidate.tensors[0].shape
    alike = candidate.positions(lambda tensor: tensor.shape[:2] == main[:2])
    change = to_size(1, side * side + class_tokens)
    if len(main) == 4 and not class_tokens:
        change = reshaped(lambda shape: (*shape[:2], side, side))
    inputs = []
    for argument in candidate.with_tensors(alike, change).inputs or ():
        inputs.append(replace(argument, literal=re.sub(r"\b(4|8|16)\b", str(side), argument.literal)))
    return replace(candidate, inputs=tuple(inputs))


def _literals(argument: InputSpec, result: TrialResult) -> _Choices:
    plain = argument.holding("literal")
    for rank, text in enumerate(_LITERALS):
        yield 1 + 0.3 * rank, replace(plain, literal=text)
    if result.says("not callable"):
        yield -1, replace(plain, literal="PassThrough()")


def _keyed(
    argument: InputSpec, tensor: TensorSpec, main: TensorSpec, result: TrialResult, survey: Survey
) -> _Choices:
    """A dict, a list of dicts or an object, where the model asked for a key or a field."""
    missing = re.search(r"^'([^']+)'$|has no (?:field|attribute) '(\w+)'", result.message)
    if missing and (key := missing[1] or missing[2]) not in argument.keys:
        if argument.layout in ("dict", "records", "object"):
            tensors = (*argument.tensors, first_tensor(key, survey, main))
            yield -1, replace(argument, tensors=tensors, keys=(*argument.keys, key))
        elif argument.layout == "tensor" and result.says("'Tensor' object"):
            yield 0.5, replace(argument, layout="object", keys=(key,))
    if result.operation and result.operation.key is not None:
        if argument.layout not in ("dict", "records"):
            keyed = replace(argument, keys=(result.operation.key,))
            yield -3, keyed.holding("dict", tensor)
            yield -2.5, keyed.holding("records", tensor)
    elif result.says(r"'(keys|items|values)'"):
        yield 0, replace(argument, keys=("0", "1")).holding("dict", tensor, tensor)


def _listed(argument: InputSpec, tensor: TensorSpec, result: TrialResult) -> _Choices:
    yield 0.3, argument.holding("tuple", tensor, tensor)
    is_list = argument.layout in ("list", "tuple")
    if is_list and result.says(r"unpack|hx|hidden\["):
        state = argument.tensors[-1]
        yield 0, argument.holding("nested", tensor, state, state)
    too_short = is_list and isinstance(result.error, IndexError | AssertionError | ValueError)
    for count in (2, 3, 4, 5, 1):
        cost = 0.3 + 0.2 * count - 3 * too_short
        items = (argument.tensors + (tensor,) * count)[:count]
        yield cost, argument.holding("list", *items)
        if is_list and len(tensor.shape) == 4 and count > 1:
            halving = [2 * SIDE >> level for level in range(count)]
            for extra, sides in ((-2.5, halving), (-2, halving[::-1]), (-2, [SIDE] * count)):
                yield cost + extra, argument.holding("list", *map(_with_side, items, sides))


def _with_side(feature_map: TensorSpec, side: int) -> TensorSpec:
    return replace(feature_map, shape=(*feature_map.shape[:2], side, side))


def _more_arguments(
    inputs: tuple[InputSpec, ...], result: TrialResult, blame: dict[str, int], survey: Survey
) -> Iterator[tuple[float, tuple[InputSpec, ...]]]:
    """A parameter with a default that the model cannot do without, or more values for `*args`."""
    given = {argument.name for argument in inputs}
    for parameter in survey.parameters:
        if parameter.kind is Parameter.VAR_POSITIONAL:
            if result.says(r"missing \d|unpack|tuple index"):
                yield 0.5, inputs[-1:]
                yield 1, inputs[-1:] * 2
        elif parameter.kind is not Parameter.VAR_KEYWORD and parameter.name not in given:
            cost = 3 - 2.5 * result.says("(?i)none") + min(blame.get(parameter.name, 4), 4)
            yield cost, (first_argument(parameter, survey, inputs),)
