"""A parsed unit: where each node stands, what is around it, and which node a site means."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

import libcst as cst
from libcst.metadata import CodeRange, MetadataWrapper, PositionProvider

from depinplace_codemods.facts.places import Site, Unit
from depinplace_codemods.source import syntax
from depinplace_codemods.source.magics import without_magics
from depinplace_codemods.source.text import characters, split_lines

Node = TypeVar("Node", bound=cst.CSTNode)
Result = TypeVar("Result")
Scope = cst.FunctionDef | cst.Lambda | cst.ClassDef | cst.Module
Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement
LOOPS = (cst.For, cst.While)
_TRIVIA = (cst.BaseParenthesizableWhitespace, cst.TrailingWhitespace, cst.EmptyLine, cst.Comma, cst.Dot)


class Tree:
    def __init__(self, unit: Unit, text: str) -> None:
        self.unit = unit
        self.lines = [line.rstrip("\r\n") for line in split_lines(text)]
        # libcst drops a form feed and the space before some colons, which would shift its columns.
        lines = [line.replace("\f", " ") if line.strip() else "" for line in self.lines]
        self._shift = {
            n: len(old) - len(old.lstrip("\f")) for n, old in enumerate(self.lines, 1) if old[:1] == "\f"
        }
        lines = [line[self._shift.get(number, 0) :] for number, line in enumerate(lines, 1)]
        self.module = cst.parse_module(
            "\n".join(lines if unit.cell is None else without_magics(lines)) + "\n"
        )
        self._ranges = MetadataWrapper(self.module, unsafe_skip_copy=True).resolve(PositionProvider)
        self._parents: dict[cst.CSTNode, cst.CSTNode] = {}
        self._children: dict[cst.CSTNode, list[cst.CSTNode]] = {}
        self._ending_on: dict[int, list[cst.CSTNode]] = defaultdict(list)
        self._remembered: dict[tuple[object, cst.CSTNode], Any] = {}
        self._index()

    def _index(self) -> None:
        pending: list[cst.CSTNode] = [self.module]
        while pending:
            node = pending.pop()
            children = self._children[node] = [c for c in node.children if not isinstance(c, _TRIVIA)]
            self._parents.update(dict.fromkeys(children, node))
            pending += children
            if isinstance(node, cst.BaseExpression | cst.BaseSmallStatement):
                self._ending_on[self._ranges[node].end.line].append(node)

    def start(self, node: cst.CSTNode) -> tuple[int, int]:
        return self._position(self._ranges[node], end=False)

    def end(self, node: cst.CSTNode) -> tuple[int, int]:
        return self._position(self._ranges[node], end=True)

    def _position(self, span: CodeRange, end: bool) -> tuple[int, int]:
        position = span.end if end else span.start
        return position.line, position.column + self._shift.get(position.line, 0)

    def outer_start(self, node: cst.CSTNode) -> tuple[int, int]:
        """With the node's own parentheses."""
        return self.start(parentheses[0] if (parentheses := getattr(node, "lpar", ())) else node)

    def outer_end(self, node: cst.CSTNode) -> tuple[int, int]:
        return self.end(parentheses[-1] if (parentheses := getattr(node, "rpar", ())) else node)

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def brief(self, node: cst.BaseExpression) -> str:
        """A tensor's name, for a description."""
        return syntax.dotted(syntax.base(node)) or " ".join(self.code(node).split())[:40]

    def parent(self, node: cst.CSTNode) -> cst.CSTNode | None:
        return self._parents.get(node)

    def children(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        return self._children.get(node, [])

    def walk(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        pending = [node]
        while pending:
            yield (node := pending.pop())
            pending += reversed(self.children(node))

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """The node itself comes first."""
        current: cst.CSTNode | None = node
        while current is not None:
            yield current
            current = self.parent(current)

    def enclosing(self, node: cst.CSTNode, kind: type[Node] | tuple[type[Node], ...]) -> Node | None:
        return next((ancestor for ancestor in self.ancestors(node) if isinstance(ancestor, kind)), None)

    def scope(self, node: cst.CSTNode) -> Scope:
        return next(a for a in self.ancestors(self.parent(node) or node) if isinstance(a, Scope))

    def statements_around(self, node: cst.CSTNode) -> list[Statement]:
        """The statements that hold a node and stand on lines of their own, from the inside to its scope."""
        found, scope = [], self.scope(node)
        for ancestor in self.ancestors(node):
            if ancestor is scope:
                break
            if isinstance(ancestor, Statement) and isinstance(
                self.parent(ancestor), cst.IndentedBlock | cst.Module
            ):
                found.append(ancestor)
        return found

    def block_of(self, statement: cst.CSTNode) -> Sequence[Statement]:
        body: Sequence[Statement] = getattr(self.parent(statement), "body", ())
        return body

    def loops_around(self, node: cst.CSTNode) -> list[cst.For | cst.While]:
        return [s for s in self.statements_around(node) if isinstance(s, LOOPS) and s is not node]

    @cached_property
    def calls(self) -> list[cst.Call]:
        return [node for node in self.walk(self.module) if isinstance(node, cst.Call)]

    @cached_property
    def functions(self) -> dict[str, list[cst.FunctionDef]]:
        """Functions and methods, by their own name."""
        found: dict[str, list[cst.FunctionDef]] = {}
        for node in self.walk(self.module):
            if isinstance(node, cst.FunctionDef):
                found.setdefault(node.name.value, []).append(node)
        return found

    def nodes_at(self, site: Site) -> list[cst.CSTNode]:
        """The node at a site. Without columns: the statement on that line, then all that it holds."""
        if not 0 < site.line <= site.end_line <= len(self.lines):
            return []
        if site.column is None or site.end_column is None:
            statements = (
                node
                for line in range(site.line, min(site.line + 50, len(self.lines) + 1))
                for node in self._ending_on.get(line, ())
                if isinstance(node, cst.BaseSmallStatement) and self.start(node)[0] <= site.line
            )
            statement = next(statements, None)
            return list(self.walk(statement)) if statement else []
        start = site.line, characters(self.lines[site.line - 1], site.column)
        end = site.end_line, characters(self.lines[site.end_line - 1], site.end_column)
        # Python starts a method call that spans lines at the method's name.
        around = [
            n for n in self._ending_on.get(site.end_line, ()) if self.end(n) == end and self.start(n) <= start
        ]
        around.sort(key=lambda node: (self.start(node), isinstance(node, cst.BaseExpression)))
        return around[-1:]

    def node_at(self, site: Site, kind: type[Node] | tuple[type[Node], ...]) -> Node | None:
        return next((node for node in self.nodes_at(site) if isinstance(node, kind)), None)


def remembered(analysis: Callable[[Tree, Node], Result]) -> Callable[[Tree, Node], Result]:
    """Works out an analysis once for each node. A file with many faults would take quadratic time."""

    @wraps(analysis)
    def recall(tree: Tree, node: Node) -> Result:
        if (analysis, node) not in tree._remembered:
            tree._remembered[analysis, node] = analysis(tree, node)
        return cast(Result, tree._remembered[analysis, node])

    return recall
