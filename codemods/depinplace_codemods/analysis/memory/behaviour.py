"""What a call may return, keep and write, in any configuration of the project.

Torch's operations and layers are looked up in `operations`. The project's own functions are run on symbols.
Anything else may return, keep and write all that it is given.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace

import libcst as cst

from depinplace_codemods.analysis.memory.aliases import Aliases
from depinplace_codemods.analysis.memory.records import Behaviour, Memory, overlap
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names import surgery, uses
from depinplace_codemods.analysis.names.definitions import Installed, Instance, Value
from depinplace_codemods.analysis.names.uses import Use
from depinplace_codemods.analysis.names.values import (
    Member,
    constructors,
    is_layer,
    is_partial,
    is_torch,
    members,
    values,
)
from depinplace_codemods.facts.places import Unit
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.tree import Function, Scope, remembered, remembered_or

_NEW_TENSOR = Behaviour()
_NO_TENSOR = Behaviour(returns_new=False)
_PURE_MODULES = ("math", "einops", "time", "random")


@remembered_or(None)
def aliases_in(project: Project, scope: Scope) -> Aliases | None:
    """None for a function that is being analysed already, as it calls itself."""
    return Aliases(project.source_of(scope), scope, functools.partial(behaviour, project))


@remembered
def behaviour(project: Project, call: cst.Call) -> Behaviour:
    if is_tensor_method(project, call):
        return _of_operation(call, syntax.receiver(call))
    use = Use(call, tuple(call.args))
    owner = syntax.receiver(call)
    is_apply = syntax.callee(call) == "apply"
    if owner and is_apply and (forwards := _custom_forwards(project, owner)):
        return _joined(_of_function(project, forward, use) for forward in forwards)
    if defined.installed_name(project, call.func) == "torch.utils.checkpoint.checkpoint" and call.args:
        return of_callable(project, call.args[0].value, Use(call, tuple(call.args[1:])))
    if syntax.is_sliced(call.func):  # any part of a Sequential, or none
        return _of_nested(project, defined.Item(call.func), use) | Behaviour(returns=_first(use))
    return of_callable(project, call.func, use)


def of_callable(project: Project, called: cst.BaseExpression, use: Use) -> Behaviour:
    found = [_of_value(project, value, use, called) for value in values(project, called)]
    if _is_for_outsiders(project, called):
        return _unknown(use)
    if any(is_layer(project, value) for value in values(project, called)) and _may_lose_layers(project):
        found.append(Behaviour(returns=_first(use), results_differ=False))
    return _joined(found) if found else _unknown(use)


def _may_lose_layers(project: Project) -> bool:
    """Whether the project may put something like `Identity` in the place of any layer."""
    if _may_lose_layers not in project.answers:
        project.answers[_may_lose_layers] = False  # the replacements may have layers of their own
        project.answers[_may_lose_layers] = any(
            _passes_input_on(project, layer) for layer in surgery.replacements(project)
        )
    return bool(project.answers[_may_lose_layers])


def _passes_input_on(project: Project, layer: Value) -> bool:
    if isinstance(layer, Function):
        aliases = aliases_in(project, layer)
        return aliases is None or any(
            isinstance(m.origin, cst.Param) for _, each in aliases.results for m in each
        )
    assert isinstance(layer, cst.Call)
    does = of_layer(project, layer, Use(layer, (cst.Arg(cst.Name("input")),)), layer)
    return bool(does.returns) and not does.writes  # one activation in the place of another changes nothing


def _is_for_outsiders(project: Project, called: cst.BaseExpression) -> bool:
    """A callback that the project leaves at None is there for callers that the project does not hold."""
    return all(isinstance(value, cst.Name) and value.value == "None" for value in values(project, called))


def _joined(behaviours: Iterable[Behaviour]) -> Behaviour:
    return functools.reduce(operator.or_, behaviours, _NO_TENSOR)


def _given(use: Use) -> frozenset[cst.BaseExpression]:
    return frozenset(argument.value for argument in use.arguments)


def _first(use: Use) -> frozenset[cst.BaseExpression]:
    return frozenset(argument.value for argument in use.arguments[:1])


def _unknown(use: Use) -> Behaviour:
    given = _given(use)
    if owner := syntax.receiver(use.call):
        given |= {owner}
    return Behaviour(given, given, given, returns_held=True, results_differ=False, reaches_state=True)


def is_tensor_method(project: Project, call: cst.Call) -> bool:
    """`x.norm(dim=1)` is one, and `block.norm(x)` may be a layer of the project."""
    owner, name = syntax.receiver(call), syntax.callee(call)
    if owner is None or not (name in operations.TENSOR_METHODS or syntax.is_in_place(call)):
        return False
    if defined.self_class(project, owner) or defined.installed_name(project, owner):
        return False
    takes_tensor = any(
        not argument.keyword and not syntax.is_constant(argument.value) for argument in call.args
    )
    pattern = rf"def {name}\b|\.{name}\s*=(?!=)" if takes_tensor else rf"def {name}\b"
    if not project.has_text(name, pattern):
        return True
    return not any(
        isinstance(value, cst.Module) or defined.classes_of(project, value)
        for value in values(project, owner)
    )


def _of_operation(call: cst.Call, subject: cst.BaseExpression | None) -> Behaviour:
    """A function of torch or a method of a tensor. None of them keeps anything, other than for backward."""
    name = syntax.callee(call)
    own = frozenset([subject] if subject else [])
    if out := syntax.keyword(call, "out"):
        return Behaviour(returns=frozenset([out.value]), writes=frozenset([out.value]))
    if name in ("requires_grad_", "detach_"):
        return Behaviour(returns=own, returns_new=False)
    others = frozenset(argument.value for argument in call.args) - own
    if syntax.is_in_place(call):
        is_known = name in operations.ONLY_IN_PLACE or name[:-1] in operations.TENSOR_METHODS
        return Behaviour(
            returns=own, keeps=frozenset() if is_known else others, writes=own, returns_new=False
        )
    if name in operations.UPDATE_STATE:
        return Behaviour(writes=_state_of(call))
    if name in operations.LEGACY_CONSTRUCTORS and len(call.args) == 1:
        return Behaviour(returns=own)
    flag = syntax.inplace_flag(call)
    has_options = name in operations.FLAG_POSITION and any(argument.star for argument in call.args)
    if has_options or (flag is not None and syntax.dotted(flag.value) != "False"):
        return Behaviour(returns=own, writes=own)
    if name in operations.NEW_TENSOR:
        return _NEW_TENSOR
    if name in operations.METADATA | operations.NUMBERS:
        return _NO_TENSOR
    if name in operations.VIEWS or name in operations.FLAG_POSITION:
        return Behaviour(returns=own, results_differ=False)
    return Behaviour(returns=own | {argument.value for argument in call.args}, results_differ=False)


def _state_of(call: cst.Call) -> frozenset[cst.BaseExpression]:
    if syntax.callee(call) != "embedding":
        state = [syntax.argument(call, "running_mean", 1), syntax.argument(call, "running_var", 2)]
    elif syntax.argument(call, "max_norm", 3):
        state = [syntax.argument(call, "weight", 1)]
    else:
        state = []
    return frozenset(argument.value for argument in state if argument)


def _custom_forwards(project: Project, owner: cst.BaseExpression) -> list[cst.FunctionDef]:
    classes = [value for value in values(project, owner) if isinstance(value, cst.ClassDef)]
    return [
        forward
        for own in classes
        for forward in defined.methods(project, defined.lineage(project, own), "forward")
    ]


def _of_value(project: Project, value: Value, use: Use, called: cst.BaseExpression) -> Behaviour:
    match value:
        case cst.Name(value="None"):
            return _NO_TENSOR  # that path fails before and after any edit
        case cst.FunctionDef() | cst.Lambda():
            return _of_function(project, value, use)
        case cst.ClassDef():
            return _of_constructor(project, value, use)
        case Installed():
            return _of_installed(value, use)
        case Instance():
            return _of_classes(project, defined.family(project, value.of), use)
        case cst.Call():
            return of_layer(project, value, use, called)
    return _as_in_the_run(project, called, use)


def _of_installed(function: Installed, use: Use) -> Behaviour:
    package, name = syntax.root(function.name), syntax.last_name(function.name)
    if package == "builtins" and name in operations.INSPECTING_BUILTINS:
        return _NEW_TENSOR if name in ("sum", "abs") else _NO_TENSOR
    if name in operations.COLLECTIONS and package in ("builtins", "collections", "itertools"):
        return Behaviour(returns=_given(use), returns_container=True, results_differ=False)
    if function.name == "copy.deepcopy":
        return Behaviour(returns_container=True)  # it is new, and may be a dict as well as a tensor
    if package in _PURE_MODULES or function.name in ("builtins.max", "builtins.min", "builtins.next"):
        return Behaviour(returns=_given(use), results_differ=False)
    if package != "torch" or (name[:1].isupper() and name not in operations.NEW_TENSOR):
        return _unknown(use)
    if syntax.callee(use.call) != name:
        return _of_function_in_variable(name, use)
    return _of_operation(use.call, next(iter(_first(use)), None))


def _of_function_in_variable(name: str, use: Use) -> Behaviour:
    """`activation(x)`, where the call's own name says nothing about an `inplace` flag."""
    if name in operations.NEW_TENSOR - operations.FLAG_POSITION.keys():
        return _NEW_TENSOR
    if name.endswith("_") or len(use.arguments) > 1:
        return Behaviour(returns=_given(use), writes=_first(use))
    return _NEW_TENSOR if name in operations.NEW_TENSOR else Behaviour(returns=_given(use))


