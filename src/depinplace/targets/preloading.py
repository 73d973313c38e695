"""Which of a file's imports may run once, ahead of all its runs."""

from __future__ import annotations

import ast
import os
from collections.abc import Sequence

FOR_NOTEBOOKS = ("import IPython.core.interactiveshell, torch._dynamo",)
# Slow to import, and known to start no threads and to open no files for later use. The server checks that they
# have left the GPU alone. Of torch, only the parts that are known to do so are listed.
_PACKAGES = ("numpy", "torchvision", "timm", "transformers", "lightning", "pytorch_lightning")
_PARTS_OF_TORCH = ("torch.nn", "torch.optim", "torch.autograd", "torch.utils.data", "torch.utils.checkpoint")
LIBRARIES = ("torch", *_PACKAGES)

# The first optimizer imports Dynamo, which takes as long as torch itself.
_NEEDS_DYNAMO = {"compile", "checkpoint"}
_TRAINS = {"optim", "step", "fit", "train"}


def preloadable(tree: ast.Module, folders: Sequence[str], is_script: bool) -> tuple[str, ...]:
    """The file's opening imports of big libraries. Nothing has run before them that they could depend on."""
    statements = []
    body = tree.body[1:] if ast.get_docstring(tree) else tree.body
    for statement in body:
        modules = _modules_of(statement)
        if not modules or any(_is_local(module, folders) for module in modules):
            break
        if all(map(_is_allowed, modules)):
            statements.append(ast.unparse(statement))
    names = _names_in(tree)
    if names & _NEEDS_DYNAMO or (is_script and names & _TRAINS):
        statements.append("import torch._dynamo")
    return tuple(statements)


def _modules_of(statement: ast.stmt) -> list[str]:
    """What an absolute import may load. `from torch.utils import x` may load `torch.utils.x`."""
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    if isinstance(statement, ast.ImportFrom) and not statement.level:
        return [f"{statement.module}.{alias.name}" for alias in statement.names]
    return []


def _is_local(module: str, folders: Sequence[str]) -> bool:
    top = module.partition(".")[0]
    for folder in folders:
        path = os.path.join(folder, top)
        if os.path.exists(path) or os.path.exists(f"{path}.py"):
            return True
    return False


def _is_allowed(module: str) -> bool:
    return any(f"{module}.".startswith(f"{allowed}.") for allowed in (*_PACKAGES, *_PARTS_OF_TORCH))


def _names_in(tree: ast.Module) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.Name):
            names.add(node.id)
    return names
