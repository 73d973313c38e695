"""The Python files around an entry, and which of them can be imported without running a program."""

import ast
import importlib
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from depinplace.runtime.inputs.guess.model_code import installed_package

_MOST_FILES = 3000
_MOST_BYTES = 2 << 20
# What the top level of a module may call, and still count as one that only defines things.
_DECLARES = re.compile(
    r"(torch|nn|np|numpy|math|logging|warnings|collections|functools|typing|os\.path|sys\.path)(?!\.save)\.[\w.]+"
    r"|dict|list|tuple|set|range|len|int|float|str|print|hasattr|partial|namedtuple|OrderedDict|TypeVar|Path"
    r"|\w*(Registry|Config|Cfg)|.*\.register\w*"
)


class ProjectFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def source(self) -> bytes:
        with suppress(OSError):
            if self.path.stat().st_size <= _MOST_BYTES:
                return self.path.read_bytes()
        return b""

    @cached_property
    def tree(self) -> ast.Module:
        try:
            return ast.parse(self.source)
        except (SyntaxError, ValueError, RecursionError):
            return ast.Module([], [])

    def mentions(self, name: str) -> bool:
        word = name.encode()
        return word in self.source and bool(re.search(rb"\b%b\b" % re.escape(word), self.source))

    @cached_property
    def module_name(self) -> str | None:
        """From the outermost folder on `sys.path` that is no package itself."""
        for folder in reversed(self.path.parents):
            if str(folder) in sys.path and not (folder / "__init__.py").exists():
                parts = self.path.relative_to(folder).with_suffix("").parts
                if all(map(str.isidentifier, parts)):
                    return ".".join(parts).removesuffix(".__init__")
        return None

    @property
    def is_importable(self) -> bool:
        if self.module_name is None:
            return False
        return self.module_name in sys.modules or all(map(_only_defines, self.tree.body))


def _only_defines(node: ast.AST) -> bool:
    if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda):
        return True
    if isinstance(node, ast.If) and re.fullmatch(r"__name__ == '__main__'", ast.unparse(node.test)):
        return True
    if isinstance(node, ast.For | ast.While | ast.With):
        return False
    if isinstance(node, ast.Call) and not _DECLARES.fullmatch(ast.unparse(node.func)):
        return False
    return all(map(_only_defines, ast.iter_child_nodes(node)))


class ProjectFiles:
    def __init__(self, entry: Any, namespace: Mapping[str, Any], roots: Sequence[str]) -> None:
        self._namespace, self._roots = namespace, roots
        defining = namespace
        if entry.__module__ != namespace.get("__name__"):
            defining = getattr(sys.modules.get(entry.__module__), "__dict__", {})
        self._is_in_namespace = defining is namespace
        self._package = (defining.get("__package__") or "").partition(".")[0]
        self.home = ProjectFile(Path(defining.get("__file__") or "").absolute())
        """The file that defines the entry."""

    @cached_property
    def all(self) -> list[ProjectFile]:
        """The nearest first."""
        folders = self._roots
        if not folders or installed_package(str(self.home.path)):
            folders = getattr(sys.modules.get(self._package), "__path__", [])
        paths = set(islice(_python_files(folders), _MOST_FILES)) - {self.home.path}
        return [self.home, *map(ProjectFile, sorted(paths, key=self._distance))]

    def _distance(self, path: Path) -> tuple[int, Path]:
        shared = set(path.parents) & set(self.home.path.parents)
        return -len(shared), path

    def file_of_module(self, name: str) -> ProjectFile | None:
        ending = "/" + name.replace(".", "/")
        for file in self.all:
            if file.path.as_posix().endswith((f"{ending}.py", f"{ending}/__init__.py")):
                return file
        return None

    def is_namespace(self, file: ProjectFile) -> bool:
        """Whether the text of a flag sees this file's names."""
        return file is self.home and self._is_in_namespace

    def names_in(self, file: ProjectFile) -> Mapping[str, Any]:
        """Imports the file, unless that would run a program."""
        if self.is_namespace(file):
            return self._namespace
        if file.module_name and file.is_importable:
            with suppress(Exception, SystemExit):
                return vars(importlib.import_module(file.module_name))
        return {}

    def reference(self, file: ProjectFile, name: str) -> str:
        """How the text of a flag names something at the top level of a file."""
        if self.is_namespace(file):
            return name
        return f"import_module({file.module_name!r}).{name}"


def _python_files(folders: Sequence[str]) -> Iterator[Path]:
    for top in folders:
        for folder, below, names in os.walk(top):
            is_environment = "pyvenv.cfg" in names or "conda-meta" in below
            below[:] = sorted(name for name in below if not name.startswith(".") and not is_environment)
            for name in sorted(names):
                if name.endswith(".py"):
                    yield Path(folder, name)