def _of_function(project: Project, function: Function, use: Use) -> Behaviour:
    aliases = aliases_in(project, function)
    if aliases is None or not defined.has_plain_decorators(project, function):
        return _unknown(use)

    def arguments(memories: Iterable[Memory]) -> frozenset[cst.BaseExpression]:
        found: set[cst.BaseExpression] = set()
        for memory in memories:
            if isinstance(memory.origin, cst.Param) and not memory.is_outside:
                found.update(each.value for each in uses.arguments_for(project, memory.origin, use))
        return frozenset(found)

    returned = frozenset().union(*(value for _, value in aliases.results))
    escaped = {memory.whole for memory in aliases.escaped}
    own = [memory for memory in returned if not isinstance(memory.origin, cst.Param) or memory.is_outside]
    return Behaviour(
        returns=arguments(returned),
        keeps=arguments(escaped),
        writes=arguments(aliases.written),
        returns_held=any(memory.is_outside or memory.whole in escaped for memory in own),
        returns_container=any(memory.is_container for memory in own),
        results_differ=all(_parts_differ(aliases, result) for result, _ in aliases.results),
        reaches_state=True,
    )


def _parts_differ(aliases: Aliases, result: cst.BaseExpression) -> bool:
    if not isinstance(result, cst.Tuple):
        return False
    seen: frozenset[Memory] = frozenset()
    for element in result.elements:
        part = aliases.at[element.value][0]
        if overlap(seen, part):
            return False
        seen |= part
    return True


