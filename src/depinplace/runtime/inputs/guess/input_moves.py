"""Picks the input tensors to change after a failure, and offers each change to them."""

from collections.abc import Iterator
from functools import partial

from depinplace.runtime.inputs.guess import form_changes, size_changes
from depinplace.runtime.inputs.guess.candidate import Candidate, Move
from depinplace.runtime.inputs.guess.changes import Change, Situation
from depinplace.runtime.inputs.guess.first_inputs import following_first
from depinplace.runtime.inputs.guess.mismatch import mismatches
from depinplace.runtime.inputs.guess.reading import blamed_names
from depinplace.runtime.inputs.guess.survey import Survey
from depinplace.runtime.inputs.guess.trial import TrialResult

_Positions = tuple[int, ...]
_CHANGES = (
    size_changes.to_suit_layer,
    size_changes.to_match_sizes,
    size_changes.to_flatten,
    size_changes.enlarged,
    size_changes.to_own_numbers,
    form_changes.of_other_kind,
    form_changes.of_other_form,
    form_changes.to_suit_others,
)


def input_moves(candidate: Candidate, result: TrialResult, survey: Survey) -> Iterator[Move]:
    tensors, found = candidate.tensors, mismatches(result)
    for chosen, cost in _groups(candidate, result).items():
        situation = Situation(tensors, chosen, result, survey, found)
        for changes in _CHANGES:
            for extra, change in changes(situation):
                yield cost + extra, partial(candidate.with_tensors, chosen, change)
                if chosen == (0,) and len(candidate.inputs or ()) > 1:
                    yield cost + extra + 0.1, partial(_leading, candidate, change, survey)


def _leading(candidate: Candidate, change: Change, survey: Survey) -> Candidate:
    return following_first(candidate.with_tensors([0], change), survey)


def _groups(candidate: Candidate, result: TrialResult) -> dict[_Positions, float]:
    """Sets of tensors to change together, and the cost of picking each."""
    tensors = candidate.tensors
    everything = tuple(range(len(tensors)))
    involved = _involved(candidate, result)
    suspects = set().union(*involved) or set(everything)
    groups: list[tuple[float, _Positions]] = [(1, everything)]
    # Later arguments are more often the ones that must follow the first.
    for group in involved:
        groups.append((0.5 * (0 in group and len(involved) > 1) + 0.2 * (len(group) > 1), group))
    for index in everything[:8]:
        if index in suspects:
            groups.append((0.3 + 0.3 * (index == 0), (index,)))
        else:
            groups.append((4, (index,)))
    for index in sorted(suspects)[:3]:
        alike = tuple(other for other in everything if tensors[other].shape == tensors[index].shape)
        groups.append((0.1 + 0.5 * (len(involved) > 1 or index > 0), alike))
    # A group that occurs twice keeps its lower cost, which comes last.
    return {group: cost for cost, group in sorted(groups, reverse=True) if group}


def _involved(candidate: Candidate, result: TrialResult) -> list[_Positions]:
    """The inputs behind each operand of the failed operation, or else those that the failed line mentions."""
    if sources := [tuple(sorted(operand.sources)) for operand in result.operands if operand.sources]:
        return sources
    blame = blamed_names(result.lines, (), ())
    owners = []
    for argument in candidate.inputs or ():
        owners += [argument.name] * len(argument.tensors)
    return [(index,) for index, name in enumerate(owners) if blame.get(name, 9) < 2]
