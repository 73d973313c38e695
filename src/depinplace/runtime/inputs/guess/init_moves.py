"""Changes to the constructor arguments that might get past a failure."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from inspect import Parameter

from depinplace.runtime.inputs.guess import vocabulary
from depinplace.runtime.inputs.guess.alternatives import alternatives
from depinplace.runtime.inputs.guess.candidate import CONFIG, OPEN, SUBMODULE, WIDTH, Candidate, Move, Path
from depinplace.runtime.inputs.guess.mismatch import numbers_in
from depinplace.runtime.inputs.guess.parameters import Parameters, literal
from depinplace.runtime.inputs.guess.reading import blamed_names, read
from depinplace.runtime.inputs.guess.signatures import signature_of, takes_only_varargs
from depinplace.runtime.inputs.guess.trial import Outcome
from depinplace.runtime.inputs.guess.vocabulary import W
from depinplace.runtime.inputs.stand_ins import MissingField

_UNBLAMED = 6


def init_moves(candidate: Candidate, outcome: Outcome, parameters: Parameters) -> Iterator[Move]:
    yield from _supply_missing(candidate, outcome, parameters)
    if isinstance(outcome.error, MissingField):
        yield from _not_a_config(candidate, outcome, parameters)
        return
    if re.search(r"too much memory|allocate memory", outcome.message):
        yield from _shrink(candidate, parameters)
    quoted = re.findall(r"[A-Za-z_]\w+", outcome.message)
    blame = blamed_names(outcome.lines, parameters.functions, quoted)
    numbers_named = bool({"int", "float"} & set(quoted))
    for path, value in _settable(candidate, parameters).items():
        if path[-1] in ("pretrained", "download"):
            continue
        given = path in candidate.init
        distance = blame.get(path[-1].lstrip("*"), _UNBLAMED)
        if not given and distance >= _UNBLAMED and (value != "None" or "None" not in outcome.message):
            continue
        if value == "None" and "NoneType" in outcome.message:
            distance = min(distance, 2)
        # The author's defaults are more likely right than our guesses.
        base = 0.5 * min(distance, _UNBLAMED) + (0 if given else 1 if value == "None" else 2.5)
        for cost, text in alternatives(candidate, path, value, outcome, parameters):
            # A number that the error does not complain of is seldom of the wrong type altogether.
            if _is_number(value, path) and type(literal(text)) not in (int, float) and not numbers_named:
                cost += 4
            if text != value:
                yield base + cost, partial(parameters.assign, candidate, path, text)
    yield from _move_together(candidate, outcome)


def _is_number(text: str, path: Path) -> bool:
    meant = next(iter(vocabulary.suggested(path[-1])), "") if text == "None" else text
    return type(literal(meant)) in (int, float)


def _settable(candidate: Candidate, parameters: Parameters) -> dict[Path, str]:
    """The arguments that are given, then those left at their defaults."""
    values = dict(candidate.init)
    for parent in [(), *(path for path, value in candidate.init.items() if OPEN in value)]:
        for name, parameter in signature_of(parameters.owner(candidate, parent)).items():
            if parameter.default is not Parameter.empty and name not in ("device", "dtype"):
                values.setdefault((*parent, name), repr(parameter.default))
        if not parent or CONFIG in candidate.init[parent]:
            for name in (name for code in parameters.functions for name in read(code).fetched):
                values.setdefault((*parent, name), "None")
    return values


def _supply_missing(candidate: Candidate, outcome: Outcome, parameters: Parameters) -> Iterator[Move]:
    error, message = outcome.error, outcome.message
    seen = [code for code, _ in outcome.lines]
    configs = [path for path, value in candidate.init.items() if CONFIG in value]
    wanted: list[tuple[Path, list[str]]] = []
    if isinstance(error, MissingField):
        for parent in configs:
            if error.present == {path[-1] for path in candidate.init if path[:-1] == parent}:
                wanted.append((parent, [error.field] if isinstance(error.field, str) else []))
    elif match := re.search(r"missing \d+ required .*?: (.*)", message):
        if not outcome.built:
            wanted += [(parent, re.findall(r"'(\w+)'", match[1])) for parent in [*configs, ()]]
    elif isinstance(error, KeyError) and (match := re.fullmatch(r"'(\w+)'", message)):
        wanted += [(parent, [match[1]]) for parent in [*configs, ()]]
    elif match := re.search(r"'(\w+)' object has no attribute '(\w+)'", message):
        wanted += [(path, [match[2]]) for path, value in candidate.init.items() if match[1] + OPEN in value]
    elif "attribute" in message and not message.startswith("module "):  # the model's own `hasattr` check
        stand_ins = [path for path, value in candidate.init.items() if value in (CONFIG, SUBMODULE)]
        wanted += [(path, re.findall(r"['`](\w+)['`]", message)[:1]) for path in stand_ins]
    for parent, names in wanted:
        changed = candidate
        for path in ((*parent, name) for name in names if (*parent, name) not in candidate.init):
            changed = parameters.assign(changed, path, parameters.values(changed, path, seen)[0])
        yield 0, partial(replace, changed)
    if outcome.built and re.search(r"unpack|Dimension out of range|dimension", message):
        for path in (path for path, value in candidate.init.items() if value == SUBMODULE):
            stated = re.search(r"expected (\d)", message)
            yield (
                0.5 if stated else 4,
                partial(candidate.with_init, {(*path, "outputs"): stated[1] if stated else "2"}),
            )
    if not candidate.init and takes_only_varargs(parameters.entry):
        for text in (
            f"[{W}]",
            f"[-1, {W}]",
            f"[{W}, {W}]",
            "[nn.Identity(), nn.Identity()]",
            f"[{W}, {W}, 3]",
        ):
            yield 2, partial(candidate.with_init, {("*",): text})


def _not_a_config(candidate: Candidate, outcome: Outcome, parameters: Parameters) -> Iterator[Move]:
    for path, value in candidate.init.items():
        if value == CONFIG:
            for rank, text in enumerate(parameters.values(candidate, path)[:8]):
                yield 4 + rank, partial(parameters.assign, candidate, path, text)


def _shrink(candidate: Candidate, parameters: Parameters) -> Iterator[Move]:
    """The defaults describe a model that is too large to try."""
    sizes = {
        path: n for path, text in _settable(candidate, parameters).items() if type(n := literal(text)) is int
    }
    depths = {
        path: "2"
        for path, n in sizes.items()
        if n > 2 and vocabulary.suggested(path[-1]) is vocabulary.COUNTS
    }
    widths = {path: n for path, n in sizes.items() if n >= 128 and not vocabulary.suggested(path[-1])}
    for cost, divisor in ((0, 16), (0.5, 4)):
        yield (
            cost,
            partial(candidate.with_init, depths | {path: str(n // divisor) for path, n in widths.items()}),
        )


def _move_together(candidate: Candidate, outcome: Outcome) -> Iterator[Move]:
    """Widths that must agree cannot be changed one at a time."""
    width = re.compile(rf"\b{W}\b")
    if any(width.search(value) for value in candidate.init.values()):
        asked = [math.lcm(WIDTH, number) for number in numbers_in(outcome.message)[:3] if number < 100]
        for rank, size in enumerate([*asked, 64, 48, 256, 3]):
            init = {path: width.sub(str(size), value) for path, value in candidate.init.items()}
            yield 4 + 2 * outcome.built + 0.5 * rank, partial(Candidate, init)
    lists = {path: v for path, text in candidate.init.items() if isinstance(v := literal(text), list) and v}
    for length in (3, 4, 5) if len(lists) > 1 else ():
        longer = {path: repr((items + items[-1:] * length)[:length]) for path, items in lists.items()}
        yield 1 + 3 * outcome.built + 0.1 * length, partial(candidate.with_init, longer)
    # The common mistake in a chain of guesses is a padding that does not keep the size.
    kernels = {path: "1" for path in candidate.init if vocabulary.suggested(path[-1])[:1] == ("3",)}
    pads = {path: "0" for path in candidate.init if "pad" in path[-1]}
    if outcome.built and kernels:
        yield 6, partial(candidate.with_init, kernels | pads)
    if outcome.built and kernels and "must match" in outcome.message:
        yield from _resampling(candidate, list(kernels))


def _resampling(candidate: Candidate, kernels: list[Path]) -> Iterator[Move]:
    """The usual convolutions that halve or double a side exactly."""
    strides = [path for path in candidate.init if "stride" in path[-1]]
    pads = [path for path in candidate.init if "pad" in path[-1]]
    for kernel, pad, output_pad in (("3", "1", "1"), ("4", "1", "0"), ("2", "0", "0")) if strides else ():
        changes = dict.fromkeys(kernels, kernel) | dict.fromkeys(strides, "2")
        changes |= {path: output_pad if "out" in path[-1] else pad for path in pads}
        yield 2.5, partial(candidate.with_init, changes)
