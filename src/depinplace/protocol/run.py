"""The plan that a run is given, and the outcome that each of its processes leaves."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from depinplace.protocol.control import Budget, Extent
from depinplace.protocol.programs import Command, Notebook, Program, Script
from depinplace.protocol.reference import Replay, Values
from depinplace.protocol.sandbox import Sandbox
from depinplace.protocol.tracing import Trace, TracePlan


@dataclass(frozen=True)
class Plan:
    """How to run a program."""

    program: Program
    roots: tuple[str, ...]  # the folders of the user's own code
    seed: int = 0
    steps: int | None = None
    device: str | None = None
    missing_gpu: str = ""  # the type of GPU that the program asks for, and is told that it has
    libraries: tuple[str, ...] = ()  # installed packages that count as the user's code
    compiled: bool = False  # let torch.compile compile
    # For finding a fault. With neither this nor `steps`, a program runs to its end.
    budget: Budget | None = None
    survives_cuts: bool = True  # until the program has failed after one

    trace: TracePlan | None = None
    record: bool = False  # keep this run's values as the reference
    replay: Replay | None = None

    folder: str = ""
    sandbox: Sandbox = Sandbox.NONE
    owner: int | None = None  # the tool's process id, where no server ends the run when the tool dies
    preloaded: tuple[str, ...] = ()  # libraries that may be imported before the program's first line

    @property
    def redirects(self) -> bool:
        """Whether the CPU does what the program asks of a GPU."""
        return bool(self.missing_gpu) or self.device == "cpu"

    @property
    def cuts_loops(self) -> bool:
        """On the real files, a program that was cut would go on to save a model that has hardly been trained."""
        if self.steps or not self.budget or not self.survives_cuts or self.sandbox is Sandbox.NONE:
            return False
        return isinstance(self.program, Script | Notebook | Command)


@dataclass
class Process:
    """Who a process was, and how it ended."""

    label: str = ""  # the same for the matching process of another run
    rank: int | None = None
    is_child: bool = False  # of multiprocessing
    finished: bool = False
    error: str = ""  # a CannotCheck
    raised: bool = False  # an exception that nothing caught
    device: str = ""
    asked_for: set[str] = field(default_factory=set)  # the types of GPU that it looked for in vain
    was_refused_cuda: bool = False
    files: set[str] = field(default_factory=set)  # the user's files that were loaded
    ran_tests: bool = False
    used_compile: bool = False
    is_before_torch: bool = False  # a fork whose program has yet to import the torch that it came with
    early_variables: dict[str, str] = field(default_factory=dict)  # set before `import torch`


@dataclass
class Outcome:
    """What one process of a run saw. Each part is filled in by one part of the runtime."""

    process: Process = field(default_factory=Process)
    extent: Extent = field(default_factory=Extent)
    trace: Trace = field(default_factory=Trace)
    values: Values = field(default_factory=Values)
    answer: Any = None  # of a Guess or a ListModules; for an Entry, the names of its module classes
    notes: list[str] = field(default_factory=list)  # sentences for the report
