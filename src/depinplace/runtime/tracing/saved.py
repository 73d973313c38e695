"""The tracer's records of saved tensors and of the writes to their storage."""

from __future__ import annotations

import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import torch

from depinplace.runtime.autograd import modes
from depinplace.runtime.autograd.tensors import local_part, version_of
from depinplace.runtime.python.sites import CallPath
from depinplace.runtime.tracing.naming import RunningLayer
from depinplace_codemods.facts.faults import Write

_referent = weakref.ref.__call__


@dataclass(eq=False)
class Writer:
    """A call path that writes."""

    facts: Write
    path: CallPath
    optimizer: int | None  # the id of the optimizer whose step this is
    leaves: set[int] = field(default_factory=set)  # the ids of the parameters that it updates
    snapshot: Any = None  # of the names that held a graph at its latest update
    snapshots: int = 0  # how many have been taken
    layer: RunningLayer | None = None  # one with `inplace=True`
    frees: bool = False  # it is a backward pass, which frees what it has used


class Inspection(NamedTuple):
    """What is worth knowing about a save, and too slow to find out for every one."""

    holders: tuple[frozenset[str] | None, ...]  # per frame
    is_result: bool  # of the operation that saves it
    in_library: bool
    layer: RunningLayer | None


@dataclass(eq=False)
class Use:
    """A backward pass, as the tensors that it unpacks remember it."""

    freer: Writer | None = None  # set if the pass would have freed them, and we kept them
    steps_before: int = 0


class Replacement(NamedTuple):
    """What `tensor.data = new` has put into a saved tensor."""

    data: torch.Tensor
    maker: int | None  # the sequence number of the node that had made the tensor


class WriteLog:
    """The writes to one storage. It lives as long as the saved tensors that they hit.

    It has the last tick of each writer. Logging each write on each saved tensor would be quadratic in the
    length of a recurrence.
    """

    __slots__ = ("__weakref__", "base", "ticks")

    def __init__(self, base: weakref.ref[torch.Tensor]) -> None:
        self.base = base  # the tensor that owns the storage
        self.ticks: dict[Writer, int] = {}


class Saved:
    """What autograd holds in place of a tensor that it saved.

    Most are never written to. So `Tracer.pack` sets the first fields itself, and the others stay the class's.
    """

    tensor: torch.Tensor  # an alias, which shares storage and version, and makes no reference cycle
    version: int
    key: int  # of the storage
    source: weakref.ref[torch.Tensor]  # the tensor itself
    base: weakref.ref[torch.Tensor]  # the tensor itself, or what it is a view of
    path: CallPath
    tick: int

    use: Use | None = None
    copy: torch.Tensor | None = None
    log: WriteLog | None = None
    inspection: Inspection | None = None
    replacement: Replacement | None = None
    is_shared = False  # with numpy, whose writes no kernel sees
    under_hooks = False  # the user's own
    is_gradient = False  # what a custom backward was given
    unused = False  # train-mode BatchNorm saves its statistics and ignores them

    @property
    def moved(self) -> bool:
        return version_of(self.tensor) != self.version

    @property
    def original(self) -> torch.Tensor:
        return self.tensor if self.copy is None else self.copy

    def differs(self) -> bool:
        """Whether a write has changed the values, with or without moving the version."""
        return self.copy is not None and not same_values(self.tensor, self.copy)

    def keep_copy(self) -> None:
        with torch.no_grad(), modes.without_kernels(), modes.no_transforms():
            self.copy = _copy(self.tensor)

    def writers(self) -> list[Writer]:
        """Those that wrote since the tensor was saved, in order."""
        return writers_since(self.log.ticks, self.tick) if self.log else []


def writers_since(ticks: dict[Writer, int], start: int) -> list[Writer]:
    later = [writer for writer, tick in list(ticks.items()) if tick > start]  # another thread may be writing
    return sorted(later, key=ticks.__getitem__)


class Storages:
    """The saved tensors by storage. It holds them weakly, so it knows which graphs are alive."""

    def __init__(self) -> None:
        self.uncopied: defaultdict[int, list[weakref.ref[Saved]]] = defaultdict(list)
        self.logs: dict[int, weakref.ref[WriteLog]] = {}

    def add(self, saved: Saved) -> None:
        self.uncopied[saved.key].append(weakref.ref(saved))

    def uncopied_on(self, key: int) -> list[Saved]:
        return _alive(self.uncopied.get(key, []))

    def take_uncopied(self, key: int) -> list[Saved]:
        return _alive(self.uncopied.pop(key, []))

    def holds_one_of(self, keys: list[int]) -> bool:
        """Whether a graph that is alive has saved a tensor on one of the storages."""
        for key in keys:
            if key in self.uncopied:
                if self.uncopied_on(key):
                    return True
                self.uncopied.pop(key, None)
            if key in self.logs and self.log_on(key) is not None:
                return True
        return False

    def mark_unused(self, keys: list[int]) -> None:
        for key in keys:
            for reference in self.uncopied.get(key, ()):
                if saved := reference():
                    saved.unused = True

    def log_on(self, key: int) -> WriteLog | None:
        reference = self.logs.get(key)
        return None if reference is None else reference()

    def start_log(self, saved: Saved) -> WriteLog:
        log = self.log_on(saved.key)
        if log is None:
            log = WriteLog(saved.base)
            self.logs[saved.key] = weakref.ref(log)
        saved.log = log
        return log

    def forget_dead(self) -> int:
        """Returns how many saved tensors and logs are left."""
        left = 0
        for key, references in list(self.uncopied.items()):
            # In place and from a snapshot, as another thread may be adding to it.
            seen = len(references)
            references[:seen] = [reference for reference in references[:seen] if reference() is not None]
            left += len(references)
            if not references:
                self.uncopied.pop(key, None)
        for key, log in list(self.logs.items()):
            if log() is None:
                self.logs.pop(key, None)
        return left + len(self.logs)

    def holds_any(self) -> bool:
        references = chain.from_iterable(list(self.uncopied.values()))
        if any(map(_referent, references)):
            return True
        self.uncopied.clear()
        return any(map(_referent, list(self.logs.values())))


def _alive(references: list[weakref.ref[Saved]]) -> list[Saved]:
    return [saved for reference in references if (saved := reference()) is not None]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return tensor.clone()
    # An expanded view stays expanded.
    compact = tensor
    for dimension, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.size(dimension) > 1:
            compact = compact.narrow(dimension, 0, 1)
    return compact.clone().expand(tensor.shape)


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    first, second = local_part(first), local_part(second)
    if first.is_meta or first.is_nested or first.layout != torch.strided or type(first) is not torch.Tensor:
        return True  # only the version can speak for these
    if first.shape != second.shape or first.dtype != second.dtype or first.device != second.device:
        return False
    with modes.unobserved():
        if torch.equal(first, second):
            return True
        both_nan = first.isnan() & second.isnan()
        return bool(((first == second) | both_nan).all())


def describe(tensor: torch.Tensor) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_nested:
        return f"{dtype}, nested"
    return f"{dtype}, {'x'.join(map(str, tensor.shape)) or 'scalar'}"
