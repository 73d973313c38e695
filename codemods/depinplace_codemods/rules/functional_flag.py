"""`F.relu(x, inplace=True)` gets `inplace=False`, whether the flag is a keyword or positional."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import libcst as cst

from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.rules.underscore_method import using_result
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project


def functional_flag(fault: Fault, project: Project) -> Iterator[Edit]:
    for frame in fault.written[:1]:
        source = project[frame.site.unit]
        for call in (node for node in source.nodes_at(frame.site) if isinstance(node, cst.Call)):
            flag = syntax.inplace_flag(call)
            target = syntax.argument(call, "input", 0)
            if flag is None or target is None or not source.is_one_line(flag.value):
                continue
            switched_off = (source.replace(flag.value, "False"),)
            for edit in using_result(
                fault, project, call, target.value, switched_off, "switch `inplace` off"
            ):
                # A flag that is passed in is better switched off where it is set.
                yield edit if syntax.dotted(flag.value) == "True" else replace(edit, rank=edit.rank + 0.3)
