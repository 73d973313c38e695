"""What a traced run found out about a fault: all that the rules know besides the source."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

PIECE_MAKERS = ("split or chunk", "unbind")  # as `Fault.saver` names them


class Kind(StrEnum):
    OVERWRITTEN = "overwritten-saved-tensor"
    SILENT = "silent-wrong-gradient"
    ORDER = "update-before-backward"
    STALE = "stale-graph"
    LEAF = "write-to-leaf"
    PARAMETER = "parameter-write-outside-no-grad"
    VIEW = "write-to-restricted-view"
    EXPANDED = "write-to-expanded-tensor"
    UNTRACED = "untraced-fault"


class Unit(NamedTuple):
    """A Python file, or one cell of a notebook. The path is absolute."""

    path: str
    cell: int | None = None


class Site(NamedTuple):
    """An expression, as `co_positions()` gives it: lines from 1, columns in UTF-8 bytes from 0.

    TorchScript frames have no columns.
    """

    unit: Unit
    line: int
    end_line: int
    column: int | None = None
    end_column: int | None = None
    function: str = ""

    @property
    def span(self) -> tuple[Unit, int, int, int | None, int | None]:
        """Without the function, whose name holds a line number that an edit can shift."""
        return self.unit, self.line, self.end_line, self.column, self.end_column


@dataclass(frozen=True)
class Frame:
    """A frame of the user's code.

    `holders` are the dotted names that held the tensor's storage, with `[]` appended for a container.
    None means that the run did not look.
    """

    site: Site
    holders: frozenset[str] | None = None

    @property
    def names(self) -> set[str]:
        """The holders, be they tensors or containers."""
        return {holder.removesuffix("[]") for holder in self.holders or ()}


Stack = tuple[Frame, ...]  # innermost first


@dataclass(frozen=True)
class Layer:
    """The module with `inplace=True` that wrote."""

    name: str
    built: tuple[Site, ...]  # the stack that constructed it
    flag_position: int | None  # of `inplace` among the constructor's positional arguments
    others: tuple[tuple[Site, ...], ...] = ()  # the stacks of other such layers built by the same expression


@dataclass(frozen=True)
class Write:
    stack: Stack
    operation: str
    promotes_dtype: bool = False
    is_update: bool = False  # of a parameter or a tensor stepped by hand, out of autograd's sight
    on_entry_input: bool = False
    layer: Layer | None = None
    library: Site | None = None  # the line of an installed package that wrote on the user's behalf


@dataclass(frozen=True)
class Backward:
    """The backward pass that needs the overwritten tensor.

    The other fields serve reordering, and their names are valid in the innermost frame.
    """

    stack: Stack
    inputs: tuple[str, ...] = ()  # expressions that list the parameters this pass is for
    foreign: tuple[frozenset[str], ...] = ()  # per frame, tensors that only lead to other parameters
    steps_run: frozenset[tuple[Unit, int]] = frozenset()  # the lines under which an optimizer stepped
    updated: frozenset[str] = frozenset()  # the last names of the networks and optimizers that were updated
    needs_saved: bool = True  # False if the gradients of `inputs` do not pass the overwritten tensor


@dataclass(frozen=True)
class Carrier:
    """A name that carries a graph past an optimizer step."""

    depth: int  # its frame in the stack of the write
    name: str
    form: str  # tensor, tuple, list or dict
    rebound: bool  # it held another tensor by the time of the backward
    sole_path: bool  # a detach would freeze a parameter, or turn a term of the loss into a constant
    upstream: frozenset[str] = frozenset()  # the other names in that frame that have a graph
    feeds_others: bool = False  # it is this pass's only way to parameters that the next step leaves alone


@dataclass(frozen=True)
class Fault:
    """One write against one saved tensor, or one write that PyTorch refuses."""

    kind: Kind
    write: Write | None  # None if the write was not seen
    saved: Stack = ()  # for a refused write: where the view was made, if known
    saver: str = ""  # the operation that saved the tensor or made the view
    tensor: str = ""  # dtype and shape
    saved_result: bool = False  # the operation saved its own result, not an operand
    is_gradient: bool = False  # the tensor is not saved: it is what a custom backward was given
    saved_in_library: bool = False
    backward: Backward | None = None
    carriers: tuple[Carrier, ...] = ()
    count: int = 1
    gradient_error: float | None = None  # for a silent fault: how far off the gradients are
    bridged: bool = True  # False if the run could not get the reference gradients past this fault

    @property
    def written(self) -> Stack:
        return self.write.stack if self.write else ()
