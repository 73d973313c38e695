"""Leaves no process of a run behind.

This process is a subreaper: a descendant that loses its parent becomes its child, whatever session it has moved
to. So it has killed them all when it has no child left.
"""

from __future__ import annotations

import os
import select
import signal
from contextlib import suppress
from pathlib import Path

from depinplace.runtime.sandbox import libc


def adopt_orphans() -> None:
    with suppress(OSError):  # an emulated kernel may lack it
        libc.prctl(libc.SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    with suppress(OSError):
        libc.prctl(libc.SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def wait(child: int, cancel: int) -> int:
    """The child's exit status. It is killed once the descriptor `cancel` has input or is closed."""
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    signal.set_wakeup_fd(wake)
    try:
        while True:
            ended, status = os.waitpid(-1, os.WNOHANG)
            if ended == child:
                return os.waitstatus_to_exitcode(status)
            if ended:  # an orphan
                continue
            ready, _, _ = select.select([woken, cancel], [], [])
            if cancel in ready:
                os.kill(child, signal.SIGKILL)
                return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            os.read(woken, 4096)
    finally:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(woken)
        os.close(wake)


def kill_all(group: int) -> None:
    with suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    with suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)  # raises in the usual case, and spares the search
        while killed := list(filter(_kill, _children())):
            for child in killed:
                os.waitpid(child, 0)


def _kill(child: int) -> bool:
    try:
        os.kill(child, signal.SIGKILL)
    except PermissionError:  # it has become another user
        return False
    return True


def _children() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):
            after_name = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2]
            if int(after_name.split()[1]) == os.getpid():
                children.append(int(name))
    return children
