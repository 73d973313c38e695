"""The fallback in which every size is 4: whichever two sizes have to agree, they do."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from depinplace.runtime.inputs.guess.candidate import WIDTH, Argument, Candidate, Tensor


def with_fours(candidate: Candidate, above: int = 3) -> Candidate:
    """Sets the constructor's sizes to 4. Those up to `above` are counts and strides, and stay."""

    def four(number: re.Match[str]) -> str:
        return "4" if int(number[0]) > above else number[0]

    init = {
        path: re.sub(r"\b\d+\b", four, value)
        if re.fullmatch(r"[\d\[\](), ]+", value)
        else value.replace(str(WIDTH), "4")
        for path, value in candidate.init.items()
    }
    return Candidate(init)


def all_fours(candidate: Candidate, *, plain: bool) -> Iterator[Candidate]:
    """Tries each rank for each input. `plain` makes every one a float tensor, whatever its name suggests."""
    inputs = candidate.inputs or ()
    if plain:
        inputs = tuple(Argument(a.name, (Tensor((), "unit"),), named=a.named) for a in inputs)
    mixed = product((4, 3, 2, 1), repeat=min(len(inputs), 3)) if plain else ()
    for ranks in [(4,), (3,), (2,), *sorted(mixed, key=lambda ranks: len(set(ranks)))[:40]]:
        shaped = []
        for index, argument in enumerate(inputs):
            shape = (4,) * ranks[min(index, len(ranks) - 1)]
            tensors = [t if t.kind == "lengths" else replace(t, shape=shape) for t in argument.tensors]
            shaped.append(replace(argument, tensors=tuple(replace(t, high=min(t.high, 4)) for t in tensors)))
        for above in (3, 1):
            yield replace(with_fours(candidate, above), inputs=tuple(shaped))
