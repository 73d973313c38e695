"""Starts the processes of a run, and leaves none behind."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import depinplace_codemods
from depinplace.protocol.errors import CannotCheck
from depinplace.protocol.folder import PLAN_VARIABLE

_PACKAGE = Path(__file__).resolve().parent.parent
_BOOT = str(_PACKAGE / "runtime" / "boot")
# Equal hashes and cuBLAS workspaces make runs repeat. The rest keeps them off the screen and the network.
_DEFAULTS = {
    "PYTHONHASHSEED": "0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "MPLBACKEND": "agg",
    "WANDB_MODE": "disabled",
}


def base_environment() -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if k not in (PLAN_VARIABLE, "PYTEST_CURRENT_TEST")}
    return {**_DEFAULTS, **inherited, "PYTHONUNBUFFERED": "1"}


def run_environment(folder: Path, device: str | None) -> dict[str, str]:
    """What makes every Python process of a run join it."""
    codemods = Path(depinplace_codemods.__file__).parent
    return {
        PLAN_VARIABLE: str(folder / "plan"),
        "DEPINPLACE_PACKAGES": os.pathsep.join([str(codemods), str(_PACKAGE)]),
        "PYTHONPATH": os.pathsep.join(filter(None, [_BOOT, os.environ.get("PYTHONPATH")])),
        **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(folder / "tmp")),
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
    }


def _shims(folder: Path) -> str:
    """A shell script that sets PYTHONPATH would lose ours. These put it back on the way to Python."""
    shims = folder / "bin"
    shims.mkdir()
    for name in ("python", "python3", "torchrun", "pytest", "accelerate"):
        (shims / name).write_text(
            "#!/bin/sh\n"
            f'PYTHONPATH={shlex.quote(_BOOT)}"${{PYTHONPATH:+:$PYTHONPATH}}"; export PYTHONPATH\n'
            f'rest=; IFS=:; for entry in $PATH; do [ "$entry" = {shlex.quote(str(shims))} ] || '
            'rest="$rest${rest:+:}$entry"; done\n'
            f'PATH=$rest exec {name} "$@"\n'
        )
        (shims / name).chmod(0o755)
    return str(shims)


class Process:
    """The first process of a run."""

    def __init__(self, pid: int, wait: Callable[[], int], folder: Path) -> None:
        self.pid, self.wait, self._folder = pid, wait, folder

    def kill_all(self) -> None:
        import psutil

        doomed = []
        # A process that is younger than its file has only inherited the id.
        joined = {int(file.stem): file.stat().st_mtime + 2 for file in self._folder.glob("*.pid")}
        for pid, since in joined.items():
            with suppress(psutil.Error):
                if (process := psutil.Process(pid)).create_time() <= since:
                    doomed += [process, *process.children(recursive=True)]
        with suppress(psutil.Error):
            if sys.platform == "win32":
                doomed += [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        for process in doomed:
            with suppress(psutil.Error):
                process.kill()


def start_command(argv: Sequence[str], cwd: str, folder: Path, environment: Mapping[str, str]) -> Process:
    variables = {**base_environment(), **environment}
    if os.name == "posix":
        variables["PATH"] = os.pathsep.join([_shims(folder), variables.get("PATH", os.defpath)])
    with open(folder / "log", "ab") as log:
        try:
            process = subprocess.Popen(
                argv,
                cwd=cwd,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            raise CannotCheck(f"Cannot start {argv[0]}: {error.strerror}.") from None
    return Process(process.pid, process.wait, folder)
