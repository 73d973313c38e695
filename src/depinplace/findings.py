"""The report, as frozen records. The JSON format holds the same fields under the same names."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """A span of source before any edit.

    Lines and columns count from 1, columns in characters; `end_column` is one past the last character.
    The path is relative to the working directory. In a notebook, lines count within `cell`.
    """

    path: str
    line: int
    end_line: int
    column: int
    end_column: int
    cell: int | None = None
    source: str = ""  # lines `line` to `end_line`
    file_line: int | None = None  # in a notebook: the line of the JSON file that holds `line`

    def __str__(self) -> str:
        cell = "" if self.cell is None else f":cell {self.cell}"
        return f"{self.path}{cell}:{self.line}:{self.column}"


@dataclass(frozen=True)
class Replacement:
    """`text` takes the place of `deleted` whole lines of a file, from `line` on.

    These are lines of the file on disk, so for a notebook they are lines of its JSON.
    """

    path: str
    line: int
    deleted: int
    text: str


@dataclass(frozen=True)
class Repair:
    """A verified edit.

    `status` is `applied`, `proposed` (a dry run), `needs-unsafe-fixes`, or `suggested` (in a library). The one
    exception is `unverified`: an edit that could not be verified, and is only shown.
    """

    rule: str
    description: str
    safe: bool
    status: str
    diff: str
    replacements: tuple[Replacement, ...] = ()
    note: str = ""
    holds: str = ""  # why the edit is right on the paths that the run did not take


@dataclass(frozen=True)
class Alternative:
    """Another repair that runs. `--use` with its rule prefers it."""

    rule: str
    description: str
    safe: bool
    diff: str
    obstacle: str = ""  # what stands in its way
    place: Place | None = None  # the line of the obstacle
    effect: str = ""  # what it was measured to change


@dataclass(frozen=True)
class Finding:
    """A line that breaks autograd, however many times it does."""

    kind: str
    message: str
    write: Place | None
    saved: Place | None
    backward: Place | None
    repair: Repair | None = None
    operation: str = ""  # the operation that writes
    saved_by: str = ""  # the operation that saved the tensor, or made the view
    tensor: str = ""  # dtype and shape
    count: int = 1
    gradient_error: float | None = None  # silent faults: the relative error of today's gradients
    library: Place | None = None  # the line of an installed package that writes
    ranks: tuple[int, ...] = ()  # in a distributed run, the ranks that met the fault
    targets: tuple[str, ...] = ()
    rejected: str = ""  # with no repair: why the best candidate failed verification
    tensor_name: str = ""  # as the user would write it, such as `critic.head.weight`
    only_on_gpu: bool = False  # the CPU's version of the operation does not save the tensor
    reader: Place | None = None  # a line that reads what the write wrote, through another name
    alternatives: tuple[Alternative, ...] = ()

    @property
    def repaired(self) -> bool:
        return self.repair is not None and self.repair.status == "applied"


@dataclass(frozen=True)
class Verification:
    """What a passing run was compared on.

    `check` is `plain` (no tracer), `bridged` (the unrepaired faults still bridged by the tracer),
    `unsafe` (the weaker check of unsafe repairs), `compiled`, `known-good` or `library`.
    """

    check: str
    device: str
    outputs: int = 0
    gradients: int = 0
    values: int = 0
    largest_error: float = 0.0


@dataclass(frozen=True)
class TargetResult:
    """How one target fared. `status` is `clean`, `faulty` (before any repair) or `unchecked`."""

    name: str
    status: str
    error: str = ""
    output: str = ""  # the end of the program's own output, if it failed
    flags: str = ""  # for an entry: the `--init` and `--input` that were used, quoted for a shell
    device: str = ""
    backwards: int = 0
    steps: int = 0
    stopped: bool = False  # by depinplace, before the program ended
    sandbox: str = ""  # what kept the run from the real files


@dataclass(frozen=True)
class Results:
    """All that a report holds. `report.public.Report` adds the ways to show it."""

    findings: tuple[Finding, ...] = ()
    targets: tuple[TargetResult, ...] = ()
    diff: str = ""  # the applied or proposed repairs, for `git apply`
    written: tuple[str, ...] = ()
    verifications: tuple[Verification, ...] = ()
    never_ran: tuple[Place, ...] = ()  # in-place lines that no run reached
    harmless: int = 0  # in-place lines that ran and broke nothing
    suppressed: int = 0
    runs: int = 0
    notes: tuple[str, ...] = ()
    error: str = ""  # why the work as a whole could not be done
    suspects: tuple[Place, ...] = ()  # writes to saved tensors that no backward pass has used yet

    @property
    def exit_code(self) -> int:
        """0: no fault is left. 1: faults remain. 2: could not check."""
        if self.error or any(target.status == "unchecked" for target in self.targets):
            return 2
        if not all(finding.repaired for finding in self.findings):
            return 1
        if any(target.error for target in self.targets):  # a cut has left training unchecked
            return 2
        return 0
