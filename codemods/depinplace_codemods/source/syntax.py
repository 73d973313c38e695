"""What an expression says by its form alone. Whatever has to be proved is in `analysis`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from depinplace_codemods.source import operations
from depinplace_codemods.source.tree import Function

_USUAL_NAMES_OF_TORCH = {"torch", "F", "nn", "np", "functional", "T", "th"}


def dotted(node: cst.CSTNode | None) -> str | None:
    """`a.b.c`, or None for anything but a chain of names."""
    if isinstance(node, cst.Name):
        return node.value
    if isinstance(node, cst.Attribute) and (owner := dotted(node.value)):
        return f"{owner}.{node.attr.value}"
    return None


def root(path: str) -> str:
    return path.partition(".")[0]


def last_name(path: str) -> str:
    return path.rpartition(".")[2]


def callee(call: cst.Call) -> str:
    """The last name of what is called."""
    if isinstance(call.func, cst.Attribute):
        return call.func.attr.value
    return dotted(call.func) or ""


def receiver(call: cst.Call) -> cst.BaseExpression | None:
    """`a` in `a.b()`."""
    return call.func.value if isinstance(call.func, cst.Attribute) else None


def is_in_place(call: cst.Call) -> bool:
    name = callee(call)
    return name.endswith("_") and not name.endswith("__")


def is_constant(node: cst.CSTNode) -> bool:
    if isinstance(node, cst.UnaryOperation):
        return is_constant(node.expression)
    is_literal = isinstance(node, cst.BaseNumber | cst.BaseString | cst.Ellipsis)
    return is_literal or dotted(node) in ("None", "True", "False")


def subject(call: cst.Call) -> cst.BaseExpression | None:
    """The tensor that a method or a function of torch seems to work on."""
    owner = receiver(call)
    if owner is not None and root(dotted(owner) or "") not in _USUAL_NAMES_OF_TORCH:
        return owner
    if call.args and not call.args[0].star:
        return call.args[0].value
    return None


def viewed(node: cst.BaseExpression) -> cst.BaseExpression | None:
    """The expression whose memory this one seems to share, one step in."""
    inner = None
    match node:
        case cst.Subscript():
            inner = node.value
        case cst.Attribute() if node.attr.value in operations.VIEW_ATTRIBUTES:
            inner = node.value
        case cst.Call() if callee(node) in operations.VIEWS or is_in_place(node):
            inner = subject(node)
    return None if dotted(inner) == "self" else inner


def base(node: cst.BaseExpression) -> cst.BaseExpression:
    """`x` in `x.detach()[0].t()`."""
    while (inner := viewed(node)) is not None:
        node = inner
    return node


def base_name(node: cst.BaseExpression) -> str | None:
    return dotted(base(node))


def has_slice(item: cst.Subscript) -> bool:
    """Whether an index is one that only tensors and arrays take, or at least no dict."""
    if len(item.slice) > 1:
        return True
    index = item.slice[0].slice
    return not isinstance(index, cst.Index) or isinstance(index.value, cst.Ellipsis | cst.Comparison)


def is_sliced(node: cst.CSTNode) -> bool:
    """`a[i:j]`, which is the same kind of thing as `a`."""
    return isinstance(node, cst.Subscript) and [type(each.slice) for each in node.slice] == [cst.Slice]


def constant_key(item: cst.Subscript) -> str:
    """`[0]` or `['actor']`, as the run spells it. Empty for any other index."""
    index = item.slice[0].slice
    if len(item.slice) != 1 or not isinstance(index, cst.Index):
        return ""
    key = index.value
    return f"[{key.evaluated_value!r}]" if isinstance(key, cst.Integer | cst.SimpleString) else ""


def targets(node: cst.CSTNode) -> Iterator[cst.BaseExpression]:
    """The single targets in an assignment's left side."""
    if isinstance(node, cst.Tuple | cst.List):
        for element in node.elements:
            yield from targets(element.value)
    elif isinstance(node, cst.BaseExpression):
        yield node


def paired(left: cst.CSTNode, right: cst.CSTNode) -> list[tuple[cst.BaseExpression, cst.BaseExpression]]:
    """The two sides of `a, b = c, d`, item by item. Empty if they are not both written out."""
    if not isinstance(left, cst.Tuple | cst.List) or not isinstance(right, cst.Tuple | cst.List):
        return []
    if len(left.elements) != len(right.elements):
        return []
    if any(isinstance(element, cst.StarredElement) for element in (*left.elements, *right.elements)):
        return []
    return [(name.value, value.value) for name, value in zip(left.elements, right.elements, strict=True)]


def bindings(statement: cst.CSTNode) -> list[tuple[cst.BaseExpression, cst.BaseExpression]]:
    """What an assignment binds, and to which value. An unpacked target gets the whole value."""
    if isinstance(statement, cst.AnnAssign) and statement.value:
        return [(statement.target, statement.value)]
    pairs: list[tuple[cst.BaseExpression, cst.BaseExpression]] = []
    if isinstance(statement, cst.SimpleStatementLine):
        for small in statement.body:
            pairs += bindings(small)
    elif isinstance(statement, cst.Assign):
        for assigned in statement.targets:
            sides = assigned.target, statement.value
            for left, right in paired(*sides) or [sides]:
                pairs += [(target, right) for target in targets(left)]
    return pairs


def keyword(call: cst.Call, name: str) -> cst.Arg | None:
    return find_argument(call.args, name, None)


def argument(call: cst.Call, name: str, position: int | None) -> cst.Arg | None:
    return find_argument(call.args, name, position)


def find_argument(arguments: Sequence[cst.Arg], name: str, position: int | None) -> cst.Arg | None:
    for index, given in enumerate(arguments):
        if given.star:
            position = None  # what follows may stand anywhere
        elif given.keyword:
            if given.keyword.value == name:
                return given
        elif index == position:
            return given
    return None


def inplace_flag(call: cst.Call) -> cst.Arg | None:
    """Of a function such as `F.relu`, by keyword or by position."""
    return argument(call, "inplace", operations.FLAG_POSITION.get(callee(call)))


def parameter_nodes(function: Function) -> list[cst.Param]:
    """The positional ones come first."""
    given = function.params
    found = [*given.posonly_params, *given.params, *given.kwonly_params]
    return found + [
        starred for starred in (given.star_arg, given.star_kwarg) if isinstance(starred, cst.Param)
    ]


def parameters(function: Function) -> list[str]:
    return [parameter.name.value for parameter in parameter_nodes(function)]


def arguments_for(
    parameter: cst.Param, function: Function, given: Sequence[cst.Arg], bound: int
) -> list[cst.Arg]:
    """The arguments that may end up in a parameter. The first `bound` parameters, such as `self`, take none."""
    positional = [*function.params.posonly_params, *function.params.params][bound:]
    starred = [each for each in given if each.star]
    if parameter is function.params.star_arg:
        return [each for each in given[len(positional) :] if not each.keyword] + starred
    if parameter is function.params.star_kwarg:
        named = parameters(function)
        return [each for each in given if each.keyword and each.keyword.value not in named] + starred
    if parameter in positional:
        exact = find_argument(given, parameter.name.value, positional.index(parameter))
    elif parameter in function.params.kwonly_params:
        exact = find_argument(given, parameter.name.value, None)
    else:
        return []
    if exact is not None:
        return [exact]
    if starred:
        return [each for each in given[given.index(starred[0]) :] if not each.keyword]
    return []


def decorator_names(function: Function) -> set[str]:
    if isinstance(function, cst.Lambda):
        return set()
    return {dotted(decorator.decorator) or "" for decorator in function.decorators}
