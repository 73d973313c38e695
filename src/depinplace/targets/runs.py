"""Runs a target by a plan, and gathers what its processes saw."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from types import TracebackType

from depinplace.protocol import folder as run_folder
from depinplace.protocol.programs import Command, Guess, ListModules
from depinplace.protocol.run import Outcome, Plan
from depinplace.targets import processes
from depinplace.targets.processes import Process
from depinplace.targets.servers import Servers
from depinplace.targets.strays import Strays
from depinplace.targets.target import Target
from depinplace_codemods.facts.faults import Fault

_OUTPUT_BYTES = 6000
_OWN_FRAMES = re.compile(r'  File "[^"\n]*depinplace[/\\]runtime[/\\][^\n]*\n(?:    [^\n]*\n)*')


@dataclass(frozen=True)
class Run:
    plan: Plan
    status: int | None  # None after a time-out
    outcomes: tuple[Outcome, ...]
    output: str
    timeout: float

    @property
    def faults(self) -> list[Fault]:
        return [fault for outcome in self.outcomes for fault in outcome.trace.faults]

    @property
    def backwards(self) -> int:
        return sum(outcome.extent.backwards for outcome in self.outcomes)

    @property
    def tests_failed(self) -> bool:
        return self.status == 1 and any(outcome.process.ran_tests for outcome in self.outcomes)

    @property
    def failure(self) -> str:
        """Why the program did not run to its end, if it did not."""
        if error := next((outcome.process.error for outcome in self.outcomes if outcome.process.error), ""):
            return error
        if self.status is None:
            return (
                f"The program was still running after {self.timeout:g} s. Raise --timeout, or lower --steps."
            )
        if missing := self.status and re.search(
            r"ModuleNotFoundError: No module named (.*)\s*$", self.output
        ):
            return f"The program imports {missing[1]}, which is not installed where it runs."
        if self.status < 0:
            return f"The program was killed by signal {-self.status}."
        if self.status:
            return f"The program failed by itself, with exit status {self.status}."
        if any(
            outcome.process.label and not outcome.process.finished
            for outcome in self.outcomes
            if outcome.extent.backwards
        ):
            return "One of the program's processes died."
        return ""


class Runner:
    """Owns the temporary folder and the runs of one `check` or `fix`."""

    def __init__(self, servers: Servers, echo: Callable[[str], None] | None = None) -> None:
        self._echo = echo  # gets the program's output as it comes
        self._folder = Path(tempfile.mkdtemp(prefix="depinplace-")).resolve()
        self.began = self._folder.stat().st_mtime_ns
        self._servers = servers
        self._started = 0
        self._kept: list[str] = []
        self.count = 0
        self.notes: dict[str, None] = {}

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def warm_up(self, target: Target) -> None:
        """Starts importing torch, which takes longer than anything that the tool does meanwhile."""
        if not isinstance(target.plan.program, Command):
            self._servers.warm_up(target.preload)

    def run(self, target: Target, plan: Plan, edited: Mapping[str, bytes] | None = None) -> Run:
        self._started += 1
        self.count += not isinstance(plan.program, Guess | ListModules)
        folder = self._folder / str(self._started)
        (folder / "tmp").mkdir(parents=True)
        (folder / "log").touch()
        plan = replace(plan, folder=str(folder), owner=os.getpid())
        run_folder.store(plan, folder / "plan")
        for path, data in (edited or {}).items():
            shadow = Path(run_folder.shadow_of(str(folder), path))
            shadow.parent.mkdir(parents=True, exist_ok=True)
            shadow.write_bytes(data)
            shutil.copymode(path, shadow)
        strays = None if isinstance(plan.program, Guess | ListModules) else Strays(plan.roots)
        process = self._start(target, plan, folder)
        try:
            status = self._wait(process, folder, target.timeout)
        finally:
            process.kill_all()
            outcomes = tuple(run_folder.load(file) for file in sorted(folder.glob("*.outcome")))
            if strays and (
                _is_foreign(target) or any(outcome.process.started_programs for outcome in outcomes)
            ):
                self.notes.update(dict.fromkeys(strays.sweep(self._kept)))
        for outcome in outcomes:
            self.notes.update(dict.fromkeys(outcome.notes))
        if status is None:
            self._servers.close()
        for scratch in ("files", "tmp"):
            shutil.rmtree(folder / scratch, ignore_errors=True)
        return Run(plan, status, outcomes, _tail(folder / "log"), target.timeout)

    def _start(self, target: Target, plan: Plan, folder: Path) -> Process:
        environment = processes.run_environment(folder, plan.device)
        if isinstance(plan.program, Command):
            return processes.start_command(plan.program.argv, target.folder, folder, environment)
        return self._servers.start(
            () if plan.libraries else target.preload, target.folder, folder, environment
        )

    def _wait(self, process: Process, folder: Path, timeout: float) -> int | None:
        status = _in_background(process.wait)
        deadline = time.monotonic() + timeout
        with open(folder / "log", errors="replace") as log:
            while time.monotonic() < deadline:
                try:
                    return status.result(timeout=0.2)
                except TimeoutError:
                    continue
                finally:
                    if self._echo:
                        self._echo(log.read())
        return None


def _in_background(call: Callable[[], int]) -> Future[int]:
    future: Future[int] = Future()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def _is_foreign(target: Target) -> bool:
    """Whether the command is something other than Python or one of its console scripts."""
    program = target.plan.program
    if not isinstance(program, Command) or Path(program.argv[0]).name.startswith("python"):
        return False
    with open(shutil.which(program.argv[0]) or os.path.join(target.folder, program.argv[0]), "rb") as file:
        return not re.match(rb"#!.*python", file.readline(4096))


def _tail(log: Path) -> str:
    with open(log, "rb") as file:
        file.seek(max(log.stat().st_size - _OUTPUT_BYTES, 0))
        text = file.read().decode(errors="replace")
    return _OWN_FRAMES.sub("", text.partition("\n")[2] if log.stat().st_size > _OUTPUT_BYTES else text)
