"""Points to the project's training script when a model alone shows no fault.

Many faults need the loop: an optimizer's step, a loss, state that is carried on. Nothing here is run, so a script
is told by its text, and is only suggested.
"""

from __future__ import annotations

import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from depinplace.diagnosis.subject import Subject
from depinplace.protocol.programs import Entry
from depinplace.sources.documents import display

_MOST_FILES = 2000
_MOST_BYTES = 1 << 20
_NOT_SEARCHED = {"__pycache__", "node_modules", "site-packages", "test", "tests"}
_TRAINS = re.compile(r"\.(backward|fit)\(|trainer\.train\(")
# A main guard, or a loop or a call that is not indented.
_RUNS_BY_ITSELF = re.compile(r"^(if __name__|for |while |[\w.]+\()", re.MULTILINE)
_USUAL_NAME = re.compile("train|main|finetune|^run")


def suggestions(subjects: Sequence[Subject]) -> list[str]:
    """One sentence at most, and none if anything but clean entries was run."""
    entries = []
    for subject in subjects:
        program = subject.target.plan.program
        if subject.faults or subject.error or not isinstance(program, Entry):
            return []
        entries.append(program)
    if not entries:
        return []
    script = _likeliest_script(subjects[0].target.plan.roots[-1], entries[0].name)
    if script is None:
        return []
    return [
        "The model was run alone, without its losses and optimizer steps. If the error comes in training, "
        f"run: depinplace fix {shlex.quote(display(str(script)))}"
    ]


def _likeliest_script(root: str, entry: str) -> Path | None:
    scores = {}
    for file in itertools.islice(_python_files(root), _MOST_FILES):
        text = _start_of(file)
        if _TRAINS.search(text) and _RUNS_BY_ITSELF.search(text):
            scores[file] = (entry in text, bool(_USUAL_NAME.search(file.stem)), -len(file.parts))
    return max(scores, key=scores.__getitem__, default=None)


def _python_files(root: str) -> Iterator[Path]:
    for parent, folders, names in itertools.islice(os.walk(root), _MOST_FILES):
        folders[:] = sorted(name for name in folders if _is_searched(Path(parent, name)))
        for name in sorted(names):
            if name.endswith(".py") and not name.startswith("test_"):
                yield Path(parent, name)


def _is_searched(folder: Path) -> bool:
    if folder.name.startswith(".") or folder.name in _NOT_SEARCHED:
        return False
    return not os.path.exists(folder / "pyvenv.cfg") and not os.path.exists(folder / "conda-meta")


def _start_of(file: Path) -> str:
    if not os.path.isfile(file):  # opening a pipe would wait
        return ""
    try:
        with open(file, encoding="utf-8", errors="replace") as stream:
            return stream.read(_MOST_BYTES)
    except OSError:
        return ""
