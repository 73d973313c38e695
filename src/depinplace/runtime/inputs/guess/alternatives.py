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
    Candidate,
    Path,
    callee_in,
)
from depinplace.runtime.inputs.guess.mismatch import mismatches, numbers_in
from depinplace.runtime.inputs.guess.parameters import Parameters, as_sequences, literal
from depinplace.runtime.inputs.guess.trial import Outcome
from depinplace.runtime.inputs.guess.usage import Usage
from depinplace.runtime.inputs.guess.vocabulary import MODULES, TENSORS


def alternatives(
    candidate: Candidate, path: Path, text: str, outcome: Outcome, parameters: Parameters
) -> Iterator[tuple[float, str]]:
    seen = [code for code, _ in outcome.lines]
    message, value = outcome.message, literal(text)
    values = parameters.values(candidate, path, seen)
    usage = parameters.usage(candidate, path, seen)
    # An error about a type points at the arguments of that type; one about sizes, at none of the others.
    named = re.findall(r"\b(int|float|str|list|tuple|bool|NoneType|GuessedConfig|PassThrough)\b", message)
    named += re.findall(r"(\w+)\.(?:forward|__init__)\(\)", message)
    kind = callee_in(text) or (
        text.removeprefix("nn.").rstrip("()") if value is ... else type(value).__name__
    )
    about_type = isinstance(outcome.error, TypeError | AttributeError)
    abstract = OPEN in text and isinstance(outcome.error, NotImplementedError)
    penalty = 0 if kind in named or abstract else 3 if (named and about_type) or OPEN in text else 1
    penalty += 2 * (outcome.built and not about_type and outcome.operation is not None)
    wrong_type = about_type and kind in named
    for rank, other in enumerate(values):
        # `None` or `False` in place of a size often runs, by switching off the very part that failed.
        alike = type(literal(other)) is type(value) or value is None
        yield (
            penalty + 1 + 0.4 * rank + (2 * alike if wrong_type and value is not None else 2 * (not alike)),
            other,
        )

    for rank, other in enumerate(_asked_for(text, message, path[-1], values, parameters, usage)):
        yield penalty + 0.3 * rank, other
    if isinstance(value, str) or value is None or text in message:
        for rank, option in enumerate(_options_in(message)):
            yield penalty + 0.5 + 0.3 * rank, repr(option)
    for rank, constant in enumerate(usage.constants[:6]):
        yield penalty + 1 + 0.3 * rank, repr(constant)
    if type(value) is int:
        for cost, number in _numbers(value, outcome):
            yield cost + 0.3 * outcome.built, str(number)
        if "nnot be interpreted" not in message:
            yield 5, f"({value}, {value})"
    if text == SUBMODULE and outcome.built:
        yield from ((2 + 0.2 * rank, other) for rank, other in enumerate(MODULES))
    if text.startswith("torch.rand("):
        yield from _reshaped_tensor(text, outcome)
    if isinstance(value, list | tuple) and value:
        yield from _reshaped(list(value), outcome)


def _asked_for(
    text: str, message: str, name: str, values: list[str], parameters: Parameters, usage: Usage
) -> Iterator[str]:
    """Values of the type that the error asks for."""
    number = text if type(literal(text)) in (int, float) else next(v for v in values if v.isdigit())
    if OPEN in text and f"{callee_in(text)}.forward()" in message:  # it was called to make a layer
        yield callee_in(text)
    if re.search(r"not iterable|not subscriptable|has no len|unpack|concatenate list|'list'", message):
        yield from as_sequences(number, usage)
        if "subscriptable" in message:
            yield from (CONFIG, TENSORS[0])
        yield f"[{SUBMODULE}, {SUBMODULE}]"
    if re.search(r"\btuple\b", message) and text == number:
        yield f"({number}, {number})"
    if re.search(r"not callable|not a Module subclass|forward\(\)|__init__\(\)|<lambda>|Module", message):
        yield from (value for value in vocabulary.suggested(name) if value.startswith("nn."))
        classes = parameters.defined.factories(name, usage)
        wants_class = re.search(r"class|__init__|unexpected keyword", message) or re.search(
            r"_(block|layer|cls)_", vocabulary.words(name)
        )
        yield from (*classes, *MODULES[:3]) if wants_class else (*MODULES[:3], *classes)
    if re.match(r"module 'torch[\w.]*' has no attribute", message):  # it is looked up by its name
        yield from map(repr, vocabulary.TORCH_NAMES)
    elif match := re.search(r"has no attribute '(\w+)'", message):
        if hasattr(str, match[1]):
            yield from (value for value in values if value.startswith("'"))
            if not hasattr(list, match[1]):
                return
        yield from TENSORS[:2] if hasattr(torch.Tensor, match[1]) else ()
        yield from MODULES[1:2] if match[1] in ("weight", "bias", "parameters") else ()
        yield from (CONFIG, *MODULES[:3], *TENSORS, *parameters.defined.factories(name, usage)[:4])
    if re.search(r"\bTensor\b", message):
        yield from TENSORS
    if match := re.search(r"shape '\[([\d, ]+)\]' is invalid for input of size [12]$", message):
        count = math.prod(map(int, match[1].split(",")))  # one value for each channel
        yield from [f"[{', '.join([number] * count)}]"] if text == number and count <= 12 else []
    if "ndarray" in message:
        yield f"{TENSORS[0]}.numpy()"
    if "mapping" in message:
        yield "{}"


