"""Other values for one constructor argument, as a failure suggests them."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch

from depinplace.runtime.inputs.guess import vocabulary
from depinplace.runtime.inputs.guess.candidate import (
    CONFIG,
    OPEN,
    SUBMODULE,
    WIDTH,
    ArgumentPath,
    Candidate,
    callee_in,
)
from depinplace.runtime.inputs.guess.mismatch import mismatches, numbers_in
from depinplace.runtime.inputs.guess.parameters import Parameters, as_sequences, is_number, literal
from depinplace.runtime.inputs.guess.trial import TrialResult
from depinplace.runtime.inputs.guess.usage import Usage
from depinplace.runtime.inputs.guess.vocabulary import MODULES, TENSORS

_TYPE_NAMES = r"\b(int|float|str|list|tuple|bool|NoneType|GuessedConfig|PassThrough)\b"
_NO_SEQUENCE = r"not iterable|not subscriptable|has no len|unpack"
_NO_MODULE = r"not callable|not a Module subclass|forward\(\)|__init__\(\)|<lambda>|Module"
_WRONG_LENGTH = r"-dimensional weight|to match the convolution dimensions"
_ONE_FOR_EACH_CHANNEL = r"shape '(\[[\d, ]+\])' is invalid for input of size 1$"
_LONGEST_LIST = 12


def alternatives(
    candidate: Candidate, path: ArgumentPath, text: str, result: TrialResult, parameters: Parameters
) -> Iterator[tuple[float, str]]:
    seen = [code for code, _ in result.lines]
    value = literal(text)
    values = parameters.values(candidate, path, seen)
    usage = parameters.usage(candidate, path, seen)
    penalty, wrong_type = _suspicion(text, result)
    for rank, other in enumerate(values):
        # `None` or `False` in place of a size often runs, by switching off the very part that failed.
        is_unpromising = value is not None and (type(literal(other)) is type(value)) == wrong_type
        yield penalty + 1 + 0.4 * rank + 2 * is_unpromising, other
    for rank, other in enumerate(_asked_for(text, result, path[-1], values, parameters, usage)):
        yield penalty + 0.3 * rank, other
    if isinstance(value, str) or value is None or text in result.message:
        for rank, option in enumerate(_options_in(result.message)):
            yield penalty + 0.5 + 0.3 * rank, repr(option)
    for rank, constant in enumerate(usage.constants[:6]):
        yield penalty + 1 + 0.3 * rank, repr(constant)
    if type(value) is int:
        for cost, number in _numbers(value, result):
            if number <= vocabulary.largest(path[-1]):
                yield cost + 0.3 * result.built, str(number)
    if text == SUBMODULE and result.built and result.operation:  # the real one changes the shape
        for rank, other in enumerate(MODULES):
            yield 2 + 0.2 * rank, other
    if isinstance(value, list | tuple) and value:
        for cost, items in _other_lists(list(value), result):
            yield cost, repr(items)


def _suspicion(text: str, result: TrialResult) -> tuple[float, bool]:
    """The cost of changing this value, and whether the error says that its type is wrong.

    An error about a type points at the arguments of that type; one about sizes, at none of the others.
    """
    named = re.findall(_TYPE_NAMES, result.message)
    named += re.findall(r"(\w+)\.(?:forward|__init__)\(\)", result.message)
    is_named = _type_name(text) in named
    about_type = isinstance(result.error, TypeError | AttributeError)
    is_abstract = OPEN in text and isinstance(result.error, NotImplementedError)
    if is_named or is_abstract:
        penalty = 0
    elif (named and about_type) or OPEN in text:
        penalty = 3
    else:
        penalty = 1
    if result.built and result.operation and not about_type:
        penalty += 2
    return penalty, about_type and is_named


def _type_name(text: str) -> str:
    if literal(text) is ...:
        return callee_in(text) or text.removeprefix("nn.").rstrip("()")
    return type(literal(text)).__name__


def _asked_for(
    text: str, result: TrialResult, name: str, values: list[str], parameters: Parameters, usage: Usage
) -> Iterator[str]:
    """Values of the type that the error asks for."""
    if result.says(_NO_SEQUENCE + r"|concatenate list|'list'"):
        number = text if is_number(text) else next(filter(str.isdigit, values))
        yield from as_sequences(number, usage)
        if result.says("subscriptable"):
            yield from (CONFIG, TENSORS[0])
        yield f"[{SUBMODULE}, {SUBMODULE}]"
    if result.says(_NO_MODULE):
        yield from vocabulary.matching(r"nn\..*", vocabulary.suggested(name))
        classes = parameters.defined.factories(name, usage)
        is_named_like_class = re.search(r"_(block|layer|cls)_", vocabulary.words(name))
        if is_named_like_class or result.says(r"class|__init__|unexpected keyword"):
            yield from (*classes, *MODULES[:3])
        else:
            yield from (*MODULES[:3], *classes)
    if result.says(r"^module 'torch[\w.]*' has no attribute"):  # it is looked up by its name
        yield from map(repr, vocabulary.TORCH_NAMES)
    elif match := re.search(r"has no attribute '(\w+)'", result.message):
        if hasattr(str, match[1]):
            yield from vocabulary.matching("'.*", values)
            if not hasattr(list, match[1]):
                return
        if hasattr(torch.Tensor, match[1]):
            yield from TENSORS[:2]
        yield from (CONFIG, *MODULES[:3], *TENSORS, *parameters.defined.factories(name, usage)[:4])
    if result.says(r"\bTensor\b"):
        yield from TENSORS
    if is_number(text) and (view := re.search(_ONE_FOR_EACH_CHANNEL, result.message)):
        yield repr([literal(text)] * min(math.prod(literal(view[1])), _LONGEST_LIST))
    if result.says("ndarray"):
        yield f"{TENSORS[0]}.numpy()"
    if result.says("mapping"):
        yield "{}"


def _options_in(message: str) -> list[str]:
    options = re.findall(r"""['"`]([\w.-]+)['"`]""", message)
    for listing in re.findall(r"(?:one of|either|must be|only|\[|\()(.*)", message):
        options += [word for word in re.findall(r"[\w-]+", listing) if word not in ("or", "and")]
    return list(dict.fromkeys(options))[:8]


