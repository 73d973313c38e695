"""Whether `x + y` has the dtype of `x` in every configuration, as `x += y` always has.

It does if `y` is a Python number. Otherwise `y` has to follow the model's precision: it comes from layers,
parameters, buffers and inputs, with no cast and no tensor made in the default dtype. Under autocast, and where
only a part of the model is cast, even those differ from each other.
"""

from __future__ import annotations

from collections.abc import Iterable

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.memory.behaviour import is_tensor_method
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names import uses
from depinplace_codemods.analysis.names.definitions import Installed, Item, Value
from depinplace_codemods.analysis.names.values import is_container, members, values
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Function

_OTHER_PRECISIONS = ("bfloat16", "float16", "half", "float64", "double", "set_default_dtype")
# `model.head.half()`, or a statement `layer.float()` that takes one layer back.
_CASTS_A_PART = r"(?m)(?<!self)\.\w+\.(half|bfloat16|double)\(\)|^\s*[\w.]+\.float\(\)\s*$"
_NOT_FLOATING = ("bool", "byte", "int", "long")
_DEFAULT_DTYPES = {"torch.float", "torch.float32"}


def keeps_dtype(project: Project, target: cst.BaseExpression, operands: Iterable[cst.BaseExpression]) -> bool:
    source = project.source_of(target)
    # A model may be cast from outside the project. The code of a script has the precisions that the project names.
    in_script = source.enclosing(target, cst.ClassDef) is None and _is_script(project, target)
    casts = any(project.has_text(word, rf"\.{word}\b") for word in _OTHER_PRECISIONS)
    names_precision = casts or bool(project.units_with("numpy"))  # whose arrays are float64
    casts_a_part = any(project.has_text(word, _CASTS_A_PART) for word in _OTHER_PRECISIONS)
    mixes_precisions = casts_a_part or bool(project.units_with("autocast"))
    if in_script and not names_precision and not mixes_precisions:
        return True
    if starts_as_number(project, target):
        return True
    check = _Check(project, syntax.base_name(target), mixes_precisions, names_precision, casts)
    return all(check.follows(operand) for operand in operands)


def _is_script(project: Project, node: cst.CSTNode) -> bool:
    """Whether a node stands at the top of a file, or in a function that no class of the project can call."""
    source = project.source_of(node)
    scope = source.scope(node)
    if not isinstance(scope, cst.FunctionDef):
        return isinstance(scope, cst.Module)
    callers = uses.callers(project, scope)
    in_class = any(project.source_of(use.call).enclosing(use.call, cst.ClassDef) for use in callers.calls)
    return bool(callers.calls) and not callers.lost_at and not in_class


def starts_as_number(project: Project, target: cst.BaseExpression) -> bool:
    """`total = 0` has no dtype of its own. It takes that of what is added."""
    return any(isinstance(value, cst.BaseNumber) for value in defined.definitions(project, target))