def _options_in(message: str) -> list[str]:
    quoted = re.findall(r"""['"`]([\w.-]+)['"`]""", message)
    listed = re.findall(r"[\w-]+", " ".join(re.findall(r"(?:one of|either|must be|only|\[|\()(.*)", message)))
    return list(dict.fromkeys(quoted + [word for word in listed if word not in ("or", "and")]))[:8]


def _numbers(value: int, outcome: Outcome) -> Iterator[tuple[float, int]]:
    if re.search(rf"Dimension out of range.*got {value}\)", outcome.message):  # it is an axis, not a size
        yield from ((-1, 1), (-0.8, 2), (0, 0))
    for mismatch in mismatches(outcome):
        for cost, got, wanted in ((0, mismatch.wanted, mismatch.got), (0.5, mismatch.got, mismatch.wanted)):
            if value == got:
                yield 1 + cost + mismatch.cost, wanted
            elif value * wanted % got == 0:
                yield 2 + cost + mismatch.cost, value * wanted // got
    if isinstance(outcome.error, AssertionError) and not outcome.built:  # `(depth - 4) % 6 == 0`
        yield from ((4 + 0.05 * number, number) for number in range(5, 33))
    for number in numbers_in(outcome.message)[:4]:
        yield 3, number
        yield 3, math.lcm(value, number)
        if value > number and value % number:
            yield 2.5, value - value % number
    yield from (
        (4, value * 2),
        (4, value // 2),
        (5, value * 3),
        (5, value + 1),
        (5, value - 1),
        (5, value * 8),
    )


def _reshaped(items: list[Any], outcome: Outcome) -> Iterator[tuple[float, str]]:
    about_length = isinstance(outcome.error, IndexError | AssertionError | ValueError) or re.search(
        r"-dimensional weight|to match the convolution dimensions", outcome.message
    )
    for length in (len(items) + 1, len(items) - 1, 4, 5, 3, 6, 1, 8):
        if 0 < length <= 12:
            yield (
                (1 if about_length else 4) + 0.2 * abs(length - len(items)),
                repr((items + items[-1:] * 8)[:length]),
            )
    if re.search(r"has no attribute|not callable|not a Module", outcome.message):
        yield 0.5, f"[{', '.join([SUBMODULE] * len(items))}]"
    yield 3, repr(tuple(items))
    yield 3, repr(items[0])
    if all(type(item) is int for item in items):
        nested = 0.5 if re.search(r"not iterable|not subscriptable|has no len|unpack", outcome.message) else 7
        for inner in (2, 3, 4):
            yield nested + 0.2 * inner, repr([[item] * inner for item in items])
        for element in (1, 2, 3, 4, WIDTH):
            yield 4, repr([element] * len(items))
        yield 4, repr([items[0] * 2**index for index in range(len(items))])
        yield 5, repr(list(range(len(items))))
        if "permute" in outcome.message:
            yield from ((0, "[0, 2, 3, 1]"), (0.5, "[0, 2, 1]"))
        for cost, number in _numbers(items[0], outcome):
            yield cost + 2, repr([number] * len(items))
            yield cost + 2.5, repr([number, *items[1:]])


def _reshaped_tensor(text: str, outcome: Outcome) -> Iterator[tuple[float, str]]:
    if re.search(r"ndarray|numpy", outcome.message):
        yield 0, f"{text}.numpy()"
    yield 2, text.replace("(", "(2, ", 1)
    for mismatch in mismatches(outcome):
        yield 1 + mismatch.cost, re.sub(rf"\b{mismatch.got}\b", str(mismatch.wanted), text)
        yield 1.5 + mismatch.cost, re.sub(rf"\b{mismatch.wanted}\b", str(mismatch.got), text)
