"""Reads a model's functions: how each uses its names, and which names lie behind a failing line."""

import ast
import inspect
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

from depinplace.runtime.inputs.guess.usage import Usage, key_of, name_of, read_use
from depinplace.runtime.inputs.guess.watcher import is_model_code

_BUILDERS = r"init|make|build|create|setup"


@dataclass
class Reading:
    """What one function's source says."""

    usages: dict[str, Usage] = field(default_factory=lambda: defaultdict(Usage))
    depends: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """For each assigned name or keyword, the names that decide its value."""
    raising: dict[int, range] = field(default_factory=dict)
    """For each line of a `raise` or `assert`, all of its lines."""
    checks: dict[int, ast.expr] = field(default_factory=dict)
    """For each line of an `assert`, or of a `raise` directly under an `if`, the condition."""
    fetched: list[str] = field(default_factory=list)
    """The keys in `options.get("key")`, which gives None and no error where one is missing."""
    pools: bool = False
    mentions: dict[int, list[str]] = field(default_factory=dict)
    """For each line, the names in its statement and in the conditions around it."""


def functions_of(target: Any) -> list[CodeType]:
    """The code of a function, or of the methods that a class has from outside torch."""
    bases = target.__mro__ if inspect.isclass(target) else ()
    # A framework's base class has hundreds of methods, none of which knows the model's arguments.
    members = [m for base in bases if len(vars(base)) < 50 or base is target for m in vars(base).values()]
    functions = [m for m in members or [target] if inspect.isfunction(m) or inspect.ismethod(m)]
    codes = [getattr(inspect.unwrap(function), "__code__", None) for function in functions]
    return [code for code in codes if code and is_model_code(code.co_filename)]


def usage_of(keys: Iterable[str], functions: Iterable[CodeType]) -> Usage:
    """How a constructor argument is used. Follows `self.activation = act`, so a use of either counts."""
    readings = [(read(code), "forward" not in code.co_name) for code in functions]
    total, names = Usage(), list(keys)
    for name in names:
        for reading, constructs in readings:
            # A local name in `forward` is not the constructor's argument of the same name.
            if name in reading.usages and (constructs or "." in name):
                total.absorb(reading.usages[name])
        names.extend(alias for alias in dict.fromkeys(total.aliases) if alias not in names)
    total.items += [f"{name}[]" for name in names]
    return total


def blamed_names(
    lines: Iterable[tuple[CodeType, int]], functions: Iterable[CodeType], quoted: Iterable[str]
) -> dict[str, int]:
    """The names behind a traceback, each with its number of steps from the failing statement."""
    lines = list(lines)
    distance = dict.fromkeys(quoted, 0)
    for depth, (code, line) in enumerate(lines):
        for name in read(code).mentions.get(line, ()):
            distance.setdefault(name, min(depth, 2))
    readings = [read(code) for code in dict.fromkeys([*(code for code, _ in lines), *functions])]
    queue = list(distance)
    for name in queue:
        for reading in readings:
            for source in reading.depends.get(name, ()):
                if source not in distance:
                    distance[source] = distance[name] + 1
                    queue.append(source)
    return distance


@lru_cache(maxsize=512)
def _read(code: CodeType, filename: str) -> Reading:
    reading = Reading()
    try:
        lines, first = inspect.getsourcelines(code)
        indented = lines[0][:1].isspace()
        tree = ast.parse("if 1:\n" * indented + "".join(lines))
    except (OSError, SyntaxError, IndexError):  # no source, or a lambda in the middle of a statement
        return reading
    ast.increment_lineno(tree, max(first, 1) - 1 - indented)
    _read_statements(tree, [], reading)
    reading.fetched = re.findall(r"""\.get\(['"](\w+)['"](?:, None)?\)""", "".join(lines))
    reading.pools = bool(re.search(r"\.mean\((dim=)?1\)", "".join(lines)))
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    for node in sorted(parents, key=lambda n: (getattr(n, "lineno", 0), getattr(n, "col_offset", 0))):
        if (key := key_of(node)) and isinstance(getattr(node, "ctx", None), ast.Load):
            builds = bool(re.search(_BUILDERS, code.co_name)) or (
                "." not in key and "forward" not in code.co_name
            )
            read_use(node, parents, reading.usages[key], constructing=builds)
    return reading


def read(code: CodeType) -> Reading:
    return _read(code, code.co_filename)  # code objects from different files can compare equal


def _names(nodes: Iterable[ast.AST]) -> list[str]:
    return [name for node in nodes for part in ast.walk(node) if (name := name_of(part)) and name != "self"]


def _read_statements(node: ast.AST, conditions: list[str], reading: Reading) -> None:
    children = list(ast.iter_child_nodes(node))
    blocks = [c for c in children if isinstance(c, ast.stmt | ast.ExceptHandler | ast.match_case)]
    own = [child for child in children if child not in blocks]
    names = [] if isinstance(node, ast.FunctionDef) else _names(own)
    if isinstance(node, ast.stmt):
        lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        if isinstance(node, ast.Raise | ast.Assert):
            reading.raising |= dict.fromkeys(lines, lines)
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)):
            last = node.body[0] if isinstance(node, ast.If) else node
            reading.checks |= dict.fromkeys(range(node.lineno, (last.end_lineno or 0) + 1), node.test)
        for line in lines:
            reading.mentions[line] = names + (conditions if isinstance(node, ast.Raise) else [])
    for part in (part for child in own for part in ast.walk(child)):
        if isinstance(getattr(part, "ctx", None), ast.Store) and (target := name_of(part)):
            reading.depends[target] += names + conditions
        elif isinstance(part, ast.keyword) and part.arg:
            reading.depends[part.arg] += _names([part.value])
        elif isinstance(part, ast.Attribute) and part.attr in ("append", "extend", "add_module"):
            reading.depends[name_of(part.value) or ""] += names + conditions
    for block in blocks:
        _read_statements(block, names + conditions, reading)
        if isinstance(block, ast.If | ast.For) and any(isinstance(n, ast.Return) for n in ast.walk(block)):
            # What follows runs only if this did not return.
            conditions = conditions + _names(n.test for n in ast.walk(block) if isinstance(n, ast.If))
