"""A generated project, and how its files are put together from the templates in tests/fixtures/generated."""

import ast
import re
import string
import textwrap
from dataclasses import dataclass, field

from programs import FIXTURES

_TEMPLATES = FIXTURES / "generated"
_IMPORTS = {
    "argparse": "import argparse",
    "copy": "import copy",
    "dataclass": "from dataclasses import dataclass",
    "NamedTuple": "from typing import NamedTuple",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "nn": "from torch import nn",
}


@dataclass(frozen=True)
class OtherPath:
    """A way to run the project that depinplace is never told of."""

    name: str
    script: str = "train.py"
    args: tuple[str, ...] = ()
    outside: str | None = None  # the script's text, if it is no file of the project
    low_precision: bool = False


@dataclass(frozen=True)
class Program:
    family: str
    files: dict[str, str]
    other_paths: list[OtherPath] = field(default_factory=list)

    def __str__(self):
        return "".join(f"# {name}\n{text}\n" for name, text in self.files.items())


def fill(template, **slots):
    """A slot that has a line to itself takes a list of statements, and indents them."""
    lines = []
    for line in (_TEMPLATES / f"{template}.py.in").read_text().splitlines():
        value = slots.get(line.strip().removeprefix("$"))
        if isinstance(value, list):
            indent = line.partition("$")[0]
            lines += [textwrap.indent(statement, indent) for statement in value]
        else:
            lines.append(string.Template(line).substitute(slots))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()


def mentions(text, name):
    return re.search(rf"(?<![\w.]){re.escape(name)}\b", text) is not None


def _definitions(text):
    """The top-level functions and classes of a source, by name."""
    lines = text.splitlines()
    found = {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            first = min(part.lineno for part in (node, *node.decorator_list))
            found[node.name] = "\n".join(lines[first - 1 : node.end_lineno])
    return found


_PARTS = _definitions((_TEMPLATES / "parts.py").read_text())


def parts_used_by(*texts):
    """Only these go into a project, since a part that nothing uses could still make the rules wary."""
    whole = "\n".join(texts)
    return "\n\n\n".join(source for name, source in _PARTS.items() if mentions(whole, name))


def with_imports(text, files):
    """The text, with the imports that it needs from libraries and from the project's other files."""
    own = _definitions(text)
    lines = [statement for name, statement in _IMPORTS.items() if mentions(text, name)]
    for file, source in files.items():
        needed = [name for name in _definitions(source) if name not in own and mentions(text, name)]
        if needed:
            lines.append(f"from {file.removesuffix('.py')} import {', '.join(needed)}")
    return ("\n".join(lines) + f"\n\n\n{text}\n").lstrip()


def lay_out(sections, rng):
    """Files from a dict of texts in the order of their imports. A text may be merged into the next one."""
    files, pending = {}, []
    for name, text in sections.items():
        pending.append(text)
        if name == "train.py" or (text and rng.random() < 0.7):
            files[name] = with_imports("\n\n\n".join(filter(None, pending)), files)
            pending = []
    return files