def _of_constructor(project: Project, own: cst.ClassDef, use: Use) -> Behaviour:
    """A dataclass holds its arguments, and nothing more."""
    classes = defined.lineage(project, own)
    has_code = any(
        defined.methods(project, classes, name) for name in ("__init__", "__post_init__", "__new__")
    )
    if has_code:
        return _unknown(use)
    return Behaviour(returns=_given(use), returns_container=True, results_differ=False)


def _of_classes(project: Project, classes: Iterable[cst.ClassDef], use: Use) -> Behaviour:
    """Calling an instance of one of the project's classes."""
    found = []
    for own in classes:
        if methods := _nearest_methods(project, own):
            found += [_of_function(project, method, use) for method in methods]
        else:
            found += [_of_base(project, base, use) for base in defined.bases(project, own)]
    return _joined(found) if found else _unknown(use)


def _nearest_methods(project: Project, own: cst.ClassDef) -> list[cst.FunctionDef]:
    return defined.methods(project, [own], "__call__") or defined.methods(project, [own], "forward")


def _of_base(project: Project, base: Value, use: Use) -> Behaviour:
    if isinstance(base, cst.ClassDef):
        return _of_classes(project, [base], use)
    if not isinstance(base, Installed):
        return _unknown(use)
    name = syntax.last_name(base.name)
    if name in ("Module", "ABC", "object"):  # it has no `forward` of its own
        return _NO_TENSOR
    if is_torch(base) and name in operations.NEW_TENSOR_LAYERS - operations.LAYER_FLAG_POSITION.keys():
        return _NEW_TENSOR
    return _unknown(use)


