"""Notes what autograd saves and what is written, and gives backward the values that forward saw.

Saved-tensor hooks call `pack` and `unpack`, and a kernel calls `write` for each operator that writes. A write
copies the saved tensors on its storage first. It is a fault only if backward then asks for one of them.
Any saved-tensor hook switches PyTorch's own version check off, so versions are compared here.

Those three methods set the cost of tracing. Each does the least for the common case, in which nothing that
was saved is written to.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from threading import get_ident
from typing import Any

import torch

from depinplace.runtime.autograd import engine, graph, modes
from depinplace.runtime.autograd.graph import next_sequence_number
from depinplace.runtime.autograd.kernels import Call, Operator
from depinplace.runtime.autograd.tensors import (
    NO_STORAGE,
    address_of,
    base_of,
    is_newest,
    storage_key,
    version_of,
)
from depinplace.runtime.autograd.transforms import unwrapped
from depinplace.runtime.python.sites import CallPath, Sites
from depinplace.runtime.tracing import names
from depinplace.runtime.tracing.naming import running_layer
from depinplace.runtime.tracing.saved import Inspection, Saved, Storages, Use, WriteLog, Writer, same_values
from depinplace.runtime.tracing.suspects import Suspects
from depinplace.runtime.tracing.writers import Writers

# Looking up the names and the layer of a saved tensor is slow. Each call path does it for its first few tensors,
# and again after a hit: the first time for many, as one line may run a whole network.
_INSPECTIONS = 16
_INSPECTIONS_AFTER_FIRST_HIT = 1024
_FEWEST_SAVES_BETWEEN_SWEEPS = 8192

# A call path that further saves may use without a walk of the stack: those of one thread, and of the node with
# one sequence number. None for the number means any node.
Pin = tuple[int, int | None, CallPath]
UNPINNED: Pin = 0, None, CallPath(())


@dataclass
class Hit:
    """Backward asked for a tensor that had been overwritten, or that an earlier pass would have freed."""

    saved: Saved
    writers: list[Writer]
    node: Any
    raises: bool  # PyTorch would have raised here
    bridged: bool  # backward got the old value
    was_freed: bool = False  # so PyTorch would have raised about that first
    follows_step: bool = False  # an optimizer has stepped since the pass that freed it

    @property
    def culprits(self) -> Sequence[Writer | None]:
        """None stands for a write that was not seen."""
        return self.writers or (None,)


class _Writing:
    """A write to one tensor whose operator is still running."""

    __slots__ = ("copied", "early", "operator", "tensor", "version")

    def __init__(self, operator: Operator, tensor: torch.Tensor) -> None:
        self.operator = operator
        self.tensor = tensor
        self.version = version_of(tensor)
        self.copied: Sequence[Saved] = ()  # saved by other operators
        self.early: Sequence[Saved] = ()  # saved by this operator, before it writes

    @property
    def is_done(self) -> bool:
        return version_of(self.tensor) != self.version


class Tracer:
    def __init__(self, sites: Sites, writers: Writers, for_repair: bool) -> None:
        self.sites = sites
        self.writers = writers
        self.storages = Storages()
        self.suspects = Suspects()
        self.copied: weakref.WeakSet[Saved] = weakref.WeakSet()  # those that something has written to, or may
        self.current_path: Callable[[], CallPath] = sites.current
        # A report shows one line of a save. Only the rules need the whole stack.
        self.saving_path = sites.current if for_repair else sites.innermost
        self.on_hit: Callable[[Hit], bool] = lambda hit: False
        self.on_reuse: Callable[[Saved, Use], None] = lambda saved, earlier: None
        self.tick = 0  # a clock that puts saves, writes and backward passes in order
        self.use = Use()  # the backward pass that is running, or the last one
        self.gradients_were_written = False  # by a custom backward, so later passes are measured
        self.pinned = UNPINNED
        self._inspections = _INSPECTIONS if for_repair else 0
        self._paths_hit: set[CallPath] = set()
        self._writing: dict[int, _Writing] = {}  # by storage
        # By storage: what a pass with `create_graph` has unpacked, and may save again.
        self._resaved: dict[int, weakref.ref[Saved]] = {}
        self._saves_until_sweep = _FEWEST_SAVES_BETWEEN_SWEEPS

    def pack(self, tensor: torch.Tensor, path: CallPath | None = None) -> Saved:
        saved = Saved()
        try:
            storage = tensor.untyped_storage()
            key = address_of(storage)
            is_fixed = not storage.resizable()  # as it is once numpy shares it
        except (RuntimeError, NotImplementedError):
            key, is_fixed = NO_STORAGE, False
        if path is None:
            # An operator saves its tensors one after the other, so one walk of the stack serves them all.
            thread, node, path = self.pinned
            if thread != get_ident() or (node is not None and node != next_sequence_number()):
                path = self.saving_path()
                self.pinned = get_ident(), next_sequence_number(), path
        base = base_of(tensor)
        saved.tensor = tensor.detach()
        saved.version = version_of(tensor)
        saved.key = key
        saved.source = source = weakref.ref(tensor)
        saved.base = source if base is None else weakref.ref(base)
        saved.path = path
        saved.tick = self.tick
        if is_fixed or self._resaved or key in self._writing or path.inspections < self._inspections:
            self._pack_with_care(saved, tensor, is_fixed)
        else:
            self.storages.uncopied[key].append(weakref.ref(saved))
        self._saves_until_sweep -= 1
        if self._saves_until_sweep < 0:
            self._saves_until_sweep = max(self.storages.forget_dead(), _FEWEST_SAVES_BETWEEN_SWEEPS)
        return saved

    def _pack_with_care(self, saved: Saved, tensor: torch.Tensor, has_fixed_storage: bool) -> None:
        if not self._inherit_origin(saved) and saved.path.inspections < self._inspections:
            self._inspect(saved, tensor)
        # Memory-mapped weights have fixed storage too. Copying them at every save would double the model.
        saved.is_shared = has_fixed_storage and not isinstance(saved.base(), torch.nn.Parameter)
        writing = self._writing.get(saved.key)
        if writing is not None and writing.operator.is_batch_norm:
            saved.unused = True
        elif writing is not None and not writing.is_done:
            # An operator can save what it is about to overwrite, as `z.mul_(z)` does.
            writing.early = (*writing.early, saved)
            self.keep_copy(saved)
            return
        if saved.is_shared:
            self.keep_copy(saved)
        else:
            self.storages.add(saved)

    def watch_all(self, tensors: Iterable[torch.Tensor]) -> tuple[Saved, ...]:
        """For tensors that are kept for backward where autograd checks no version."""
        watched = []
        path = self.saving_path()
        for tensor in tensors:
            if not tensor.is_inference() and not torch.nn.parameter.is_lazy(tensor):
                saved = self.pack(tensor, path)
                saved.under_hooks = True
                saved.use = self.use  # no pass unpacks it, so it never counts as waiting for one
                watched.append(saved)
        return tuple(watched)

    def _inherit_origin(self, saved: Saved) -> bool:
        """A backward with `create_graph` saves again what it unpacks. The first save is the one to repair."""
        reference = self._resaved.get(saved.key)
        first = None if reference is None else reference()
        if first is None or engine.current_node() is None:
            return False
        saved.path = first.path
        saved.inspection = first.inspection
        return True

    def _inspect(self, saved: Saved, tensor: torch.Tensor) -> None:
        saved.path.inspections += 1
        frames = self.sites.frames(sys._getframe())
        scripted = max(len(saved.path.sites) - len(frames), 0)
        holders: list[frozenset[str] | None] = [None] * scripted
        with modes.no_torch_function():
            for frame, site in zip(frames, saved.path.sites[scripted:], strict=False):
                holders.append(names.holders_at(frame, site, saved.key))
            writing = self._writing.get(saved.key)
            is_result = is_newest(tensor) or (writing is not None and writing.is_done)
        in_library = self.sites.library_site() is not None
        saved.inspection = Inspection(tuple(holders), is_result, in_library, running_layer())

    def keep_copy(self, saved: Saved) -> None:
        saved.keep_copy()
        self.storages.start_log(saved)
        self.copied.add(saved)

    def unpack(self, saved: Saved) -> torch.Tensor:
        if saved.use is None and saved.log is None:
            saved.use = self.use
        else:
            self.note_use(saved)
        if torch.is_grad_enabled():
            self._resaved[saved.key] = weakref.ref(saved)
        if saved.log is None and version_of(saved.tensor) == saved.version:
            return saved.tensor
        if saved.moved:
            return self.hit(saved, saved.tensor, raises=True)
        today = self._seen_by_pytorch(saved)
        if saved.unused or today is saved.original or same_values(today, saved.original):
            return today
        return self.hit(saved, today, raises=False)

    def note_use(self, saved: Saved) -> None:
        earlier = saved.use
        if earlier is None and saved.log is not None:
            self.suspects.note_used(saved)
        if earlier is None or earlier.freer is None:
            saved.use = self.use
        elif earlier is not self.use:
            self.on_reuse(saved, earlier)

    def _seen_by_pytorch(self, saved: Saved) -> torch.Tensor:
        """`t.data = new` reaches a saved input, which autograd holds itself, but not a saved output."""
        if saved.replacement is None:
            return saved.tensor
        data, maker = saved.replacement
        node = engine.current_node()
        is_output = node is not None and maker == graph.sequence_number(node)
        return saved.tensor if is_output else data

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
        if saved.inspection is None:
            self._inspect_more(saved.path)
        culprits = saved.writers() if bridged else []
        if raises and saved.copy is None:
            bridged = False
        was_freed = saved.use is not None and saved.use is not self.use and saved.use.freer is not None
        hit = Hit(saved, culprits or list(writers), engine.current_node(), raises, bridged, was_freed)
        return today if self.on_hit(hit) else saved.original

    def _inspect_more(self, path: CallPath) -> None:
        more = _INSPECTIONS if path in self._paths_hit else _INSPECTIONS_AFTER_FIRST_HIT
        path.inspections = min(path.inspections, -more)
        self._paths_hit.add(path)

    def backward_finished(self) -> None:
        self._resaved.clear()
        self.use = Use()

    def write(self, call: Call) -> Any:
        storages, operator, args = self.storages, call.operator, call.args
        running = []
        for target in call.targets:
            if target.is_inference():  # it has no version, and cannot have been saved
                continue
            key = storage_key(target)
            writing = _Writing(operator, unwrapped(target))
            if key in storages.uncopied or key in storages.logs:
                writing.copied = self.before_write(target, key, operator.name, args)
            self._writing[key] = writing
            running.append((key, writing))
        try:
            return operator.call(args, call.kwargs)
        finally:
            for key, writing in running:
                self._writing.pop(key, None)
                if writing.early or writing.copied:
                    self._after_write(writing, args)

    def before_write(self, tensor: torch.Tensor, key: int, operation: str, args: Any = ()) -> list[Saved]:
        """Copies the saved tensors on a storage, and logs who is about to write to it."""
        copied = self.preserve(key)
        log = self.storages.log_on(key)
        if log is not None:
            self.log_write(tensor, log, operation, args)
        return copied

    def preserve(self, key: int) -> list[Saved]:
        uncopied = self.storages.take_uncopied(key)
        for saved in uncopied:
            self.keep_copy(saved)
        return uncopied

    def log_write(self, tensor: torch.Tensor, log: WriteLog, operation: str, args: Any = ()) -> None:
        self.tick += 1
        writer = self.writers.current(self.current_path(), tensor, operation, args, log.base())
        if writer is not None:
            log.ticks[writer] = self.tick

    def release(self, tensor: torch.Tensor, copy: bool = False) -> None:
        """Lets the tensors saved on a storage go their own way: what happens to it next is no fault."""
        for saved in self.storages.take_uncopied(storage_key(tensor)):
            saved.tensor = saved.tensor.clone() if copy else saved.tensor.data
            saved.version = version_of(saved.tensor)

    def _after_write(self, writing: _Writing, args: tuple[Any, ...]) -> None:
        """Drops the copies that turn out not to be needed."""
        for saved in writing.early:
            if saved.moved:
                self._log_own_write(saved, writing, args)
                self.suspects.note_overwritten(saved)
            else:
                self._drop_copy(saved)  # RReLU saves its noise first, and wants the new value
        for saved in writing.copied:
            if not saved.moved and (saved.unused or not saved.differs()):
                self._drop_copy(saved)
            else:
                self.suspects.note_overwritten(saved)

    def _log_own_write(self, saved: Saved, writing: _Writing, args: tuple[Any, ...]) -> None:
        tick = self.tick
        self.log_write(writing.tensor, self.storages.start_log(saved), writing.operator.name, args)
        # What the operator saved of its own result stays newer than the write.
        for later in self.storages.uncopied_on(saved.key):
            if later.tick == tick:
                later.tick = self.tick

    def _drop_copy(self, saved: Saved) -> None:
        if not saved.is_shared:
            saved.copy = None
            self.copied.discard(saved)
            self.storages.add(saved)

    def suspect_writers(self) -> set[Writer]:
        """The graphs that are alive are asked too, for the writes that passed no kernel."""
        for saved in list(self.copied):
            if saved.use is None and (saved.moved or saved.replacement or saved.differs()):
                self.suspects.note_overwritten(saved)
        return self.suspects.writers()
