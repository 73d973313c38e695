"""Runs depinplace once, and turns its report into annotations, a job summary, SARIF and a patch."""

from __future__ import annotations

import dataclasses
import json
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import typing
from pathlib import Path
from typing import Any

from checkout import Checkout

# The project may have another version of depinplace. Only its command line and its JSON are relied on.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "src"))

from depinplace.report import github, repository, sarif, terminal, wording
from depinplace.report.public import Report

_UNSAFE_FLAGS = {"": [], "true": ["--unsafe-fixes"], "false": ["--no-unsafe-fixes"]}
# The program runs several times, and would write to these each time.
_RUNNER_FILES = ("GITHUB_ENV", "GITHUB_OUTPUT", "GITHUB_PATH", "GITHUB_STATE", "GITHUB_STEP_SUMMARY")
# As `python -m depinplace`, but the project's own `rich.py` or `typer.py` cannot be imported by mistake.
_MAIN = (
    "import runpy, sys; sys.path[:] = filter(None, sys.path); "
    "runpy.run_module('depinplace', run_name='__main__')"
)


class CannotRun(Exception):
    pass


def _arguments() -> list[str]:
    mode, unsafe = os.environ["INPUT_MODE"], os.environ["INPUT_UNSAFE_FIXES"].lower()
    if mode not in ("check", "fix"):
        raise CannotRun(f"The `mode` input must be check or fix, not {mode!r}.")
    if unsafe not in _UNSAFE_FLAGS:
        raise CannotRun(f"The `unsafe-fixes` input must be true, false or empty, not {unsafe!r}.")
    try:
        words = shlex.split(os.environ["INPUT_ARGS"])
    except ValueError as error:
        raise CannotRun(f"Cannot read the `args` input: {error}.") from None
    # The last of two equal options wins, and all that follows `--` is the user's command.
    split = words.index("--") if "--" in words else len(words)
    flags = _UNSAFE_FLAGS[unsafe] if mode == "fix" else []
    return [mode, *words[:split], *flags, "--format=json", *words[split:]]


def _environment() -> dict[str, str]:
    """As if this Python's environment were activated, so that a target such as `pytest -q` runs in it."""
    folders = [os.path.dirname(sys.executable), sysconfig.get_path("scripts"), os.environ["PATH"]]
    inherited = {name: value for name, value in os.environ.items() if name not in _RUNNER_FILES}
    return {**inherited, "PATH": os.pathsep.join(folders), "PYTHONIOENCODING": "utf-8"}


def _record(kind: Any, value: Any) -> Any:
    """Reads JSON back into the records of the report."""
    if isinstance(value, list):
        return tuple(_record(typing.get_args(kind)[0], item) for item in value)
    if isinstance(value, dict):
        record = next(option for option in (kind, *typing.get_args(kind)) if dataclasses.is_dataclass(option))
        fields = typing.get_type_hints(record)
        make: Any = record
        return make(**{name: _record(fields[name], value[name]) for name in fields if name in value})
    return value


def _depinplace(arguments: list[str]) -> Report:
    command = [sys.executable, "-c", _MAIN, *arguments]
    with tempfile.TemporaryFile() as output:
        with subprocess.Popen(command, env=_environment(), stdout=output, stderr=subprocess.PIPE) as process:
            for line in process.stderr or ():
                terminal.write(github.defused(line.decode(errors="replace")))
        output.seek(0)
        try:
            report: Report = _record(Report, json.load(output))
        except ValueError:
            raise CannotRun(
                f"depinplace ended with status {process.returncode} and no report. The log says why."
            ) from None
    return report


def _run(scratch: Path) -> tuple[Report, bytes]:
    arguments = _arguments()
    checkout = Checkout(repository.root(), scratch)
    written: set[str] = set()
    try:
        report = _depinplace(arguments)
        written = set(map(repository.from_root, report.written))
    finally:
        checkout.keep_only(written)
    if lost := ", ".join(sorted(written - checkout.tracked)):
        error = f"The repair of {lost} cannot be committed, as this repository does not track it."
        report = dataclasses.replace(report, error=error)
    return report, checkout.patch()


def _append(variable: str, text: str) -> None:
    with open(os.environ[variable], "a", encoding="utf-8") as file:
        file.write(text)


def main() -> int:
    scratch = Path(tempfile.mkdtemp(prefix="depinplace-action-", dir=os.environ["RUNNER_TEMP"]))
    try:
        report, patch = _run(scratch)
    except CannotRun as error:
        report, patch = Report(error=str(error)), b""
    except (OSError, subprocess.CalledProcessError) as error:
        reason = os.fsdecode(getattr(error, "stderr", None) or str(error)).strip()
        report, patch = Report(error=f"The Action needs git and a checkout made with it: {reason}"), b""
    patch_file, sarif_file = scratch / "depinplace.patch", scratch / "depinplace.sarif"
    patch_file.write_bytes(patch)
    sarif_file.write_text(sarif.render(report), encoding="utf-8")
    terminal.write(github.defused(wording.printable(report.diff.replace("\r\n", "\n"))))
    terminal.write(github.render(report))
    _append("GITHUB_STEP_SUMMARY", github.summary(report))
    outputs = {
        "exit-code": report.exit_code,
        "changed": "true" if patch else "false",
        "patch": patch_file,
        "sarif": sarif_file,
    }
    _append("GITHUB_OUTPUT", "".join(f"{name}={value}\n" for name, value in outputs.items()))
    return report.exit_code


if __name__ == "__main__":
    sys.exit(main())
