"""Finds out whether a mismatch is the program's own noise, and prepares the reference for that.

Nothing here runs until a comparison has failed in a way that noise could explain. There are three remedies:

- The runs drifted apart over several steps: record a pinned reference (see `runtime.reference.ledger`).
- A variable differs: run with `torch.empty` giving NaN, to learn whether it was ever initialised.
- A value differs a little: run the unedited program again, to measure how far it differs from itself.

Each is tried once for a subject. What it showed is kept in the folder of the reference, for later comparisons.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from depinplace.diagnosis.subject import Subject
from depinplace.protocol import folder as run_folder
from depinplace.protocol.reference import LARGEST_NOISE, Comparison, Noise, Purpose, Replay, Values
from depinplace.targets.runs import Run, Runner


@dataclass
class _Learned:
    pinned: bool = False
    lost_reference: bool = False  # the first gave way to a pinned one, whose run went otherwise
    searched_uninitialized: bool = False
    second_run: Run | None = None  # of the unedited program
    noise: dict[str, Noise] = field(default_factory=dict)


class Calibration:
    def __init__(self, runner: Runner, subject: Subject) -> None:
        assert subject.run is not None
        self._runner, self._subject, self._reference = runner, subject, subject.run
        self._folder = Path(subject.run.plan.folder)
        self._path = self._folder / "calibration"
        self._learned: _Learned = run_folder.load(self._path) if self._path.exists() else _Learned()

    @property
    def noise(self) -> dict[str, Noise]:
        return self._learned.noise

    @property
    def lost_reference(self) -> bool:
        return self._learned.lost_reference

    def may_explain(self, values: Values) -> bool:
        """Tries the remedy for a mismatch. True if the comparison is worth another run."""
        learned = self._learned
        if values.drifted and not learned.pinned:
            return self._pin()
        if values.mismatch_size is None:
            return False
        if values.mismatch_in_state and not learned.searched_uninitialized:
            return self._search_uninitialized()
        if values.mismatch_size <= 2 * LARGEST_NOISE and not learned.second_run:
            before = learned.pinned, learned.noise
            self.second_run()
            return (learned.pinned, learned.noise) != before
        return False

    def second_run(self) -> Run:
        """The unedited program against its own reference."""
        learned = self._learned
        if learned.second_run is None:
            run = self._repeat(Purpose.MEASURE_NOISE)
            if not learned.pinned and any(outcome.values.drifted for outcome in run.outcomes) and self._pin():
                run = self._repeat(Purpose.MEASURE_NOISE)
            learned.second_run = run
            self._add_noise(run, only_unstable=False)
            if not any(outcome.values.mismatch for outcome in run.outcomes):
                self._note_noise()
        return learned.second_run

    def _repeat(self, purpose: Purpose) -> Run:
        replay = Replay(str(self._folder), Comparison.FULL, purpose=purpose, refutes=True)
        return self._runner.run(
            self._subject.target, replace(self._reference.plan, record=False, replay=replay)
        )

    def _search_uninitialized(self) -> bool:
        """A replay memory from `torch.empty` may repeat itself in traced runs, and differ in a plain one."""
        learned = self._learned
        learned.searched_uninitialized = True
        run = self._repeat(Purpose.FIND_UNINITIALIZED)
        is_exact = not any(outcome.values.noise or outcome.values.mismatch for outcome in run.outcomes)
        if is_exact and not run.failure:
            learned.second_run = learned.second_run or run
        before = learned.noise
        self._add_noise(run, only_unstable=True)
        return not is_exact or learned.noise != before

    def _add_noise(self, run: Run, only_unstable: bool) -> None:
        noise = {label: dict(gaps) for label, gaps in self._learned.noise.items()}
        for outcome in run.outcomes:
            for source, gap in outcome.values.noise.items():
                if math.isinf(gap.largest) or not only_unstable:
                    gaps = noise.setdefault(outcome.process.label, {})
                    gaps[source] = gap.widened(gaps.get(source, gap))
        self._learned.noise = noise
        run_folder.store(self._learned, self._path)

    def _note_noise(self) -> None:
        largest = 0.0
        for gaps in self._learned.noise.values():
            for gap in gaps.values():
                if math.isfinite(gap.largest):
                    largest = max(largest, gap.largest)
        if largest:
            self._runner.note(
                f"{self._subject.target.name}: two runs of the unedited program differ by up to {largest:.1g} of a "
                "value, so each value was compared within its own measured noise."
            )

    def _pin(self) -> bool:
        """Records a pinned reference in the place of the first, whose room on disk it takes."""
        learned, first = self._learned, self._reference
        for file in self._folder.glob("*.values"):
            file.unlink()
        plan = replace(first.plan, record=True, replay=Replay(str(self._folder)))
        run = self._runner.run(self._subject.target, plan)
        for file in self._folder.glob("*.index"):
            file.unlink()
        learned.pinned, learned.second_run = True, None
        learned.lost_reference = len(run.faults) < len(first.faults) or run.status != first.status
        run_folder.store(learned, self._path)
        if learned.lost_reference:
            return False
        for pattern in ("*.values", "*.index"):
            for file in Path(run.plan.folder).glob(pattern):
                file.replace(self._folder / file.name)
        return True
