"""What the optimizers may hold in other configurations than the run's.

The run shows which parameters each one has. An option may give it more, or make two networks share a part.
"""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.names import definitions as defined
from depinplace_codemods.analysis.names import uses
from depinplace_codemods.analysis.names.values import values
from depinplace_codemods.analysis.training.steps import stepped_by
from depinplace_codemods.analysis.training.tying import HOLDING, may_tie, parameters_under
from depinplace_codemods.edits import Obstacle
from depinplace_codemods.facts.places import Line
from depinplace_codemods.facts.training import Named, Names, Parameters, Role, Training
from depinplace_codemods.source import syntax
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import remembered


def construction(project: Project, optimizer: Named) -> cst.Call | None:
    site = optimizer.built_at
    return project[site.unit].node_at(site, cst.Call) if site else None


def unbuilt(project: Project, training: Training) -> list[cst.Call]:
    """The calls in the program's own files that build an optimizer, and did not run."""
    found = []
    for source in project.loaded_with("optim"):
        for call in _constructions(project, source):
            if not has_run(project, training.lines_built, call):
                found.append(call)
    return found


def has_run(project: Project, lines: frozenset[Line], call: cst.Call) -> bool:
    """The run knows lines. Of `f() if option else g()` it cannot tell which call was made."""
    source = project.source_of(call)
    line = source.end(call)[0]
    choice = source.enclosing(call, (cst.IfExp, cst.BooleanOperation))
    shares_line = choice is not None and len(source.line_range(choice)) == 1
    return (source.unit, line) in lines and not shares_line


@remembered
def _constructions(project: Project, source: Source) -> list[cst.Call]:
    found = []
    for call in source.find(source.module, cst.Call):
        if call.args and syntax.callee(call)[:1].isupper():
            names = [
                value.name for value in values(project, call.func) if isinstance(value, defined.Installed)
            ]
            if any(name.startswith("torch.optim.") and ".lr_scheduler." not in name for name in names):
                found.append(call)
    return found


def rivals(project: Project, training: Training, built: cst.Call) -> list[cst.Call]:
    """The calls that did not run, and whose result another configuration may step in the place of this one."""
    found: dict[cst.Call, None] = {}
    for held in _held_beside(project, built):
        if held is not built and not has_run(project, training.lines_built, held):
            found[held] = None
    source = project.source_of(built)
    if source.branches_around(built) and not isinstance(source.parent(built), cst.Assign):
        for other in unbuilt(project, training):
            if other is not built and project.source_of(other).scope(other) is source.scope(built):
                found[other] = None
    return list(found)


@remembered
def _held_beside(project: Project, built: cst.Call) -> list[cst.Call]:
    """All that is given to the variable which takes an optimizer, or to one through which it is stepped."""
    holders = [target for target, value in syntax.bindings(project.parent(built) or built) if value is built]
    for source in project.loaded_with("step"):
        for step in source.method_calls("step"):
            holders += filter(None, [stepped_by(project, step)])
    found: list[cst.Call] = []
    for holder in holders:
        held = values(project, holder)
        if built in held:
            found += [value for value in held if isinstance(value, cst.Call)]
    return found


def may_gain(project: Project, training: Training, names: Names, among: Parameters | None) -> Obstacle | None:
    """Where an option may give an optimizer a parameter that it lacked in the run. `among` narrows the question."""
    for optimizer in names.values():
        if chosen := _chosen_at_run_time(project, optimizer):
            return Obstacle(
                "an option may choose other parameters for this optimizer", project.site_of(chosen)
            )
        for mention in _optional_mentions(project, training, names, optimizer):
            meant = _parameters_meant(names, mention)
            gained = meant - optimizer.parameters - training.frozen
            if among is not None:
                gained &= among
            # A network that the run never built is in no other optimizer. A rival may name one otherwise.
            could_matter = among is None or _is_in_rival(project, training, optimizer, mention)
            is_unseen = could_matter and not meant and _lists_parameters(project, mention)
            if gained or is_unseen:
                reason = f"an option may give `{syntax.dotted(mention)}` to another optimizer"
                return Obstacle(reason, project.site_of(mention))
    return None