def of_layer(project: Project, construction: cst.Call, use: Use, called: cst.BaseExpression) -> Behaviour:
    """Calling what `construction` builds."""
    if is_partial(project, construction):
        if all(argument.keyword for argument in construction.args[1:]):
            arguments = (*use.arguments, *construction.args[1:])
            return of_callable(project, construction.args[0].value, Use(use.call, arguments))
        return _unknown(use)
    found = []
    for constructor, arguments_given in constructors(project, construction):
        if isinstance(constructor, cst.ClassDef):
            found.append(
                _as_run_if_unknown(project, _of_classes(project, [constructor], use), constructor, use)
            )
        elif isinstance(constructor, Installed) and is_torch(constructor):
            found.append(_of_torch_layer(project, construction, constructor, arguments_given, use))
        elif isinstance(constructor, Installed):
            found.append(_of_library_layer(project, construction, constructor, use, called))
        elif isinstance(constructor, cst.Lambda | cst.FunctionDef):
            for result in defined.results(project.source_of(constructor), constructor):
                found.append(_of_nested(project, result, use))
        elif syntax.dotted(constructor if isinstance(constructor, cst.Name) else None) != "None":
            found.append(_as_in_the_run(project, called, use, arguments_given))
    return _joined(found)


def _of_nested(project: Project, layer: Value, use: Use) -> Behaviour:
    """A layer inside another. A container that holds itself ends here."""
    key = _of_nested, layer, use.call
    if key in project.answers:
        return _unknown(use)
    project.answers[key] = True
    try:
        return _joined(_of_value(project, value, use, use.call) for value in values(project, layer))
    finally:
        del project.answers[key]


def _as_run_if_unknown(project: Project, known: Behaviour, own: cst.ClassDef, use: Use) -> Behaviour:
    """A subclass of an installed layer that has no `forward` of its own counts as an installed layer."""
    has_forward = any(_nearest_methods(project, each) for each in defined.lineage(project, own))
    return _NEW_TENSOR if not has_forward and has_weights(project, own.name.value) else known


def _of_torch_layer(
    project: Project, construction: cst.Call, constructor: Installed, arguments: Sequence[cst.Arg], use: Use
) -> Behaviour:
    name = syntax.last_name(constructor.name)
    if name == "Sequential":
        return _of_sequence(project, members(project, construction), use)
    if name in operations.LAYER_FLAG_POSITION and may_be_in_place(project, name, arguments):
        return Behaviour(returns=_first(use), writes=_first(use))
    if name in operations.NEW_TENSOR_LAYERS:
        return _NEW_TENSOR
    return Behaviour(returns=_given(use), results_differ=False)


def may_be_in_place(project: Project, layer: str, arguments: Sequence[cst.Arg]) -> bool:
    flag = syntax.find_argument(arguments, "inplace", operations.LAYER_FLAG_POSITION.get(layer))
    if flag is None:
        return any(argument.star for argument in arguments)
    return not all(
        isinstance(value, cst.Name) and value.value == "False" for value in values(project, flag.value)
    )


