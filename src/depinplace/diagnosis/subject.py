"""A target, and what its traced run showed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from depinplace.findings import TargetResult
from depinplace.protocol.programs import Entry, as_flags
from depinplace.protocol.run import Outcome
from depinplace.targets.runs import Run
from depinplace.targets.target import Target
from depinplace_codemods.facts.faults import Fault


@dataclass
class Subject:
    target: Target
    run: Run | None = None
    error: str = ""
    output: str = ""
    faults: tuple[Fault, ...] = ()
    is_expanded: bool = False  # one of all the modules in a file
    unchecked: str = ""  # what a cut has left out. Unlike an error, it does not stand in the way of repairs.

    @property
    def outcomes(self) -> tuple[Outcome, ...]:
        if self.run is None:
            return ()
        return self.run.outcomes

    @cached_property
    def files(self) -> set[str]:
        """The user's files that it loads. pytest loads test files by itself, so they show by their lines."""
        files = set()
        for outcome in self.outcomes:
            files |= outcome.process.files
            files.update(unit.path for unit, _ in (*outcome.extent.in_place_lines, *outcome.trace.wrote))
        for fault in self.faults:
            files.update(frame.site.unit.path for frame in (*fault.written, *fault.saved))
        return files

    @property
    def result(self) -> TargetResult:
        result = TargetResult(self.target.name, self._status(), self.error or self.unchecked, self.output)
        program = self.target.plan.program
        if isinstance(program, Entry):
            result = replace(result, flags=as_flags(program.init, program.inputs))
        if self.run:
            result = replace(result, sandbox=self.run.plan.sandbox.value)
        for outcome in self.outcomes:
            result = replace(
                result,
                device=result.device or outcome.process.device,
                backwards=max(result.backwards, outcome.extent.backwards),
                steps=max(result.steps, outcome.extent.steps),
                stopped=result.stopped or bool(outcome.extent.stops),
            )
        return result

    def _status(self) -> str:
        if self.faults and not self.error:
            return "faulty"
        if self.error or self.unchecked:
            return "unchecked"
        return "clean"
