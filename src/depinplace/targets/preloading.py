"""Which of a file's imports may run once, ahead of all its runs."""

from __future__ import annotations

import ast
import os
from collections.abc import Sequence

FOR_NOTEBOOKS = ("import IPython.core.interactiveshell, nbformat, torch._dynamo",)
# Slow to import, and known to start no threads and to open no files for later use.
_FORK_SAFE = ("torch", "numpy", "torchvision", "timm", "transformers", "lightning", "pytorch_lightning")


def preloadable(tree: ast.Module, folders: Sequence[str], is_script: bool) -> tuple[str, ...]:
    """The file's opening imports of big libraries. Nothing has run before them that they could depend on."""
    statements = []
    for statement in tree.body[bool(ast.get_docstring(tree)) :]:
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            break
        modules = (
            [a.name for a in statement.names] if isinstance(statement, ast.Import) else [statement.module]
        )
        tops = {(module or "").partition(".")[0] for module in modules}
        local = any(
            os.path.exists(os.path.join(f, top + end)) for f in folders for top in tops for end in ("", ".py")
        )
        if local or (isinstance(statement, ast.ImportFrom) and statement.level):
            break
        if tops <= set(_FORK_SAFE):
            statements.append(ast.unparse(statement))
    # The first optimizer imports Dynamo, which takes as long as torch itself.
    used = {getattr(node, "attr", None) or getattr(node, "id", None) for node in ast.walk(tree)}
    signs = {"compile", "checkpoint", *(("optim", "step", "fit", "train") if is_script else ())}
    return (*statements, *["import torch._dynamo"] * bool(used & signs))
