"""Chooses how a run starts: in which sandbox, and whether as a fork of a process that has imported torch.

It tries the best and quickest way first. Where that does not suit the machine or the program, the run ends at
once and says why, and the next attempt does without it.
"""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from pathlib import Path

from depinplace.protocol import folder as run_folder
from depinplace.protocol.programs import Command, Script
from depinplace.protocol.run import Plan
from depinplace.protocol.sandbox import Sandbox
from depinplace.targets import environment, preloading, processes, sandboxes
from depinplace.targets.processes import Running
from depinplace.targets.result import Run
from depinplace.targets.servers import Servers
from depinplace.targets.target import Target

_File = tuple[str, str | None]  # a working directory, and the path that was given there


class Starter:
    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._sandboxes = sandboxes.candidates()
        self._early_variables: dict[_File, dict[str, str]] = {}
        self._never_preloaded: set[_File] = set()

    def warm_up(self, target: Target) -> None:
        if self._forks(target, target.plan):
            self._servers.with_torch(target.python, target.preload, {})

    def complete(self, target: Target, plan: Plan) -> Plan:
        """Adds what the run has to know of the way it is started."""
        sandbox = self._sandboxes[0]
        if target.request.sandbox is False:
            sandbox = Sandbox.NONE
        plan = replace(plan, sandbox=sandbox, owner=None, preloaded=())
        if not _has_server(sandbox):
            plan = replace(plan, owner=os.getpid())
        if self._forks(target, plan) and _file_of(target) not in self._early_variables:
            plan = replace(plan, preloaded=preloading.LIBRARIES)
        return plan

    def start(self, target: Target, plan: Plan) -> Running:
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
        if not self._forks(target, plan):
            return self._servers.for_commands().start(request)
        preload = target.preload
        if plan.libraries:  # a library that has been imported would not show its edits
            preload = ()
        early_variables = self._early_variables.get(_file_of(target), {})
        server = self._servers.with_torch(target.python, preload, early_variables)
        return server.start(request | {"argv": ()})

    def has_learned_from(self, run: Run, target: Target) -> bool:
        """Whether the run ended at its start, to be started in another way."""
        if run.interrupted:
            return False
        if Path(run.plan.folder, run_folder.NO_SANDBOX).exists():
            self._sandboxes.remove(run.plan.sandbox)
            return True
        for outcome in run.outcomes:
            if outcome.process.early_variables:
                self._early_variables[_file_of(target)] = outcome.process.early_variables
                return True
        if _failed_before_importing_torch(run):  # some simulators refuse to be imported after it
            self._never_preloaded.add(_file_of(target))
            return True
        return False

    def _forks(self, target: Target, plan: Plan) -> bool:
        if isinstance(plan.program, Command) or _file_of(target) in self._never_preloaded:
            return False
        return _may_fork()


def _failed_before_importing_torch(run: Run) -> bool:
    if not run.status or not isinstance(run.plan.program, Script):
        return False
    return any(outcome.process.is_before_torch for outcome in run.outcomes)


def _file_of(target: Target) -> _File:
    return target.folder, target.request.path


def _may_fork() -> bool:
    """macOS has fork, but not after its system libraries have been used."""
    return sys.platform == "linux" and not os.environ.get("DEPINPLACE_NO_FORK")


def _has_server(sandbox: Sandbox) -> bool:
    return _may_fork() or sandbox in (Sandbox.OVERLAY, Sandbox.LANDLOCK)