class _Check:
    def __init__(
        self, project: Project, target: str | None, mixes_precisions: bool, names_precision: bool, casts: bool
    ) -> None:
        self._project, self._target = project, target
        self._mixes_precisions, self._names_precision = mixes_precisions, names_precision
        self._casts = casts
        self._seen: set[Value] = set()

    def follows(self, value: Value) -> bool:
        if value in self._seen:
            return True
        self._seen.add(value)
        project = self._project
        match value:
            case cst.CSTNode() if syntax.is_constant(value) or isinstance(
                value, cst.Comparison | cst.BaseString
            ):
                return True
            case cst.Name() if value.value == self._target and self._mixes_precisions:
                return True
            case cst.Attribute() if value.attr.value in operations.METADATA:
                return True
            case cst.Attribute() if self._is_registered(value):
                return not self._mixes_precisions and not _starts_in_own_dtype(project, value)
            case cst.BinaryOperation():
                return self.follows(value.left) and self.follows(value.right)
            case cst.UnaryOperation():
                return self.follows(value.expression)
            case cst.AugAssign():
                return True  # it keeps the dtype that the name had
            case cst.Call():
                return self._call_follows(value)
            case cst.Param():
                return self._parameter_follows(value)
            case Item():
                return self.follows(value.container)
            case Installed():
                return syntax.root(value.name) == "math"
            case _ if is_container(project, value):
                return all(self.follows(member.value) for member in members(project, value))
        following = defined.step(project, value)
        if following is None:
            return isinstance(value, cst.Attribute) and self.follows(value.value)
        return all(self.follows(each) for each in following)

    def _is_registered(self, attribute: cst.Attribute) -> bool:
        """`model.to(dtype)` casts parameters and buffers, and no other attribute."""
        project = self._project
        if attribute.attr.value in ("weight", "bias"):
            return True
        stored = defined.step(project, attribute) or ()
        for value in stored:
            argument = project.parent(value) if isinstance(value, cst.CSTNode) else None
            call = project.parent(argument) if isinstance(argument, cst.Arg) else value
            if not isinstance(call, cst.Call) or syntax.callee(call) not in ("Parameter", "register_buffer"):
                return False
        return bool(stored)

    def _call_follows(self, call: cst.Call) -> bool:
        project = self._project
        name = syntax.callee(call)
        arguments = [argument.value for argument in call.args if syntax.dotted(argument.keyword) != "device"]
        if dtype := syntax.keyword(call, "dtype"):
            return self._is_anothers_dtype(dtype.value)
        if is_tensor_method(project, call):
            return self._method_follows(call, arguments)
        installed = defined.installed_name(project, call.func)
        if installed.startswith(("builtins.", "math.")):
            return name in ("len", "int", "float", "range") or all(map(self.follows, arguments))
        if self._mixes_precisions:
            return False
        if installed.startswith("torch."):
            if name in operations.FACTORIES | {"from_numpy", "as_tensor"}:
                return self._is_script_data(call)
            return name in operations.LIKE or all(map(self.follows, arguments))
        functions = [
            value for value in defined.definitions(project, call.func) if isinstance(value, Function)
        ]
        results = [result for own in functions for result in defined.results(project.source_of(own), own)]
        if functions:
            return all(map(self.follows, results))
        return not installed and self._layer_follows(call)

    def _layer_follows(self, call: cst.Call) -> bool:
        project = self._project
        for layer in values(project, call.func):
            # Its class may come from a table, as in `LAYERS[name](width)`.
            makers = values(project, layer.func) if isinstance(layer, cst.Call) else ()
            classes = [maker for maker in makers if isinstance(maker, cst.ClassDef)]
            for forward in defined.methods(
                project, [*classes, *defined.classes_of(project, layer)], "forward"
            ):
                if not all(map(self.follows, defined.results(project.source_of(forward), forward))):
                    return False
        return True

    def _method_follows(self, call: cst.Call, arguments: list[cst.BaseExpression]) -> bool:
        name, owner = syntax.callee(call), syntax.receiver(call)
        assert owner is not None
        if name in operations.METADATA | operations.NUMBERS or name in _NOT_FLOATING:
            return True
        if name == "type_as":
            return all(map(self.follows, arguments))
        if name in ("to", "type"):
            dtypes = [each for each in arguments if not _is_device(self._project, each)]
            return all(map(self._is_anothers_dtype, dtypes)) if dtypes else self.follows(owner)
        if name in operations.CASTS or (self._mixes_precisions and name not in operations.VIEWS):
            return False
        return self.follows(owner) and (name in operations.VIEWS or all(map(self.follows, arguments)))

    def _is_anothers_dtype(self, dtype: cst.BaseExpression) -> bool:
        if not isinstance(dtype, cst.Attribute):
            return False
        return dtype.attr.value in _NOT_FLOATING or (
            dtype.attr.value == "dtype" and self.follows(dtype.value)
        )

    def _is_script_data(self, call: cst.Call) -> bool:
        """Whoever casts a model from outside casts its inputs too. The project's own casts may leave out a mask."""
        if self._casts:
            return False
        in_class = self._project.source_of(call).enclosing(call, cst.ClassDef)
        return in_class is None and _is_script(self._project, call) and not _takes_dtype_of_array(call)

    def _parameter_follows(self, parameter: cst.Param) -> bool:
        project = self._project
        function = project.source_of(parameter).scope(parameter)
        assert isinstance(function, Function)
        if self._mixes_precisions:
            return parameter.default is not None and isinstance(parameter.default, cst.BaseNumber)
        if _meets_weights(project, parameter, function):
            return True
        for use in uses.callers(project, function).calls:
            if project.source_of(use.call).enclosing(use.call, cst.ClassDef) or self._names_precision:
                for given in uses.arguments_for(project, parameter, use):
                    is_cast_with_model = not self._casts and _is_input(project, given.value)
                    if not is_cast_with_model and not self.follows(given.value):
                        return False
        return True


