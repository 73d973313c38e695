"""Spells changes around the nodes of a parsed unit."""

from __future__ import annotations

from collections.abc import Sequence

import libcst as cst

from depinplace_codemods.edits import Change, Insert, Move, Splice
from depinplace_codemods.source import syntax
from depinplace_codemods.source.tree import Statement, Tree

_ATOMS = (cst.Name, cst.Attribute, cst.Call, cst.Subscript)


class Source(Tree):
    def _extent(self, node: cst.CSTNode) -> tuple[int, int]:
        (line, column), (end_line, end_column) = self.outer_start(node), self.outer_end(node)
        return end_line - line, end_column - column

    def prefix(self, node: cst.CSTNode, text: str, outermost: bool = False) -> Splice:
        line, column = self.outer_start(node)
        lines, columns = self._extent(node)
        return Splice(self.unit, line, column, column, text, (1, -outermost, -lines, -columns))

    def suffix(self, node: cst.CSTNode, text: str, outermost: bool = False) -> Splice:
        line, column = self.outer_end(node)
        return Splice(self.unit, line, column, column, text, (0, outermost, *self._extent(node)))

    def replace_span(
        self, start: tuple[int, int], end: tuple[int, int], text: str
    ) -> tuple[Splice, ...] | None:
        """None if the span crosses a line end."""
        return (Splice(self.unit, start[0], start[1], end[1], text),) if start[0] == end[0] else None

    def replace(self, node: cst.CSTNode, text: str) -> Splice:
        """For a node on one line."""
        (line, start), (_, end) = self.start(node), self.end(node)
        return Splice(self.unit, line, start, end, text)

    def is_one_line(self, node: cst.CSTNode) -> bool:
        return self.outer_start(node)[0] == self.outer_end(node)[0]

    def call_method(self, node: cst.BaseExpression, call: str) -> tuple[Splice, ...]:
        """`node` becomes `node.call`, in parentheses if it needs them."""
        if isinstance(node, _ATOMS) or node.lpar:
            return (self.suffix(node, f".{call}"),)
        return self.prefix(node, "("), self.suffix(node, f").{call}")

    def add_argument(self, call: cst.Call, text: str) -> Splice:
        if call.args:
            return self.suffix(call.args[-1].value, f", {text}", outermost=True)
        line, column = self.end(call)
        return Splice(self.unit, line, column - 1, column - 1, text, separator=", ")

    def brief(self, node: cst.BaseExpression) -> str:
        """A tensor's name, for a description."""
        return syntax.base_name(node) or " ".join(self.code(node).split())[:40]

    def operand(self, node: cst.BaseExpression) -> str:
        """The code of a node, in parentheses if a method or an operator would split it."""
        return self.code(node) if isinstance(node, _ATOMS) or node.lpar else f"({self.code(node)})"

    def unused_name(self, name: str) -> str:
        while any(
            not isinstance(self.parent(node), cst.Attribute) or self._is_owner(node)
            for node in self.occurrences(name)
        ):
            name += "_"
        return name

    def _is_owner(self, name: cst.Name) -> bool:
        return getattr(self.parent(name), "value", None) is name

    def lines_of(self, statement: Statement) -> list[str]:
        """Without their indentation."""
        indent = self.indent_of(statement)
        return [self.lines[number - 1].removeprefix(indent) for number in self.line_range(statement)]

    def indent_of(self, statement: cst.CSTNode) -> str:
        line = self.lines[self.start(statement)[0] - 1].lstrip("\f")
        return line[: len(line) - len(line.lstrip())]

    def first_line(self, statement: Statement) -> int:
        """With the comment lines directly above."""
        first = self.start(statement)[0]
        for empty in reversed(statement.leading_lines):
            if empty.comment is None:
                break
            first -= 1
        return first

    def last_line(self, statement: cst.CSTNode) -> int:
        return self.end(statement)[0]

    def insert_before(self, statement: cst.BaseSmallStatement, code: str) -> Change:
        line = self.parent(statement)
        if isinstance(line, cst.SimpleStatementLine) and line.body[0] is statement:
            return self.lines_before(line, code)
        return self.prefix(statement, f"{code}; ", outermost=True)

    def lines_before(self, statement: Statement, *code: str, origin: int = 0) -> Insert:
        lines = tuple(self.indent_of(statement) + line for line in code)
        return Insert(self.unit, self.start(statement)[0], True, lines, origin)

    def lines_after(self, statement: Statement, *code: str) -> Insert:
        return Insert(
            self.unit, self.last_line(statement), False, tuple(self.indent_of(statement) + c for c in code)
        )

    def move(self, statements: Sequence[Statement], beside: Statement, before: bool) -> Move:
        anchor = self.first_line(beside) if before else self.last_line(beside)
        return Move(self.unit, self.first_line(statements[0]), self.last_line(statements[-1]), anchor, before)

    def reindent(self, statements: Sequence[Statement], old: str, new: str) -> tuple[Splice, ...]:
        in_strings: set[int] = set()
        for statement in statements:
            for string in self.find(statement, (cst.SimpleString, cst.FormattedString)):
                in_strings.update(self.line_range(string)[1:])
        splices = []
        for number in range(self.first_line(statements[0]), self.last_line(statements[-1]) + 1):
            line = self.lines[number - 1]
            if number not in in_strings and line.strip() and line.startswith(old):
                splices.append(Splice(self.unit, number, 0, len(old), new, (-1,)))
        return tuple(splices)

    def wrap(self, statements: Sequence[Statement], header: str) -> tuple[Change, ...]:
        """Puts statements into a `with` block whose header names `torch`."""
        indent = self.indent_of(statements[0])
        opening = Insert(self.unit, self.first_line(statements[0]), True, (indent + header,))
        deeper = self.reindent(statements, indent, indent + self.module.default_indent)
        return (*self.import_torch(), opening, *deeper)

    def import_torch(self) -> tuple[Insert, ...]:
        """Nothing, where the name is bound already or may be, by another cell."""
        is_written_module = any(line.startswith("%%writefile") for line in self.lines)
        shares_names = self.unit.cell is not None and not is_written_module
        scope = self.scopes.get(self.module)
        if shares_names or (scope is not None and scope.assignments["torch"]):
            return ()
        lines = [line for line in self.module.body if isinstance(line, cst.SimpleStatementLine)]
        imports = [line for line in lines if isinstance(line.body[0], cst.Import | cst.ImportFrom)]
        for line in imports:
            if "__future__" not in self.code(line):
                return (self.lines_before(line, "import torch"),)
        if imports:
            return (self.lines_after(imports[-1], "import torch"),)
        has_docstring = self.module.get_docstring() is not None
        return (self.lines_before(self.module.body[int(has_docstring)], "import torch"),)