def optional_parts(
    project: Project, training: Training, names: Names, optimizer: Named
) -> Iterator[tuple[cst.BaseExpression, Parameters]]:
    """The networks and tensors that only an option gives to an optimizer, with their parameters in the run."""
    for mention in _optional_mentions(project, training, names, optimizer):
        meant = _parameters_meant(names, mention)
        if meant - optimizer.parameters or (not meant and _lists_parameters(project, mention)):
            yield mention, meant - optimizer.parameters


def _is_in_rival(project: Project, training: Training, optimizer: Named, mention: cst.CSTNode) -> bool:
    """Of a function's variable, which the frame of the backward pass cannot see."""
    built = construction(project, optimizer)
    source = project.source_of(mention)
    is_local = isinstance(mention, cst.Name) and not isinstance(source.scope(mention), cst.Module)
    if built is None or not is_local:
        return False
    return not set(source.ancestors(mention)).isdisjoint(rivals(project, training, built))


def _lists_parameters(project: Project, node: cst.BaseExpression) -> bool:
    parent = project.parent(node)
    if isinstance(parent, cst.Element):  # a tensor that needed no gradient in the run
        return isinstance(project.parent(parent), cst.List)
    return isinstance(parent, cst.Attribute) and parent.attr.value in ("parameters", "named_parameters")


def _chosen_at_run_time(project: Project, optimizer: Named) -> cst.BaseExpression | None:
    """A network that a comprehension picks for an optimizer, as in `networks[key].parameters() for key in keys`."""
    built = construction(project, optimizer)
    if built is None or not built.args:
        return None
    source = project.source_of(built)
    for part in (built.args[0], *_statements_building(source, built.args[0])):
        for method in source.find(part, cst.Attribute):
            loop = source.enclosing(method, (cst.BaseComp, cst.For))
            is_one_of_many = loop is not None and loop not in source.ancestors(built)
            if (
                is_one_of_many
                and _lists_parameters(project, method.value)
                and not _has_fixed_name(method.value)
            ):
                return method.value
    return None


def _has_fixed_name(node: cst.BaseExpression) -> bool:
    if isinstance(node, cst.Subscript):
        return bool(syntax.constant_key(node)) and _has_fixed_name(node.value)
    if isinstance(node, cst.Attribute):
        return _has_fixed_name(node.value)
    return isinstance(node, cst.Name)


def may_share(project: Project, training: Training, names: Names) -> Obstacle | None:
    """Where an option may make two optimizers step one parameter."""
    optimizers = [named.parameters for named in names.values() if named.role is Role.OPTIMIZER]
    return may_gain(project, training, names, frozenset().union(*optimizers)) or may_tie(project, names)


def _optional_mentions(
    project: Project, training: Training, names: Names, optimizer: Named
) -> Iterator[cst.BaseExpression]:
    """The names that reach an optimizer's list of parameters only through a branch."""
    built = construction(project, optimizer)
    if built is None or not built.args:
        return
    source = project.source_of(built)
    own_branches = source.branches_around(built)
    alternatives = _other_lists(project, training, built)
    parts: list[cst.CSTNode] = [built.args[0], *alternatives]
    parts += _statements_building(source, built.args[0])
    others = {construction(project, named) for named in names.values() if named.role is Role.OPTIMIZER}
    parts += _reaching_groups(project, others - {built, *rivals(project, training, built)})
    for part in parts:
        home = project.source_of(part)
        for node in home.find(part, cst.BaseExpression):
            is_elsewhere = home.scope(node) is not source.scope(built)
            is_optional = is_elsewhere or part in alternatives or home.branches_around(node) - own_branches
            if is_optional and _is_whole_path(home, node):
                yield node
    yield from _given_to_factory(project, training, built)


