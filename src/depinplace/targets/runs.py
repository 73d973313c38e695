"""Runs a target by a plan, and gathers what its processes saw."""

from __future__ import annotations

import re
import shutil
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType

from depinplace.protocol import folder as run_folder
from depinplace.protocol.programs import Guess, ListModules
from depinplace.protocol.run import Outcome, Plan
from depinplace.sources import writing
from depinplace.targets import rescue, scratch
from depinplace.targets.missing_gpu import MissingGpus
from depinplace.targets.processes import Running
from depinplace.targets.result import Run
from depinplace.targets.servers import Servers
from depinplace.targets.starting import Starter
from depinplace.targets.target import Target

__all__ = ["Run", "Runner"]

_POLL_SECONDS = 0.25
_OUTPUT_BYTES = 6000
_OWN_FRAMES = re.compile(
    r'  File "(?:[^"\n]*depinplace[/\\]runtime[/\\]|<frozen runpy>)[^\n]*\n(?:    [^\n]*\n)*'
)


class Runner:
    """Owns the temporary folder and the runs of one `check` or `fix`.

    Ctrl-C ends a run that looks for faults with what it has seen. No run starts after that: one that would look
    for faults counts as interrupted, and one that would verify raises KeyboardInterrupt.
    """

    def __init__(
        self,
        servers: Servers,
        echo: Callable[[str], None] | None = None,
        progress: Callable[[str], None] | None = None,
    ) -> None:
        self._starter = Starter(servers)
        self._echo = echo  # gets the program's output as it comes
        self._progress = progress
        self.notes: dict[str, None] = {}  # each once, in order
        self.note(*writing.recover(), *scratch.clear_abandoned())
        self._missing_gpus = MissingGpus(self.note)
        self._scratch = scratch.Scratch()
        self.began = self._scratch.path.stat().st_mtime_ns
        self._started = 0
        self._interrupted_run: tuple[Target, Run] | None = None
        self._endings_after_cuts: dict[str, tuple[int, str]] = {}
        self._removals: list[threading.Thread] = []
        self.count = 0

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        for removal in self._removals:
            removal.join()
        self._scratch.close()

    @property
    def interrupted(self) -> bool:
        return self._interrupted_run is not None

    def note(self, *sentences: str) -> None:
        """For the report."""
        self.notes.update(dict.fromkeys(sentences))

    def warm_up(self, target: Target) -> None:
        """Starts importing torch, which takes longer than anything that the tool does meanwhile."""
        if not self.interrupted:
            self._starter.warm_up(target)

    def run(self, target: Target, plan: Plan, edited: Mapping[str, bytes] | None = None) -> Run:
        if self._interrupted_run:
            if plan.replay:
                raise KeyboardInterrupt
            its_target, run = self._interrupted_run
            if its_target is target:
                return run
            return replace(run, outcomes=(), output="")
        if not isinstance(plan.program, Guess | ListModules):
            self.count += 1
        if target.python != sys.executable and not target.request.python:
            self.note(f"The program ran in {target.python}. --python names another.")
        run = self._missing_gpus.run(target, plan, lambda plan: self._started_run(target, plan, edited or {}))
        run = self._excuse_cut(run)
        for outcome in run.outcomes:
            self.note(*outcome.notes)
        if run.interrupted:
            self._interrupted_run = target, run
        return run

    def _started_run(self, target: Target, plan: Plan, edited: Mapping[str, bytes]) -> Run:
        run = self._attempt(target, plan, edited)
        while self._starter.has_learned_from(run, target):
            run = self._attempt(target, plan, edited)
        return run

    def _excuse_cut(self, run: Run) -> Run:
        """A replay is only excused the failure that its reference had, after as many backward passes."""
        if not run.may_have_failed_by_a_cut():
            return run
        ending = run.backwards, run.last_error.partition("Error")[0]
        if run.plan.replay and self._endings_after_cuts.get(run.plan.replay.folder) != ending:
            return run
        self._endings_after_cuts[run.plan.folder] = ending
        return replace(run, failed_after_cut=True)

    def _attempt(self, target: Target, plan: Plan, edited: Mapping[str, bytes]) -> Run:
        plan = self._prepare(target, plan, edited)
        folder = Path(plan.folder)
        status, interrupted = None, False
        running = self._starter.start(target, plan)
        try:
            status = self._wait(running, target, plan)
        except KeyboardInterrupt:
            if plan.replay:
                raise
            interrupted = True
        finally:
            running.end()
            self.note(*rescue.keep_backups(folder))
        self._remove_files_of(folder)
        not_started = ""
        with suppress(FileNotFoundError):
            not_started = (folder / run_folder.NOT_STARTED).read_text(errors="replace")
        output = _tail(folder / run_folder.LOG)
        return Run(
            plan, status, _outcomes(folder), output, target.timeout, target.python, interrupted, not_started
        )

    def _prepare(self, target: Target, plan: Plan, edited: Mapping[str, bytes]) -> Plan:
        self._started += 1
        folder = self._scratch.path / str(self._started)
        (folder / "tmp").mkdir(parents=True)
        (folder / run_folder.LOG).touch()
        plan = self._starter.complete(target, replace(plan, folder=str(folder)))
        run_folder.store(plan, folder / "plan")
        for path, data in edited.items():
            shadow = Path(run_folder.shadow_of(str(folder), path))
            shadow.parent.mkdir(parents=True, exist_ok=True)
            shadow.write_bytes(data)
            shutil.copymode(path, shadow)
        return plan

    def _wait(self, running: Running, target: Target, plan: Plan) -> int | None:
        deadline = time.monotonic() + target.timeout
        shown = 0
        with open(Path(plan.folder, run_folder.LOG), errors="replace") as log:
            while time.monotonic() < deadline:
                status = running.status(_POLL_SECONDS)
                if self._echo:
                    self._echo(log.read())
                if status is not None:
                    return status
                if self._progress and not plan.replay:
                    shown = _show_progress(self._progress, target, Path(plan.folder), shown)
        return None

    def _remove_files_of(self, folder: Path) -> None:
        """What a run wrote can be large, and the next run need not wait for it to go."""

        def remove() -> None:
            for name in ("files", "tmp", "layers"):
                scratch.remove(folder / name)

        self._removals.append(threading.Thread(target=remove))
        self._removals[-1].start()


def _outcomes(folder: Path) -> tuple[Outcome, ...]:
    return tuple(map(run_folder.load, sorted(folder.glob("*.outcome"))))


def _show_progress(say: Callable[[str], None], target: Target, folder: Path, shown: int) -> int:
    """Returns the number of backward passes that has been shown."""
    outcomes = _outcomes(folder)
    backwards = max((outcome.extent.backwards for outcome in outcomes), default=0)
    if backwards > max(shown, 1) and not any(outcome.trace.faults for outcome in outcomes):
        say(f"Tracing {target.name}: no fault in {backwards} backward passes. Ctrl-C reports what was seen.")
    return backwards


def _tail(log: Path) -> str:
    skipped = max(log.stat().st_size - _OUTPUT_BYTES, 0)
    with open(log, "rb") as file:
        file.seek(skipped)
        text = file.read().decode(errors="replace")
    if skipped:
        text = text.partition("\n")[2]
    return _OWN_FRAMES.sub("", text)
