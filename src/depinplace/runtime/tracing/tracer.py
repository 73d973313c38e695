"""Notes what autograd saves and what is written, and gives backward the values that forward saw.

Any saved-tensor hook switches PyTorch's own version check off, so versions are compared here.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from depinplace.runtime.autograd import internals
from depinplace.runtime.autograd.internals import NO_STORAGE
from depinplace.runtime.autograd.kernels import Operator
from depinplace.runtime.python.sites import CallPath, Sites
from depinplace.runtime.tracing.facts import names
from depinplace.runtime.tracing.saved import Inspection, Saved, Watch, Watches, Writer, same_values
from depinplace.runtime.tracing.writers import Writers

# Looking up the names of a saved tensor is slow, so each call path does it for its first few tensors.
_INSPECTIONS = 16
_PRUNE_EVERY = 1024


@dataclass
class Hit:
    """Backward asked for a tensor that had been overwritten."""

    saved: Saved
    writers: list[Writer]
    node: Any
    raises: bool  # PyTorch would have raised here
    bridged: bool  # backward got the old value

    @property
    def culprits(self) -> Sequence[Writer | None]:
        """None stands for a write that was not seen."""
        return self.writers or (None,)


class _InFlight(threading.local):
    write: _Write | None = None


class _Write:
    """The kernel call in progress on one thread."""

    __slots__ = ("early", "operator", "targets")

    def __init__(self, operator: Operator, targets: list[tuple[torch.Tensor, int, int]]) -> None:
        self.operator = operator
        self.targets = targets  # tensor, storage key, version before
        self.early: list[Saved] = []


class Tracer:
    def __init__(self, sites: Sites, writers: Writers, inspect_names: bool) -> None:
        self.sites, self.writers = sites, writers
        self.watches = Watches()
        self.copied: weakref.WeakSet[Saved] = weakref.WeakSet()
        self.current_path: Callable[[], CallPath] = sites.current
        self.on_hit: Callable[[Hit], bool] = lambda hit: False
        self._inspections = _INSPECTIONS if inspect_names else 0
        self.tick = 0
        self.gradients_were_written = False  # by a custom backward, so later passes are measured
        self._in_flight = _InFlight()
        self._resaved: dict[int, weakref.ref[Saved]] = {}

    def pack(self, tensor: torch.Tensor) -> Saved:
        try:
            storage = tensor.untyped_storage()
            key = storage._cdata
        except (RuntimeError, NotImplementedError):
            storage, key = None, NO_STORAGE
        watch = self.watches.find(key)
        if watch is None:
            watch = self.watches.add(key, tensor)
            watch.shared = storage is not None and not storage.resizable() and _may_share_with_numpy(watch)
        saved = Saved(tensor, self.current_path(), watch, self.tick)
        inherited = self._resaved and self._inherit_origin(saved)
        if not inherited and saved.path.inspections < self._inspections:
            self._inspect(saved, tensor)
        write = self._in_flight.write
        if write is not None and self._saved_by_write(saved, write):
            return saved
        if watch.shared:
            self.keep_copy(saved)
        else:
            watch.uncopied.append(weakref.ref(saved))
            if len(watch.uncopied) % _PRUNE_EVERY == 0 and watch.uncopied[0]() is None:
                watch.uncopied = [weakref.ref(alive) for alive in watch.take_uncopied()]
        return saved

    def watch_all(self, tensors: Iterable[torch.Tensor]) -> tuple[Saved, ...]:
        """For tensors that are kept for backward where autograd checks no version."""
        watched = tuple(
            self.pack(t) for t in tensors if not (t.is_inference() or torch.nn.parameter.is_lazy(t))
        )
        for saved in watched:
            saved.under_hooks = True
        return watched

    def _inherit_origin(self, saved: Saved) -> bool:
        """A backward with `create_graph` saves again what it unpacks. The first save is the one to repair."""
        reference = self._resaved.get(saved.watch.key)
        first = reference() if reference else None
        if first is None or internals.current_node() is None:
            return False
        saved.path, saved.inspection = first.path, first.inspection
        return True

    def _inspect(self, saved: Saved, tensor: torch.Tensor) -> None:
        saved.path.inspections += 1
        frames = self.sites.frames(sys._getframe())
        scripted = len(saved.path.sites) - len(frames)
        with internals.no_torch_function():
            pairs = zip(frames, saved.path.sites[scripted:], strict=True)
            found = [names.holders_at(frame, site, saved.watch.key) for frame, site in pairs]
            written = self._in_flight.write.targets if self._in_flight.write else ()
            is_result = internals.is_newest(tensor) or any(
                key == saved.watch.key and _version(target) != before for target, key, before in written
            )
        saved.inspection = Inspection(
            (*[None] * scripted, *found), is_result, self.sites.library_site() is not None
        )

    def _saved_by_write(self, saved: Saved, write: _Write) -> bool:
        """An operator can save what it is about to overwrite, as `z.mul_(z)` does."""
        if not any(key == saved.watch.key and _version(t) == before for t, key, before in write.targets):
            return False
        if write.operator.is_batch_norm:
            saved.unused = True
            return False
        self.keep_copy(saved)
        write.early.append(saved)
        return True

    def keep_copy(self, saved: Saved) -> None:
        saved.keep_copy()
        self.copied.add(saved)

    def unpack(self, saved: Saved) -> torch.Tensor:
        if torch.is_grad_enabled():
            self._resaved[saved.watch.key] = weakref.ref(saved)
        if saved.copy is None and saved.replacement is None and saved.tensor._version == saved.version:
            return saved.tensor
        if saved.moved:
            return self.hit(saved, saved.tensor, raises=True)
        today = self.seen_by_pytorch(saved)
        if saved.unused or same_values(today, saved.original):
            return today
        return self.hit(saved, today, raises=False)

    def seen_by_pytorch(self, saved: Saved) -> torch.Tensor:
        """`t.data = new` reaches a saved input, which autograd holds itself, but not a saved output."""
        if saved.replacement is None:
            return saved.tensor
        maker, data = saved.replacement
        node = internals.current_node()
        return saved.tensor if node is not None and maker == internals.sequence_number(node) else data

    def hit(
        self,
        saved: Saved,
        today: torch.Tensor,
        raises: bool,
        writers: Sequence[Writer] = (),
        bridged: bool = True,
    ) -> torch.Tensor:
        """The value that backward gets: the original, unless `on_hit` lets today's value through.

        `writers` changed what the tensor is computed from.
        """
        if saved.inspection is None and self._inspections:
            saved.path.inspections = min(saved.path.inspections, -_INSPECTIONS)
        culprits = saved.writers() if bridged else []
        bridged &= not raises or saved.copy is not None
        exposed = self.on_hit(
            Hit(saved, culprits or list(writers), internals.current_node(), raises, bridged)
        )
        return today if exposed else saved.original

    def backward_finished(self) -> None:
        self._resaved.clear()

    def write(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        targets = [(t, internals.storage_key(t), _version(t)) for t in operator.targets(args, kwargs)]
        watched = [(t, watch) for t, key, _ in targets if (watch := self.watches.find(key)) is not None]
        copied = []
        for tensor, watch in watched:
            copied += self.before_write(tensor, watch, operator.name, args)
        write, outer = _Write(operator, targets), self._in_flight.write
        self._in_flight.write = write
        try:
            return operator(args, kwargs)
        finally:
            self._in_flight.write = outer
            for saved in write.early:
                self._settle_early(saved, write, args)
            for saved in copied:
                if not saved.moved and (saved.unused or same_values(saved.tensor, saved.original)):
                    self._drop_copy(saved)

    def before_write(self, tensor: torch.Tensor, watch: Watch, operation: str, args: Any = ()) -> list[Saved]:
        """Copies the saved tensors on a storage, and logs who is about to write to it."""
        copied = self.preserve(watch)
        self.log_write(tensor, watch, operation, args)
        return copied

    def preserve(self, watch: Watch) -> list[Saved]:
        uncopied = watch.take_uncopied()
        for saved in uncopied:
            self.keep_copy(saved)
        return uncopied

    def log_write(self, tensor: torch.Tensor, watch: Watch, operation: str, args: Any = ()) -> None:
        self.tick += 1
        writer = self.writers.current(self.current_path(), tensor, operation, args, watch.base())
        if writer is not None:
            watch.writes[writer] = self.tick

    def release(self, tensor: torch.Tensor, copy: bool = False) -> None:
        """Lets the tensors saved on a storage go their own way: what happens to it next is no fault."""
        watch = self.watches.find(internals.storage_key(tensor))
        for saved in watch.take_uncopied() if watch else ():
            saved.tensor = saved.tensor.clone() if copy else saved.tensor.data
            saved.version = saved.tensor._version

    def _settle_early(self, saved: Saved, write: _Write, args: tuple[Any, ...]) -> None:
        if saved.moved:
            target = next(t for t, key, _ in write.targets if key == saved.watch.key)
            tick = self.tick
            self.log_write(target, saved.watch, write.operator.name, args)
            # What the operator saved of its own result stays newer than the write.
            for reference in saved.watch.uncopied:
                if (later := reference()) is not None and later.tick == tick:
                    later.tick = self.tick
        else:
            self._drop_copy(saved)  # RReLU saves its noise first, and wants the new value

    def _drop_copy(self, saved: Saved) -> None:
        if not saved.watch.shared:
            saved.copy = None
            self.copied.discard(saved)
            saved.watch.uncopied.append(weakref.ref(saved))


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _may_share_with_numpy(watch: Watch) -> bool:
    """Memory-mapped weights have fixed storage too, and copying them at every save would double the model."""
    return not isinstance(watch.base(), torch.nn.Parameter)
