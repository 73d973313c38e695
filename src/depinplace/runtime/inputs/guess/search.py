"""Best-first search over constructor arguments and inputs, led by how far each attempt gets."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from depinplace.runtime.inputs.guess.argument_moves import argument_moves
from depinplace.runtime.inputs.guess.budget import PASSED_OVER_PER_ATTEMPT, OverBudget
from depinplace.runtime.inputs.guess.candidate import CONFIG, Candidate, Move
from depinplace.runtime.inputs.guess.changes import to_shape
from depinplace.runtime.inputs.guess.documented import as_documented
from depinplace.runtime.inputs.guess.file_sizes import random_shapes
from depinplace.runtime.inputs.guess.first_inputs import first_inputs
from depinplace.runtime.inputs.guess.frontier import Family, Frontier
from depinplace.runtime.inputs.guess.init_moves import init_moves
from depinplace.runtime.inputs.guess.input_moves import input_moves
from depinplace.runtime.inputs.guess.offered import offered_inputs
from depinplace.runtime.inputs.guess.parameters import Parameters
from depinplace.runtime.inputs.guess.patience import Patience
from depinplace.runtime.inputs.guess.polish import as_sequence, undone, with_distinct_sizes, without_flaws
from depinplace.runtime.inputs.guess.survey import Survey, survey
from depinplace.runtime.inputs.guess.trial import TrialResult, Trials
from depinplace.runtime.inputs.recipe import Recipe
from depinplace.runtime.inputs.signatures import signature_of
from depinplace.runtime.inputs.specs import float_dtype
from depinplace.runtime.inputs.stand_ins import MissingField

_READ_THE_FILE_AT = 30
_MODELS_TO_DOCUMENT = 3
_FAILURES_OF_AN_OFFER = 8
_ATTEMPTS_PAST_LUCK = 400
_ATTEMPTS_TO_UNDO = 4
_ATTEMPTS_FOR_FLAWS = 12


@dataclass(frozen=True)
class Attempt:
    candidate: Candidate
    recipe: Recipe
    result: TrialResult
    survey: Survey | None = None

    @property
    def ran(self) -> bool:
        return self.result.error is None

    @property
    def rank(self) -> tuple[bool, int, bool, int]:
        return self.ran, -len(self.result.flaws), self.result.built, self.result.progress


class ArgumentSearch:
    """`init` and `inputs`, where given, are fixed text; the rest is searched."""

    def __init__(self, trials: Trials, init: str | None, inputs: Sequence[str]) -> None:
        self._trials = trials
        self._init = init
        self._inputs = tuple(inputs)
        self._parameters = Parameters(trials.entry, trials.namespace)
        self._may_change_init = init is None and bool(signature_of(trials.entry))
        self._first = Candidate({})
        if init is None:
            self._first = self._parameters.first()
        self._frontier = Frontier()
        self._frontier.interject([self._first])
        self._patience = Patience(self._parameters.functions, trials.budget)

        self._attempts = 0
        self._seen: set[tuple[str, object]] = set()
        self._best: Attempt | None = None
        self._first_built: Attempt | None = None
        self._lucky: Attempt | None = None
        """It ran, but may fail on the next call. It is kept in case nothing better turns up."""

        self._offers_failed: Counter[tuple[str, ...]] = Counter()
        self._documented: list[Candidate] = []
        self._docs_to_read = _MODELS_TO_DOCUMENT
        self._may_read_file = True

    def run(self, pause_after: float = math.inf, *, polish: bool = True) -> Attempt:
        """The attempt that got furthest. After a pause, the next call goes on from there."""
        while not self._is_over(pause_after) and (candidate := self._frontier.pop()) is not None:
            attempt = self._attempt(candidate.within_bounds())
            if attempt is None:
                self._trials.budget.spend(1 / PASSED_OVER_PER_ATTEMPT)
                continue
            if attempt.result.unlucky:
                self._lucky = self._lucky or attempt
                self._patience.limit(_ATTEMPTS_PAST_LUCK)
                self._frontier.interject(without_flaws(attempt.candidate, {"lucky"}))
                attempt = replace(attempt, result=attempt.result.unlucky)
            elif attempt.ran:
                return self._polished(attempt) if polish else attempt
            self._learn_from(attempt)
        assert self._best is not None
        return self._lucky or self._best

    def _is_over(self, pause_after: float) -> bool:
        if self._best is None:
            return False
        budget = self._trials.budget
        is_paused = budget.spent >= pause_after and self._lucky is None
        return is_paused or budget.is_spent or self._patience.has_run_out()

    def _learn_from(self, failure: Attempt) -> None:
        self._patience.note(failure.result)
        if self._best is None or failure.rank > self._best.rank:
            self._best = failure
            self._patience.renew(failure.result, self._changeable_names(failure))
        if self._first_built is None or not self._first_built.result.built:
            self._first_built = self._best
        self._frontier.add(failure.result, self._families(failure))
        self._frontier.interject(self._fallbacks(self._first_built))

    def _fallbacks(self, first_built: Attempt) -> Iterator[Candidate]:
        """The guesses that follow from no error and are due now."""
        yield from self._documented
        self._documented.clear()
        if self._may_read_file and self._attempts >= _READ_THE_FILE_AT:
            self._may_read_file = False
            yield from self._from_the_file(first_built.candidate)

    def _changeable_names(self, attempt: Attempt) -> set[str]:
        names = set(signature_of(self._trials.entry))
        names.update(path[-1] for path in attempt.candidate.init)
        if attempt.survey:
            names.update(attempt.survey.names)
        return names

    def _from_the_file(self, candidate: Candidate) -> Iterator[Candidate]:
        """The shapes with which the file itself calls a model."""
        if candidate.tensors:
            for shape in random_shapes(self._trials.entry)[:3]:
                yield candidate.with_tensors([0], to_shape(shape))

    def _is_new(self, candidate: Candidate) -> bool:
        key = candidate.init_text(), candidate.inputs
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _attempt(self, candidate: Candidate) -> Attempt | None:
        """None if it makes no sense or has been tried before."""
        if not candidate.is_sensible or not self._is_new(candidate):
            return None
        self._attempts += 1
        init = candidate.init_text() if self._init is None else self._init
        recipe = Recipe(init, self._inputs, "worked out from the layers")
        model = self._trials.construct(init, guessed=self._may_change_init or bool(candidate.init))
        if isinstance(model, TrialResult):
            # One line may read many fields of a configuration, and each one found is a step.
            configs = candidate.paths_of(CONFIG)
            model.progress += sum(path[:-1] in configs for path in candidate.init)
            return Attempt(candidate, recipe, model)
        if self._inputs:
            return Attempt(candidate, recipe, self._trials.call(model, self._inputs, guessed=False))
        if candidate.inputs is None and (offered := self._try_offers(candidate, init, model)):
            return offered
        layers = survey(model)
        if candidate.inputs is None:
            candidate = replace(candidate, inputs=first_inputs(layers))
            if not self._is_new(candidate):
                return None
            self._read_docs(candidate, model, layers)
        return self._call(candidate, recipe, model, layers)

    def _read_docs(self, candidate: Candidate, model: nn.Module, layers: Survey) -> None:
        if self._docs_to_read:
            self._docs_to_read -= 1
            for inputs in as_documented(model, candidate.inputs or (), layers):
                self._documented.append(replace(candidate, inputs=inputs))

    def _call(self, candidate: Candidate, recipe: Recipe, model: nn.Module, layers: Survey) -> Attempt:
        cast = ""
        if float_dtype(model) != torch.get_default_dtype():
            cast = str(float_dtype(model))
        specs = tuple(argument.spec(cast) for argument in candidate.inputs or ())
        result = self._trials.call(model, specs)
        for failure in (result, result.unlucky):
            if failure and failure.operation:
                failure.operation = failure.operation.renumbered(candidate.origins)
        return Attempt(candidate, replace(recipe, inputs=specs), result, layers)

    def _try_offers(self, candidate: Candidate, init: str, model: nn.Module) -> Attempt | None:
        for specs, origin in offered_inputs(model, self._trials.namespace):
            # A file's `get_inputs()` may be meant for another of its classes.
            if self._offers_failed[specs] >= _FAILURES_OF_AN_OFFER:
                continue
            result = self._trials.call_offered(model, specs)
            if result.error is None:
                return Attempt(candidate, Recipe(init, specs, origin), result)
            self._offers_failed[specs] += 1
            if isinstance(result.error, OverBudget):
                self._offers_failed[specs] = _FAILURES_OF_AN_OFFER
        return None

    def _families(self, attempt: Attempt) -> list[Family]:
        candidate, result, layers = attempt.candidate, attempt.result, attempt.survey
        if result.says('required "forward"') and not result.lines:
            return []
        families: list[Family] = []
        if self._init is None:
            families.append(partial(self._init_moves, attempt))
        if layers:
            families.append(partial(argument_moves, candidate, result, layers))
            if not isinstance(result.error, MissingField):
                families.append(partial(input_moves, candidate, result, layers))
        return families

    def _init_moves(self, attempt: Attempt) -> Iterator[Move]:
        candidate = attempt.candidate
        # Other layers may want other inputs, but what the search has found out about them may still hold.
        untouched = not attempt.survey or candidate.inputs == first_inputs(attempt.survey)
        for cost, make in init_moves(candidate, attempt.result, self._parameters):
            yield cost + 0.7 * (not untouched), partial(_without_inputs, make)
            if candidate.inputs is not None:
                yield cost + 0.7 * untouched, make

    def _polished(self, best: Attempt) -> Attempt:
        for _ in range(_ATTEMPTS_TO_UNDO):
            best = self._first_as_good(best, undone(best.candidate, self._first), _ATTEMPTS_TO_UNDO)
        layers = best.survey
        if layers is None:
            return best
        stop = self._attempts + _ATTEMPTS_FOR_FLAWS
        while best.result.flaws and (better := self._with_fewer_flaws(best, stop)):
            best = better
        if layers.pools:
            best = self._first_as_good(best, as_sequence(best.candidate))
        for axis in (0, -1, 1):
            best = self._first_as_good(best, with_distinct_sizes(best.candidate, axis))
        return best

    def _first_as_good(self, best: Attempt, candidates: Iterable[Candidate], most: int = 1) -> Attempt:
        for attempt in self._attempts_on(candidates, self._attempts + most):
            if attempt.rank >= best.rank:
                return attempt
        return best

    def _with_fewer_flaws(self, best: Attempt, stop: int) -> Attempt | None:
        for attempt in self._attempts_on(self._remedies(best), stop):
            if attempt.ran and len(attempt.result.flaws) < len(best.result.flaws):
                return attempt
        return None

    def _remedies(self, best: Attempt) -> Iterator[Candidate]:
        yield from without_flaws(best.candidate, best.result.flaws)
        if best.result.flaws - {"collapsed", "no output", "no gradient"}:
            moves: list[Move] = []
            for family in self._families(best):
                moves += family()
            for _, make in sorted(moves, key=lambda move: move[0]):
                yield make()

    def _attempts_on(self, candidates: Iterable[Candidate], stop: int) -> Iterator[Attempt]:
        for candidate in candidates:
            if self._attempts >= stop or self._trials.budget.is_spent:
                return
            if attempt := self._attempt(candidate):
                yield attempt


def _without_inputs(make: Callable[[], Candidate]) -> Candidate:
    return replace(make(), inputs=None)
