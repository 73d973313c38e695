"""Reads a model's functions: how each uses its names, and which names lie behind a failing line."""

import ast
import inspect
import linecache
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from types import CodeType
from typing import Any

from torch import nn

from depinplace.runtime.inputs.guess.model_code import is_model_code
from depinplace.runtime.inputs.guess.usage import Usage, key_of, name_of, read_use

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
    """The code of a function, or of the methods that a class or a model has from outside torch."""
    if isinstance(target, nn.Module):
        target = type(target)
    members = [target]
    if inspect.isclass(target):
        for base in target.__mro__:
            # A framework's base class has hundreds of methods, none of which knows the model's arguments.
            if len(vars(base)) < 50 or base is target:
                members += vars(base).values()
    codes = []
    for member in members:
        if inspect.isfunction(member) or inspect.ismethod(member):
            code = getattr(inspect.unwrap(member), "__code__", None)
            if code and is_model_code(code.co_filename):
                codes.append(code)
    return codes


def usage_of(keys: Iterable[str], functions: Iterable[CodeType]) -> Usage:
    """How a constructor argument is used. Follows `self.activation = act`, so a use of either counts."""
    functions = list(functions)
    total, names = Usage(), list(keys)
    for name in names:
        for code in functions:
            usages = read(code).usages
            # A local name in `forward` is not the constructor's argument of the same name.
            if name in usages and ("forward" not in code.co_name or "." in name):
                total.absorb(usages[name])
        for alias in total.aliases:
            if alias not in names:
                names.append(alias)
    total.items += [f"{name}[]" for name in names]
    return total


def blamed_names(
    lines: Iterable[tuple[CodeType, int]], functions: Iterable[CodeType], quoted: Iterable[str]
) -> dict[str, int]:
    """The names behind a traceback, each with its number of steps from the failing statement."""
    distance = dict.fromkeys(quoted, 0)
    codes = []
    for depth, (code, line) in enumerate(lines):
        codes.append(code)
        for name in read(code).mentions.get(line, ()):
            distance.setdefault(name, min(depth, 2))
    readings = list(map(read, dict.fromkeys([*codes, *functions])))
    queue = list(distance)
    for name in queue:
        for reading in readings:
            for source in reading.depends.get(name, ()):
                if source not in distance:
                    distance[source] = distance[name] + 1
                    queue.append(source)
    return distance


def read(code: CodeType) -> Reading:
    return _read(code, code.co_filename)  # code objects from different files can compare equal


@lru_cache(maxsize=512)
def _read(code: CodeType, filename: str) -> Reading:
    reading = Reading()
    try:
        lines, first_line = _source_lines(code)
        source, offset = "".join(lines), max(first_line, 1) - 1
        if source[:1].isspace():  # a method, which parses only inside a block
            source, offset = f"if 1:\n{source}", offset - 1
        tree = ast.parse(source)
    except (OSError, SyntaxError, IndexError):  # no source, or a lambda in the middle of a statement
        return reading
    ast.increment_lineno(tree, offset)
    _read_statements(tree, [], reading)
    _read_uses(tree, code.co_name, reading)
    reading.fetched = re.findall(r"""\.get\(['"](\w+)['"](?:, None)?\)""", source)
    reading.pools = bool(re.search(r"\.mean\((dim=)?1\)", source))
    return reading


def _source_lines(code: CodeType) -> tuple[list[str], int]:
    """`inspect` would search all of `sys.modules` first, which takes longer than most guesses."""
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    if lines and code.co_name.isidentifier():
        return list(inspect.getblock(lines)), code.co_firstlineno
    return inspect.getsourcelines(code)


def _read_uses(tree: ast.AST, function: str, reading: Reading) -> None:
    parents: dict[ast.AST, ast.AST] = {}
    for node in ast.walk(tree):
        parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
    loads = [node for node in parents if isinstance(getattr(node, "ctx", None), ast.Load)]
    is_builder = bool(re.search(_BUILDERS, function))
    for node in sorted(loads, key=attrgetter("lineno", "col_offset")):
        if key := key_of(node):
            constructing = is_builder or ("." not in key and "forward" not in function)
            read_use(node, parents, reading.usages[key], constructing=constructing)


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield from ast.walk(node)


def _names(nodes: Iterable[ast.AST]) -> list[str]:
    return [name for name in map(name_of, _walk(nodes)) if name and name != "self"]


def _read_statements(node: ast.AST, conditions: list[str], reading: Reading) -> None:
    """`conditions` are the names that decide whether `node` runs."""
    blocks: list[ast.AST] = []
    expressions = []
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
            blocks.append(child)
        else:
            expressions.append(child)
    names = []
    if not isinstance(node, ast.FunctionDef):
        names = _names(expressions)
    if isinstance(node, ast.stmt):
        _note_lines(node, names, conditions, reading)
    for part in _walk(expressions):
        if isinstance(getattr(part, "ctx", None), ast.Store) and (target := name_of(part)):
            reading.depends[target] += names + conditions
        elif isinstance(part, ast.keyword) and part.arg:
            reading.depends[part.arg] += _names([part.value])
        elif isinstance(part, ast.Attribute) and part.attr in ("append", "extend", "add_module"):
            reading.depends[name_of(part.value) or ""] += names + conditions
    for block in blocks:
        _read_statements(block, names + conditions, reading)
        if isinstance(block, ast.If | ast.For) and ast.Return in map(type, ast.walk(block)):
            # What follows runs only if this did not return.
            tests = [part.test for part in ast.walk(block) if isinstance(part, ast.If)]
            conditions = conditions + _names(tests)


def _note_lines(statement: ast.stmt, names: list[str], conditions: list[str], reading: Reading) -> None:
    lines = _lines(statement, statement)
    if isinstance(statement, ast.Raise | ast.Assert):
        reading.raising |= dict.fromkeys(lines, lines)
    match statement:
        case ast.Assert(test=test):
            reading.checks |= dict.fromkeys(lines, test)
        case ast.If(test=test, body=[ast.Raise() as raising, *_]):
            reading.checks |= dict.fromkeys(_lines(statement, raising), test)
        case ast.Raise():
            names = names + conditions
    reading.mentions |= dict.fromkeys(lines, names)


def _lines(first: ast.stmt, last: ast.stmt) -> range:
    return range(first.lineno, (last.end_lineno or last.lineno) + 1)
