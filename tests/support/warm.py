"""One process that has imported torch, for many runs of depinplace to fork from."""

from depinplace.targets.servers import Servers

_STATEMENTS = (
    "import torch._dynamo",
    # Registering the tracer's kernels takes as long as a small run. They lie dormant in a run that does not trace.
    "from depinplace.runtime.programs import live; live.kept_ready().__enter__()",
)


def servers():
    return Servers(always=_STATEMENTS)
