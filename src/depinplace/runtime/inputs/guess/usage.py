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

    @property
    def strings(self) -> list[str]:
        """The strings that it is compared with, as source text."""
        return [repr(constant) for constant in self.constants if isinstance(constant, str)]

    def attributes_unknown_to(self, *kinds: type) -> list[str]:
        return [name for name in self.attributes if not any(hasattr(kind, name) for kind in kinds)]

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
            if container := key_of(value):
                return f"{container}[]"
    if field := name_of(node):
        return f".{field}"
    return None


def _target_names(targets: list[ast.expr]) -> list[str]:
    return [name_of(target) or "" for target in targets]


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
        case ast.Call(func=func) if name_of(func) in _KEEPS_VALUE:
            read_use(parent, parents, usage, constructing=constructing)
        case ast.Call():
            _read_argument(node, parent, above, usage)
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
        case ast.Compare():
            _read_comparison(node, parent, usage)
        case ast.Match(cases=cases):
            for case in cases:
                for pattern in ast.walk(case.pattern):
                    if isinstance(pattern, ast.MatchValue):
                        usage.constants.extend(_constants(pattern.value))
        case ast.Assign(targets=[ast.Tuple(elts=targets) | ast.List(elts=targets)]):
            usage.unpacked = usage.unpacked or _target_names(targets)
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


def _read_argument(node: ast.AST, call: ast.Call, above: ast.AST | None, usage: Usage) -> None:
    callee = name_of(call.func)
    position = list[ast.AST](call.args).index(node)
    if callee == "range":
        usage.traits.add("counted")
    elif callee == "getattr" and position == 1:
        usage.tables.append(f"dir({ast.unparse(call.args[0])})")
    elif callee in _TAKES_SEQUENCE and (position == 0 or callee == "zip"):
        usage.traits.add("sequence")
        if callee == "enumerate":
            position = 1
        if isinstance(above, ast.For | ast.comprehension) and isinstance(above.target, ast.Tuple):
            if position < len(above.target.elts):
                _read_loop_target(above.target.elts[position], usage)
        elif callee == "len" and isinstance(above, ast.Compare):
            for length in _constants(above.comparators[0]):
                if isinstance(length, int):
                    usage.min_length = max(usage.min_length, length)
    else:
        if callee == "bmm":
            usage.min_rank = max(usage.min_rank, 3)
        usage.passed.append((ast.unparse(call.func), position))


def _read_comparison(node: ast.AST, comparison: ast.Compare, usage: Usage) -> None:
    is_left = comparison.left is node
    other = comparison.comparators[0] if is_left else comparison.left
    match comparison.ops[0], other:
        case ast.Is() | ast.IsNot(), ast.Constant(value=None):
            usage.traits.add("optional")
        case ast.Is() | ast.IsNot(), ast.Constant():
            usage.traits.add("tested")
        case ast.Eq() | ast.NotEq() | ast.In() | ast.NotIn(), _:
            usage.constants.extend(_constants(other))
            if is_left:
                usage.tables.append(ast.unparse(other))


def _read_loop_target(target: ast.expr, usage: Usage) -> None:
    if isinstance(target, ast.Tuple | ast.List):
        usage.row = usage.row or _target_names(target.elts)
    elif key := key_of(target):
        usage.items.append(key)


def _read_index(index: ast.expr, usage: Usage) -> None:
    match index:
        case ast.Constant(value=str(key)):
            usage.keys.append(key)
        case ast.Tuple(elts=axes):
            real = [axis for axis in axes if ast.unparse(axis) not in ("None", "...")]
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
        for argument in user.args:
            numbers += _constants(argument)
        for keyword in user.keywords:
            numbers += _constants(keyword.value)
        user = parents[user]
    if node.attr in ("shape", "size"):
        match user:
            case ast.Assign(targets=[ast.Tuple(elts=targets) | ast.List(elts=targets)]):
                if ast.Starred not in map(type, targets):
                    usage.axes = usage.axes or _target_names(targets)
            case ast.Subscript(slice=index):
                numbers = list(_constants(index))
    if node.attr in ("shape", "size", "permute", "transpose", "mean", "sum", "flatten", "softmax"):
        for axis in numbers:
            if type(axis) is int and axis < 6:
                usage.min_rank = max(usage.min_rank, axis + 1)
