"""Runs a target by a plan, and gathers what its processes saw."""

from __future__ import annotations

import os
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
from depinplace.protocol.programs import Command, Guess, ListModules
from depinplace.protocol.run import Outcome, Plan
from depinplace.protocol.sandbox import Sandbox
from depinplace.sources import writing
from depinplace.targets import environment, preloading, processes, rescue, sandboxes, scratch
from depinplace.targets.processes import Running
from depinplace.targets.result import Run
from depinplace.targets.servers import Servers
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
        self._servers = servers
        self._echo = echo  # gets the program's output as it comes
        self._progress = progress
        self._sandboxes = sandboxes.candidates()
        self.notes = dict.fromkeys([*writing.recover(), *scratch.clear_abandoned()])
        self._scratch = scratch.Scratch()
        self.began = self._scratch.path.stat().st_mtime_ns
        self._started = 0
        self._early_variables: dict[tuple[str, str | None], dict[str, str]] = {}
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

    def warm_up(self, target: Target) -> None:
        """Starts importing torch, which takes longer than anything that the tool does meanwhile."""
        if _forks(target.plan) and not self.interrupted:
            self._servers.with_torch(target.python, target.preload, {})

    def run(self, target: Target, plan: Plan, edited: Mapping[str, bytes] | None = None) -> Run:
        if self._interrupted_run:
            if plan.replay:
                raise KeyboardInterrupt
            its_target, run = self._interrupted_run
            return run if its_target is target else replace(run, outcomes=(), output="")
        self.count += not isinstance(plan.program, Guess | ListModules)
        run = self._attempt(target, plan, edited or {})
        while self._has_learned_from(run, target):
            run = self._attempt(target, plan, edited or {})
        run = self._excuse_cut(run)
        for outcome in run.outcomes:
            self.notes.update(dict.fromkeys(outcome.notes))
        if run.interrupted:
            self._interrupted_run = target, run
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

    def _has_learned_from(self, run: Run, target: Target) -> bool:
        """Whether the run ended at its start, to be started in another way."""
        if run.interrupted:
            return False
        if Path(run.plan.folder, run_folder.NO_SANDBOX).exists():
            self._sandboxes.remove(run.plan.sandbox)
            return True
        for outcome in run.outcomes:
            if outcome.process.early_variables:
                self._early_variables[_identity(target)] = outcome.process.early_variables
                return True
        return False

    def _attempt(self, target: Target, plan: Plan, edited: Mapping[str, bytes]) -> Run:
        plan = self._prepare(target, plan, edited)
        folder = Path(plan.folder)
        status, interrupted = None, False
        running = self._start(target, plan)
        try:
            status = self._wait(running, target, plan)
        except KeyboardInterrupt:
            if plan.replay:
                raise
            interrupted = True
        finally:
            running.end()
            self.notes.update(dict.fromkeys(rescue.keep_backups(folder)))
        self._remove_files_of(folder)
        not_started = ""
        with suppress(FileNotFoundError):
            not_started = (folder / run_folder.NOT_STARTED).read_text(errors="replace")
        output = _tail(folder / run_folder.LOG)
        return Run(plan, status, _outcomes(folder), output, target.timeout, target.python, interrupted, not_started)

    def _prepare(self, target: Target, plan: Plan, edited: Mapping[str, bytes]) -> Plan:
        self._started += 1
        folder = self._scratch.path / str(self._started)
        (folder / "tmp").mkdir(parents=True)
        (folder / run_folder.LOG).touch()
        sandbox = Sandbox.NONE if target.request.sandbox is False else self._sandboxes[0]
        plan = replace(plan, folder=str(folder), sandbox=sandbox, owner=None, preloaded=())
        if not _has_server(sandbox):
            plan = replace(plan, owner=os.getpid())
        if _forks(plan) and _identity(target) not in self._early_variables:
            plan = replace(plan, preloaded=preloading.LIBRARIES)
        run_folder.store(plan, folder / "plan")
        for path, data in edited.items():
            shadow = Path(run_folder.shadow_of(str(folder), path))
            shadow.parent.mkdir(parents=True, exist_ok=True)
            shadow.write_bytes(data)
            shutil.copymode(path, shadow)
        return plan

    def _start(self, target: Target, plan: Plan) -> Running:
        variables = environment.for_run(plan, target.programs)
        argv: tuple[str, ...] = (target.python, environment.BOOT_SCRIPT, "launch")
        if isinstance(plan.program, Command):
            argv = plan.program.argv
        if not _has_server(plan.sandbox):
            return processes.start(argv, target.folder, Path(plan.folder), variables)
        request = {
            "folder": plan.folder,
            "cwd": target.folder,
            "roots": plan.roots,
            "sandbox": plan.sandbox.value,
            "environment": variables,
            "argv": argv,
        }
        if not _forks(plan):
            return self._servers.for_commands().start(request)
        preload = () if plan.libraries else target.preload
        early_variables = self._early_variables.get(_identity(target), {})
        return self._servers.with_torch(target.python, preload, early_variables).start(request | {"argv": ()})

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


def _identity(target: Target) -> tuple[str, str | None]:
    """The same for all the entries of a file, and for a script."""
    return target.folder, target.request.path


def _may_fork() -> bool:
    """macOS has fork, but not after its system libraries have been used."""
    return sys.platform == "linux" and not os.environ.get("DEPINPLACE_NO_FORK")


def _forks(plan: Plan) -> bool:
    """Whether the run is a fork of a process that has imported torch."""
    return _may_fork() and not isinstance(plan.program, Command)


def _has_server(sandbox: Sandbox) -> bool:
    return _may_fork() or sandbox in (Sandbox.OVERLAY, Sandbox.LANDLOCK)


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
