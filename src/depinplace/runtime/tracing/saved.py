"""The tracer's records of saved tensors and of the writes to their storage."""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from depinplace.runtime.autograd import internals
from depinplace.runtime.python.sites import CallPath
from depinplace_codemods.facts.faults import Write


@dataclass(eq=False)
class Writer:
    """A call path that writes."""

    facts: Write
    path: CallPath
    optimizer: int | None  # the id of the optimizer whose step this is
    leaves: set[int] = field(default_factory=set)
    snapshot: Any = None
    snapshots: int = 0


class Inspection(NamedTuple):
    """What is worth knowing about a save, and too slow to find out for every one."""

    holders: tuple[frozenset[str] | None, ...]  # per frame
    is_result: bool
    in_library: bool


class Watch:
    """A storage that holds saved tensors. It lives as long as they do.

    Writes are logged here, with the last tick of each writer. Logging them on each saved tensor would be
    quadratic in the length of a recurrence.
    """

    __slots__ = ("__weakref__", "base", "key", "shared", "uncopied", "writes")

    def __init__(self, key: int, tensor: torch.Tensor) -> None:
        self.key = key
        base = tensor._base
        self.base = weakref.ref(tensor if base is None else base)
        self.uncopied: list[weakref.ref[Saved]] = []
        self.writes: dict[Writer, int] = {}
        self.shared = False  # with numpy, whose writes no kernel sees

    def take_uncopied(self) -> list[Saved]:
        alive = [saved for reference in self.uncopied if (saved := reference()) is not None]
        self.uncopied = []
        return alive


class Watches(dict[int, "weakref.ref[Watch]"]):
    """By storage. WeakValueDictionary does the same in Python code, which is felt at every save."""

    def find(self, key: int) -> Watch | None:
        reference = self.get(key)
        return None if reference is None else reference()

    def add(self, key: int, tensor: torch.Tensor) -> Watch:
        watch = Watch(key, tensor)
        self[key] = weakref.ref(watch, functools.partial(self.pop, key))
        return watch


class Saved:
    """What autograd holds in place of a tensor that it saved."""

    __slots__ = (
        "__weakref__",
        "copy",
        "inspection",
        "is_gradient",
        "path",
        "replacement",
        "source",
        "tensor",
        "tick",
        "under_hooks",
        "unused",
        "version",
        "watch",
    )

    def __init__(self, tensor: torch.Tensor, path: CallPath, watch: Watch, tick: int) -> None:
        # A detached alias shares storage and version, keeps today's shape, and makes no reference cycle.
        self.tensor = tensor.detach()
        self.version = tensor._version
        self.source = weakref.ref(tensor)
        self.path, self.watch, self.tick = path, watch, tick
        self.copy: torch.Tensor | None = None
        self.inspection: Inspection | None = None
        self.replacement: tuple[Any, torch.Tensor] | None = None  # after `tensor.data = new`
        self.under_hooks = False  # the user's own
        self.is_gradient = False  # what a custom backward was given
        self.unused = False  # train-mode BatchNorm saves its statistics and ignores them

    @property
    def moved(self) -> bool:
        return self.tensor._version != self.version

    @property
    def original(self) -> torch.Tensor:
        return self.tensor if self.copy is None else self.copy

    def differs(self) -> bool:
        """Whether a write has changed the values, with or without moving the version."""
        return self.copy is not None and not same_values(self.tensor, self.copy)

    def keep_copy(self) -> None:
        with torch.no_grad(), internals.exclude_keys(internals.KEY_SET):
            self.copy = _copy(self.tensor)

    def writers(self) -> list[Writer]:
        """Those that wrote since the tensor was saved, in order."""
        later = [(tick, writer) for writer, tick in list(self.watch.writes.items()) if tick > self.tick]
        return [writer for _, writer in sorted(later, key=lambda pair: pair[0])]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return tensor.clone()
    # An expanded view stays expanded.
    compact = tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]
    return compact.clone().expand(tensor.shape)


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    first, second = internals.local_part(first), internals.local_part(second)
    if first.is_meta or first.is_nested or first.layout != torch.strided or type(first) is not torch.Tensor:
        return True  # only the version can speak for these
    if first.shape != second.shape or first.dtype != second.dtype or first.device != second.device:
        return False
    with internals.unobserved():
        return torch.equal(first, second) or bool(
            ((first == second) | (first.isnan() & second.isnan())).all()
        )


def is_expanded(tensor: torch.Tensor) -> bool:
    return any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def describe(tensor: torch.Tensor) -> str:
    shape = "nested" if tensor.is_nested else "x".join(map(str, tensor.shape)) or "scalar"
    return f"{str(tensor.dtype).removeprefix('torch.')}, {shape}"
