"""What an expression says about tensors, by its form alone."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

PIECES = {"chunk", "split", "unbind", "split_with_sizes"}
# These may return their receiver's own memory.
_VIEWS = PIECES | {
    "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze",
    "t", "transpose", "permute", "movedim", "swapaxes", "narrow", "select", "diagonal", "unfold", "as_strided",
    "expand", "expand_as", "broadcast_to", "tensor_split", "detach", "contiguous", "numpy", "from_numpy",
    "to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "bool", "cpu", "cuda", "as_tensor",
    "values", "items", "get", "pop",
}  # fmt: skip
_VIEW_ATTRIBUTES = {"data", "T", "mT", "H", "real", "imag"}
_PASS_THROUGH = {
    "zip", "enumerate", "reversed", "list", "tuple", "dict", "iter", "next", "sorted", "rearrange",
}  # fmt: skip
_LIBRARIES = {"torch", "F", "nn", "np", "einops", "functional", "T", "th"}
_FLAG_POSITION = {
    **dict.fromkeys(("relu", "relu6", "selu", "silu", "mish", "hardsigmoid", "hardswish"), 1),
    **dict.fromkeys(("elu", "celu", "leaky_relu"), 2),
    **dict.fromkeys(("hardtanh", "threshold", "dropout", "dropout1d", "dropout2d", "dropout3d"), 3),
    **dict.fromkeys(("alpha_dropout", "feature_alpha_dropout"), 3),
    "rrelu": 4,
}
METADATA = {"shape", "size", "dtype", "device", "ndim", "dim", "numel", "new_zeros", "new_ones", "new_empty"}


def dotted(node: cst.CSTNode | None) -> str | None:
    """`a.b.c`, or None for anything but a chain of names."""
    if isinstance(node, cst.Name):
        return node.value
    if isinstance(node, cst.Attribute) and (owner := dotted(node.value)):
        return f"{owner}.{node.attr.value}"
    return None


def callee(call: cst.Call) -> str:
    """The last name of what is called."""
    function = call.func
    return function.attr.value if isinstance(function, cst.Attribute) else dotted(function) or ""


def is_in_place(call: cst.Call) -> bool:
    name = callee(call)
    return name.endswith("_") and not name.endswith("__")


def subject(call: cst.Call) -> cst.BaseExpression | None:
    """The tensor that a method or a function of torch works on."""
    function = call.func
    if (
        isinstance(function, cst.Attribute)
        and (dotted(function.value) or "").partition(".")[0] not in _LIBRARIES
    ):
        return function.value
    return call.args[0].value if call.args and not call.args[0].star else None


def viewed(node: cst.BaseExpression) -> cst.BaseExpression | None:
    """The expression whose memory this one may share, one step in."""
    if isinstance(node, cst.Subscript):
        return node.value
    if (
        isinstance(node, cst.Attribute)
        and node.attr.value in _VIEW_ATTRIBUTES
        and dotted(node.value) != "self"
    ):
        return node.value
    if isinstance(node, cst.Call) and (callee(node) in _VIEWS or is_in_place(node)):
        inner = subject(node)
        return None if dotted(inner) == "self" else inner
    return None


def base(node: cst.BaseExpression) -> cst.BaseExpression:
    """`x` in `x.detach()[0].t()`."""
    while (inner := viewed(node)) is not None:
        node = inner
    return node


def shared_parts(node: cst.CSTNode) -> Iterator[cst.BaseExpression]:
    """The innermost expressions whose memory a value may hold, through views, containers and choices."""
    if isinstance(node, cst.BaseExpression):
        node = base(node)
    match node:
        case cst.Tuple(elements=items) | cst.List(elements=items) | cst.Dict(elements=items):
            parts = [item.value for item in items]
        case cst.IfExp():
            parts = [node.body, node.orelse]
        case cst.BooleanOperation():
            parts = [node.left, node.right]
        case (
            cst.BinaryOperation(right=cst.Tuple() | cst.List())
            | cst.BinaryOperation(left=cst.Tuple() | cst.List())
        ):
            parts = [node.left, node.right]
        case cst.Call() if callee(node) in _PASS_THROUGH:
            parts = [argument.value for argument in node.args]
        case cst.NamedExpr():
            parts = [node.value]
        case cst.BaseExpression():
            yield node
            return
        case _:
            return
    for part in parts:
        yield from shared_parts(part)


def targets(node: cst.CSTNode) -> Iterator[cst.BaseExpression]:
    """The single targets in an assignment's left side."""
    if isinstance(node, cst.Tuple | cst.List):
        for element in node.elements:
            yield from targets(element.value)
    elif isinstance(node, cst.BaseExpression):
        yield node


def bindings(statement: cst.CSTNode) -> list[tuple[cst.BaseExpression, cst.BaseExpression]]:
    """What an assignment binds, and to which value. An unpacked target gets the whole value."""
    if isinstance(statement, cst.AnnAssign) and statement.value:
        return [(statement.target, statement.value)]
    if not isinstance(statement, cst.Assign):
        return []
    pairs: list[tuple[cst.BaseExpression, cst.BaseExpression]] = []
    for left in (target.target for target in statement.targets):
        right = statement.value
        if (
            isinstance(left, cst.Tuple)
            and isinstance(right, cst.Tuple)
            and len(left.elements) == len(right.elements)
        ):
            for name, value in zip(left.elements, right.elements, strict=True):
                pairs += [(target, value.value) for target in targets(name.value)]
        else:
            pairs += [(target, right) for target in targets(left)]
    return pairs


def keyword(call: cst.Call, name: str) -> cst.Arg | None:
    return next(
        (argument for argument in call.args if argument.keyword and argument.keyword.value == name), None
    )


def argument(call: cst.Call, name: str, position: int | None) -> cst.Arg | None:
    positional = [argument for argument in call.args if not argument.keyword]
    if (
        position is not None
        and position < len(positional)
        and not any(a.star for a in positional[: position + 1])
    ):
        return positional[position]
    return keyword(call, name)


def inplace_flag(call: cst.Call) -> cst.Arg | None:
    """Of a function such as `F.relu`, by keyword or by position."""
    return argument(call, "inplace", _FLAG_POSITION.get(callee(call)))


def may_return_input(call: cst.Call) -> bool:
    """For `F.relu(x, True)`, or the layer that `nn.ReLU(True)` builds. Dropout returns its input in eval mode."""
    name, flag = callee(call), inplace_flag(call)
    if flag is not None and dotted(flag.value) != "False":
        return True
    by_position = name.endswith("LU") and any(dotted(a.value) == "True" for a in call.args)
    is_empty = name == "Sequential" and not call.args
    return (
        by_position or is_empty or name in ("Identity", "Flatten", "Unflatten") or "dropout" in name.lower()
    )


def parameters(function: cst.FunctionDef | cst.Lambda) -> list[str]:
    """Their names, the positional ones first."""
    given = function.params
    starred = (p for p in (given.star_arg, given.star_kwarg) if isinstance(p, cst.Param))
    return [p.name.value for p in (*given.posonly_params, *given.params, *given.kwonly_params, *starred)]
