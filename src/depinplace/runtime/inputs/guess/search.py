"""Best-first search over constructor arguments and inputs, led by how far each attempt gets."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, product

import torch
from torch import nn

from depinplace.runtime.inputs.guess.argument_moves import argument_moves
from depinplace.runtime.inputs.guess.call_sites import random_shapes, sizes_passed_to
from depinplace.runtime.inputs.guess.candidate import CONFIG, Candidate, Move
from depinplace.runtime.inputs.guess.changes import to_shape
from depinplace.runtime.inputs.guess.documented import as_documented
from depinplace.runtime.inputs.guess.first_inputs import first_inputs
from depinplace.runtime.inputs.guess.fours import all_fours, with_fours
from depinplace.runtime.inputs.guess.frontier import Family, Frontier
from depinplace.runtime.inputs.guess.init_moves import init_moves
from depinplace.runtime.inputs.guess.input_moves import input_moves
from depinplace.runtime.inputs.guess.offered import offered_inputs
from depinplace.runtime.inputs.guess.parameters import Parameters
from depinplace.runtime.inputs.guess.patience import Patience
from depinplace.runtime.inputs.guess.polish import as_sequence, undone, with_distinct_sizes, without_flaws
from depinplace.runtime.inputs.guess.signatures import signature_of
from depinplace.runtime.inputs.guess.survey import Survey, survey
from depinplace.runtime.inputs.guess.trial import Outcome, Trials
from depinplace.runtime.inputs.guess.watcher import OverBudget
from depinplace.runtime.inputs.recipe import Recipe
from depinplace.runtime.inputs.specs import float_dtype
from depinplace.runtime.inputs.stand_ins import MissingField

_FALL_BACK_AT = (250, 1200)
_ATTEMPTS_TO_UNDO = 4
_READ_THE_FILE_AT = 30
_MODELS_TO_DOCUMENT = 3
_ATTEMPTS_PAST_LUCK = 400
_ATTEMPTS_FOR_FLAWS = 12


@dataclass(frozen=True)
class Attempt:
    candidate: Candidate
    recipe: Recipe
    outcome: Outcome
    survey: Survey | None = None

    @property
    def rank(self) -> tuple[bool, int, bool, int]:
        outcome = self.outcome
        return outcome.error is None, -len(outcome.flaws), outcome.built, outcome.progress


class Search:
    """`init` and `inputs`, where given, are fixed text; the rest is searched."""

    def __init__(self, trials: Trials, init: str | None, inputs: Sequence[str]) -> None:
        self.trials = trials
        self.init = init
        self.inputs = tuple(inputs)
        self.parameters = Parameters(trials.entry, trials.namespace)
        self.attempts = 0
        self._may_change_init = init is None and bool(signature_of(trials.entry))
        self._seen: set[tuple[str, object]] = set()
        self._offers_failed: Counter[tuple[str, ...]] = Counter()
        self._documented: list[Candidate] = []
        self._docs_to_read = _MODELS_TO_DOCUMENT
        self._may_read_file = True
        self._fours_at = list(_FALL_BACK_AT)

    def run(self) -> Attempt:
        """The attempt that got furthest."""
        first = self.parameters.first() if self.init is None else Candidate({})
        frontier, patience = Frontier(), Patience(self.parameters.functions)
        frontier.interject([first])
        best: Attempt | None = None
        built: Attempt | None = None
        lucky: Attempt | None = None
        while (candidate := frontier.pop()) is not None:
            if attempt := self._attempt(candidate.within_bounds()):
                if attempt.outcome.unlucky:
                    # It ran, but may fail on the next call. It is kept in case nothing better turns up.
                    lucky = lucky or attempt
                    patience.limit(_ATTEMPTS_PAST_LUCK)
                    frontier.interject(without_flaws(attempt.candidate, {"lucky"}))
                    attempt = replace(attempt, outcome=attempt.outcome.unlucky)
                elif attempt.outcome.error is None:
                    return self._polished(attempt, first)
                patience.note(attempt.outcome)
                if best is None or attempt.rank > best.rank:
                    best = attempt
                    patience.renew(best.outcome, self._arguments(best), self.trials.time_left)
                built = built if built and built.outcome.built else best
                frontier.add(attempt.outcome, self._families(attempt))
                frontier.interject(self._fallbacks(best, built))
            if self.trials.time_left <= 0 or patience.has_run_out(self.trials.time_left):
                break
        assert best is not None
        return lucky or best

    def _fallbacks(self, best: Attempt, built: Attempt) -> Iterator[Candidate]:
        """The guesses that follow from no error and are due now. `built` is the first that had a model."""
        yield from self._documented
        self._documented.clear()
        if self._may_read_file and self.attempts >= _READ_THE_FILE_AT:
            self._may_read_file = False
            yield from self._from_the_file(built.candidate)
        if self._fours_at and self.attempts >= self._fours_at[0] and best.outcome.built:
            del self._fours_at[0]
            for plain, origin in product((False, True), (best, built)):
                yield from all_fours(origin.candidate, plain=plain)

    def _arguments(self, attempt: Attempt) -> set[str]:
        """The names of everything that the search can change."""
        names = {*signature_of(self.trials.entry), *(path[-1] for path in attempt.candidate.init)}
        return names | {parameter.name for parameter in (attempt.survey.parameters if attempt.survey else ())}

    def _from_the_file(self, candidate: Candidate) -> Iterator[Candidate]:
        """The sizes with which the file itself builds and calls the model."""
        calls = islice(sizes_passed_to(self.trials.entry), 3) if self.init is None else ()
        shapes = random_shapes(self.trials.entry)[:3] if candidate.tensors else []
        for sized in [*(candidate.with_init(sizes) for sizes in calls), candidate]:
            yield replace(sized, inputs=None)
            yield from (sized.with_tensors([0], to_shape(shape)) for shape in shapes)

    def _may_go_on(self, stop: int) -> bool:
        return self.attempts < stop and self.trials.time_left > 0

    def _key(self, candidate: Candidate) -> tuple[str, object]:
        return candidate.init_text(), candidate.inputs

    def _attempt(self, candidate: Candidate) -> Attempt | None:
        """None if it has been tried before."""
        if self._key(candidate) in self._seen or not candidate.is_sensible:
            return None
        self._seen.add(self._key(candidate))
        self.attempts += 1
        init = candidate.init_text() if self.init is None else self.init
        recipe = Recipe(init, self.inputs, "worked out from the layers")
        model = self.trials.construct(init, guessed=self._may_change_init or bool(candidate.init))
        if isinstance(model, Outcome):
            # One line may read many fields of a configuration, and each one found is a step.
            model.progress += sum(CONFIG in candidate.init.get(path[:-1], "") for path in candidate.init)
            return Attempt(candidate, recipe, model)
        if self.inputs:
            return Attempt(candidate, recipe, self.trials.call(model, self.inputs, guessed=False))
        if candidate.inputs is None and (offered := self._try_offers(candidate, init, model)):
            return offered
        layers = survey(model)
        if candidate.inputs is None:
            candidate = replace(candidate, inputs=first_inputs(layers))
            if self._key(candidate) in self._seen:
                return None
            self._seen.add(self._key(candidate))
            if self._docs_to_read:
                self._docs_to_read -= 1
                shaped = as_documented(model, candidate.inputs or (), layers)
                self._documented += [replace(candidate, inputs=inputs) for inputs in shaped]
        dtype = float_dtype(model)
        cast = "" if dtype == torch.get_default_dtype() else str(dtype)
        recipe = replace(recipe, inputs=tuple(argument.spec(cast) for argument in candidate.inputs or ()))
        outcome = self.trials.call(model, recipe.inputs)
        for failure in filter(None, (outcome, outcome.unlucky)):
            failure.operation = failure.operation and failure.operation.renumbered(candidate.origins)
        return Attempt(candidate, recipe, outcome, layers)

    def _try_offers(self, candidate: Candidate, init: str, model: nn.Module) -> Attempt | None:
        for specs, origin in offered_inputs(model, self.trials.namespace):
            # A file's `get_inputs()` may be meant for another of its classes.
            if self._offers_failed[specs] < 8:
                outcome = self.trials.call_offered(model, specs)
                if outcome.error is None:
                    return Attempt(candidate, Recipe(init, specs, origin), outcome)
                self._offers_failed[specs] += 8 if isinstance(outcome.error, OverBudget) else 1
        return None

    def _families(self, attempt: Attempt) -> list[Family]:
        candidate, outcome, layers = attempt.candidate, attempt.outcome, attempt.survey
        if 'required "forward"' in outcome.message and not outcome.lines:
            return []
        families: list[Family] = [partial(self._init_moves, attempt)] if self.init is None else []
        if layers:
            families.append(partial(argument_moves, candidate, outcome, layers))
            if not isinstance(outcome.error, MissingField):
                families.append(partial(input_moves, candidate, outcome, layers))
        return families

    def _init_moves(self, attempt: Attempt) -> Iterator[Move]:
        candidate = attempt.candidate
        # Other layers may want other inputs, but what the search has found out about them may still hold.
        untouched = not attempt.survey or candidate.inputs == first_inputs(attempt.survey)
        for cost, make in init_moves(candidate, attempt.outcome, self.parameters):
            yield cost + 0.7 * (not untouched), partial(_afresh, make)
            if candidate.inputs is not None:
                yield cost + 0.7 * untouched, make
        yield 7, partial(with_fours, candidate)

    def _polished(self, best: Attempt, first: Candidate) -> Attempt:
        for _ in range(_ATTEMPTS_TO_UNDO):
            best = self._first_as_good(best, undone(best.candidate, first), self.attempts + _ATTEMPTS_TO_UNDO)
        if best.survey is None:
            return best
        stop, layers = self.attempts + _ATTEMPTS_FOR_FLAWS, best.survey
        while best.outcome.flaws and (better := self._first_better(best, self._remedies(best), stop)):
            best = better
        if layers.pools and [(len(t.shape), t.kind) for t in best.candidate.tensors] == [(2, "normal")]:
            best = self._first_as_good(best, [as_sequence(best.candidate)], self.attempts + 1)
        for axis in (0, -1, 1):
            if candidate := with_distinct_sizes(best.candidate, axis):
                best = self._first_as_good(best, [candidate], self.attempts + 1)
        return best

    def _first_as_good(self, best: Attempt, candidates: Iterable[Candidate], stop: int) -> Attempt:
        return next((a for a in self._attempts(candidates, stop) if a.rank >= best.rank), best)

    def _first_better(self, best: Attempt, candidates: Iterable[Candidate], stop: int) -> Attempt | None:
        return next((a for a in self._attempts(candidates, stop) if a.rank[:2] > best.rank[:2]), None)

    def _remedies(self, best: Attempt) -> Iterator[Candidate]:
        yield from without_flaws(best.candidate, best.outcome.flaws)
        if best.outcome.flaws - {"collapsed", "no output", "no gradient"}:
            moves = [move for family in self._families(best) for move in family()]
            yield from (make() for _, make in sorted(moves, key=lambda move: move[0]))

    def _attempts(self, candidates: Iterable[Candidate], stop: int) -> Iterator[Attempt]:
        for candidate in candidates:
            if not self._may_go_on(stop):
                return
            if attempt := self._attempt(candidate):
                yield attempt


def _afresh(make: Callable[[], Candidate]) -> Candidate:
    return replace(make(), inputs=None)
