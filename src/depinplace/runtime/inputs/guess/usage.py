"""What one mention of a name says about its value: it is called, indexed, compared with a string, passed on."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

_TAKES_SEQUENCE = {
    "len", "enumerate", "zip", "list", "tuple", "reversed", "sum", "cat", "stack", "ModuleList",
}  # fmt: skip
_KEEPS_VALUE = {"int", "float", "deepcopy", "lower", "upper", "strip", "contiguous", "clone", "detach", "to"}


@dataclass
class Usage:
    traits: set[str] = field(default_factory=set)
    """Any of: factory, called, sequence, tested, optional, counted, arithmetic, divisor."""
    attributes: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    constants: list[Any] = field(default_factory=list)
    """What it is compared with."""
    tables: list[str] = field(default_factory=list)
    """The source of each collection that it is looked up in."""
    passed: list[tuple[str, int | str]] = field(default_factory=list)
    """The source of each callee that gets it, with the position or keyword."""
    unpacked: list[str] = field(default_factory=list)
    """The targets of `a, b = name`."""
    axes: list[str] = field(default_factory=list)
    """The targets of `b, c, h, w = name.shape`."""
    items: list[str] = field(default_factory=list)
    """The names that its items go by."""
    row: list[str] = field(default_factory=list)
    """The targets of `for a, b in name`."""
    min_length: int = 0
    min_rank: int = 0
    aliases: list[str] = field(default_factory=list)

    def absorb(self, other: "Usage") -> None:
        self.traits |= other.traits
        for name in ("attributes", "keys", "constants", "tables", "passed", "aliases", "items"):
            getattr(self, name).extend(getattr(other, name))
        self.unpacked = self.unpacked or other.unpacked
        self.axes = self.axes or other.axes
        self.row = self.row or other.row
        self.min_length = max(self.min_length, other.min_length)
        self.min_rank = max(self.min_rank, other.min_rank)


def name_of(node: ast.AST) -> str | None:
    """`dim`, `self.dim`, `config.dim` and `config["dim"]` all count as `dim`."""
    match node:
        case (
            ast.Name(id=name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name)))
        ):
            return name
    return None


def key_of(node: ast.AST) -> str | None:
    """Tells apart `dropout`, `self.dropout`, `.dropout` (a field) and `dropout[]` (an item)."""
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return f"self.{name}"
        case (
            ast.Attribute(value=ast.Name(id="F" | "nn" | "torch" | "np" | "math"))
            | ast.Subscript(slice=ast.Slice())
        ):
            return None
        case ast.Subscript(value=value) if name_of(node) is None:
            return (key := key_of(value)) and f"{key}[]"
    return (field := name_of(node)) and f".{field}"


def _constants(node: ast.AST) -> Iterator[Any]:
    match node:
        case ast.Constant(value=value) if value is not None:
            yield value
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            for item in items:
                yield from _constants(item)
        case ast.Dict(keys=keys):
            for key in filter(None, keys):
                yield from _constants(key)


def read_use(node: ast.AST, parents: dict[ast.AST, ast.AST], usage: Usage, *, constructing: bool) -> None:
    parent = parents[node]
    above = parents.get(parent)
    match parent:
        case ast.Call(func=func) if func is node:
            usage.traits.add("factory" if constructing else "called")
        case ast.Call(func=func, args=args):
            callee = name_of(func)
            if callee in _KEEPS_VALUE:
                read_use(parent, parents, usage, constructing=constructing)
            elif callee == "range":
                usage.traits.add("counted")
            elif callee == "getattr" and args[1:2] == [node]:
                usage.tables.append(f"dir({ast.unparse(args[0])})")
            elif callee in _TAKES_SEQUENCE and (args[0] is node or callee == "zip"):
                usage.traits.add("sequence")
                if isinstance(above, ast.For | ast.comprehension) and isinstance(above.target, ast.Tuple):
                    position = 1 if callee == "enumerate" else [a is node for a in args].index(True)
                    for target in above.target.elts[position:][:1]:
                        _read_loop_target(target, usage)
                if callee == "len" and isinstance(above, ast.Compare):
                    lengths = [n for n in _constants(above.comparators[0]) if isinstance(n, int)]
                    usage.min_length = max([usage.min_length, *lengths])
            else:
                usage.min_rank = max(usage.min_rank, 3 * (callee == "bmm"))
                usage.passed.append((ast.unparse(func), next(i for i, a in enumerate(args) if a is node)))
        case ast.keyword(arg=str(keyword)) if isinstance(above, ast.Call):
            usage.passed.append((ast.unparse(above.func), keyword))
        case ast.Attribute(attr=attribute):
            usage.attributes.append(attribute)
            _read_attribute(parent, parents, usage)
            if attribute in ("startswith", "endswith") and isinstance(above, ast.Call) and above.args:
                usage.constants.extend(_constants(above.args[0]))
            elif attribute in _KEEPS_VALUE and isinstance(above, ast.Call):
                read_use(above, parents, usage, constructing=constructing)
            elif isinstance(above, ast.Call) and name_of(parents[above]) == "long":  # `y.view(-1, 1).long()`
                usage.attributes.append("long")
        case ast.Subscript(value=value, slice=index) if value is node:
            _read_index(index, usage)
        case ast.Subscript(value=table):
            usage.constants.extend(_constants(table))
            usage.tables.append(ast.unparse(table))
        case ast.Compare(left=left, ops=[operator, *_], comparators=[right, *_]):
            other = right if left is node else left
            if isinstance(operator, ast.Is | ast.IsNot) and isinstance(other, ast.Constant):
                usage.traits.add("optional" if other.value is None else "tested")
            elif isinstance(operator, ast.Eq | ast.NotEq | ast.In | ast.NotIn):
                usage.constants.extend(_constants(other))
                if left is node:
                    usage.tables.append(ast.unparse(other))
        case ast.Match(cases=cases):
            values = [
                p.value for case in cases for p in ast.walk(case.pattern) if isinstance(p, ast.MatchValue)
            ]
            usage.constants.extend(constant for value in values for constant in _constants(value))
        case ast.Assign(targets=[ast.Tuple(elts=targets) | ast.List(elts=targets)]):
            usage.unpacked = usage.unpacked or [name_of(target) or "" for target in targets]
        case ast.Assign(targets=targets):
            usage.aliases.extend(filter(None, map(key_of, targets)))
        case ast.For(target=target) | ast.comprehension(target=target):
            usage.traits.add("sequence")
            _read_loop_target(target, usage)
        case ast.Starred():
            usage.traits.add("sequence")
        case ast.If(test=test) | ast.IfExp(test=test) if test is node:
            usage.traits.add("tested")
        case ast.BoolOp() if isinstance(above, ast.If | ast.IfExp):
            usage.traits.add("tested")
        case ast.UnaryOp(op=ast.Not()):
            usage.traits.add("tested")
        case ast.BinOp(left=ast.List(), op=ast.Add()) | ast.BinOp(right=ast.List(), op=ast.Add()):
            usage.traits.add("sequence")
        case ast.BinOp(op=ast.FloorDiv() | ast.Mod(), right=right) if right is node:
            usage.traits |= {"arithmetic", "divisor"}
        case ast.BinOp() | ast.AugAssign():
            usage.traits.add("arithmetic")


def _read_loop_target(target: ast.expr, usage: Usage) -> None:
    if isinstance(target, ast.Tuple | ast.List):
        usage.row = usage.row or [name_of(item) or "" for item in target.elts]
    elif key := key_of(target):
        usage.items.append(key)


def _read_index(index: ast.expr, usage: Usage) -> None:
    match index:
        case ast.Constant(value=str(key)):
            usage.keys.append(key)
        case ast.Tuple(elts=axes):
            real = [a for a in axes if not (isinstance(a, ast.Constant) and a.value in (None, ...))]
            usage.min_rank = max(usage.min_rank, len(real))
        case ast.Constant(value=int(position)):
            usage.traits.add("sequence")
            usage.min_length = max(usage.min_length, position + 1)
        case ast.Constant():
            pass
        case _:
            usage.traits.add("sequence")


def _read_attribute(node: ast.Attribute, parents: dict[ast.AST, ast.AST], usage: Usage) -> None:
    """Notes what `x.shape`, `x.size(2)`, `x.permute(0, 2, 1)` and the like say about the rank."""
    user = parents[node]
    numbers: list[Any] = []
    if isinstance(user, ast.Call) and user.func is node:
        numbers = [
            n for argument in [*user.args, *(k.value for k in user.keywords)] for n in _constants(argument)
        ]
        user = parents[user]
    if node.attr in ("shape", "size"):
        match user:
            case ast.Assign(targets=[ast.Tuple(elts=targets) | ast.List(elts=targets)]):
                if not any(isinstance(target, ast.Starred) for target in targets):
                    usage.axes = usage.axes or [name_of(target) or "" for target in targets]
            case ast.Subscript(slice=index):
                numbers = list(_constants(index))
    if node.attr in ("shape", "size", "permute", "transpose", "mean", "sum", "flatten", "softmax"):
        usage.min_rank = max([usage.min_rank, *(n + 1 for n in numbers if type(n) is int and n < 6)])
