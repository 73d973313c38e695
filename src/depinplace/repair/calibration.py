"""Finds out whether a mismatch is the program's own noise, and prepares the reference for that.

Nothing here runs until a comparison has failed in a way that noise could explain. Each remedy is tried once for
a subject, and what it found is kept in the folder of the reference, for every later comparison.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from depinplace.diagnosis.subject import Subject
from depinplace.protocol import folder as run_folder
from depinplace.protocol.errors import CannotCheck
from depinplace.protocol.reference import LARGEST_NOISE, Comparison, Noise, Purpose, Replay, Values
from depinplace.sources.documents import Documents, display
from depinplace.targets.runs import Run, Runner

# What may differ in each run, and is written in C, where it cannot be recorded.
_UNRECORDED = re.compile(
    r"""
      (?<!random)(?<!torch)\.seed\(\s*\)  # of a torch.Generator. Those of the modules are replayed.
    | \.(now|utcnow|today|getpid|uuid1|process_time)\(\s*\)
    | \b(os\.getrandom|as_completed|imap_unordered|torch\.empty)\(
    | /dev/u?random
    """,
    re.VERBOSE,
)
_MOST_LINES = 3


@dataclass
class _Findings:
    pinned: bool = False
    searched_uninitialized: bool = False
    second_run: Run | None = None  # of the unedited program
    noise: dict[str, Noise] = field(default_factory=dict)


class Calibration:
    def __init__(self, runner: Runner, subject: Subject) -> None:
        assert subject.run is not None
        self._runner, self._subject, self._reference = runner, subject, subject.run
        self._folder = Path(subject.run.plan.folder)
        self._path = self._folder / "calibration"
        self._found: _Findings = run_folder.load(self._path) if self._path.exists() else _Findings()

    @property
    def noise(self) -> dict[str, Noise]:
        return self._found.noise

    def may_explain(self, values: Values) -> bool:
        """Tries the remedy for a mismatch. True if the comparison is worth another run."""
        found = self._found
        if values.drifted and not found.pinned:
            return self._pin()
        if values.mismatch_size is None:
            return False
        if values.mismatch_in_state and not found.searched_uninitialized:
            return self._search_uninitialized()
        if values.mismatch_size <= 2 * LARGEST_NOISE and not found.second_run:
            before = found.pinned, found.noise
            self.second_run()
            return (found.pinned, found.noise) != before
        return False

    def second_run(self) -> Run:
        """The unedited program against its own reference."""
        found = self._found
        if found.second_run is None:
            run = self._repeat(Purpose.MEASURE_NOISE)
            if not found.pinned and any(outcome.values.drifted for outcome in run.outcomes) and self._pin():
                run = self._repeat(Purpose.MEASURE_NOISE)
            found.second_run = run
            self._add_noise(run, only_unstable=False)
            self._note_noise()
        return found.second_run

    def _repeat(self, purpose: Purpose) -> Run:
        replay = Replay(str(self._folder), Comparison.FULL, purpose=purpose, refutes=True)
        return self._runner.run(
            self._subject.target, replace(self._reference.plan, record=False, replay=replay)
        )

    def _search_uninitialized(self) -> bool:
        """A replay memory from `torch.empty` may repeat itself in traced runs, and differ in a plain one."""
        found = self._found
        found.searched_uninitialized = True
        run = self._repeat(Purpose.FIND_UNINITIALIZED)
        is_exact = not any(outcome.values.noise or outcome.values.mismatch for outcome in run.outcomes)
        if is_exact and not run.failure:
            found.second_run = found.second_run or run
        before = found.noise
        self._add_noise(run, only_unstable=True)
        return not is_exact or found.noise != before

    def _add_noise(self, run: Run, only_unstable: bool) -> None:
        noise = {label: dict(gaps) for label, gaps in self._found.noise.items()}
        for outcome in run.outcomes:
            for source, gap in outcome.values.noise.items():
                if math.isinf(gap.largest) or not only_unstable:
                    gaps = noise.setdefault(outcome.process.label, {})
                    gaps[source] = gap.widened(gaps.get(source, gap))
        self._found.noise = noise
        run_folder.store(self._found, self._path)

    def _note_noise(self) -> None:
        largest = 0.0
        for gaps in self._found.noise.values():
            largest = max([largest, *(gap.largest for gap in gaps.values() if math.isfinite(gap.largest))])
        if largest:
            self._runner.notes[
                f"{self._subject.target.name}: two runs of the unedited program differ by up to {largest:.1g} of a "
                "value, so each value was compared within its own measured noise."
            ] = None

    def _pin(self) -> bool:
        """Records a pinned reference in the place of the first, whose room on disk it takes."""
        self._found.pinned, self._found.second_run = True, None
        for file in self._folder.glob("*.values"):
            file.unlink()
        plan = replace(self._reference.plan, record=True, replay=Replay(str(self._folder)))
        run = self._runner.run(self._subject.target, plan)
        for file in self._folder.glob("*.index"):
            file.unlink()
        run_folder.store(self._found, self._path)
        if len(run.faults) < len(self._reference.faults) or run.status != self._reference.status:
            return False  # with no reference left, every comparison fails
        for pattern in ("*.values", "*.index"):
            for file in Path(run.plan.folder).glob(pattern):
                file.replace(self._folder / file.name)
        return True


def unrecorded_lines(subject: Subject, documents: Documents) -> list[str]:
    """Lines that may be why two runs differ."""
    found = []
    for path in sorted(subject.files):
        try:
            units = documents[path].units
        except CannotCheck:
            continue
        for unit in units:
            cell = "" if unit.cell is None else f":cell {unit.cell}"
            for number, line in enumerate(documents.text(unit).split("\n"), 1):
                if _UNRECORDED.search(line.partition("#")[0]):
                    found.append(f"{display(path)}{cell}:{number}")
    return found[:_MOST_LINES]
