"""Decides whether a notebook goes on after a cell has failed.

Notebooks often end in cells that no longer run: a plot, an upload, a half-written thought. Those say nothing
about the training above them. But a repair must not be the reason why a cell fails, so a run that is compared
with the reference may fail only where and how the reference did.
"""

from __future__ import annotations

import ast
import re
import traceback
from collections.abc import Sequence
from pathlib import Path

from depinplace.protocol import folder as run_folder
from depinplace.protocol.run import Plan
from depinplace.runtime.programs.jupyter.skips import Skips
from depinplace.runtime.python.sites import cell_filename
from depinplace.runtime.python.syntax import syntax_of
from depinplace_codemods.facts.places import Unit

_RECORD = "failed-cells"
_TRAINS = re.compile(r"\w*backward|grad|learn|(fit|train)(_\w+)?")
_CALLED = re.compile(r"(\w+)\s*\(")
# A cell need not parse, so definitions go by their indentation. The lookahead also finds nested ones.
_DEFINITION = re.compile(r"^([ \t]*)(?:def|class) +(\w+)(?=(.*\n(?:(?:\1[ \t)].*)?\r?\n)*))", re.MULTILINE)
_STARTS_PROGRAM = re.compile(r"^\s*(%run\b|!.*\b(python|torchrun|accelerate))", re.MULTILINE)
_IN_PLACE = re.compile(r"\bin-?place (operation|with)|modified inplace|single memory location")


class Failures:
    def __init__(self, plan: Plan, skips: Skips) -> None:
        self._plan, self._skips = plan, skips
        self._passed_over: set[tuple[Unit, str]] = set()

    def is_passed_over(self, cell: Unit, error: Exception, sources: Sequence[str], has_trained: bool) -> bool:
        """`sources` are those of the cells so far, the failed one last. Training must not go unchecked."""
        failure = cell, type(error).__name__
        if self._plan.replay:
            record = Path(self._plan.replay.folder, _RECORD)
            return record.exists() and failure in run_folder.load(record)
        line = _failed_line(cell, error)
        unchecked = sources[-1].splitlines()[_statement_start(cell, line) - 1 :]
        if not has_trained or _IN_PLACE.search(str(error)) or _may_train("\n".join(unchecked), sources):
            return False
        self.record(cell, error, "The cell fails after the training")
        return True

    def record(self, cell: Unit, error: Exception, opening: str) -> None:
        self._passed_over.add((cell, type(error).__name__))
        run_folder.store(self._passed_over, Path(self._plan.folder, _RECORD))
        message = str(error).partition("\n")[0][:100]
        sentence = f"{opening} ({type(error).__name__}: {message}). The rest of it was not checked."
        self._skips.at(cell, _failed_line(cell, error), sentence)


def starts_training(command: str) -> bool:
    """Whether a shell line runs a Python script that calls something that trains."""
    if not _STARTS_PROGRAM.search(f"!{command}"):
        return False
    for word in command.split():
        script = Path(word.strip("'\""))
        if script.suffix == ".py" and script.is_file():
            return _may_train(script.read_text("utf-8", errors="replace"), ())
    return False


def _failed_line(cell: Unit, error: Exception) -> int:
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_filename == cell_filename(cell):
            return line
    return getattr(error, "lineno", None) or 1


def _statement_start(cell: Unit, line: int) -> int:
    """Where the outermost statement around the line starts. Nothing of a cell runs if it does not parse."""
    statements: list[ast.stmt] = syntax_of(cell_filename(cell)).body
    return max((statement.lineno for statement in statements if statement.lineno <= line), default=1)


def _may_train(code: str, sources: Sequence[str]) -> bool:
    """Whether `code` calls something that trains, directly or through the notebook's own definitions."""
    bodies: dict[str, str] = {}
    for source in sources:
        for _, name, body in _DEFINITION.findall(source + "\n"):
            bodies[name] = bodies.get(name, "") + body
    called = _CALLED.findall(code)
    for name in called:
        called += _CALLED.findall(bodies.pop(name, ""))
    return bool(_STARTS_PROGRAM.search(code)) or any(map(_TRAINS.fullmatch, called))
