"""The one owner of Python's trace function.

A thread has a single trace function. Python calls it as each function starts, and what it returns is then
called for the lines of that frame. A frame's own function is only called while its thread has one as well, so
tracing stays switched on for as long as `on_leaving` waits for a frame.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

TraceFunction = Callable[[FrameType, Any, Any], Any]


class _Followed(threading.local):
    frames = 0


_followed = _Followed()


def _ignore_calls(frame: FrameType, event: Any, arg: Any) -> None:
    return None


def current() -> TraceFunction | None:
    return sys.gettrace()


def start(on_call: TraceFunction) -> None:
    """Traces this thread, and the threads that start from now on."""
    threading.settrace(on_call)
    sys.settrace(on_call)


def pause(on_call: TraceFunction) -> None:
    """Stops tracing this thread, unless another function has taken over."""
    if sys.gettrace() == on_call:
        sys.settrace(_ignore_calls if _followed.frames else None)


def is_free() -> bool:
    """Whether nobody is listening to this thread's calls."""
    return sys.gettrace() in (None, _ignore_calls)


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


def on_leaving(frame: FrameType, lines: range, callback: Callable[[bool], None]) -> None:
    """Calls back once a running frame of this thread has left some lines, with whether an exception made it."""
    other = frame.f_trace
    is_unwinding = False

    def on_event(frame: FrameType, event: Any, arg: Any) -> Any:
        nonlocal is_unwinding
        if other:
            other(frame, event, arg)
        if event == "exception":
            is_unwinding = not issubclass(arg[0], StopIteration)
        elif event == "return" or frame.f_lineno not in lines:
            frame.f_trace = other
            _followed.frames -= 1
            callback(is_unwinding)
            return other
        elif sys.exc_info()[1] is None:  # it has been handled
            is_unwinding = False
        return on_event

    frame.f_trace = on_event
    _followed.frames += 1
    if sys.gettrace() is None:
        sys.settrace(_ignore_calls)
