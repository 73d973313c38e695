"""What a run is asked to execute."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    path: str  # a file, or a dotted module name
    name: str
    init: str | None = None
    inputs: tuple[str, ...] = ()
    eval: bool = False
    input_grad: bool = True
    known_good: str = ""  # if set, `file[:Name]` runs in the entry's place, with its weights


@dataclass(frozen=True)
class Guess:
    """Work out what an entry's `init` and `inputs` leave open."""

    entry: Entry


@dataclass(frozen=True)
class ListModules:
    path: str


@dataclass(frozen=True)
class Script:
    path: str
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class Notebook:
    path: str


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]


Program = Entry | Guess | ListModules | Script | Notebook | Command


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def as_flags(init: str | None, inputs: Sequence[str]) -> str:
    """An entry's arguments, to be pasted into a shell."""
    words = [*(("--init", init) if init else ()), *(word for spec in inputs for word in ("--input", spec))]
    # `shlex` would write each quote of a Python string as five characters.
    return " ".join(f'"{w}"' if "'" in w and not set(w) & set('"$`\\!') else shlex.quote(w) for w in words)
