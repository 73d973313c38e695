"""A target, and what its traced run showed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from depinplace.findings import TargetResult
from depinplace.protocol.programs import Entry, as_flags
from depinplace.protocol.run import Outcome
from depinplace.targets.runs import Run
from depinplace.targets.target import Target
from depinplace_codemods.facts.faults import Fault


@dataclass
class Subject:
    """A target and what its traced run showed."""

    target: Target
    run: Run | None = None
    error: str = ""
    output: str = ""
    faults: tuple[Fault, ...] = ()
    is_expanded: bool = False  # one of all the modules in a file

    @property
    def outcomes(self) -> tuple[Outcome, ...]:
        return self.run.outcomes if self.run else ()

    @cached_property
    def files(self) -> set[str]:
        """The user's files that it loads. pytest loads test files by itself, so they show by their lines."""
        outcomes = self.outcomes
        seen = {
            unit.path
            for outcome in outcomes
            for unit, _ in (*outcome.extent.in_place_lines, *outcome.trace.wrote)
        }
        saving = {frame.site.unit.path for fault in self.faults for frame in (*fault.written, *fault.saved)}
        return seen.union(saving, *(outcome.process.files for outcome in outcomes))

    @property
    def result(self) -> TargetResult:
        program = self.target.plan.program
        outcomes = self.outcomes
        return TargetResult(
            name=self.target.name,
            status="unchecked" if self.error else "faulty" if self.faults else "clean",
            error=self.error,
            output=self.output,
            flags=as_flags(program.init, program.inputs) if isinstance(program, Entry) else "",
            device=next((outcome.process.device for outcome in outcomes if outcome.process.device), ""),
            backwards=max((outcome.extent.backwards for outcome in outcomes), default=0),
            steps=max((outcome.extent.steps for outcome in outcomes), default=0),
            stopped=any(outcome.extent.stops for outcome in outcomes),
            sandbox=self.run.plan.sandbox.value if self.run else "",
        )
