"""Imports torch once, and starts each run as a fork of this process.

It reads one plan's path per line, and answers with the run's process id and then its exit status. Without
fork it runs the one plan itself. It must never compute: a fork after torch has started threads is not safe.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from depinplace.protocol import folder as run_folder
from depinplace.protocol.errors import CannotCheck


def serve(forks: bool, libraries: list[str]) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    _preload(libraries)
    for line in sys.stdin:
        request = json.loads(line)
        child = os.fork() if forks else 0
        if child == 0:
            if not forks:
                print(os.getpid(), file=answers)
            answers.close()
            _become_run(request, forks)
        print(child, file=answers)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers)
    os._exit(0)


def _preload(libraries: list[str]) -> None:
    gc.disable()  # collecting while torch is imported takes a sixth of the time and frees nothing
    import torch  # noqa: F401

    with suppress(CannotCheck):  # each run will say so
        for name in ("observer", "programs.launch", "programs.entry"):
            importlib.import_module(f"depinplace.runtime.{name}")
        importlib.import_module("depinplace.runtime.autograd.kernels").writing_schemas()
    for statement in libraries:
        with suppress(Exception):  # the program will meet the error itself
            exec(statement, {})
    gc.freeze()
    gc.enable()


def _become_run(request: dict[str, Any], forks: bool) -> NoReturn:
    from depinplace.runtime.programs import launch

    if forks:
        os.setsid()
    log = os.open(request["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdin = open(os.devnull)  # noqa: SIM115
    os.chdir(request["cwd"])
    os.environ.update(request["environment"])
    if "tempfile" in sys.modules:
        sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]
    launch.run(run_folder.load(Path(os.environ[run_folder.PLAN_VARIABLE])))
