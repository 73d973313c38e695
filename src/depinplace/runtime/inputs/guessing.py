"""Puts the sources in order: what the user gave, what the code offers, a search, and the project."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from depinplace.runtime.inputs.guess.budget import Budget
from depinplace.runtime.inputs.guess.isolation import isolated
from depinplace.runtime.inputs.guess.offered import offered_inits
from depinplace.runtime.inputs.guess.search import ArgumentSearch, Attempt
from depinplace.runtime.inputs.guess.trial import Trials
from depinplace.runtime.inputs.project.asking import ask_project
from depinplace.runtime.inputs.recipe import GuessError, Recipe
from depinplace.runtime.inputs.signatures import required
from depinplace.runtime.inputs.specs import init_arguments

ATTEMPTS = 4000
_BEFORE_ASKING = 400  # most searches that succeed at all have done so by then


def guess(
    entry: Any,
    namespace: dict[str, Any],
    init: str | None,
    inputs: Sequence[str],
    *,
    training: bool | None,
    roots: Sequence[str] = (),
) -> Recipe:
    """Finds arguments with which `entry` is built and called. Whatever the user gave is kept.

    `roots` are the folders of the project. Without them it is the package or the file of the entry.
    """
    if isinstance(entry, nn.Module):
        init = init or ""
    budget = Budget(ATTEMPTS)
    with isolated():
        if init:
            init_arguments(init, namespace)  # a typing mistake is a SpecError, not a failed guess
        offers = []
        if init is None:
            offers = list(offered_inits(namespace))
        if inputs and (init is not None or not (offers or required(entry))):
            return Recipe(init or "", tuple(inputs), "given")

        failures = []
        for offer in offers:
            # It may be meant for another class of the file, so it leaves attempts for the search.
            trials = Trials(entry, namespace, training, budget.part(1 / 2))
            attempt = ArgumentSearch(trials, offer, inputs).run()
            if attempt.ran and inputs:
                return replace(attempt.recipe, origin="get_init_inputs()")
            if attempt.ran:
                return attempt.recipe
            failures.append(attempt)

        search = ArgumentSearch(Trials(entry, namespace, training, budget), init, inputs)
        attempt = search.run(pause_after=_BEFORE_ASKING)
        if attempt.ran and not attempt.recipe.has_stand_ins(besides=(init or "", *inputs)):
            return attempt.recipe
        if not isinstance(attempt.result.error, ImportError):  # its networks would lack the package too
            real = ask_project(
                entry, namespace, init, inputs, training=training, roots=roots, with_stand_ins=not attempt.ran
            )
            if real:
                return real
        if not attempt.ran:
            attempt = search.run()
        if attempt.ran:
            return attempt.recipe
        failures.append(attempt)
    raise _error(entry, max(failures, key=lambda failure: failure.rank), bool(inputs))


def _error(entry: Any, best: Attempt, inputs_given: bool) -> GuessError:
    name = getattr(entry, "__name__", type(entry).__name__)
    result, recipe = best.result, best.recipe
    assert result.error is not None
    if not result.built:
        what, flag = f"build {name}", "--init"
        if not inputs_given:
            recipe = replace(recipe, inputs=())
    elif inputs_given:
        what, flag = f"find constructor arguments for {name} that suit the given inputs", "--init or --input"
    else:
        what, flag = f"find inputs that {name} accepts", "--input (one per forward argument)"
        if recipe.init:
            flag += " or --init"
    place = ""
    if result.lines:
        code, line = result.lines[0]
        place = f" at {code.co_filename}:{line}"
    lines = [
        f"Could not {what}.",
        f"Best attempt: {recipe.flags or 'no arguments'}",
        f"It failed{place} with {type(result.error).__name__}: {result.message.strip()}",
        f"Correct {flag} and run again.",
    ]
    return GuessError("\n".join(lines), recipe, result.error)
