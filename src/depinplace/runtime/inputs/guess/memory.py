"""Makes an allocation that is far too large fail, where it would otherwise get the process killed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

HEADROOM = 3 * 2**30


@contextmanager
def limited_memory() -> Iterator[None]:
    """A wrong shape can broadcast to terabytes in one operation, which no check before or after it sees."""
    if sys.platform != "linux":
        yield
        return
    import resource

    try:
        with open("/proc/self/statm") as file:
            limit = int(file.read().split()[5]) * resource.getpagesize() + HEADROOM
    except OSError:
        limit = None
    # Not RLIMIT_AS: CUDA reserves a great deal of address space that it never uses.
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if limit and (soft == resource.RLIM_INFINITY or limit < soft):
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
