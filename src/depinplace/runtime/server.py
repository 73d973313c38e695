"""Starts each run on Linux as a fork of this process, in its sandbox, and ends all that the run leaves.

It reads one request per line, and answers with the run's exit status. An empty line ends the present run, and
so does the end of the input, which comes when the tool dies. For scripts, entries and notebooks it has imported
torch beforehand. It must never compute: a fork after torch has started threads is not safe.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from depinplace.protocol import folder as run_folder
from depinplace.protocol.errors import CannotCheck
from depinplace.protocol.sandbox import Sandbox
from depinplace.runtime.sandbox import children, levels

_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def serve(imports: Sequence[str]) -> NoReturn:
    """`imports` are statements, and the first one imports torch. Commands need none."""
    inherited = dict(os.environ)
    if imports:
        _preload_or_start_again(imports, inherited)
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    children.adopt_orphans()
    # Without a buffer, so that a line which ends a run is still on the descriptor.
    requests = open(0, "rb", buffering=0, closefd=False)  # noqa: SIM115
    for line in requests:
        if not line.strip():  # the run had ended by itself
            continue
        child = os.fork()
        if child == 0:
            answers.close()
            _become_run(run_folder.load(Path(json.loads(line))), inherited)
        status = children.wait(child, cancel=0)
        children.kill_all(group=child)
        print(status, file=answers)
    os._exit(0)


def _preload_or_start_again(imports: Sequence[str], environment: dict[str, str]) -> None:
    """CUDA does not survive a fork, and would hold memory. If a library has touched it, do without them."""
    answers = os.dup(1)
    os.dup2(2, 1)  # libraries print as they are imported
    _preload(imports)
    sys.stdout.flush()
    os.dup2(answers, 1)
    os.close(answers)
    if _has_touched_gpu():
        fewer = imports[:1] if len(imports) > 1 else []  # torch alone, and then not even that
        os.execve(sys.executable, [sys.executable, sys.argv[0], "serve", *fewer], environment)


def _preload(imports: Sequence[str]) -> None:
    gc.disable()  # collecting while torch is imported takes a sixth of the time and frees nothing
    is_ours = _NVML_CHECK not in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")  # `cuda.is_available()` then leaves CUDA alone
    with suppress(Exception):  # each run will meet the error itself, and report it
        exec(imports[0], {})
        for name in ("observer", "programs.launch", "programs.entry"):
            importlib.import_module(f"depinplace.runtime.{name}")
        importlib.import_module("depinplace.runtime.autograd.kernels").writing_schemas()
    for statement in imports[1:]:
        with suppress(Exception):
            exec(statement, {})
    if is_ours:
        os.environ.pop(_NVML_CHECK, None)
    gc.freeze()
    gc.enable()


def _has_touched_gpu() -> bool:
    with suppress(ImportError, CannotCheck):
        from depinplace.runtime.autograd import forking

        return forking.is_poisoned()
    return False


def _become_run(request: dict[str, Any], inherited: dict[str, str]) -> NoReturn:
    os.setsid()
    folder = Path(request["folder"])
    _redirect_streams(folder / run_folder.LOG)
    for name in inherited:  # what the libraries have set as they were imported stays
        os.environ.pop(name, None)
    os.environ.update(request["environment"])
    os.chdir(request["cwd"])
    try:
        levels.enter(Sandbox(request["sandbox"]), str(folder), request["roots"])
    except OSError as error:
        _give_up(folder / run_folder.NO_SANDBOX, str(error))
    children.die_with_parent()
    if request["argv"]:
        _execute(request["argv"], request["environment"], folder)
    if "tempfile" in sys.modules:
        sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]
    from depinplace.runtime.programs import launch

    launch.main()


def _redirect_streams(log: Path) -> None:
    reader = os.open(os.devnull, os.O_RDONLY)
    writer = os.open(log, os.O_WRONLY | os.O_APPEND)
    for descriptor, stream in ((reader, 0), (writer, 1), (writer, 2)):
        os.dup2(descriptor, stream)
    os.close(reader)
    os.close(writer)
    sys.stdin = open(os.devnull)  # noqa: SIM115


def _execute(argv: Sequence[str], environment: dict[str, str], folder: Path) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], list(argv), environment)
    except OSError as error:
        _give_up(folder / run_folder.NOT_STARTED, f"Cannot start {argv[0]}: {error.strerror}.")


def _give_up(file: Path, reason: str) -> NoReturn:
    file.write_text(reason, encoding="utf-8", errors="replace")
    os._exit(1)
