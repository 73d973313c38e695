"""A parsed unit: where each node stands, what is around it, and which node a site means.

libcst's metadata takes longer than parsing. Most files of a project are only searched, so positions and
scopes are worked out when they are first asked for.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, wraps
from typing import Any, Protocol, TypeVar, cast

import libcst as cst
from libcst import metadata

from depinplace_codemods.facts.places import Site, Unit
from depinplace_codemods.source.magics import without_magics
from depinplace_codemods.source.text import characters, split_lines

Node = TypeVar("Node", bound=cst.CSTNode)
Function = cst.FunctionDef | cst.Lambda
Scope = cst.FunctionDef | cst.Lambda | cst.ClassDef | cst.Module
Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement
Loop = cst.For | cst.While
Position = tuple[int, int]
LOOPS = (cst.For, cst.While)
_TRIVIA = (cst.BaseParenthesizableWhitespace, cst.TrailingWhitespace, cst.EmptyLine, cst.Comma, cst.Dot)
_LONGEST_STATEMENT = 50  # lines


class Tree:
    def __init__(self, unit: Unit, text: str) -> None:
        self.unit = unit
        self.lines = [line.rstrip("\r\n") for line in split_lines(text)]
        self.answers: dict[Any, Any] = {}  # see `remembered`
        self._form_feeds: dict[int, int] = {}
        self.module = cst.parse_module(self._parsable_text())
        self._metadata = metadata.MetadataWrapper(self.module, unsafe_skip_copy=True)
        self.parents: Mapping[cst.CSTNode, cst.CSTNode] = self._metadata.resolve(metadata.ParentNodeProvider)
        self._children: dict[cst.CSTNode, list[cst.CSTNode]] = defaultdict(list)
        for child, parent in self.parents.items():
            if not isinstance(child, _TRIVIA):
                self._children[parent].append(child)

    def _parsable_text(self) -> str:
        """libcst drops a form feed, which would shift its columns."""
        lines = []
        for number, line in enumerate(self.lines, 1):
            code = line.lstrip("\f")
            if code != line:
                self._form_feeds[number] = len(line) - len(code)
            lines.append(code.replace("\f", " ") if code.strip() else "")
        if self.unit.cell is not None:
            lines = without_magics(lines)
        return "\n".join(lines) + "\n"

    @cached_property
    def _ranges(self) -> Mapping[cst.CSTNode, metadata.CodeRange]:
        return self._metadata.resolve(metadata.PositionProvider)

    @cached_property
    def scopes(self) -> Mapping[cst.CSTNode, metadata.Scope | None]:
        return self._metadata.resolve(metadata.ScopeProvider)

    def start(self, node: cst.CSTNode) -> Position:
        return self._position(self._ranges[node].start)

    def end(self, node: cst.CSTNode) -> Position:
        return self._position(self._ranges[node].end)

    def _position(self, position: metadata.CodePosition) -> Position:
        return position.line, position.column + self._form_feeds.get(position.line, 0)

    def outer_start(self, node: cst.CSTNode) -> Position:
        """With the node's own parentheses."""
        parentheses = getattr(node, "lpar", ())
        return self.start(parentheses[0] if parentheses else node)

    def outer_end(self, node: cst.CSTNode) -> Position:
        parentheses = getattr(node, "rpar", ())
        return self.end(parentheses[-1] if parentheses else node)

    def line_range(self, node: cst.CSTNode) -> range:
        return range(self.start(node)[0], self.end(node)[0] + 1)

    def site_of(self, node: cst.CSTNode) -> Site:
        """The line on which a node starts."""
        line = self.start(node)[0]
        return Site(self.unit, line, line)

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def parent(self, node: cst.CSTNode) -> cst.CSTNode | None:
        return self.parents.get(node)

    def children(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        return self._children.get(node, [])

    def walk(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        pending = [node]
        while pending:
            node = pending.pop()
            yield node
            pending += reversed(self.children(node))

    def find(self, node: cst.CSTNode, kind: type[Node] | tuple[type[Node], ...]) -> list[Node]:
        """The nodes of a kind in or below a node, in the order of the source."""
        return [inner for inner in self.walk(node) if isinstance(inner, kind)]

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """The node itself comes first."""
        current: cst.CSTNode | None = node
        while current is not None:
            yield current
            current = self.parent(current)

    def enclosing(self, node: cst.CSTNode, kind: type[Node] | tuple[type[Node], ...]) -> Node | None:
        for ancestor in self.ancestors(node):
            if isinstance(ancestor, kind):
                return ancestor
        return None

    def scope(self, node: cst.CSTNode) -> Scope:
        for ancestor in self.ancestors(self.parent(node) or node):
            if isinstance(ancestor, Scope):
                return ancestor
        return self.module

    def statements_around(self, node: cst.CSTNode) -> list[Statement]:
        """The statements that hold a node and stand on lines of their own, from the inside to its scope."""
        found = []
        scope = self.scope(node)
        for ancestor in self.ancestors(node):
            if ancestor is scope:
                break
            in_block = isinstance(self.parent(ancestor), cst.IndentedBlock | cst.Module)
            if in_block and isinstance(ancestor, Statement):
                found.append(ancestor)
        return found

    def statement_of(self, node: cst.CSTNode) -> Statement | None:
        return next(iter(self.statements_around(node)), None)

    def block_of(self, statement: cst.CSTNode) -> Sequence[Statement]:
        body: Sequence[Statement] = getattr(self.parent(statement), "body", ())
        return body

    def loops_around(self, node: cst.CSTNode) -> list[Loop]:
        return [loop for loop in self.statements_around(node) if isinstance(loop, LOOPS) and loop is not node]

    def branches_around(self, node: cst.CSTNode) -> frozenset[cst.CSTNode]:
        """The branches that have to be taken for a node to run. A loop counts as running."""
        found = set()
        scope = self.scope(node)
        for child in self.ancestors(node):
            if child is scope:
                break
            if self._is_branch(child):
                found.add(child)
        return frozenset(found)

    def _is_branch(self, node: cst.CSTNode) -> bool:
        parent = self.parent(node)
        if isinstance(parent, cst.If | cst.IfExp):
            return node is not parent.test
        if isinstance(parent, cst.BooleanOperation):
            return node is parent.right
        return isinstance(node, cst.ExceptHandler | cst.MatchCase | cst.Else)

    @cached_property
    def _by_word(self) -> dict[str, list[cst.Name]]:
        found = defaultdict(list)
        for name in self.find(self.module, cst.Name):
            found[name.value].append(name)
        return found

    def occurrences(self, word: str) -> list[cst.Name]:
        """Wherever an identifier stands: as a variable, an attribute, a keyword or in a definition."""
        return self._by_word.get(word, [])

    def attributes(self, name: str) -> list[cst.Attribute]:
        found = []
        for occurrence in self.occurrences(name):
            parent = self.parent(occurrence)
            if isinstance(parent, cst.Attribute) and parent.attr is occurrence:
                found.append(parent)
        return found

    def method_calls(self, name: str) -> list[cst.Call]:
        found = []
        for attribute in self.attributes(name):
            call = self.parent(attribute)
            if isinstance(call, cst.Call) and call.func is attribute:
                found.append(call)
        return found

    @cached_property
    def _ending_on(self) -> dict[int, list[cst.CSTNode]]:
        found: dict[int, list[cst.CSTNode]] = defaultdict(list)
        for node in self.walk(self.module):
            if isinstance(node, cst.BaseExpression | cst.BaseSmallStatement):
                found[self.end(node)[0]].append(node)
        return found

    def nodes_at(self, site: Site) -> list[cst.CSTNode]:
        """The node at a site. Without columns: the statement on that line, then all that it holds."""
        if not 0 < site.line <= site.end_line <= len(self.lines):
            return []
        if site.column is None or site.end_column is None:
            return self._nodes_on(site.line)
        start = site.line, characters(self.lines[site.line - 1], site.column)
        end = site.end_line, characters(self.lines[site.end_line - 1], site.end_column)
        # Python starts a method call that spans lines at the method's name.
        around = []
        for node in self._ending_on.get(site.end_line, ()):
            if self.end(node) == end and self.start(node) <= start:
                around.append(node)
        around.sort(key=lambda node: (self.start(node), isinstance(node, cst.BaseExpression)))
        return around[-1:]

    def _nodes_on(self, line: int) -> list[cst.CSTNode]:
        for last_line in range(line, line + _LONGEST_STATEMENT):
            for node in self._ending_on.get(last_line, ()):
                if isinstance(node, cst.BaseSmallStatement) and self.start(node)[0] <= line:
                    return list(self.walk(node))
        return []

    def first_node_at(self, site: Site) -> cst.CSTNode | None:
        return next(iter(self.nodes_at(site)), None)

    def node_at(self, site: Site, kind: type[Node] | tuple[type[Node], ...]) -> Node | None:
        for node in self.nodes_at(site):
            if isinstance(node, kind):
                return node
        return None


class _Remembers(Protocol):
    answers: dict[Any, Any]


Owner = TypeVar("Owner", bound=_Remembers)
Key = TypeVar("Key")
Result = TypeVar("Result")


def remembered(analysis: Callable[[Owner, Key], Result]) -> Callable[[Owner, Key], Result]:
    """Works out an analysis once for each node. A file with many faults would take quadratic time."""

    @wraps(analysis)
    def recall(owner: Owner, key: Key) -> Result:
        if (analysis, key) not in owner.answers:
            owner.answers[analysis, key] = analysis(owner, key)
        return cast(Result, owner.answers[analysis, key])

    return recall


def remembered_or(
    when_recursive: Any,
) -> Callable[[Callable[[Owner, Key], Result]], Callable[[Owner, Key], Result]]:
    """As `remembered`, for an analysis that may come back to its own question. Give the cautious answer."""

    def decorate(analysis: Callable[[Owner, Key], Result]) -> Callable[[Owner, Key], Result]:
        @wraps(analysis)
        def recall(owner: Owner, key: Key) -> Result:
            if (analysis, key) not in owner.answers:
                owner.answers[analysis, key] = when_recursive
                owner.answers[analysis, key] = analysis(owner, key)
            return cast(Result, owner.answers[analysis, key])

        return recall

    return decorate
