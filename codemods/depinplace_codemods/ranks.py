"""The order of preference among edits. The first that is proved and passes verification is the repair."""

from __future__ import annotations

from enum import IntEnum, auto


class Tier(IntEnum):
    """A fault waits for a later batch before it takes an edit from a lower tier."""

    OUT_OF_PLACE = auto()
    COPY = auto()
    REORDER = auto()
    WRAPPER = auto()
    UNSAFE = auto()


class Rank(IntEnum):
    # The write goes away.
    OUT_OF_PLACE = auto()
    LAYER_FLAG = auto()
    PASSED_FLAG = auto()  # a flag that is passed in is better switched off where it is set
    # The write stays, and something is copied.
    COPY = auto()
    WRITABLE_VIEWS = auto()
    OUT_OF_PLACE_WITH_CAST = auto()  # for a dtype that only another configuration would change
    LIKELY_COPY = auto()  # the run had no name for the tensor
    GUARDED_COPY = auto()  # of what may be None or a number
    WRITE_BACK = auto()
    INFERENCE_MODE = auto()  # it copies nothing, but slows down all that the block computes
    SHARED_LAYER_FLAG = auto()  # it also changes layers or calls that do no harm
    # The training loop changes, and each step gets the same gradients.
    DETACH = auto()
    RETAIN_GRAPH = auto()
    LIMIT_BACKWARD = auto()
    DETACH_EARLIER = auto()  # in a loss that is computed before the update
    BACKWARD_FIRST = auto()
    SWAP_UPDATES = auto()
    SPLIT_LOOP = auto()
    COPY_PARAMETER = auto()  # at every step, which is why a later update is better
    GRADIENTS_FIRST = auto()
    GRADIENTS_PER_TERM = auto()
    SPLIT_BACKWARD = auto()
    # The last resort.
    WRAPPER = auto()
    WRAPPER_IN_MODEL = auto()  # that the project may script or transform, so its caller is wrapped first
    # The mathematics changes. First come the edits that keep each loss training what it trained.
    NO_GRAD = auto()
    CUT_GRAPH = auto()
    RECOMPUTE = auto()

    @property
    def tier(self) -> Tier:
        return max(tier for first, tier in _FIRST_RANKS.items() if first <= self)


_FIRST_RANKS = {
    Rank.OUT_OF_PLACE: Tier.OUT_OF_PLACE,
    Rank.COPY: Tier.COPY,
    Rank.DETACH: Tier.REORDER,
    Rank.WRAPPER: Tier.WRAPPER,
    Rank.NO_GRAD: Tier.UNSAFE,
}
