"""What the tool and the processes that it starts tell each other, through a run's private folder."""

from __future__ import annotations

import pickle
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

from depinplace_codemods.facts import Fault, Site, Unit

PLAN_VARIABLE = "DEPINPLACE_PLAN"
Line = tuple[Unit, int]


class CannotCheck(Exception):
    """A cause that the user can act on. Its text is shown without a traceback."""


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


@dataclass(frozen=True)
class Notebook:
    path: str


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]


Program = Entry | Guess | ListModules | Script | Notebook | Command


class Comparison(Enum):
    FULL = auto()
    FIRST_STEP = auto()  # the first loss, and the gradients of each parameter's first step
    FIRST_LOSS = auto()
    RESULTS = auto()  # an entry's outputs and gradients


@dataclass(frozen=True)
class Plan:
    """How to run a program."""

    program: Program
    roots: tuple[str, ...]  # the folders of the user's own code
    seed: int = 0
    steps: int | None = None
    device: str | None = None
    folder: str = ""
    owner: int = 0  # the tool's process id
    libraries: tuple[str, ...] = ()  # installed packages that count as the user's code

    trace: bool = False
    thorough: bool = False  # bridge restricted views, and take no shortcuts
    bridge_expands: frozenset[Line] = frozenset()
    compiled: bool = False  # let torch.compile compile

    record: bool = False
    reference: str = ""  # the folder of the run to follow
    comparison: Comparison | None = None
    origins: dict[Unit, tuple[int, ...]] = field(default_factory=dict)  # edited line -> original line
    split_roots: frozenset[Line] = frozenset()  # backward calls that an edit divided
    limits_backward: bool = False  # an edit keeps gradients from leaves that nothing steps


@dataclass
class Outcome:
    """What one process of a run saw."""

    label: str = ""  # the same for the matching process of another run
    rank: int | None = None
    is_child: bool = False  # of multiprocessing
    finished: bool = False
    error: str = ""  # a CannotCheck
    answer: Any = None  # of a Guess or a ListModules
    device: str = ""
    backwards: int = 0
    steps: int = 0
    stops: list[tuple[Any, ...]] = field(default_factory=list)
    skipped_backwards: set[Line] = field(default_factory=set)  # calls that a stop came before
    files: set[str] = field(default_factory=set)  # the user's files that were loaded
    ran_tests: bool = False
    used_compile: bool = False
    started_programs: bool = False

    faults: list[Fault] = field(default_factory=list)
    expands: set[Line] = field(default_factory=set)  # to bridge in another run
    in_place_lines: dict[Line, bool] = field(default_factory=dict)  # line -> whether it ran
    wrote: set[Line] = field(default_factory=set)
    modules_run: set[str] = field(default_factory=set)

    raised: str = ""  # an in-place error from backward that no test expected
    raised_at: Site | None = None
    compared: Counter[str] = field(default_factory=Counter)
    largest_error: float = 0.0
    mismatch: str = ""
    gradient_gap: float = 0.0  # if the mismatch is in a gradient: its relative size
    left_early: bool = False  # at the mismatch
    informative: int = 0  # recorded gradients that are finite and not all zero
    not_finite: int = 0


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def as_flags(init: str | None, inputs: Sequence[str]) -> str:
    """An entry's arguments, to be pasted into a shell."""
    words = [*(("--init", init) if init else ()), *(word for spec in inputs for word in ("--input", spec))]
    # `shlex` would write each quote of a Python string as five characters.
    return " ".join(f'"{w}"' if "'" in w and not set(w) & set('"$`\\!') else shlex.quote(w) for w in words)


def store(value: object, path: Path) -> None:
    """Readers never see half a file, also when the writer is killed."""
    partial = path.with_suffix(".partial")
    partial.write_bytes(pickle.dumps(value))
    partial.replace(path)


def load(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def shadow_of(folder: str, path: str) -> str:
    """Where a run keeps its own version of the file at an absolute path."""
    real = Path(path)
    return str(Path(folder, "files", real.drive.strip(":\\").replace("\\", "-"), *real.parts[1:]))