def _numbers(value: int, result: TrialResult) -> Iterator[tuple[float, int]]:
    if result.says(rf"Dimension out of range.*got {value}\)"):  # it is an axis, not a size
        yield from ((-1, 1), (-0.8, 2), (0, 0))
    for mismatch in mismatches(result):
        for cost, got, wanted in ((0, mismatch.wanted, mismatch.got), (0.5, mismatch.got, mismatch.wanted)):
            if value == got:
                yield 1 + cost + mismatch.cost, wanted
            elif value * wanted % got == 0:
                yield 2 + cost + mismatch.cost, value * wanted // got
    if isinstance(result.error, AssertionError) and not result.built:  # `(depth - 4) % 6 == 0`
        for number in range(5, 17):
            yield 4 + 0.05 * number, number
    for number in numbers_in(result.message)[:4]:
        yield 3, number
        if value > number and value % number:
            yield 2.5, value - value % number
    yield from ((4, value * 2), (4, value // 2))
    yield from ((5, value * 3), (5, value + 1), (5, value - 1), (5, value * 8))


def _other_lists(items: list[Any], result: TrialResult) -> Iterator[tuple[float, Any]]:
    count = len(items)
    about_length = isinstance(result.error, IndexError | AssertionError | ValueError) or result.says(
        _WRONG_LENGTH
    )
    for length in (count + 1, count - 1, 4, 5, 3, 6, 1, 8):
        if 0 < length <= _LONGEST_LIST:
            yield 4 - 3 * about_length + 0.2 * abs(length - count), (items + items[-1:] * 8)[:length]
    if result.says("tuple"):
        yield 3, tuple(items)
    yield 3, items[0]
    if set(map(type, items)) != {int}:
        return
    nesting = 7 - 6.5 * result.says(_NO_SEQUENCE)
    for inner in (2, 3, 4):
        yield nesting + 0.2 * inner, [[item] * inner for item in items]
    for element in (1, 2, 3, 4, WIDTH):
        yield 4, [element] * count
    if result.says("permute"):
        yield from ((0, [0, 2, 3, 1]), (0.5, [0, 2, 1]))
