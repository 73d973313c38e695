"""A set of edits on trial: the edited files, and the plans of the runs that test them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from depinplace.protocol.reference import Comparison, Purpose, Replay
from depinplace.protocol.run import Plan
from depinplace.protocol.tracing import TracePlan
from depinplace.repair.edited import apply
from depinplace.sources.documents import Documents
from depinplace_codemods.edits import Change, Edit, Insert, Move
from depinplace_codemods.facts.places import Line
from depinplace_codemods.source.text import split_lines

# A changed line may be only a part of a statement, so it cannot be parsed.
_ASSIGNED = re.compile(
    r"""
    (?: ^\s* (?:for\ |with\ .*\ as\ )? | ;\  )  # where the targets start
    ([\w, ()*]+?)                               # bare names only
    \s* (?: =(?!=) | \ in\  | :\s*$ )
    """,
    re.VERBOSE,
)


class Trial:
    def __init__(self, documents: Documents, edits: Sequence[Edit]) -> None:
        self._edits = edits
        self.edited = apply(documents, edits)
        self.files = documents.edited({unit: new.text for unit, new in self.edited.items()})

    def plan(self, reference: Plan, bridged: bool) -> Plan:
        """Repeats the reference run, and ends at the first value that differs."""
        trace = self._moved(reference.trace) if bridged and reference.trace else None
        replay = self._replay(reference, self._comparison())
        return replace(reference, record=False, trace=trace, replay=replay)

    def measuring_plan(self, reference: Plan) -> Plan:
        replay = replace(self._replay(reference, Comparison.FULL), purpose=Purpose.MEASURE_EFFECT)
        return replace(reference, record=False, trace=None, replay=replay)

    def compiled_plan(self, reference: Plan) -> Plan:
        """Compiled code draws other random numbers, so it only has to run."""
        replay = self._replay(reference, comparison=None)
        return replace(reference, record=False, trace=None, replay=replay, compiled=True)

    def _comparison(self) -> Comparison:
        """The strictest that all the edits claim to pass."""
        unsafe = [edit for edit in self._edits if not edit.safe]
        if not unsafe:
            return Comparison.FULL
        if not all(edit.keeps_first_loss for edit in unsafe):
            return Comparison.TRAINED
        if all(edit.keeps_first_step for edit in unsafe):
            return Comparison.FIRST_STEP
        return Comparison.FIRST_LOSS

    def _replay(self, reference: Plan, comparison: Comparison | None) -> Replay:
        split_roots: set[Line] = set()
        for edit in self._edits:
            split_roots.update(edit.split_roots)
        return Replay(
            reference.folder,
            comparison,
            origins={unit: new.origins for unit, new in self.edited.items()},
            split_roots=frozenset(split_roots),
            limits_backward=any(edit.limits_backward for edit in self._edits),
            refutes=comparison is Comparison.FULL,
            rebound=frozenset(self._rebound_names()),
        )

    def _rebound_names(self) -> set[str]:
        """Of two updates that both assign `loss`, a repair may change which is the last."""
        lines: list[str] = []
        for edit in self._edits:
            for change in edit.changes:
                lines += self._lines_after(change)
        names = set()
        for line in lines:
            for targets in _ASSIGNED.findall(line):
                names.update(re.findall(r"\w+", targets))
        return names

    def _lines_after(self, change: Change) -> list[str]:
        if isinstance(change, Insert):
            return list(change.lines)
        if isinstance(change, Move):
            changed = range(change.first, change.last + 1)
        else:
            changed = range(change.line, change.line + 1)
        new = self.edited[change.unit]
        lines = zip(split_lines(new.text), new.origins, strict=False)
        return [line for line, origin in lines if origin in changed]

    def _moved(self, trace: TracePlan) -> TracePlan:
        """With its lines where the edits have put them."""
        expands = set()
        for unit, line in trace.bridge_expands:
            if unit not in self.edited:
                expands.add((unit, line))
                continue
            for number, origin in enumerate(self.edited[unit].origins, 1):
                if origin == line:
                    expands.add((unit, number))
        return replace(trace, bridge_expands=frozenset(expands))
