"""A run that has ended: what its processes saw, and why it failed, if it did."""

from __future__ import annotations

import re
from dataclasses import dataclass

from depinplace.protocol.programs import Command, Entry, Script, as_flags
from depinplace.protocol.run import Outcome, Plan
from depinplace.targets import sandboxes
from depinplace_codemods.facts.faults import Fault

_MISSING_MODULE = re.compile(r"ModuleNotFoundError: No module named (.*)\s*$")
_ERROR_LINE = re.compile(r"^(?:\[\w+\]: )?[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)


@dataclass(frozen=True)
class Run:
    plan: Plan
    status: int | None  # None after a time-out or an interruption
    outcomes: tuple[Outcome, ...]
    output: str
    timeout: float
    python: str
    interrupted: bool = False
    not_started: str = ""  # why the program, or a Python that it started, could not run
    failed_after_cut: bool = False  # which is then no failure of the program

    @property
    def faults(self) -> list[Fault]:
        faults = []
        for outcome in self.outcomes:
            faults += outcome.trace.faults
        return faults

    @property
    def backwards(self) -> int:
        return sum(outcome.extent.backwards for outcome in self.outcomes)

    @property
    def tests_failed(self) -> bool:
        return self.status == 1 and any(outcome.process.ran_tests for outcome in self.outcomes)

    @property
    def last_error(self) -> str:
        """The last line of the output that names an exception."""
        return ["", *_ERROR_LINE.findall(self.output)][-1][:300]

    @property
    def has_stopped_a_process(self) -> bool:
        """Of a test or a notebook's cell, only that one is stopped."""
        if not isinstance(self.plan.program, Command | Script):
            return False
        return any(outcome.extent.was_stopped and not outcome.process.ran_tests for outcome in self.outcomes)

    def may_have_failed_by_a_cut(self) -> bool:
        """A program may count on its loops running in full. An in-place error is never the cut's doing."""
        if self.status is None or self.status <= 0 or re.search("in-?place", self.last_error):
            return False
        return self.has_stopped_a_process or any(outcome.extent.was_cut for outcome in self.outcomes)

    @property
    def failure(self) -> str:
        """Why the program did not run to its end, if it did not."""
        for outcome in self.outcomes:
            if outcome.process.error:
                return outcome.process.error
        if self.not_started and not self.backwards:
            return self.not_started
        if self.interrupted:
            return self._interruption()
        if self.status is None:
            return (
                f"The program was still running after {self.timeout:g} s. Raise --timeout, or lower --steps."
            )
        if self.status < 0:
            return f"The program was killed by signal {-self.status}."
        if self.failed_after_cut:
            return ""
        if self.status:
            return self._exit_status()
        if any(map(_died_in_training, self.outcomes)):
            return "One of the program's processes died."
        if isinstance(self.plan.program, Command) and any(map(_script_raised, self.outcomes)):
            return f"A script of the command failed, although the command's exit status is 0. {self.last_error}".strip()
        return ""

    def _interruption(self) -> str:
        if self.faults or not self.backwards:
            return "Interrupted."
        return f"Interrupted, with no fault in the backward passes so far ({self.backwards})."

    def _exit_status(self) -> str:
        if missing := _MISSING_MODULE.search(self.output):
            where = "where it runs" if isinstance(self.plan.program, Command) else f"for {self.python}"
            return (
                f"The program imports {missing[1]}, which is not installed {where}. "
                "Activate the project's environment, or name it with --python."
            )
        if self.plan.missing_gpu:
            return (
                f"The program failed with exit status {self.status}, while the CPU stood in for a GPU. If that is "
                "the cause, check it on a GPU, or try --device cpu, with which it finds none. See docs/gpu.md."
            )
        if blame := sandboxes.blame(self.plan.sandbox, self.output):
            return f"The program failed with exit status {self.status}. {blame}"
        if any(outcome.extent.was_stopped for outcome in self.outcomes):
            return (
                f"The program failed with exit status {self.status}, after depinplace had stopped a training "
                "loop. If that is the cause, --steps all runs it to its end."
            )
        program = self.plan.program
        if isinstance(program, Entry) and (flags := as_flags(program.init, program.inputs)):
            return f"The model failed with {flags}. If these do not suit it, change --init or --input."
        return f"The program failed by itself, with exit status {self.status}."


def _script_raised(outcome: Outcome) -> bool:
    """In `python train.py | tee log`, the shell gives the status of `tee`. pytest keeps a test's exception too."""
    process, extent = outcome.process, outcome.extent
    is_script = bool(process.files) and not process.is_child and not process.ran_tests
    return process.raised and is_script and not extent.was_stopped


def _died_in_training(outcome: Outcome) -> bool:
    return bool(outcome.extent.backwards and outcome.process.label) and not outcome.process.finished
