"""`loss.backward()` gets `inputs=`, so that it never reaches the network that was already updated."""

from __future__ import annotations

from collections.abc import Iterator

from depinplace_codemods.analysis import limiting
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.source.project import Project


def limit_backward(fault: Fault, project: Project) -> Iterator[Edit]:
    if fault.backward is not None and not fault.backward.training.needs_saved:
        for limit in limiting.limits(fault, project):
            yield Edit(
                (limit,), "limit the backward pass to the parameters it is for", 3.1, limits_backward=True
            )
