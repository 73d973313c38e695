"""The lines of a file that look as if they write to a tensor, train, or unfreeze parameters.

They have not run, so only their spelling can tell. Nothing is edited on this evidence.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator

_NOT_WRITES = {"requires_grad_", "detach_", "share_memory_"}
_NOT_TENSORS = (ast.List, ast.Tuple, ast.JoinedStr, ast.ListComp, ast.Dict, ast.DictComp, ast.Set)
_PLAIN_RESULTS = {"item", "len", "size", "int", "float", "str", "time", "numel", "tolist", "format"}
_PLAIN_CONTAINERS = {"list", "dict", "set", "defaultdict", "OrderedDict", "Counter"}


def called_name(call: ast.Call) -> str:
    """`step` for `self.optimizer.step()`."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


@functools.lru_cache(maxsize=256)
def update_calls(tree: ast.AST) -> list[ast.Call]:
    """The backward passes and optimizer steps."""
    calls = []
    for node in _walk(tree, skipping="backward"):  # a custom Function's own is part of a pass
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and _is_update(node):
            calls.append(node)
    return calls


def _is_update(call: ast.Call) -> bool:
    name = called_name(call)
    if name == "step":
        text = ast.unparse(call).lower()
        return "opt" in text and "sched" not in text
    return name in ("backward", "manual_backward")


@functools.lru_cache(maxsize=256)
def unfreezings(tree: ast.AST) -> list[ast.expr]:
    """After one of these, backward passes go through layers that have saved nothing so far."""
    found: list[ast.expr] = []
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=[ast.Attribute(attr="requires_grad") as flag], value=ast.Constant(True)):
                found.append(flag)
            case ast.Expr(value=ast.Call() as call) if _unfreezes(call):
                found.append(call)
    return found


def _unfreezes(call: ast.Call) -> bool:
    """Also by a helper of the project, as in `set_requires_grad(net, True)`."""
    name = called_name(call)
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    if name == "requires_grad_" and not arguments:
        return True
    if "requires_grad" in name or "trainable" in name:
        return any(ast.unparse(argument) == "True" for argument in arguments)
    return name == "unfreeze"


def in_place_lines(tree: ast.AST) -> set[int]:
    plain_names = _plain_names(tree)
    lines = set()
    for node in _walk(tree, skipping="__init__"):
        if isinstance(node, ast.stmt | ast.expr) and _writes(node, plain_names):
            lines.add(node.lineno)
    # A constructor's writes come before any graph. The layers that it builds write later.
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and any(map(_is_inplace_flag, node.keywords)):
            lines.add(node.lineno)
    return lines


def _walk(tree: ast.AST, skipping: str) -> Iterator[ast.AST]:
    """All nodes outside the functions of that name."""
    pending = [tree]
    while pending:
        node = pending.pop()
        if not (isinstance(node, ast.FunctionDef) and node.name == skipping):
            yield node
            pending.extend(ast.iter_child_nodes(node))


def _plain_names(tree: ast.AST) -> set[str]:
    """Counters, lists and dicts."""
    names: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and (isinstance(node.value, ast.Constant) or _is_plain(node.value)):
            names.update(map(ast.unparse, node.targets))
    return names


def _writes(node: ast.AST, plain_names: set[str]) -> bool:
    match node:
        case ast.AugAssign(target=target, value=ast.Constant(value=constant)):
            return not isinstance(constant, str) and ast.unparse(target) not in plain_names
        case ast.AugAssign(value=value):
            return not _is_plain(value)
        case ast.Assign(targets=targets, value=value):
            return any(_is_item(target, plain_names) for target in targets) and not _is_plain(value)
        case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name.endswith("_"):
            initialises = ast.unparse(owner).rpartition(".")[2] == "init"
            return not (name.endswith("__") or name in _NOT_WRITES or initialises)
        case ast.Call(keywords=keywords):
            return any(keyword.arg == "out" for keyword in keywords)
    return False


def _is_inplace_flag(keyword: ast.keyword) -> bool:
    return (
        keyword.arg == "inplace" and isinstance(keyword.value, ast.Constant) and keyword.value.value is True
    )


def _is_item(target: ast.expr, plain_names: set[str]) -> bool:
    if isinstance(target, ast.Tuple):
        return any(_is_item(element, plain_names) for element in target.elts)
    if not isinstance(target, ast.Subscript) or ast.unparse(target.value) in plain_names:
        return False
    is_text = isinstance(target.slice, ast.Constant) and isinstance(target.slice.value, str)
    return not is_text and not isinstance(target.slice, ast.JoinedStr)


def _is_plain(value: ast.expr) -> bool:
    if isinstance(value, ast.Call):
        return called_name(value) in _PLAIN_RESULTS | _PLAIN_CONTAINERS
    if isinstance(value, ast.BinOp):
        return _is_plain(value.left) and _is_plain(value.right)
    return isinstance(value, _NOT_TENSORS)
