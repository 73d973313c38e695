"""Whether an expression is a tensor on every path, and never `None`, a number or a tuple."""

from __future__ import annotations

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.memory.behaviour import has_weights, is_tensor_method
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names import uses
from depinplace_codemods.analysis.names.definitions import Installed, Value
from depinplace_codemods.analysis.names.uses import Use
from depinplace_codemods.analysis.names.values import constructors, is_torch, values
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.tree import Function, remembered_or

_GIVE_TENSORS = (
    operations.NEW_TENSOR | operations.VIEWS | {"Parameter", "Variable", "dropout", "einsum", "Tensor"}
)
_ONE_RESULT_LAYERS = (
    (operations.NEW_TENSOR_LAYERS - operations.RECURRENT_LAYERS - {"LSTMCell", "MultiheadAttention"})
    | operations.DROPOUT_LAYERS
    | {"DataParallel", "DistributedDataParallel", "Flatten", "Identity", "Sequential", "Unflatten"}
)
_TAKE_OTHER_THINGS = operations.FACTORIES | operations.JOINS | {"pow"}


def is_tensor(project: Project, expression: cst.BaseExpression) -> bool:
    if any(defined.classes_of(project, value) for value in values(project, expression)):
        return False  # an object of the project may have a tensor's operators and methods
    return (
        _must_be_tensor(project, expression)
        or _is_used_as_tensor(project, expression)
        or is_made_as_tensor(project, expression)
    )


@remembered_or(True)  # `x = f(x)` is a tensor if all the other definitions of `x` are
def is_made_as_tensor(project: Project, expression: cst.BaseExpression) -> bool:
    source = project.source_of(expression)
    if isinstance(expression, cst.Name) and not source.loops_around(expression):
        nearest = flow.definition(source, expression, expression.value)
        if nearest and _is_whole(project, nearest[1]):
            return is_made_as_tensor(project, nearest[1])
    return all(_makes_tensor(project, value) for value in values(project, expression))


def _is_whole(project: Project, value: cst.BaseExpression) -> bool:
    statement = project.parent(value)
    return isinstance(statement, cst.Assign) and isinstance(statement.targets[0].target, cst.Name)


def _makes_tensor(project: Project, value: Value) -> bool:
    match value:
        case cst.AugAssign():
            return True  # it stays what it was
        case cst.BinaryOperation():
            return is_tensor(project, value.left) or is_tensor(project, value.right)
        case cst.UnaryOperation():
            return is_tensor(project, value.expression)
        case cst.Comparison():
            is_elementwise = not isinstance(
                value.comparisons[0].operator, cst.Is | cst.IsNot | cst.In | cst.NotIn
            )
            return is_elementwise and is_tensor(project, value.left)
        case cst.Call():
            return _returns_tensor(project, value)
    return False


@remembered_or(True)
def _returns_tensor(project: Project, call: cst.Call) -> bool:
    if is_tensor_method(project, call):
        return syntax.callee(call) in _GIVE_TENSORS - {"numpy"} or syntax.is_in_place(call)
    if syntax.callee(call) == "apply" and (owner := syntax.receiver(call)):
        return all(isinstance(value, cst.ClassDef) for value in values(project, owner))
    for function in values(project, call.func):
        if isinstance(function, Installed) and not _gives_tensor(function):
            return False
        if isinstance(function, cst.Call) and not _builds_layer_of_one_result(project, function):
            return False
        for own in _functions(project, function):
            results = defined.results(project.source_of(own), own)
            if not all(_is_tensor_or_argument(project, result) for result in results):
                return False
    return True


def _builds_layer_of_one_result(project: Project, construction: cst.Call) -> bool:
    """Torch's layers are looked up. Another library's returns the same kind of thing in every configuration."""
    for layer_class, arguments in constructors(project, construction):
        if not isinstance(layer_class, Installed) or not layer_class.name.startswith("torch.nn."):
            continue
        name = syntax.last_name(layer_class.name)
        if name[:1].isupper() and name not in _ONE_RESULT_LAYERS:
            return False
        if syntax.find_argument(arguments, "return_indices", None):
            return False
    return True


