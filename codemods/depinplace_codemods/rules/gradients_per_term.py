"""A loop sums losses while it changes the weights, as in first-order MAML. Each has its gradients taken at once."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis.training import cutting, limiting, ordering, sums
from depinplace_codemods.edits import Change, Edit
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.ranks import Rank
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source

_HOLDS = f"the loss is this sum on every path, its gradients arrive where they did, and {cutting.HOLDS}"


def gradients_per_term(fault: Fault, project: Project) -> Iterator[Edit]:
    block, call = ordering.block_of(fault, project), ordering.backward_call(fault, project)
    loss = ordering.plain_loss(project, call) if call else None
    if block is None or call is None or loss is None or block.write > block.backward:
        return
    source, line = block.source, block.statements[block.backward]
    summed = sums.sum_behind(project, loss) if project.source_of(call).statement_of(call) is line else None
    limit = limiting.limit(project, block.facts, block.names, call, block.training.wanted)
    if summed is None or limit is None or not all(_has_own_line(source, term) for term in summed.terms):
        return
    pairs, listed = source.unused_name("term_grads"), source.unused_name("params")
    parameter, gradient = source.unused_name("param"), source.unused_name("grad")
    changes: list[Change] = [
        *source.import_torch(),
        source.lines_after(summed.start, f"{listed}, {pairs} = {limit.listed}, []"),
    ]
    for term in summed.terms:
        changes += _taking(source, term, listed, pairs)
    share = gradient + summed.scaling
    # `autograd.grad` may return one tensor for two parameters, so each `.grad` has to be a new one.
    first = share if summed.scaling else f"{gradient}.clone()"
    added = f"{first} if {parameter}.grad is None else {parameter}.grad + {share}"
    indent = source.module.default_indent
    changes += [
        source.replace(call, f"for {parameter}, {gradient} in {pairs}:"),
        source.lines_after(
            line, f"{indent}if {gradient} is not None:", f"{indent * 2}{parameter}.grad = {added}"
        ),
    ]
    yield Edit(
        tuple(changes),
        f"take the gradients of each term of `{source.brief(loss)}` before the weights change",
        Rank.GRADIENTS_PER_TERM,
        _HOLDS,
        limit.obstacle or limit.may_be_empty or cutting.gradient_hook(project),
        limits_backward=True,
        split_roots=((source.unit, source.start(call)[0]), (source.unit, 0)),
    )


def _has_own_line(source: Source, term: cst.BaseExpression) -> bool:
    line = source.statement_of(term)
    return isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1 and source.is_one_line(term)


def _taking(source: Source, term: cst.BaseExpression, listed: str, pairs: str) -> list[Change]:
    line = source.statement_of(term)
    assert line is not None
    name, naming, changes = source.code(term), [], list[Change]()
    if syntax.dotted(term) is None:  # it is computed only once
        name = source.unused_name("term")
        naming = [f"{name} = {source.code(term)}"]
        changes += source.replace_span(source.outer_start(term), source.outer_end(term), name) or ()
    gradients = f"torch.autograd.grad({name}, {listed}, retain_graph=True, allow_unused=True)"
    return [*changes, source.lines_before(line, *naming, f"{pairs} += zip({listed}, {gradients})")]
