"""Finds the classes and factories of a project that may build a given class.

It goes by names alone: whatever mentions the class uses it, and so does whatever mentions a user. Only building
a network shows whether it really does.
"""

import ast
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from depinplace.runtime.inputs.guess.usage import name_of
from depinplace.runtime.inputs.project.files import ProjectFile, ProjectFiles
from depinplace.runtime.inputs.signatures import is_module_class, required

_MOST_FILES = 12
_LARGE = r"large|huge|giant|_x+l|_l\b|_h\b|101|152|200"


@dataclass(frozen=True)
class Network:
    name: str
    file: ProjectFile
    build: Any

    @property
    def family(self) -> str:
        return re.split(r"\d*(?:_|$)", self.name)[0]

    @property
    def is_large(self) -> bool:
        return bool(re.search(_LARGE, self.name))


def networks_using(name: str, files: ProjectFiles) -> Iterator[Network]:
    """File by file, from the one that defines the class to those that import from it."""
    pending, seen = [(files.home, {name})], {files.home}
    with_parameters: list[Network] = []
    for file, imported in pending:
        users = _users(file, imported)
        for network in _in_order(_networks(file, users, imported, files)):
            if required(network.build):
                with_parameters.append(network)
            else:
                yield network
        for other in files.all:
            if len(seen) < _MOST_FILES and other not in seen and (taken := _taken(other, file, users)):
                seen.add(other)
                pending.append((other, taken))
    # The defaults of a network are real, while the arguments that it needs are one more guess.
    yield from with_parameters


def _mentioned(node: ast.AST) -> set[str]:
    return set(filter(None, map(name_of, ast.walk(node))))


def _bound(statement: ast.AST) -> set[str]:
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target):
            return _mentioned(target)
    return set()


def _depending_on(names: set[str], statements: list[Any]) -> set[str]:
    """`names`, and those that the statements bind to something that depends on them."""
    names = set(names)
    definitions = [(_bound(statement), _mentioned(statement)) for statement in statements]
    while True:
        count = len(names)
        for bound, mentioned in definitions:
            if mentioned & names:
                names |= bound
        if len(names) == count:
            return names


def _users(file: ProjectFile, names: set[str]) -> set[str]:
    return _depending_on(names, file.tree.body)


def _taken(file: ProjectFile, source: ProjectFile, names: set[str]) -> set[str]:
    """Those of the names in `source` that `file` mentions without defining them itself."""
    if not (file.mentions(source.path.stem) or file.mentions(source.path.parent.name)):
        return set()
    taken = set(filter(file.mentions, names))
    if taken:
        for statement in file.tree.body:
            taken -= _bound(statement)
    return taken


def _networks(file: ProjectFile, users: set[str], imported: set[str], files: ProjectFiles) -> list[Network]:
    networks = []
    for statement in file.tree.body:
        if not isinstance(statement, ast.ClassDef | ast.FunctionDef):
            continue
        if statement.name not in users or statement.name in imported:
            continue
        if isinstance(statement, ast.FunctionDef) and not _is_factory(statement, users):
            continue
        build = files.names_in(file).get(statement.name)
        if inspect.isfunction(build) or is_module_class(build):
            networks.append(Network(statement.name, file, build))
    return networks


def _is_factory(function: ast.FunctionDef, users: set[str]) -> bool:
    """Whether it returns what it builds. No other function of the project is called."""
    if _mentioned(function) & {"backward", "fit"}:
        return False
    body = list(_own_nodes(function))
    built = _depending_on(users, body)
    return any(isinstance(node, ast.Return) and _mentioned(node) & built for node in body)


def _own_nodes(function: ast.AST) -> Iterator[ast.AST]:
    """Without the insides of nested definitions, whose `return` is not the function's."""
    for node in ast.iter_child_nodes(function):
        yield node
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield from _own_nodes(node)


def _in_order(networks: list[Network]) -> list[Network]:
    """One of each family before a second of any, as `resnet18` and `resnet34` have the same parts."""
    small_families = {network.family for network in networks if not network.is_large}
    earlier: Counter[str] = Counter()
    places = {}
    for network in networks:
        if network.is_large and network.family in small_families:
            continue
        places[network] = network.is_large, earlier[network.family], inspect.isclass(network.build)
        earlier[network.family] += 1
    return sorted(places, key=places.__getitem__)
