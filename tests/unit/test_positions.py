"""An instruction leads to its expression, with or without `co_positions`."""

import runpy
import sys

import pytest

from depinplace.runtime.python.positions import positions
from programs import FIXTURES

OPERATORS = FIXTURES / "positions" / "operators.py"


def expressions(path):
    lines = OPERATORS.read_bytes().splitlines()
    found = []
    for code, instruction in runpy.run_path(str(path))["seen"]:
        line, _, column, end_column = positions(code)[instruction // 2]
        found.append(None if column is None else lines[line - 1][column:end_column].decode())
    return found


def test_each_operator_has_its_own_columns():
    assert expressions(OPERATORS)[:-2] == [
        *("x * 2", "x + x * 2", "é += 1"),
        *("x.note(1)", "x.note(1).note(inplace=True)", "x[0]"),
        *("note()", "note(2)", "x(i)"),
    ]


def test_twins_on_one_line_are_never_confused():
    assert expressions(OPERATORS)[-2:] in (["x + 1", "x + 2"], [None, None])


@pytest.mark.skipif(sys.version_info >= (3, 11), reason="Python records the columns itself")
def test_code_that_differs_from_its_file_has_only_lines(tmp_path):
    (path := tmp_path / "changed.py").write_text("a = b * c\nd = b + c\n")
    code = compile("a = b - c\nd = b + c\n", str(path), "exec")
    assert {position for position in positions(code) if position[0] == 1} == {(1, 1, None, None)}
    assert (2, 2, 4, 9) in positions(code)
