"""Turns the project's own call of a class, such as `Net(args.width, BLOCKS)` in train.py, into `--init` text.

The script is not run. Each name in an argument is replaced by what the file binds it to, if it does so only
once: a constant, an import, the default of a parameter or of an argparse option. What cannot be told from the
source is left at its default, or guessed.
"""

import ast
import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from keyword import iskeyword
from typing import Any

from depinplace.runtime.inputs.guess.candidate import ArgumentPath
from depinplace.runtime.inputs.guess.usage import name_of
from depinplace.runtime.inputs.project.files import ProjectFile, ProjectFiles
from depinplace.runtime.inputs.signatures import passed_arguments

_MOST_DEPTH = 8
_BUILTINS = {"dict", "list", "tuple", "range", "len", "int", "float", "max", "min", "sum"}
_ALWAYS_IN_SCOPE = {"torch": "torch", "torch.nn": "nn", "functools.partial": "partial"}
# Of other functions it is not known what they do: one may load a data set.
_MAY_BE_CALLED = re.compile(rf"partial|{'|'.join(_BUILTINS)}|(.*\.)?[A-Z]\w*")


class _NotInSource(Exception):
    """The value is only known when the program runs."""


@dataclass(frozen=True)
class OwnCall:
    file: ProjectFile
    line: int
    arguments: dict[ArgumentPath, str]


def own_calls(name: str, target: Any, files: ProjectFiles) -> Iterator[OwnCall]:
    """Those that tell at least one argument."""
    for file in files.all:
        if not file.mentions(name):
            continue
        for call, function in _calls(file.tree, name, None):
            inliner = _Inliner(file, function, files)
            arguments: dict[ArgumentPath, str] = {}
            for parameter, node in passed_arguments(call, target).items():
                if text := inliner.text_of(node):
                    arguments[(parameter,)] = text
            if arguments:
                yield OwnCall(file, call.lineno, arguments)


def _calls(
    node: ast.AST, name: str, function: ast.FunctionDef | None
) -> Iterator[tuple[ast.Call, ast.FunctionDef | None]]:
    """Each with the function around it."""
    if isinstance(node, ast.FunctionDef):
        function = node
    if isinstance(node, ast.Call) and name_of(node.func) == name:
        yield node, function
    for child in ast.iter_child_nodes(node):
        yield from _calls(child, name, function)


def _bindings(scope: ast.AST, name: str) -> Iterator[ast.AST]:
    """The nodes that bind the name in a module or a function, but not in the functions inside it."""
    for node in ast.iter_child_nodes(scope):
        match node:
            case ast.Assign(targets=[ast.Name(id=bound)]) | ast.AnnAssign(target=ast.Name(id=bound)):
                if bound == name:
                    yield node
            case ast.FunctionDef(name=bound) | ast.ClassDef(name=bound) | ast.arg(arg=bound):
                if bound == name:
                    yield node
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                if name in map(_bound_by, aliases):
                    yield node
            case ast.Name(id=bound, ctx=ast.Store()) if bound == name:
                yield node
            case _:
                yield from _bindings(node, name)


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


