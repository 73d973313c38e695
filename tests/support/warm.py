"""Makes thousands of runs of depinplace affordable. Nothing here changes what it finds or writes."""

import contextlib
import gc
import os
from unittest import mock

import torch

from depinplace.repair import alternatives
from depinplace.targets.servers import Servers

_STATEMENTS = (
    "import torch._dynamo",  # every optimizer imports it
    # Registering the tracer's kernels takes as long as a small run. They lie dormant in a run that does not trace.
    "from depinplace.runtime.autograd import kernels; kernels.install()",
)


@contextlib.contextmanager
def _rare_collections():
    """Syntax trees set off many collections, and each would walk through all of torch."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


@contextlib.contextmanager
def servers(*statements):
    """One process that has imported torch and run the statements, for all runs to fork from.

    Meanwhile the reports list no alternatives, each of which would cost a run after the repair is settled.
    """
    torch.set_num_threads(1)
    with (
        _rare_collections(),
        mock.patch.dict(os.environ, OMP_NUM_THREADS="1"),
        mock.patch.object(alternatives, "MOST_RUNS", 0),
        contextlib.closing(Servers(always=[*_STATEMENTS, *statements])) as shared,
    ):
        yield shared