def _reaching_groups(project: Project, others: set[cst.Call | None]) -> Iterator[cst.CSTNode]:
    """What may be put into an optimizer after it is built: by `add_param_group`, or through `param_groups`.

    A group is left out if it can only go to an optimizer that one of the `others` builds.
    """
    for source in project.mentioning("add_param_group"):
        for call in source.method_calls("add_param_group"):
            owner = syntax.receiver(call)
            takers = values(project, owner) if owner else frozenset()
            if not takers or not takers <= others:
                yield from call.args
    for source in project.mentioning("param_groups"):
        items = source.find(source.module, cst.Subscript)
        lists = [item for item in items if syntax.constant_key(item) == "['params']"]
        for node in (*source.attributes("param_groups"), *lists):
            yield from filter(None, [source.enclosing(node, cst.BaseSmallStatement)])


def _other_lists(project: Project, training: Training, built: cst.Call) -> list[cst.Arg]:
    """What the rivals are given. `Adam(G.parameters())` in the place of `SGD(G.parameters())` changes nothing."""
    found: list[cst.Arg] = []
    for rival in rivals(project, training, built):
        if rival.args and not rival.args[0].value.deep_equals(built.args[0].value):
            found.append(rival.args[0])
    return found


def _given_to_factory(project: Project, training: Training, built: cst.Call) -> Iterator[cst.BaseExpression]:
    """The names that reach, through a branch, the function which builds an optimizer from its arguments."""
    source = project.source_of(built)
    factory = source.scope(built)
    if not isinstance(factory, cst.FunctionDef):
        return
    given = set(syntax.parameters(factory)[defined.is_method(project, factory) :])
    if given.isdisjoint(flow.reads(source, built.args[0])):
        return
    for use in uses.callers(project, factory).calls:
        home = project.source_of(use.call)
        was_made = has_run(project, training.lines_built, use.call)
        for argument in use.arguments:
            for node in home.find(argument, cst.BaseExpression):
                is_optional = not was_made or home.branches_around(node) - home.branches_around(use.call)
                if is_optional and _is_whole_path(home, node):
                    yield node


def _statements_building(source: Source, given: cst.Arg) -> list[cst.CSTNode]:
    """Those that assign or extend the lists in an optimizer's argument."""
    lists = {
        syntax.dotted(node) for node in source.find(given, cst.BaseExpression) if not _is_owner(source, node)
    }
    found: list[cst.CSTNode] = []
    for statement in flow.earlier_statements(source, given):
        for line in reversed(source.find(statement, cst.BaseSmallStatement)):
            if not lists.isdisjoint(_changed_by(line)):
                found.append(line)
                parts = source.find(line, cst.BaseExpression)
                lists.update(syntax.dotted(node) for node in parts if not _is_owner(source, node))
    return found


def _changed_by(statement: cst.BaseSmallStatement) -> set[str]:
    changed: list[cst.BaseExpression | None] = [target for target, _ in syntax.bindings(statement)]
    if isinstance(statement, cst.AugAssign):
        changed.append(statement.target)
    if isinstance(statement, cst.Expr) and isinstance(statement.value, cst.Call):
        changed.append(syntax.receiver(statement.value))
    return {syntax.base_name(target) or "" for target in changed if target} - {""}


def paths_in(project: Project, listed: cst.BaseExpression) -> list[cst.BaseExpression]:
    """The networks, lists and tensors that a list of parameters names."""
    source = project.source_of(listed)
    paths = [node for node in source.find(listed, cst.BaseExpression) if _is_whole_path(source, node)]
    return [node for node in paths if not defined.installed_name(project, node)]


def _is_owner(source: Source, node: cst.CSTNode) -> bool:
    return isinstance(source.parent(node), cst.Attribute)


def _is_whole_path(source: Source, node: cst.BaseExpression) -> bool:
    """`self.encoder` in `self.encoder.parameters()`, and neither `self` nor the method."""
    parent = source.parent(node)
    if syntax.dotted(node) is None or isinstance(parent, cst.Call):
        return False
    if isinstance(parent, cst.Attribute):
        return parent.value is node and isinstance(source.parent(parent), cst.Call)
    return True


def _parameters_meant(names: Names, node: cst.BaseExpression) -> Parameters:
    """The run has names for one frame. In another, `self.encoder` is taken for any attribute of that name."""
    path = syntax.dotted(node) or ""
    if path in names:
        return names[path].parameters if names[path].role in HOLDING else frozenset()
    return parameters_under(names, path.partition(".")[2])
