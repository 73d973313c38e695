"""The iterators of DataLoader, which has no public hook for a batch."""

from __future__ import annotations

from depinplace.runtime.autograd import private

around_next_batch = private.patcher("utils.data.dataloader._BaseDataLoaderIter.__next__")


def batches_so_far(iterator: object) -> int:
    """In the present epoch."""
    return getattr(iterator, "_num_yielded", 0)
