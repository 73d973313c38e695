"""Where optimizers share parameters, the second loss has its gradients taken before the first step."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import crossing, limiting, ordering
from depinplace_codemods.edits import Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project


def gradients_first(fault: Fault, project: Project) -> Iterator[Edit]:
    found, called = ordering.meeting(fault, project), ordering.backward_call(fault, project)
    if found is None or called is None or found.write > found.backward:
        return
    source, call = called
    line, loss = found.block[found.backward], ordering.loss_of(call)
    alone = (
        isinstance(line, cst.SimpleStatementLine)
        and len(line.body) == 1
        and source.parent(call) is line.body[0]
    )
    if (
        not alone
        or loss is None
        or not source.is_one_line(call)
        or any(not a.keyword for a in call.args if a.value is not loss)
    ):
        return
    start = ordering.update_start(found)
    if crossing.may_change(source, found.block[start : found.backward], [loss]):
        return
    # Under a condition, the `zero_grad` that makes a plain assignment right may be skipped.
    is_zeroed = not crossing.may_touch_gradients(fault, source, found.block)
    taken = {node.value for node in source.walk(source.scope(call)) if isinstance(node, cst.Name)}
    stem = (syntax.dotted(loss) or "").rpartition(".")[2].replace("loss", "").strip("_")
    grads, parameter, grad = (_unused(name, taken) for name in (f"{stem}_grads".lstrip("_"), "param", "grad"))
    step = found.block[found.write]
    for listed in limiting.parameter_lists(fault, source, call):
        taking = f"{grads} = torch.autograd.grad({source.code(loss)}, {listed}, retain_graph=True, allow_unused=True)"
        first = source.lines_before(found.block[start], taking, origin=source.start(call)[0])
        loop = source.replace(call, f"for {parameter}, {grad} in zip({listed}, {grads}):")
        accumulated = (
            f"{grad} if {parameter}.grad is None else {parameter}.grad + (0 if {grad} is None else {grad})"
        )
        for order, value in enumerate([grad, accumulated] if is_zeroed else [accumulated]):
            body = source.lines_after(line, f"{source.module.default_indent}{parameter}.grad = {value}")
            yield Edit(
                (*source.import_torch(), first, loop, body),
                f"take the gradients before `{source.code(step).strip().splitlines()[-1].strip()}`",
                3.6 + order / 10,
                note=ordering.RECOMPUTE_NOTE,
                limits_backward=True,
            )


def _unused(name: str, taken: set[str]) -> str:
    while name in taken - {"grad"}:
        name += "_"
    return name