def _gives_tensor(function: Installed) -> bool:
    return is_torch(function) and syntax.last_name(function.name).rstrip("_") in _GIVE_TENSORS


def _is_tensor_or_argument(project: Project, result: cst.BaseExpression) -> bool:
    """What a layer passes on is what the layer before it has made."""
    if is_tensor(project, result):
        return True
    return all(
        isinstance(value, cst.Param) or _makes_tensor(project, value)
        for value in defined.definitions(project, result)
    )


def _functions(project: Project, called: Value) -> list[Function]:
    """The project's own code that runs when a value is called."""
    if isinstance(called, Function):
        return [called]
    return [*defined.methods(project, defined.classes_of(project, called), "forward")]


@remembered_or(False)
def _must_be_tensor(project: Project, expression: cst.BaseExpression) -> bool:
    """Whether the code around an expression would fail on anything else."""
    parent = project.parent(expression)
    if isinstance(expression, cst.Subscript) and len(expression.slice) > 1:
        return True
    match parent:
        case cst.Attribute():
            return parent.attr.value in operations.TENSOR_METHODS or parent.attr.value.endswith("_")
        case cst.Subscript():
            return len(parent.slice) > 1
        case cst.BinaryOperation():
            return isinstance(parent.operator, cst.MatrixMultiply)
        case cst.Arg():
            call = project.parent(parent)
            return isinstance(call, cst.Call) and _needs_tensor(project, call, parent)
    return False


def _needs_tensor(project: Project, call: cst.Call, argument: cst.Arg) -> bool:
    if is_tensor_method(project, call) or argument.star:
        return False
    is_first = argument is call.args[0] and not argument.keyword
    called = [value for value in values(project, call.func) if not isinstance(value, defined.Unknown)]
    for function in called:
        if own := _functions(project, function):
            use = Use(call, tuple(call.args))
            if not all(_needs_tensor_for(project, each, argument, use) for each in own):
                return False
        elif not is_first or not _is_operation_on_tensors(project, function):
            return False
    return bool(called)


def _is_operation_on_tensors(project: Project, function: Value) -> bool:
    if isinstance(function, cst.Call):
        return any(_takes_tensor(project, layer) for layer, _ in constructors(project, function))
    if not isinstance(function, Installed) or not is_torch(function):
        return False
    return syntax.last_name(function.name) in operations.NEW_TENSOR - _TAKE_OTHER_THINGS


def _takes_tensor(project: Project, layer_class: Value) -> bool:
    """One of torch's layers, or another library's that had weights in the run."""
    if not isinstance(layer_class, Installed):
        return False
    name = syntax.last_name(layer_class.name)
    if name == "Identity" or name in operations.RECURRENT_LAYERS:
        return False
    return is_torch(layer_class) or has_weights(project, name)


def _needs_tensor_for(project: Project, function: Function, argument: cst.Arg, use: Use) -> bool:
    source = project.source_of(function)
    for parameter in syntax.parameter_nodes(function):
        if not parameter.star and uses.arguments_for(project, parameter, use) == [argument]:
            name = parameter.name.value
            reads = [node for node in source.find(function.body, cst.Name) if node.value == name]
            reads = [node for node in reads if not defined.is_target(source, node)]
            return bool(reads) and not source.branches_around(reads[0]) and _must_be_tensor(project, reads[0])
    return False


def _is_used_as_tensor(project: Project, expression: cst.BaseExpression) -> bool:
    """Whether a statement that is sure to have run before would have failed on anything else."""
    name = syntax.dotted(expression)
    source = project.source_of(expression)
    own = source.statement_of(expression)
    if name is None or own is None:
        return False
    for statement in [own, *flow.earlier_statements(source, expression)]:
        if statement is not own and flow.assigns(source, statement, name):
            return False
        if not isinstance(statement, cst.SimpleStatementLine):
            continue
        for node in source.find(statement, type(expression)):
            is_sure = source.branches_around(node) <= source.branches_around(expression)
            if is_sure and syntax.dotted(node) == name and _must_be_tensor(project, node):
                return True
    return False
