"""Puts the sources in order: what the user gave, what the code offers, then a search."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from depinplace.runtime.inputs.guess.isolation import isolated
from depinplace.runtime.inputs.guess.offered import offered_inits
from depinplace.runtime.inputs.guess.search import Attempt, Search
from depinplace.runtime.inputs.guess.signatures import required
from depinplace.runtime.inputs.guess.trial import Trials
from depinplace.runtime.inputs.recipe import GuessError, Recipe
from depinplace.runtime.inputs.specs import init_arguments

TIME_LIMIT = 20.0


def guess(
    entry: Any, namespace: dict[str, Any], init: str | None, inputs: Sequence[str], *, training: bool | None
) -> Recipe:
    """Finds arguments with which `entry` is built and called. Whatever the user gave is kept."""
    if isinstance(entry, nn.Module):
        init = init or ""
    deadline = time.monotonic() + TIME_LIMIT
    with isolated():
        if init:
            init_arguments(init, namespace)  # a typing mistake is a SpecError, not a failed guess
        offers = list(offered_inits(namespace)) if init is None else []
        if inputs and (init is not None or not (offers or required(entry))):
            return Recipe(init or "", tuple(inputs), "given")
        failures = []
        for text in [*offers, init]:
            # An offer may be meant for another class of the file, so it leaves time for the search.
            limit = deadline if text is init else (time.monotonic() + deadline) / 2
            attempt = Search(Trials(entry, namespace, training, limit), text, inputs).run()
            if attempt.outcome.error is None:
                by_offer = inputs and text is not init
                return replace(attempt.recipe, origin="get_init_inputs()") if by_offer else attempt.recipe
            failures.append(attempt)
    raise _error(entry, max(failures, key=lambda attempt: attempt.rank), bool(inputs))


def _error(entry: Any, best: Attempt, inputs_given: bool) -> GuessError:
    name = getattr(entry, "__name__", type(entry).__name__)
    cause, recipe = best.outcome.error, best.recipe
    assert cause is not None
    if not best.outcome.built:
        what, flag = f"build {name}", "--init"
        recipe = replace(recipe, inputs=()) if not inputs_given else recipe
    elif inputs_given:
        what, flag = f"find constructor arguments for {name} that suit the given inputs", "--init or --input"
    else:
        what = f"find inputs that {name} accepts"
        flag = "--input (one per forward argument)" + " or --init" * bool(recipe.init)
    lines = [f"Could not {what}.", f"Best attempt: {recipe.flags or 'no arguments'}"]
    place = "".join(f" at {code.co_filename}:{line}" for code, line in best.outcome.lines[:1])
    lines.append(f"It failed{place} with {type(cause).__name__}: {best.outcome.message.strip()}")
    lines.append(f"Correct {flag} and run again.")
    return GuessError("\n".join(lines), recipe, cause)
