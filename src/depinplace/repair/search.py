"""Searches for edits that remove faults and pass verification.

The best edits for all faults are tried together on plain PyTorch, which is usually the end of it. Otherwise
traced runs show which faults are left, and halving finds an edit that changes the numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from depinplace.diagnosis.explanation import line_of
from depinplace.findings import Verification
from depinplace.repair.choice import Batch, choose, identity, saved_sites
from depinplace.repair.offers import Options
from depinplace.repair.verdict import Verdict, Verifier
from depinplace_codemods.edits import Edit, Move
from depinplace_codemods.facts.faults import Fault, Kind
from depinplace_codemods.ranks import Rank

MOST_TRIALS = 60
_FAINT_ERROR = 1e-2  # a silent fault with a smaller effect could hide within the tolerance


@dataclass
class Progress:
    """Edits that have passed verification together, and the faults that are still there with them."""

    remaining: list[Fault]
    edits: Batch = field(default_factory=dict)
    verifications: list[Verification] = field(default_factory=list)


class _GiveUp(Exception):
    pass


class Search:
    def __init__(self, verifier: Verifier, say: Callable[[str], None]) -> None:
        self._verifier, self._say = verifier, say
        self._trials = 0
        self._is_reproducible = False
        self._progress = Progress([])
        # An edit may fail as a safe one and pass as an unsafe one.
        self._failed: set[tuple[Edit, bool]] = set()
        self.refuted: dict[Edit, str] = {}  # these run, and give other numbers
        self.rejections: dict[Hashable, str] = {}  # why the first edit for a fault was rejected
        self.gave_up = ""
        self.cannot_verify = ""

    def improve(self, start: Progress, offers: Callable[[Sequence[Fault]], Options]) -> Progress:
        self._progress = Progress(list(start.remaining), dict(start.edits), start.verifications)
        try:
            while not self.gave_up and (batch := self._next_batch(offers)):
                if self._repairs_all(batch):
                    return self._progress
        except _GiveUp as reason:
            self.gave_up = str(reason)
        return self._settle(start)

    def broke_program(self, edit: Edit) -> bool:
        """Whether the edit was tried, and the program crashed or kept its fault."""
        return (edit, edit.safe) in self._failed and edit not in self.refuted

    def _next_batch(self, offers: Callable[[Sequence[Fault]], Options]) -> Batch:
        untried = {}
        for fault, edits in offers(self._progress.remaining).items():
            untried[fault] = [edit for edit in edits if (edit, edit.safe) not in self._failed]
        return choose(untried, list(self._progress.edits))

    def _verify(self, edits: Sequence[Edit], traced: bool) -> Verdict:
        self._trials += 1
        noun = "edit" if len(edits) == 1 else "edits"
        self._say(f"Verifying {len(edits)} {noun} (trial {self._trials})")
        return self._verifier.verify(edits, traced)

    def _repairs_all(self, batch: Batch) -> bool:
        before = self._progress
        meant = _identities(batch)
        known_bad = None
        # Only the tracer can see that a faint fault is gone.
        if all(identity(fault) in meant and not _is_faint(fault) for fault in before.remaining):
            verdict = self._verify([*before.edits, *batch], traced=False)
            if not verdict.failure:
                self._progress = Progress([], before.edits | batch, verdict.verifications)
                return True
            if not _may_be_a_fault_left(verdict, before.remaining):
                known_bad = verdict
        self._sift(batch, known_bad)
        if self._progress.remaining:
            return False
        verdict = self._verify(list(self._progress.edits), traced=False)
        if verdict.failure:  # the tracer saw no fault, and PyTorch disagrees
            self._reject(batch, verdict)
            self._progress = before
            return False
        self._progress.verifications = verdict.verifications
        return True

    def _sift(self, batch: Batch, verdict: Verdict | None) -> bool:
        """Keeps the edits of a batch that help. True if none of them broke the program."""
        if self._trials >= MOST_TRIALS:
            raise _GiveUp(f"The search for repairs stopped after {MOST_TRIALS} trials.")
        verdict = verdict or self._verify([*self._progress.edits, *batch], traced=True)
        if not verdict.failure:
            self._keep_helpful(batch, verdict)
            return True
        culprits = [edit for edit in batch if len(batch) == 1 or _touches(edit, verdict.crashed_at)]
        if len(culprits) == 1:
            if verdict.differs:
                self._require_reproducible()
            self._reject({culprits[0]: batch[culprits[0]]}, verdict)
            return False
        items = list(batch.items())
        first, rest = dict(items[: len(items) // 2]), dict(items[len(items) // 2 :])
        rest_is_bad = self._sift(first, None) and len(rest) > 1
        self._sift(rest, replace(verdict, crashed_at=None) if rest_is_bad else None)
        return False

    def _keep_helpful(self, batch: Batch, verdict: Verdict) -> None:
        left = set(map(identity, verdict.remaining))
        # An edit that only takes the write out of the tracer's sight has not helped.
        unexplained = {saved_sites(fault) for fault in verdict.remaining if fault.write is None}
        helpful: Batch = {}
        useless: Batch = {}
        known = set(map(identity, self._progress.remaining))
        has_new_order = any(
            fault.kind is Kind.ORDER and identity(fault) not in known for fault in verdict.remaining
        )
        for edit, faults in batch.items():
            if edit.rank is Rank.SWAP_UPDATES and has_new_order:  # now the other update comes too early
                useless[edit] = faults
            elif any(
                identity(fault) not in left and saved_sites(fault) not in unexplained for fault in faults
            ):
                helpful[edit] = faults
            else:
                useless[edit] = faults
        self._reject(useless, Verdict("the fault stays"))
        if not helpful:
            return
        # An edit may also have removed faults that it was not chosen for.
        accounted = left | _identities(helpful)
        for fault in self._progress.remaining:
            if identity(fault) not in accounted:
                closest = _closest(helpful, fault)
                helpful[closest] = [*helpful[closest], fault]
        # What was verified included the useless edits, so without them it has to be verified again.
        verifications = [] if useless else verdict.verifications
        self._progress = Progress(verdict.remaining, self._progress.edits | helpful, verifications)

    def _reject(self, batch: Batch, verdict: Verdict) -> None:
        for edit, faults in batch.items():
            self._failed.add((edit, edit.safe))
            if verdict.differs:
                self.refuted[edit] = verdict.failure
            self._say(f"Rejected: {edit.description} ({edit.rule}), as {verdict.failure}")
            for fault in faults:
                self.rejections.setdefault(
                    identity(fault), f"tried to {edit.description}, but {verdict.failure}"
                )

    def _require_reproducible(self) -> None:
        if self._is_reproducible:
            return
        if failure := self._verify([], traced=True).failure:
            self.cannot_verify = f"in a second run of the unedited program, {failure}"
            raise _GiveUp(
                f"The program is not reproducible, so no repair can be verified: in a second run, {failure}. "
                "Take out what depends on thread timing or on the process."
            )
        self._is_reproducible = True

    def _settle(self, start: Progress) -> Progress:
        """Some faults stay. Keeps the edits that repair a line in full, verified with the others bridged."""
        progress = self._progress
        unrepaired = _lines(progress.remaining)
        edits: Batch = {}
        for edit, faults in progress.edits.items():
            if edit in start.edits or _lines(faults) - unrepaired:
                edits[edit] = faults
        if edits.keys() == start.edits.keys():
            return start
        is_verified = edits.keys() == progress.edits.keys() and progress.verifications and progress.remaining
        if not is_verified:
            verdict = self._verify(list(edits), traced=bool(progress.remaining))
            if verdict.failure:
                return start
            progress = Progress(verdict.remaining, edits, verdict.verifications)
        has_new_faults = bool(_lines(progress.remaining) - _lines(start.remaining))
        return start if has_new_faults else progress


def _identities(batch: Batch) -> set[Hashable]:
    return {identity(fault) for faults in batch.values() for fault in faults}


def _lines(faults: Iterable[Fault]) -> set[Hashable]:
    return set(map(line_of, faults))


def _closest(batch: Batch, fault: Fault) -> Edit:
    for edit, faults in batch.items():
        if any(other.saved == fault.saved for other in faults):
            return edit
    return next(iter(batch))


def _is_faint(fault: Fault) -> bool:
    return fault.kind is Kind.SILENT and (fault.gradient_error or 0) < _FAINT_ERROR


def _may_be_a_fault_left(verdict: Verdict, faults: Iterable[Fault]) -> bool:
    """On plain PyTorch, a fault that the edits have missed looks like a bad edit."""
    has_silent = any(fault.kind is Kind.SILENT or fault.gradient_error for fault in faults)
    return verdict.still_raises or (has_silent and verdict.differs)


def _touches(edit: Edit, line: Hashable) -> bool:
    return any(not isinstance(change, Move) and (change.unit, change.line) == line for change in edit.changes)