class _Inliner(ast.NodeTransformer):
    def __init__(
        self, file: ProjectFile, function: ast.FunctionDef | None, files: ProjectFiles, depth: int = 0
    ) -> None:
        self._file, self._function, self._files, self._depth = file, function, files, depth

    def text_of(self, node: ast.expr) -> str | None:
        try:
            return ast.unparse(self._inlined(node))
        except _NotInSource:
            return None

    def _inlined(self, node: ast.expr | None) -> ast.expr:
        if node is None or self._depth > _MOST_DEPTH:
            raise _NotInSource
        deeper = _Inliner(self._file, self._function, self._files, self._depth + 1)
        inlined: ast.expr = deeper.visit(copy.deepcopy(node))
        return inlined

    def visit_Call(self, call: ast.Call) -> ast.AST:
        if name_of(call.func) in ("parse_args", "get_args"):
            return self._options()
        self.generic_visit(call)
        if not _MAY_BE_CALLED.fullmatch(ast.unparse(call.func)):
            raise _NotInSource
        return call

    def visit_Attribute(self, attribute: ast.Attribute) -> ast.AST:
        self.generic_visit(attribute)
        match attribute.value:
            case ast.Call(func=ast.Name(id="SimpleNamespace"), keywords=options):
                for option in options:
                    if option.arg == attribute.attr:
                        return option.value
                raise _NotInSource
        return attribute

    def visit_Name(self, node: ast.Name) -> ast.AST:
        bindings = []
        if self._function:
            bindings = list(_bindings(self._function, node.id))
        match bindings or list(_bindings(self._file.tree, node.id)):
            case [] if node.id in _BUILTINS:
                return node
            case [ast.Assign(value=value) | ast.AnnAssign(value=value)]:
                return self._inlined(value)
            case [ast.arg()]:
                return self._default(node.id)
            case [ast.Import() | ast.ImportFrom() as statement]:
                return _parsed(self._imported(node.id, statement))
            case [ast.FunctionDef() | ast.ClassDef()] if node.id in self._files.names_in(self._file):
                return _parsed(self._files.reference(self._file, node.id))
        raise _NotInSource

    def _default(self, name: str) -> ast.expr:
        assert self._function
        signature = self._function.args
        defaults = [
            *zip(signature.args[::-1], signature.defaults[::-1], strict=False),
            *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
        ]
        for parameter, default in defaults:
            if parameter.arg == name:
                return _Inliner(self._file, None, self._files, self._depth)._inlined(default)
        if name in ("args", "opt", "opts"):  # as in `main(parser.parse_args())`
            return self._options()
        raise _NotInSource

    def _imported(self, name: str, statement: ast.Import | ast.ImportFrom) -> str:
        alias = next(alias for alias in statement.names if _bound_by(alias) == name)
        if isinstance(statement, ast.ImportFrom):
            module = "." * statement.level + (statement.module or "")
            text = f"import_module({module!r}).{alias.name}"
            dotted = f"{module}.{alias.name}"
        else:
            module = dotted = alias.name if alias.asname else name
            text = f"import_module({module!r})"
        if dotted in _ALWAYS_IN_SCOPE:
            return _ALWAYS_IN_SCOPE[dotted]
        if self._files.is_namespace(self._file) or module.startswith("."):
            if name not in self._files.names_in(self._file):
                raise _NotInSource
            return self._files.reference(self._file, name)
        source = self._files.file_of_module(module)
        if source and alias.name in self._files.names_in(source):
            return self._files.reference(source, alias.name)
        if source and not source.is_importable:
            raise _NotInSource
        return text

    def _options(self) -> ast.expr:
        """The defaults of the file's argparse options, as a namespace."""
        defaults = {}
        for call, _ in _calls(self._file.tree, "add_argument", None):
            if option := _option(call):
                name, default = option
                if text := self.text_of(default):
                    defaults[name] = f"{name}={text}"
        if not defaults:
            raise _NotInSource
        return _parsed(f"SimpleNamespace({', '.join(defaults.values())})")


def _option(call: ast.Call) -> tuple[str, ast.expr] | None:
    """The name and the default in a call of `add_argument`."""
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    spellings = [ast.unparse(node).strip("'") for node in call.args]
    if "dest" in keywords:
        spellings = [ast.unparse(keywords["dest"]).strip("'")]
    spellings.sort(key=lambda spelling: not spelling.startswith("--"))
    name = "".join(spellings[:1]).lstrip("-").replace("-", "_")
    if not name.isidentifier() or iskeyword(name) or "required" in keywords:
        return None
    match keywords:
        case {"default": default}:
            return name, default
        case {"action": ast.Constant(value="store_true" | "store_false" as action)}:
            return name, ast.Constant(action == "store_false")
    return name, ast.Constant(None)


def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body
