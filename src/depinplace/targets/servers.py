"""Processes that have imported torch, ready to become runs."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from depinplace.protocol.errors import CannotCheck
from depinplace.targets.processes import Process, base_environment

_START = "import sys; del sys.path[0]; from depinplace.runtime.server import serve; serve({}, sys.argv[1:])"


def _can_fork() -> bool:
    """macOS has fork, but not after its system libraries have been used."""
    return sys.platform == "linux" and not os.environ.get("DEPINPLACE_NO_FORK")


class _Server:
    def __init__(self, preload: Sequence[str]) -> None:
        self.preload, self.forks = preload, _can_fork()
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 - closed with the process
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START.format(self.forks), *preload],
            env=base_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            start_new_session=True,
        )

    def start(self, cwd: str, folder: Path, environment: Mapping[str, str]) -> Process:
        request = {"cwd": cwd, "log": str(folder / "log"), "environment": environment}
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return Process(self._answer(), self._answer if self.forks else self._process.wait, folder)

    def _answer(self) -> int:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return int(line)
        self._errors.seek(0)
        raise CannotCheck(f"Python could not import torch:\n{self._errors.read()[-2000:]}")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in filter(None, (self._process.stdin, self._process.stdout, self._errors)):
            with suppress(OSError):
                stream.close()


class Servers:
    """Keeps one server, and replaces it when a target wants other libraries preloaded.

    With `always`, those statements are preloaded instead, so that many jobs can share one import of torch.
    """

    def __init__(self, always: Sequence[str] | None = None) -> None:
        self._always = always
        self._server: _Server | None = None
        self._spent: _Server | None = None

    def warm_up(self, preload: Sequence[str]) -> _Server:
        preload = preload if self._always is None else self._always
        # More than was asked for does no harm, except to a run that edits a library and so asks for nothing.
        has = set(self._server.preload) if self._server else set()
        if self._server is None or not has.issuperset(preload) or (has and not preload):
            self.close()
            self._server = _Server(preload)
        return self._server

    def start(
        self, preload: Sequence[str], cwd: str, folder: Path, environment: Mapping[str, str]
    ) -> Process:
        server = self.warm_up(preload)
        if not server.forks:  # it becomes the run itself
            self._server, self._spent = None, server
        return server.start(cwd, folder, environment)

    def close(self) -> None:
        for server in filter(None, (self._server, self._spent)):
            server.close()
        self._server = self._spent = None
