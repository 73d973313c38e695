"""Spells the parameters that a backward pass is for, so that the list holds in other configurations too."""

from __future__ import annotations

import re

import libcst as cst

from depinplace_codemods.analysis import flow, ordering
from depinplace_codemods.edits import Splice
from depinplace_codemods.facts.faults import Fault
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source

_OF_OPTIMIZER = re.compile(r"for group in (.+?)\.param_groups")
_FREEZES = re.compile(r"requires_grad_\((?!True\)|\))|\.requires_grad\s*=(?!=|\s*True\b)")
_NAME = re.compile(r"[^\W\d]\w*")


def limits(fault: Fault, project: Project) -> list[Splice]:
    """Ways to give the backward call `inputs=`."""
    found = ordering.backward_call(fault, project)
    if found is None or syntax.keyword(found[1], "inputs"):
        return []
    return [found[0].add_argument(found[1], f"inputs={listed}") for listed in parameter_lists(fault, *found)]


def parameter_lists(fault: Fault, source: Source, call: cst.Call) -> list[str]:
    """The run saw one iteration. In a loop over agents, the list that names a loop variable holds for all."""
    loops = (loop for loop in source.loops_around(call) if isinstance(loop, cst.For))
    varying = {syntax.dotted(target) for loop in loops for target in syntax.targets(loop.target)}
    varying |= {name for loop in source.loops_around(call)[:1] for name in flow.own_names(source, loop)}
    listed = [*(fault.backward.training.inputs if fault.backward else ()), *_of_next_step(source, call)]
    by_optimizer = [match for expression in listed if (match := _OF_OPTIMIZER.search(expression))]
    if by_optimizer:
        given = _given_to(source, by_optimizer[0][1])
        if given is None or not _is_fixed_list(given):
            listed = [text for text in listed if text == syntax.dotted(given) or _OF_OPTIMIZER.search(text)]
    if any(map(_FREEZES.search, source.lines)):  # `inputs=` raises on a frozen parameter
        listed = list(map(_only_trainable, listed))

    def is_fixed(expression: str) -> bool:
        return varying.isdisjoint(set(_NAME.findall(expression)) - {"p", "group"})

    return sorted(dict.fromkeys(listed), key=is_fixed)[:3]


def _given_to(source: Source, optimizer: str) -> cst.BaseExpression | None:
    """An optimizer's parameters, if the source shows them all in one place."""
    pairs = (pair for node in source.walk(source.module) for pair in syntax.bindings(node))
    made = [value for target, value in pairs if syntax.dotted(target) == optimizer]
    grows = any(syntax.callee(call) == "add_param_group" for call in source.calls)
    if grows or len(made) != 1 or not isinstance(made[0], cst.Call):
        return None
    argument = syntax.argument(made[0], "params", 0)
    return argument.value if argument else None


def _is_fixed_list(node: cst.BaseExpression) -> bool:
    """Whether it always names the same networks, as `G.parameters()` does."""
    match node:
        case cst.Call() if syntax.callee(node) == "parameters":
            return True
        case cst.Call() if syntax.callee(node) in ("list", "chain"):
            parts = [argument.value for argument in node.args]
        case cst.BinaryOperation():
            parts = [node.left, node.right]
        case cst.List() | cst.Tuple():
            parts = [element.value for element in node.elements]
        case _:
            return False
    return all(_is_fixed_list(part) for part in parts)


def _only_trainable(listed: str) -> str:
    if listed.endswith(" if p.requires_grad]"):
        return listed
    if listed.startswith("[p for "):
        return f"{listed[:-1]} if p.requires_grad]"
    return f"[p for p in {re.sub(r'^list[(](.*)[)]$', lambda match: match[1], listed)} if p.requires_grad]"


def _of_next_step(source: Source, call: cst.Call) -> list[str]:
    """The run knows optimizers only by plain names. The source also shows `optimizers[key].step()`."""
    for own in source.statements_around(call)[:1]:
        block = source.block_of(own)
        for node in (node for statement in block[block.index(own) + 1 :] for node in source.walk(statement)):
            match node:
                case cst.Call(
                    func=cst.Attribute(value=cst.Subscript() as owner, attr=cst.Name(value="step"))
                ):
                    return [f'[p for group in {source.code(owner)}.param_groups for p in group["params"]]']
    return []
