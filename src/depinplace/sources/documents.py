"""A user's file as text units, and the same bytes again with some units replaced."""

from __future__ import annotations

import ast
import os
import tokenize
import warnings
from collections.abc import Mapping
from pathlib import Path

from depinplace.protocol.errors import CannotCheck
from depinplace.protocol.notebooks import code_cells
from depinplace.protocol.programs import is_notebook
from depinplace.sources import notebook_json
from depinplace_codemods.facts.places import Unit
from depinplace_codemods.source.text import split_lines

MOST_SOURCE_BYTES = 2 << 20
MOST_NOTEBOOK_BYTES = 256 << 20
MOST_NESTING = 200


def display(path: str) -> str:
    """Relative to the working directory, with forward slashes."""
    try:
        return Path(os.path.relpath(path, os.path.realpath(os.getcwd()))).as_posix()
    except ValueError:  # on another drive
        return Path(path).as_posix()


def _encoding(data: bytes) -> str:
    """Python takes a GBK comment on or above the coding line. `detect_encoding` wants those lines in UTF-8."""
    lines = (line.decode(errors="ignore").encode() for line in data[:4096].splitlines(keepends=True))
    return tokenize.detect_encoding(lines.__next__)[0]


class Document:
    def __init__(self, path: str) -> None:
        self.path = path
        self._is_notebook = is_notebook(path)
        limit = MOST_NOTEBOOK_BYTES if self._is_notebook else MOST_SOURCE_BYTES
        try:
            if os.path.getsize(path) > limit:
                raise CannotCheck(f"{display(path)} is larger than the limit of {limit >> 20} MiB.")
            self.data = Path(path).read_bytes()
            self.encoding = _encoding(self.data)
            self.text = self.data.decode(self.encoding)
        except OSError as error:
            raise CannotCheck(f"Cannot read {display(path)}: {error.strerror}.") from None
        except (SyntaxError, UnicodeError) as error:
            raise CannotCheck(
                f"Cannot decode {display(path)}: {error}. Save it as UTF-8, or name its encoding in a coding line."
            ) from None
        self.units = {Unit(path): self.text}
        if self._is_notebook:
            self.units = self._read_cells()

    def _read_cells(self) -> dict[Unit, str]:
        try:
            return {Unit(self.path, cell.number): cell.source for cell in code_cells(self.text)}
        except KeyError as error:
            cause = f"it lacks {error}"
        except (ValueError, TypeError, RecursionError) as error:
            cause = str(error)
        raise CannotCheck(
            f"{display(self.path)} is not a notebook in format 3 or 4: {cause}. "
            "If it is an older one, open it in Jupyter and save it."
        )

    def syntax(self) -> ast.Module:
        """Parses a Python file, so that a bad one is refused before anything runs."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(self.text, display(self.path))
        except SyntaxError as error:
            place = f"{display(self.path)}:{error.lineno}" if error.lineno else display(self.path)
            raise CannotCheck(
                f"{place}: syntax error: {error.msg}\n    {(error.text or '').strip()}"
            ) from None
        except (RecursionError, MemoryError):
            tree = None
        except ValueError as error:
            raise CannotCheck(f"{display(self.path)} is not Python source: {error}.") from None
        if tree is None or _depth(tree) > MOST_NESTING:
            raise CannotCheck(f"{display(self.path)} nests deeper than the limit of {MOST_NESTING} levels.")
        return tree

    def with_units(self, texts: Mapping[Unit, str]) -> bytes:
        if self._is_notebook:
            cells = {unit.cell: text for unit, text in texts.items() if unit.cell is not None}
            return notebook_json.replace_sources(self.text, cells).encode(self.encoding)
        # Some encodings have two byte sequences for one character, so untouched lines keep their own bytes.
        encoding = self.encoding.removesuffix("-sig")
        mark = "".encode(self.encoding)  # the byte order mark, if there is one
        old_bytes = self.data[len(mark) :].splitlines(keepends=True)
        stored = dict(zip(split_lines(self.text), old_bytes, strict=False))
        lines = split_lines(texts[Unit(self.path)])
        return mark + b"".join(stored.get(line) or line.encode(encoding) for line in lines)


def _depth(tree: ast.AST) -> int:
    level, depth = [tree], 0
    while level:
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        depth += 1
    return depth


class Documents(dict[str, Document]):
    """Each file is read once, by its real path."""

    def __missing__(self, path: str) -> Document:
        self[path] = document = Document(path)
        return document

    def text(self, unit: Unit) -> str:
        return self[unit.path].units.get(unit, "")

    def file_line(self, cell: Unit, line: int) -> int:
        return notebook_json.file_line(self[cell.path].text, cell.cell or 1, line)

    def edited(self, texts: Mapping[Unit, str]) -> dict[str, bytes]:
        by_path: dict[str, dict[Unit, str]] = {}
        for unit, text in texts.items():
            by_path.setdefault(unit.path, {})[unit] = text
        return {path: self[path].with_units(units) for path, units in by_path.items()}
