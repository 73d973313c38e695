"""Follows each backward pass: gathers its hits, and keeps its graph where that is needed afterwards.

One reason to keep a graph is the bridge past "backward through the graph a second time". In a run with
`keep_graphs`, every pass goes as if it had `retain_graph=True`, and the tensors that it would have freed
remember it. A later pass that asks for one of them is the fault.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from torch.optim import Optimizer

from depinplace.runtime.autograd import engine, events, graph
from depinplace.runtime.autograd.events import Pass
from depinplace.runtime.autograd.tensors import version_of
from depinplace.runtime.python.sites import CallPath
from depinplace.runtime.python.syntax import error_is_expected
from depinplace.runtime.tracing import silent_error
from depinplace.runtime.tracing.details import Describer
from depinplace.runtime.tracing.facts.updates import Updates
from depinplace.runtime.tracing.faults import Faults
from depinplace.runtime.tracing.saved import Saved, Use, Writer
from depinplace.runtime.tracing.tracer import Hit, Tracer
from depinplace_codemods.facts.faults import Backward, Fault, Frame, Kind, Write

_FREED = "Trying to backward through the graph a second time"


@dataclass(eq=False)
class _Running:
    this: Pass
    path: CallPath
    hits: list[Hit] = field(default_factory=list)

    @cached_property
    def expects_error(self) -> bool:
        return error_is_expected(self.this.frame)


class Passes:
    """With `is_live`, the user goes on with this process's gradients, so a pass that cannot be bridged raises."""

    def __init__(self, tracer: Tracer, on_new: Callable[[], None], is_live: bool) -> None:
        self._tracer = tracer
        self._is_live = is_live
        self.updates = Updates(tracer, on_new)
        self._gradient_errors = silent_error.GradientErrors()
        self.faults = Faults(self.updates, self._gradient_errors, on_new)
        self.on_error: Callable[[str, CallPath], None] = lambda message, path: None
        self._keeps_graphs = False
        self._running: dict[int, _Running] = {}  # by thread
        self._freers: dict[CallPath, Writer] = {}
        self._steps = 0
        self._stepped: dict[int, frozenset[int]] = {}  # the parameters of each optimizer, all by id
        self._first_new_node = 0  # older nodes were there when the last pass ended
        tracer.on_hit = self._hit
        tracer.on_reuse = self._reuse

    def following(self, keep_graphs: bool) -> ExitStack:
        self._keeps_graphs = keep_graphs
        stack = ExitStack()
        stack.enter_context(events.on_backward(self._backward))
        stack.enter_context(events.on_step(self._step))
        stack.enter_context(self.updates.watching())
        stack.enter_context(self._gradient_errors.watching())
        return stack

    def _step(self, optimizer: Optimizer) -> None:
        self._steps += 1
        self._stepped[events.identity_of(optimizer)] = frozenset(map(id, events.parameters_of(optimizer)))

    def _current(self) -> _Running | None:
        """A GPU runs backward on a thread of its own."""
        return self._running.get(threading.get_ident()) or next(iter(self._running.values()), None)

    def _hit(self, hit: Hit) -> bool:
        """Whether backward gets today's value, as it does in PyTorch."""
        if self._gradient_errors.let_through is not None:
            return not hit.raises and not self._gradient_errors.let_through.isdisjoint(hit.culprits)
        running = self._current()
        if running is None:
            self.faults.report_hits([hit], Describer(self._tracer.sites))
            return False
        if not running.expects_error:
            running.hits.append(hit)
        if hit.raises and (running.expects_error or (self._is_live and not hit.bridged)):
            raise _in_place_error(hit.saved)
        return running.expects_error

    def _reuse(self, saved: Saved, earlier: Use) -> None:
        running = self._current()
        if running is None or earlier.freer is None or self._gradient_errors.let_through is not None:
            return
        if running.expects_error:
            raise RuntimeError(f"{_FREED} (or directly access saved tensors after they have been freed).")
        follows_step = self._steps > earlier.steps_before
        node = engine.current_node()
        running.hits.append(Hit(saved, [earlier.freer], node, True, True, True, follows_step))

    @contextmanager
    def _backward(self, this: Pass) -> Iterator[None]:
        tracer = self._tracer
        running = _Running(this, tracer.current_path())
        freer = self._keep_graph_if_needed(running)
        self._running[threading.get_ident()] = running
        self.updates.backward_started()
        tracer.use = Use(freer, self._steps)
        try:
            with tracer.sites.continued_on_other_threads(this.frame, engine.current_node):
                yield
                if this.keep_graph:
                    self._gradient_errors.measure(this, _silent_writers(running.hits))
        except RuntimeError as error:
            if not running.expects_error:
                self._failed(str(error), running.path)
            raise
        finally:
            del self._running[threading.get_ident()]
            self._finish(running, freer)

    def _keep_graph_if_needed(self, running: _Running) -> Writer | None:
        """Returns the pass as a writer, if it would have freed the graph that it now keeps."""
        tracer, path = self._tracer, running.path
        if running.this.keep_graph:
            return None
        is_needed = (
            self._keeps_graphs
            or tracer.gradients_were_written
            or any(map(silent_error.is_changed_silently, list(tracer.copied)))  # to measure the error
        )
        if not is_needed:
            return None
        running.this.keep_graph = True
        if path not in self._freers:
            facts = Write(tuple(map(Frame, path.sites)), "backward")
            self._freers[path] = Writer(facts, path, None, frees=True)
        return self._freers[path]

    def _failed(self, message: str, path: CallPath) -> None:
        if _FREED in message:
            backward = Backward(tuple(map(Frame, path.sites)))
            self.faults.report_refused(Fault(Kind.FREED, None, backward=backward, bridged=False))
        self.on_error(message, path)

    def _finish(self, running: _Running, freer: Writer | None) -> None:
        tracer, this = self._tracer, running.this
        tracer.backward_finished()
        if running.hits:
            describer = Describer(tracer.sites, this, running.path, self._stepped, self._first_new_node)
            self.faults.report_hits(running.hits, describer)
        self.updates.backward_finished(running.path)
        self._first_new_node = graph.next_sequence_number()
        if freer and self._keeps_graphs and this.roots:
            tracer.writers.on_update(freer, this.roots[0])  # notes the names that hold a graph now


def _silent_writers(hits: list[Hit]) -> set[Writer | None]:
    writers: set[Writer | None] = set()
    for hit in hits:
        if hit.bridged and not hit.raises:
            writers.update(hit.culprits)
    return writers


def _in_place_error(saved: Saved) -> RuntimeError:
    """As PyTorch words it."""
    tensor = saved.tensor
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: [{tensor.type()} {list(tensor.shape)}] is at version "
        f"{version_of(tensor)}; expected version {saved.version} instead."
    )
