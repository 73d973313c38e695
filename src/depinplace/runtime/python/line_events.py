"""The one owner of Python's trace function.

A thread has a single trace function. Python calls it as each function starts, and what it returns is then
called for the lines of that frame. A frame's own function is only called while its thread has one as well, so
whoever follows a frame keeps tracing switched on until `follow`'s callback is done.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

TraceFunction = Callable[[FrameType, Any, Any], Any]


def current() -> TraceFunction | None:
    return sys.gettrace()


def start(on_call: TraceFunction) -> None:
    """Traces this thread, and the threads that start from now on."""
    threading.settrace(on_call)
    sys.settrace(on_call)


def pause(on_call: TraceFunction) -> None:
    """Stops tracing this thread, unless another function has taken over."""
    if sys.gettrace() == on_call:
        sys.settrace(None)


@contextmanager
def restored() -> Iterator[None]:
    """Undoes whatever the block did to the trace functions."""
    previous, for_threads = sys.gettrace(), threading.gettrace()
    try:
        yield
    finally:
        sys.settrace(previous)
        threading.settrace(for_threads)


@contextmanager
def tracing(on_call: TraceFunction | None) -> Iterator[None]:
    """In the block, this thread is traced by `on_call` alone, or not at all."""
    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


def follow(frame: FrameType, on_event: TraceFunction) -> None:
    """Calls back for the further lines of a frame that is already running in this thread."""
    frame.f_trace = on_event
    previous = sys.gettrace()

    def on_call(frame: FrameType, event: Any, arg: Any) -> Any:
        return previous and previous(frame, event, arg)

    sys.settrace(on_call)
