"""The fallback in which every size is the same: whichever two of them have to agree, they do."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from depinplace.runtime.inputs.guess.candidate import WIDTH, Candidate, InputSpec, TensorSpec

_SIZE = 4


def _with_uniform_init(candidate: Candidate, above: int) -> Candidate:
    """Numbers up to `above` are counts and strides, and stay."""

    def uniform(number: re.Match[str]) -> str:
        if int(number[0]) > above:
            return str(_SIZE)
        return number[0]

    init = {}
    for path, value in candidate.init.items():
        if re.fullmatch(r"[\d\[\](), ]+", value):
            init[path] = re.sub(r"\b\d+\b", uniform, value)
        else:
            init[path] = value.replace(str(WIDTH), str(_SIZE))
    return Candidate(init)


def uniform_candidates(candidate: Candidate, *, plain: bool) -> Iterator[Candidate]:
    """Tries each rank for each input. `plain` makes every one a float tensor, whatever its name suggests."""
    inputs = candidate.inputs or ()
    choices: list[tuple[int, ...]] = [(4,), (3,), (2,)]
    if plain:
        inputs = tuple(argument.holding("tensor", TensorSpec((), "unit")) for argument in inputs)
        mixed = product((4, 3, 2, 1), repeat=min(len(inputs), 3))
        choices += sorted(mixed, key=lambda ranks: len(set(ranks)))[:40]
    for ranks in choices:
        shaped = []
        for index, argument in enumerate(inputs):
            shaped.append(_of_rank(argument, ranks[min(index, len(ranks) - 1)]))
        for above in (3, 1):
            yield replace(_with_uniform_init(candidate, above), inputs=tuple(shaped))


def _of_rank(argument: InputSpec, rank: int) -> InputSpec:
    tensors = []
    for tensor in argument.tensors:
        if tensor.kind != "lengths":
            tensor = replace(tensor, shape=(_SIZE,) * rank)
        tensors.append(replace(tensor, high=min(tensor.high, _SIZE)))
    return replace(argument, tensors=tuple(tensors))
