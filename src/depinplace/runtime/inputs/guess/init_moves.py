"""Changes to the constructor arguments that might get past a failure."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from inspect import Parameter
from itertools import product

from depinplace.runtime.inputs.guess import vocabulary
from depinplace.runtime.inputs.guess.alternatives import alternatives
from depinplace.runtime.inputs.guess.candidate import (
    CONFIG,
    OPEN,
    SUBMODULE,
    WIDTH,
    ArgumentPath,
    Candidate,
    Move,
)
from depinplace.runtime.inputs.guess.mismatch import numbers_in
from depinplace.runtime.inputs.guess.parameters import Parameters, is_number, literal
from depinplace.runtime.inputs.guess.reading import blamed_names, read
from depinplace.runtime.inputs.guess.trial import TrialResult
from depinplace.runtime.inputs.guess.vocabulary import W
from depinplace.runtime.inputs.signatures import signature_of, takes_only_varargs
from depinplace.runtime.inputs.stand_ins import MissingField

_UNBLAMED = 6
_VARARGS = (f"[{W}]", f"[-1, {W}]", f"[{W}, {W}]", "[nn.Identity(), nn.Identity()]", f"[{W}, {W}, 3]")


def init_moves(candidate: Candidate, result: TrialResult, parameters: Parameters) -> Iterator[Move]:
    yield from _supply_missing(candidate, result, parameters)
    if isinstance(result.error, MissingField):
        yield from _not_a_config(candidate, parameters)
        return
    if result.says(r"too much memory|allocate memory"):
        yield from _shrink(candidate, parameters)
    yield from _one_at_a_time(candidate, result, parameters)
    yield from _together(candidate, result)


def _one_at_a_time(candidate: Candidate, result: TrialResult, parameters: Parameters) -> Iterator[Move]:
    quoted = re.findall(r"[A-Za-z_]\w+", result.message)
    blame = blamed_names(result.lines, parameters.functions, quoted)
    numbers_named = "int" in quoted or "float" in quoted
    for path, value in _settable(candidate, parameters).items():
        if path[-1] in vocabulary.DOWNLOADS:
            continue
        is_default, is_none = path not in candidate.init, value == "None"
        distance = min(blame.get(path[-1].lstrip("*"), _UNBLAMED), _UNBLAMED)
        if is_default and distance == _UNBLAMED and not (is_none and result.says("None")):
            continue
        if is_none and result.says("NoneType"):
            distance = min(distance, 2)
        base = 0.5 * distance
        if is_default:  # the author's values are more likely right than our guesses
            base += 2.5 - 1.5 * is_none
        # A number that the error does not complain of is seldom of the wrong type altogether.
        stays_a_number = _stands_for_number(value, path) and not numbers_named
        for cost, text in alternatives(candidate, path, value, result, parameters):
            if stays_a_number and not is_number(text):
                cost += 4
            if text != value:
                yield base + cost, partial(parameters.assign, candidate, path, text)


def _stands_for_number(text: str, path: ArgumentPath) -> bool:
    if text == "None":
        return any(map(is_number, vocabulary.suggested(path[-1])[:1]))
    return is_number(text)


def _settable(candidate: Candidate, parameters: Parameters) -> dict[ArgumentPath, str]:
    """The arguments that are given, then those left at their defaults."""
    values = dict(candidate.init)
    for parent in [(), *candidate.paths_of(OPEN)]:
        for name, parameter in signature_of(parameters.owner(candidate, parent)).items():
            if parameter.default is not Parameter.empty and name not in ("device", "dtype"):
                values.setdefault((*parent, name), repr(parameter.default))
        if not parent or CONFIG in candidate.init[parent]:
            for code in parameters.functions:
                for name in read(code).fetched:
                    values.setdefault((*parent, name), "None")
    return values


def _supply_missing(candidate: Candidate, result: TrialResult, parameters: Parameters) -> Iterator[Move]:
    seen = [code for code, _ in result.lines]
    parents, names = _missing(candidate, result)
    for parent in parents:
        changed = candidate
        for name in names:
            path = (*parent, name)
            if path not in candidate.init:
                changed = parameters.assign(changed, path, parameters.values(changed, path, seen)[0])
        yield 0, partial(replace, changed)
    if result.built and result.says(r"unpack|Dimension out of range|dimension"):
        cost, outputs = 4.0, "2"
        if stated := re.search(r"expected (\d)", result.message):
            cost, outputs = 0.5, stated[1]
        for path, value in candidate.init.items():
            if value == SUBMODULE:
                yield cost, partial(candidate.with_init, {(*path, "outputs"): outputs})
    if not candidate.init and takes_only_varargs(parameters.entry):
        for text in _VARARGS:
            yield 2, partial(candidate.with_init, {("*",): text})


def _missing(candidate: Candidate, result: TrialResult) -> tuple[list[ArgumentPath], list[str]]:
    """Where the error may want more arguments or fields, and their names."""
    error, message = result.error, result.message
    configs = candidate.paths_of(CONFIG)
    if isinstance(error, MissingField):
        if not isinstance(error.field, str):
            return [], []
        return [path for path in configs if _fields(candidate, path) == error.present], [error.field]
    if match := re.search(r"missing \d+ required .*?: (.*)", message):
        if result.built:
            return [], []
        return [*configs, ()], re.findall(r"'(\w+)'", match[1])
    if isinstance(error, KeyError) and (match := re.fullmatch(r"'(\w+)'", message)):
        return [*configs, ()], [match[1]]
    if match := re.search(r"'(\w+)' object has no attribute '(\w+)'", message):
        return candidate.paths_of(match[1] + OPEN), [match[2]]
    if "attribute" in message and not message.startswith("module "):  # the model's own `hasattr` check
        return candidate.paths_of(CONFIG, SUBMODULE), re.findall(r"['`](\w+)['`]", message)[:1]
    return [], []


def _fields(candidate: Candidate, parent: ArgumentPath) -> set[str]:
    return {path[-1] for path in candidate.init if path[:-1] == parent}


def _not_a_config(candidate: Candidate, parameters: Parameters) -> Iterator[Move]:
    for path, value in candidate.init.items():
        if value == CONFIG:
            for rank, text in enumerate(parameters.values(candidate, path)[:8]):
                yield 4 + rank, partial(parameters.assign, candidate, path, text)


def _shrink(candidate: Candidate, parameters: Parameters) -> Iterator[Move]:
    """The defaults describe a model that is too large to try."""
    mildly, strongly = {}, {}
    for path, text in _settable(candidate, parameters).items():
        size, suggested = literal(text), vocabulary.suggested(path[-1])
        if type(size) is int and size > 2 and suggested is vocabulary.COUNTS:
            mildly[path] = strongly[path] = "2"
        elif type(size) is int and size >= 128 and not suggested:
            mildly[path], strongly[path] = str(size // 4), str(size // 16)
    yield 0, partial(candidate.with_init, strongly)
    yield 0.5, partial(candidate.with_init, mildly)


def _together(candidate: Candidate, result: TrialResult) -> Iterator[Move]:
    """Widths that must agree cannot be changed one at a time, nor can the lengths of lists."""
    width = re.compile(rf"\b{W}\b")
    if any(map(width.search, candidate.init.values())):
        asked = [math.lcm(WIDTH, number) for number in numbers_in(result.message)[:3] if number < 100]
        for rank, size in enumerate([*asked, 64, 48, 256, 3]):
            init = {path: width.sub(str(size), value) for path, value in candidate.init.items()}
            yield 4 + 2 * result.built + 0.5 * rank, partial(Candidate, init)
    by_length: dict[int, dict[ArgumentPath, str]] = {3: {}, 4: {}, 5: {}}
    for (path, text), length in product(candidate.init.items(), by_length):
        if isinstance(items := literal(text), list) and items:
            by_length[length][path] = repr((items + items[-1:] * length)[:length])
    for length, lists in by_length.items():
        if len(lists) > 1:
            yield 1 + 3 * result.built + 0.1 * length, partial(candidate.with_init, lists)
