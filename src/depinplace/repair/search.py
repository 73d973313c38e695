"""Searches for edits that remove faults and pass verification.

The best edits for all faults are tried together on plain PyTorch, which is usually the end of it. Otherwise
traced runs show which faults are left, and halving finds an edit that changes the numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

from depinplace.findings import Verification
from depinplace.repair.choice import Batch, choose, identity, saved_sites
from depinplace.repair.verdict import Verdict, Verifier
from depinplace_codemods.edits import Edit, Move
from depinplace_codemods.facts.faults import Fault, Kind
from depinplace_codemods.source.project import Project

MOST_TRIALS = 60


@dataclass
class Progress:
    """Edits that have passed verification together, and the faults that are still there with them."""

    remaining: list[Fault]
    edits: Batch = field(default_factory=dict)
    verifications: list[Verification] = field(default_factory=list)


class _GiveUp(Exception):
    pass


class Search:
    def __init__(self, verifier: Verifier, project: Project, say: Callable[[str], None]) -> None:
        self._verifier, self._project, self._say = verifier, project, say
        self._trials = 0
        self._reproducible = False
        self._failed: set[Edit] = set()
        self.rejections: dict[Hashable, str] = {}  # why the first edit for a fault was rejected
        self.gave_up = ""

    def improve(
        self, start: Progress, admits: Callable[[Fault, Edit], bool], weaken: bool = False
    ) -> Progress:
        """Adds edits that `admits` admits. With `weaken`, they all get the check of unsafe edits."""
        self._progress = Progress(list(start.remaining), dict(start.edits), start.verifications)
        try:
            while batch := self._next_batch(admits, weaken):
                if self._round(batch):
                    return self._progress
        except _GiveUp as reason:
            self.gave_up = str(reason)
        return self._settle(start)

    def _next_batch(self, admits: Callable[[Fault, Edit], bool], weaken: bool) -> Batch:
        def usable(fault: Fault, edit: Edit) -> bool:
            return edit not in self._failed and admits(fault, edit)

        batch = choose(self._progress.remaining, self._project, list(self._progress.edits), usable)
        return {_weakened(edit) if weaken and edit.safe else edit: faults for edit, faults in batch.items()}

    def _verify(self, edits: Sequence[Edit], traced: bool) -> Verdict:
        self._trials += 1
        self._say(f"Verifying {len(edits)} edit{'s' * (len(edits) != 1)} (trial {self._trials})")
        return self._verifier.verify(edits, traced)

    def _round(self, batch: Batch) -> bool:
        """Tries a batch. True if no fault is left."""
        progress = self._progress
        meant = {identity(fault) for faults in batch.values() for fault in faults}
        known_bad = None
        # A silent fault that an edit misses can hide within the tolerance. Only the tracer sees that it is gone.
        if all(identity(fault) in meant and not _is_faint(fault) for fault in progress.remaining):
            verdict = self._verify([*progress.edits, *batch], traced=False)
            if not verdict.failure:
                self._progress = Progress([], progress.edits | batch, verdict.verifications)
                return True
            silent = any(fault.kind is Kind.SILENT or fault.gradient_error for fault in progress.remaining)
            known_bad = None if verdict.still_raises or (silent and verdict.differs) else verdict
        self._sift(batch, known_bad)
        if self._progress.remaining:
            return False
        verdict = self._verify(list(self._progress.edits), traced=False)
        if verdict.failure:  # the tracer saw no fault, and PyTorch disagrees
            self._reject(batch, verdict)
            self._progress = progress
        else:
            self._progress.verifications = verdict.verifications
        return not verdict.failure

    def _sift(self, batch: Batch, verdict: Verdict | None) -> bool:
        """Keeps the edits of a batch that help. True if none of them broke the program."""
        if self._trials >= MOST_TRIALS:
            raise _GiveUp(f"The search for repairs stopped after {MOST_TRIALS} trials.")
        verdict = verdict or self._verify([*self._progress.edits, *batch], traced=True)
        if not verdict.failure:
            self._keep_helpful(batch, verdict)
            return True
        suspects = {
            e: faults for e, faults in batch.items() if len(batch) == 1 or _touches(e, verdict.crashed_at)
        }
        if len(suspects) == 1:
            if verdict.differs:
                self._require_reproducible()
            self._reject(suspects, verdict)
            return False
        items = list(batch.items())
        first_is_good = self._sift(dict(items[: len(items) // 2]), None)
        rest = dict(items[len(items) // 2 :])
        self._sift(rest, replace(verdict, crashed_at=None) if first_is_good and len(rest) > 1 else None)
        return False

    def _keep_helpful(self, batch: Batch, verdict: Verdict) -> None:
        left = set(map(identity, verdict.remaining))
        # An edit that only takes the write out of the tracer's sight has not helped.
        unexplained = {saved_sites(fault) for fault in verdict.remaining if fault.write is None}
        helpful = {
            edit: faults
            for edit, faults in batch.items()
            if any(identity(fault) not in left and saved_sites(fault) not in unexplained for fault in faults)
        }
        useless = {edit: faults for edit, faults in batch.items() if edit not in helpful}
        self._reject(useless, Verdict("the fault stays"))
        if helpful:
            # An edit may also have removed faults that it was not chosen for.
            meant = {identity(fault) for faults in helpful.values() for fault in faults}
            accounted = left | meant
            for fault in (f for f in self._progress.remaining if identity(f) not in accounted):
                closest = max(helpful, key=lambda edit: any(f.saved == fault.saved for f in helpful[edit]))
                helpful[closest] = [*helpful[closest], fault]
            # What was verified included the useless edits, so without them it has to be verified again.
            verifications = [] if useless else verdict.verifications
            self._progress = Progress(verdict.remaining, self._progress.edits | helpful, verifications)

    def _reject(self, batch: Batch, verdict: Verdict) -> None:
        for edit, faults in batch.items():
            self._failed.add(edit)
            self._say(f"Rejected: {edit.description} ({edit.rule}), as {verdict.failure}")
            for fault in faults:
                self.rejections.setdefault(
                    identity(fault), f"tried to {edit.description}, but {verdict.failure}"
                )

    def _require_reproducible(self) -> None:
        if not self._reproducible and (failure := self._verify([], traced=True).failure):
            raise _GiveUp(
                f"The program is not reproducible, so no repair can be verified: in a second run, {failure}. "
                "Take out what depends on the clock, on thread timing or on the system's randomness."
            )
        self._reproducible = True

    def _settle(self, start: Progress) -> Progress:
        """Some faults stay. Keeps the edits that repair a line in full, verified with the others bridged."""
        progress = self._progress
        unrepaired = {_line(fault) for fault in progress.remaining}
        edits = {
            edit: faults
            for edit, faults in progress.edits.items()
            if edit in start.edits or any(_line(fault) not in unrepaired for fault in faults)
        }
        if edits.keys() == start.edits.keys():
            return start
        if edits.keys() != progress.edits.keys() or not progress.verifications or not progress.remaining:
            verdict = self._verify(list(edits), traced=bool(progress.remaining))
            if verdict.failure:
                return start
            progress = Progress(verdict.remaining, edits, verdict.verifications)
        introduced = {_line(fault) for fault in progress.remaining} - {
            _line(fault) for fault in start.remaining
        }
        return start if introduced else progress


def _weakened(edit: Edit) -> Edit:
    note = "The program has no gradients as written, so only its forward values could be compared."
    return replace(edit, safe=False, keeps_first_step=False, note=note)


def _is_faint(fault: Fault) -> bool:
    return fault.kind is Kind.SILENT and (fault.gradient_error or 0) < 1e-2


def _line(fault: Fault) -> Hashable:
    return tuple((frame.site.unit, frame.site.end_line) for frame in (fault.written or fault.saved)[:1])


def _touches(edit: Edit, line: Hashable) -> bool:
    return any(not isinstance(change, Move) and (change.unit, change.line) == line for change in edit.changes)
