"""Spells changes around the nodes of a parsed unit."""

from __future__ import annotations

from collections.abc import Sequence

import libcst as cst

from depinplace_codemods.edits import Change, Insert, Move, Splice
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
        return Splice(self.unit, line, column - 1, column - 1, text)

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
        strings = (
            n
            for s in statements
            for n in self.walk(s)
            if isinstance(n, cst.SimpleString | cst.FormattedString)
        )
        in_strings = {line for n in strings for line in range(self.start(n)[0] + 1, self.end(n)[0] + 1)}
        return tuple(
            Splice(self.unit, number, 0, len(old), new, (-1,))
            for number in range(self.first_line(statements[0]), self.last_line(statements[-1]) + 1)
            if number not in in_strings
            and self.lines[number - 1].strip()
            and self.lines[number - 1].startswith(old)
        )

    def wrap(self, statements: Sequence[Statement], header: str) -> tuple[Change, ...]:
        """Puts statements into a `with` block whose header names `torch`."""
        indent = self.indent_of(statements[0])
        opening = Insert(self.unit, self.first_line(statements[0]), True, (indent + header,))
        deeper = self.reindent(statements, indent, indent + self.module.default_indent)
        return (*self.import_torch(), opening, *deeper)

    def import_torch(self) -> tuple[Insert, ...]:
        """Nothing, where the name is bound already or may be, by another cell."""
        aliases = (
            node for node in self.walk(self.module) if isinstance(node, cst.ImportAlias) and not node.asname
        )
        imported = (alias for alias in aliases if isinstance(self.parent(alias), cst.Import))
        if self.unit.cell or any(alias.evaluated_name.partition(".")[0] == "torch" for alias in imported):
            return ()
        lines = (line for line in self.module.body if isinstance(line, cst.SimpleStatementLine))
        imports = [line for line in lines if isinstance(line.body[0], cst.Import | cst.ImportFrom)]
        first = next((line for line in imports if "__future__" not in self.code(line)), None)
        if first is None and imports:
            return (self.lines_after(imports[-1], "import torch"),)
        return (self.lines_before(first or self.module.body[-1], "import torch"),)
