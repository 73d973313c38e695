"""A fault, with the stacks that saved, wrote and needed its tensor."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from depinplace_codemods.facts.places import Site
from depinplace_codemods.facts.training import CarriedTensor, Training

PIECE_MAKERS = ("split or chunk", "unbind")  # as `Fault.saver` names them


class Kind(str, Enum):
    OVERWRITTEN = "overwritten-saved-tensor"
    SILENT = "silent-wrong-gradient"
    ORDER = "update-before-backward"
    STALE = "stale-graph"
    LEAF = "write-to-leaf"
    PARAMETER = "parameter-write-outside-no-grad"
    VIEW = "write-to-restricted-view"
    EXPANDED = "write-to-expanded-tensor"
    FREED = "backward-through-freed-graph"
    INFERENCE_WRITE = "write-to-inference-tensor"
    INFERENCE_SAVED = "inference-tensor-saved"
    UNTRACED = "untraced-fault"


REFUSED_WRITES = (Kind.LEAF, Kind.VIEW, Kind.EXPANDED)  # whose reference is a write that autograd follows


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
    is_contiguous: bool = True
    library: Site | None = None  # the line of an installed package that wrote on the user's behalf


@dataclass(frozen=True)
class Backward:
    """The backward pass that needs the overwritten tensor."""

    stack: Stack
    training: Training = field(default_factory=Training)  # known if the write was an update


@dataclass(frozen=True)
class Details:
    """For the explanation only. Each name is spelled as the user's code would, and is empty if unknown."""

    tensor: str = ""  # a parameter, a buffer or another leaf
    saving_layer: str = ""  # with its class
    writing_layer: str = ""
    network: str = ""  # that the update stepped
    loss: str = ""
    is_disjoint: bool = False  # the tensor is a slice whose values the write left alone
    container: str = ""  # that keeps a graph from one backward pass to a later one
    filled_at: Site | None = None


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
    carriers: tuple[CarriedTensor, ...] = ()
    count: int = 1
    gradient_error: float | None = None  # for a silent fault: how far off the gradients are
    bridged: bool = True  # False if the run could not get the reference gradients past this fault
    graph_was_freed: bool = False  # so the user saw "backward through the graph a second time"
    origin: Stack = ()  # where an inference tensor was made
    only_on_gpu: bool = False  # the CPU's version of the operation does not save the tensor
    details: Details = field(default=Details(), compare=False)

    @property
    def written(self) -> Stack:
        return self.write.stack if self.write else ()
