"""The place in the source of each instruction, on Python 3.10 too.

Python 3.11 records columns, and 3.10 only lines. But 3.10 gives each instruction the line of the syntax node
that it came from. So the file is compiled once more with a made-up line number for every node, and that
number then names the node. The two compilations differ in their jumps and padding, and the running code may
have been rewritten, as pytest does with `assert`. So they are compared line by line, and a line gets columns
only if both have the same operations on it.
"""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

Position = tuple[int | None, ...]
"""Line, end line, column and end column, as in `co_positions`."""

# The compiler adds, drops and copies these depending on line numbers. None of them runs an operator.
_LAYOUT = {"NOP", "EXTENDED_ARG", "POP_TOP", "POP_BLOCK", "POP_EXCEPT", "RETURN_VALUE", "RERAISE"}
_LAYOUT |= {"JUMP_FORWARD", "JUMP_ABSOLUTE", "ROT_TWO", "DUP_TOP"}


@dataclass(frozen=True)
class _Instruction:
    name: str
    argument: str
    slots: range
    """Its indices in the code. A frame may stand at an EXTENDED_ARG before it."""
    line: int


def positions(code: CodeType) -> list[Position]:
    """Indexed by `frame.f_lasti // 2`. The columns are None where the expression is not certain."""
    if hasattr(code, "co_positions"):
        return list(code.co_positions())
    lines = _lines(code)
    found: list[Position] = [(line, line, None, None) for line in lines]
    numbered = _numbered("".join(linecache.getlines(code.co_filename)))
    if numbered is None:
        return found
    by_line = defaultdict(list)
    for operation in _operations(code):
        by_line[operation.line].append(operation)
    twins = [numbered.by_line(twin) for twin in numbered.twins_of(code)]
    for line, operations in by_line.items():
        readings = set()
        for twin in twins:
            if _spelled(twin[line]) == _spelled(operations):
                readings.add(tuple(map(numbered.position, twin[line])))
        if len(readings) != 1:  # none matches, or two lambdas on one line do
            continue
        for operation, position in zip(operations, readings.pop(), strict=True):
            for slot in operation.slots:
                found[slot] = position
    return found


def _lines(code: CodeType) -> list[int | None]:
    lines: list[int | None] = [None] * (len(code.co_code) // 2)
    for start, end, line in code.co_lines():
        lines[start // 2 : end // 2] = [line] * ((end - start) // 2)
    return lines


def _operations(code: CodeType) -> Iterator[_Instruction]:
    lines = _lines(code)
    start = 0
    for instruction in dis.get_instructions(code):
        if instruction.opname == "EXTENDED_ARG":
            continue
        index = instruction.offset // 2
        slots, start = range(start, index + 1), index + 1
        line = lines[index]
        if line is None or instruction.opname in _LAYOUT or instruction.opname == "LOAD_CONST":
            continue
        if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            if instruction.opname in ("FOR_ITER", "SETUP_WITH"):
                yield _Instruction(instruction.opname, "", slots, line)
        else:
            yield _Instruction(instruction.opname, str(instruction.argval), slots, line)


def _spelled(operations: list[_Instruction]) -> list[tuple[str, str]]:
    return [(operation.name, operation.argument) for operation in operations]


class _Numbered:
    """A file compiled so that node `n` starts on line `2n + 2` and ends on line `2n + 3`."""

    def __init__(self, text: str) -> None:
        tree = ast.parse(text)
        self._spans: list[tuple[int, int, int, int]] = []
        self._nodes: list[Any] = [node for node in ast.walk(tree) if hasattr(node, "lineno")]
        self._calls: dict[ast.expr, ast.Call] = {}
        for index, node in enumerate(self._nodes):
            self._spans.append((node.lineno, node.end_lineno, node.col_offset, node.end_col_offset))
            node.lineno, node.end_lineno = 2 * index + 2, 2 * index + 3
            if isinstance(node, ast.Call):
                self._calls[node.func] = node
        self._codes: dict[str, list[CodeType]] = defaultdict(list)
        pending = [compile(tree, "<positions>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)]
        for code in pending:
            self._codes[code.co_name].append(code)
            pending.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))

    def twins_of(self, code: CodeType) -> Iterator[CodeType]:
        for twin in self._codes[code.co_name]:
            # IPython compiles each statement of a cell as a module of its own.
            if code.co_name == "<module>" or self._real_line(twin.co_firstlineno) == code.co_firstlineno:
                yield twin

    def by_line(self, code: CodeType) -> dict[int, list[_Instruction]]:
        found = defaultdict(list)
        for operation in _operations(code):
            found[self._real_line(operation.line)].append(operation)
        return found

    def _real_line(self, number: int) -> int:
        return self._span(number)[number % 2]

    def _span(self, number: int) -> tuple[int, int, int, int]:
        return self._spans[number // 2 - 1]

    def position(self, operation: _Instruction) -> Position:
        node = self._nodes[operation.line // 2 - 1]
        line, end_line, column, end_column = self._span(operation.line)
        if isinstance(node, ast.Attribute):
            if line != end_line:  # in a chain over several lines, Python 3.11 starts at the attribute's name
                line, column = end_line, end_column - len(node.attr)
            if operation.name == "CALL_METHOD":  # it has the line of the method's name
                _, end_line, _, end_column = self._span(self._calls[node].lineno)
        return line, end_line, column, end_column


@functools.lru_cache(maxsize=32)
def _numbered(text: str) -> _Numbered | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _Numbered(text)
    except (SyntaxError, ValueError, RecursionError):
        return None