def _meets_weights(project: Project, parameter: cst.Param, function: Function) -> bool:
    """Whether an argument always goes, as it came, into a layer that refuses any dtype but its own."""
    source = project.source_of(parameter)
    for call in source.find(function, cst.Call):
        if not call.args or source.branches_around(call):
            continue
        given = call.args[0].value
        if syntax.dotted(given) == parameter.name.value and list(defined.step(project, given) or ()) == [
            parameter
        ]:
            layers = defined.definitions(project, call.func)
            if layers and all(_starts_with_weights(project, layer) for layer in layers):
                return True
    return False


def _starts_with_weights(project: Project, layer: Value) -> bool:
    if not isinstance(layer, cst.Call):
        return False
    name = defined.installed_name(project, layer.func)
    if name == "torch.nn.Sequential" and layer.args:
        return _starts_with_weights(project, layer.args[0].value)
    return name.startswith(("torch.nn.Linear", "torch.nn.Conv"))


def _starts_in_own_dtype(project: Project, attribute: cst.Attribute) -> bool:
    """Of a parameter or a buffer that is made from an array, or misses the `dtype=` which the layers beside it get."""
    for value in defined.step(project, attribute) or ():
        if not isinstance(value, cst.BaseExpression):
            continue
        source = project.source_of(value)
        calls = _calls_behind(project, value)
        names = {syntax.callee(call) for call in calls}
        if "double" in names or ("float" not in names and any(map(_takes_dtype_of_array, calls))):
            return True
        layers = [
            call
            for call in source.find(source.scope(value), cst.Call)
            if defined.installed_name(project, call.func).startswith("torch.nn.")
        ]
        if _dtypes_given(source, layers) != _dtypes_given(source, calls) - _DEFAULT_DTYPES:
            return True
    return False


def _calls_behind(project: Project, value: cst.BaseExpression) -> list[cst.Call]:
    """Those in an expression, and in the definitions of the local variables that it reads."""
    source = project.source_of(value)
    parts, calls = [value], []
    for part in parts:
        calls += source.find(part, cst.Call)
        for name in source.find(part, cst.Name):
            made = flow.definition(source, part, name.value)
            if made and made[1] not in parts:
                parts.append(made[1])
    return calls


def _dtypes_given(source: Source, calls: Iterable[cst.Call]) -> set[str]:
    """As they are spelled. Those that are not floating promote nothing."""
    given = filter(None, (syntax.keyword(call, "dtype") for call in calls))
    spelled = {source.code(argument.value) for argument in given}
    return {dtype for dtype in spelled if syntax.last_name(dtype).rstrip("0123456789") not in _NOT_FLOATING}


def _is_input(project: Project, expression: cst.BaseExpression) -> bool:
    """A script's variable, such as a batch from a loader."""
    in_class = project.source_of(expression).enclosing(expression, cst.ClassDef)
    if not isinstance(expression, cst.Name) or in_class is not None:
        return False
    return not any(map(_takes_dtype_of_array, defined.definitions(project, expression)))


def _takes_dtype_of_array(value: Value) -> bool:
    if not isinstance(value, cst.Call) or syntax.callee(value) not in ("from_numpy", "as_tensor", "tensor"):
        return False
    is_literal = all(
        isinstance(each.value, cst.List) or syntax.is_constant(each.value) for each in value.args
    )
    return not is_literal and syntax.keyword(value, "dtype") is None


def _is_device(project: Project, expression: cst.BaseExpression) -> bool:
    if isinstance(expression, cst.Attribute) and expression.attr.value == "device":
        return True
    for value in defined.definitions(project, expression):
        maker = defined.installed_name(project, value.func) if isinstance(value, cst.Call) else ""
        if maker != "torch.device" and not isinstance(value, cst.BaseString):
            return False
    return True