def _of_sequence(project: Project, layers: Sequence[Member], use: Use) -> Behaviour:
    """Each layer gets the result of the one before. The input reaches it unless a new tensor has come between."""
    first = _first(use)
    total = _NO_TENSOR
    renewed_on: list[frozenset[cst.CSTNode]] = []  # the branches on which some layer has made a new tensor
    is_held = False
    for layer in layers:
        own = _of_nested(project, layer.value, use)
        if not any(branches <= layer.branches for branches in renewed_on):
            total |= Behaviour(keeps=own.keeps & first, writes=own.writes & first)
        total |= Behaviour(reaches_state=own.reaches_state, returns_container=own.returns_container)
        if own.returns:
            is_held = is_held or own.returns_held or bool(own.keeps)
        else:
            renewed_on.append(layer.branches)
            is_held = own.returns_held or (is_held and bool(layer.branches))
    returns = frozenset() if frozenset() in renewed_on else first
    return replace(total, returns=returns, returns_held=is_held, returns_new=True, results_differ=False)


def keeps_to_itself(project: Project, sequential: cst.Call) -> bool:
    """Whether no layer in a `Sequential` can write to a tensor that anything outside it can see."""
    given = cst.Arg(cst.Name("input"))
    use = Use(sequential, (given,))
    layers = members(project, sequential)
    if _of_sequence(project, layers, use).writes:
        return False
    for count in range(1, len(layers)):
        if _of_nested(project, layers[count].value, use).writes:
            before = _of_sequence(project, layers[:count], use)
            if before.returns_held:
                return False
    return True


def _of_library_layer(
    project: Project, construction: cst.Call, constructor: Installed, use: Use, called: cst.BaseExpression
) -> Behaviour:
    """What a class or a factory of another library than torch builds."""
    if has_weights(project, syntax.last_name(constructor.name)):
        return _NEW_TENSOR
    is_only_choice = len(values(project, construction.func)) == 1
    if is_only_choice and construction in _calls_with_weights(project, project.source_of(construction).unit):
        return _NEW_TENSOR
    return _as_in_the_run(project, called, use, construction.args) | Behaviour(returns=_first(use))


@remembered
def _calls_with_weights(project: Project, unit: Unit) -> set[cst.Call | None]:
    sites = [site for site in project.layers.calls_with_weights if site.unit == unit]
    return {project[unit].node_at(site, cst.Call) for site in sites}


def has_weights(project: Project, kind: str) -> bool:
    """An installed layer with weights is taken to compute a new tensor, as it did in the run."""
    built = [layer for layer in project.layers.attributes if syntax.last_name(layer.kind) == kind]
    return bool(built) and all(layer.has_weights for layer in built)


def _as_in_the_run(
    project: Project, called: cst.BaseExpression, use: Use, arguments: Sequence[cst.Arg] = ()
) -> Behaviour:
    """For a layer whose class the source leaves open, as when a library's factory or a caller chooses it."""
    if not isinstance(called, cst.Attribute) or not (owner := defined.self_class(project, called.value)):
        return _unknown(use)
    owners = {own.name.value for own in defined.family(project, owner)}
    built = [
        layer
        for layer in project.layers.attributes
        if layer.owner in owners and layer.attribute == called.attr.value
    ]
    found = []
    for layer in built:
        name = syntax.last_name(layer.kind)
        if classes := _classes_named(project, name):
            found.append(_of_classes(project, classes, use))
        elif layer.has_weights:
            found.append(_NEW_TENSOR)
        else:  # another configuration may have an Identity there
            is_in_place = name in operations.LAYER_FLAG_POSITION and may_be_in_place(project, name, arguments)
            found.append(Behaviour(returns=_first(use), writes=_first(use) if is_in_place else frozenset()))
    return _joined(found) if found else _unknown(use)


@remembered
def _classes_named(project: Project, name: str) -> list[cst.ClassDef]:
    found = []
    for source in project.loaded_with(name, rf"class\s+{name}\b"):
        for occurrence in source.occurrences(name):
            own = source.parent(occurrence)
            if isinstance(own, cst.ClassDef) and _nearest_methods(project, own):
                found.append(own)
    return found
