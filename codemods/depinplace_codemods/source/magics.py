"""Makes a notebook cell parse as Python, with every other line where it was."""

from __future__ import annotations

import ast
import re
import warnings

_MAGIC = re.compile(r"\s*([%!?]|[\w.,\s]+=\s*[%!]|[\w.]+\?|(cd|ls|pwd|pip|conda|mkdir|cat|rm|cp|mv)\b)")


def without_magics(lines: list[str]) -> list[str]:
    """Blanks out IPython's lines. Only the parser can tell `% x` after a line break from a magic."""
    lines = list(lines)
    while (index := _first_magic(lines)) is not None:
        continued = lines[index].endswith("\\")
        lines[index] = lines[index][: len(lines[index]) - len(lines[index].lstrip())] + "pass"
        while continued and (index := index + 1) < len(lines):
            continued, lines[index] = lines[index].endswith("\\"), ""
    return lines


def _first_magic(lines: list[str]) -> int | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse("\n".join(lines))
    except SyntaxError as error:
        suspects = range(max((error.lineno or 0) - 2, 0), len(lines))
        return next((index for index in suspects if _MAGIC.match(lines[index])), None)
    return None
