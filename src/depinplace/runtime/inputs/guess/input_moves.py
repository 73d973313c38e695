"""Picks the input tensors to change after a failure, and offers each change to them."""

from collections.abc import Iterator
from functools import partial

from depinplace.runtime.inputs.guess.candidate import Candidate, Move
from depinplace.runtime.inputs.guess.changes import Change, Situation
from depinplace.runtime.inputs.guess.first_inputs import following_first
from depinplace.runtime.inputs.guess.form_changes import of_other_form, of_other_kind
from depinplace.runtime.inputs.guess.mismatch import mismatches
from depinplace.runtime.inputs.guess.reading import blamed_names
from depinplace.runtime.inputs.guess.size_changes import (
    resized,
    to_flatten,
    to_flatten_along_one_axis,
    to_match_sizes,
    to_suit_layer,
)
from depinplace.runtime.inputs.guess.survey import Survey
from depinplace.runtime.inputs.guess.trial import Outcome


def input_moves(candidate: Candidate, outcome: Outcome, survey: Survey) -> Iterator[Move]:
    tensors, found = candidate.tensors, mismatches(outcome)
    for chosen, cost in _groups(candidate, outcome).items():
        situation = Situation(tensors, chosen, outcome, survey, found)
        for changes in (
            to_suit_layer,
            to_match_sizes,
            to_flatten,
            to_flatten_along_one_axis,
            resized,
            of_other_kind,
            of_other_form,
        ):
            for extra, change in changes(situation):
                yield cost + extra, partial(candidate.with_tensors, chosen, change)
                if chosen == (0,) and len(candidate.inputs or ()) > 1:
                    yield cost + extra + 0.1, partial(_leading, candidate, change, survey)


def _leading(candidate: Candidate, change: Change, survey: Survey) -> Candidate:
    return following_first(candidate.with_tensors([0], change), survey)


def _groups(candidate: Candidate, outcome: Outcome) -> dict[tuple[int, ...], float]:
    """Sets of tensors to change together, and the cost of picking each."""
    tensors = candidate.tensors
    everything = tuple(range(len(tensors)))
    operands = outcome.operation.operands if outcome.operation else ()
    fed = [tuple(sorted(operand.sources)) for operand in operands if operand.sources]
    if not fed:
        blame = blamed_names(outcome.lines, (), ())
        owners = [argument.name for argument in candidate.inputs or () for _ in argument.tensors]
        fed = [(index,) for index in everything if blame.get(owners[index], 9) < 2]
    suspects = {index for group in fed for index in group} or set(everything)
    # Later arguments are more often the ones that must follow the first.
    groups = [(0.5 * (0 in group and len(fed) > 1) + 0.2 * (len(group) > 1), group) for group in fed]
    groups += [(0.3 + 0.3 * (i == 0) if i in suspects else 4, (i,)) for i in everything[:8]]
    for index in sorted(suspects)[:3]:
        alike = tuple(i for i in everything if tensors[i].shape == tensors[index].shape)
        groups.append((0.1 + 0.5 * (len(fed) > 1 or index > 0), alike))
    groups.append((1, everything))
    return {
        chosen: cost for cost, chosen in sorted(groups, reverse=True) if chosen and max(chosen) < len(tensors)
    }
