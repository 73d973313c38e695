"""The processes that start runs on Linux. One has imported torch, and the other starts commands."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from depinplace.protocol import folder as run_folder
from depinplace.protocol.errors import CannotCheck
from depinplace.targets import environment
from depinplace.targets.processes import Running

_SECONDS_TO_CANCEL = 2


class Server:
    def __init__(self, python: str, imports: Sequence[str], variables: Mapping[str, str]) -> None:
        self.python, self.imports, self.variables = python, imports, variables
        self._is_busy = False
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 - closed with the process
        try:
            self._process = subprocess.Popen(
                [python, environment.BOOT_SCRIPT, "serve", *imports],
                env={**environment.for_server(), **variables},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                text=True,
                start_new_session=True,
            )
        except OSError as error:
            self._errors.close()
            raise CannotCheck(f"Cannot start {python}: {error.strerror}.") from None

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def start(self, request: Mapping[str, Any]) -> Running:
        file = Path(request["folder"], "request")
        run_folder.store(request, file)
        self._is_busy = True
        self._send(json.dumps(str(file)))
        return Running(self._status, self._cancel)

    def _send(self, line: str) -> None:
        with suppress(BrokenPipeError):
            print(line, file=self._process.stdin, flush=True)

    def _cancel(self) -> None:
        if self._is_busy:
            self._send("")

    def _status(self) -> int:
        assert self._process.stdout
        for line in self._process.stdout:
            with suppress(ValueError):  # an environment may print as its Python starts
                status = int(line)
                self._is_busy = False
                return status
        self._errors.seek(0)
        raise CannotCheck(
            self._errors.read()[-2000:].strip() or f"{self.python} ended before it ran anything."
        )

    def close(self) -> None:
        assert self._process.stdin and self._process.stdout
        with suppress(OSError):
            self._process.stdin.close()
        if self._is_busy:  # it has the run's processes to end
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_CANCEL)
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        self._errors.close()


class Servers:
    """Replaces the server with torch when a target wants another Python, or other libraries preloaded.

    With `always`, those statements are preloaded instead, so that many jobs can share one import of torch.
    """

    def __init__(self, always: Sequence[str] | None = None) -> None:
        self._always = always
        self._with_torch: Server | None = None
        self._for_commands: Server | None = None

    def with_torch(self, python: str, preload: Sequence[str], variables: Mapping[str, str]) -> Server:
        """`variables` are set while torch is imported."""
        if self._always is not None:
            preload = self._always
        imports = ("import torch", *preload)
        if self._with_torch and not _serves(self._with_torch, python, imports, variables):
            self._with_torch.close()
            self._with_torch = None
        if self._with_torch is None:
            self._with_torch = Server(python, imports, variables)
        return self._with_torch

    def for_commands(self) -> Server:
        if self._for_commands is None:
            self._for_commands = Server(sys.executable, (), {})
        return self._for_commands

    def close(self) -> None:
        for server in filter(None, (self._with_torch, self._for_commands)):
            server.close()
        self._with_torch = self._for_commands = None


def _serves(server: Server, python: str, imports: Sequence[str], variables: Mapping[str, str]) -> bool:
    if not server.is_alive or server.python != python or server.variables != variables:
        return False
    if len(imports) == 1:  # a run that edits a library asks for nothing but torch
        return len(server.imports) == 1
    return set(server.imports).issuperset(imports)
