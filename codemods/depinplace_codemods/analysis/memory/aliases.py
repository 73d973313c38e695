"""Runs a function on symbols, down all its paths, to tell which names may show the same memory.

What a call does is asked of `behaviour`, which in turn runs this on the function that is called.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

import libcst as cst

from depinplace_codemods.analysis import flow
from depinplace_codemods.analysis.memory.records import (
    NOTHING,
    Behaviour,
    Memories,
    Memory,
    State,
    outside,
    overlap,
)
from depinplace_codemods.source import operations, syntax
from depinplace_codemods.source.spelling import Source
from depinplace_codemods.source.tree import Function, Loop, Scope

_CONTAINERS = (cst.List, cst.Tuple, cst.Set, cst.Dict, cst.BaseComp)
_MOST_ROUNDS = 8
LOOP_ITEMS = "<items>"  # starts the name under which a loop holds what it runs over


class Aliases:
    def __init__(self, source: Source, scope: Scope, behaviour_of: Callable[[cst.Call], Behaviour]) -> None:
        self._source, self._scope, self._behaviour_of = source, scope, behaviour_of
        self._locals = flow.local_names(source, scope)
        self._captured = flow.captured(source, scope)
        self._made: set[cst.CSTNode] = set()
        self._jumps: list[list[State]] = []  # for each enclosing loop, the states at `break` and `continue`
        self._in_try: list[list[State]] = []
        self._state: State | None = State()
        self.at: dict[cst.CSTNode, tuple[Memories, State]] = {}  # for each expression, once it is evaluated
        self.results: list[tuple[cst.BaseExpression, Memories]] = []
        self.escaped: set[Memory] = set()
        self.written: set[Memory] = set()
        self._run_scope(scope)

    def _run_scope(self, scope: Scope) -> None:
        parameters = syntax.parameter_nodes(scope) if isinstance(scope, Function) else []
        for parameter in parameters:
            is_self = parameter.name.value in ("self", "cls")
            self._bind(parameter.name, outside(parameter) if is_self else frozenset([Memory(parameter)]))
        if isinstance(scope, cst.Lambda):
            self.results.append((scope.body, self._value(scope.body)))
        else:
            self._run(scope if isinstance(scope, cst.Module) else scope.body)
        self._release_attributes(scope)

    # Statements

    def _run(self, node: cst.CSTNode) -> None:
        if self._state is None or isinstance(node, cst.FunctionDef | cst.ClassDef):
            return
        match node:
            case cst.BaseExpression():
                self._value(node)
            case cst.Assign() | cst.AnnAssign():
                self._assignment(node)
            case cst.AugAssign():
                self._augmented(node)
            case cst.If():
                self._value(node.test)
                self._choice([node.body, node.orelse])
            case cst.For() | cst.While():
                self._loop(node)
            case cst.Try() | cst.TryStar():
                self._try(node)
            case cst.Match():
                self._escape(self._value(node.subject), node)  # its patterns bind names that are not followed
                self._choice([*node.cases, None])
            case cst.WithItem():
                self._escape(self._value(node.item), node)
                if node.asname:
                    self._bind(node.asname.name, outside(node))
            case cst.Return():
                if node.value:
                    self.results.append((node.value, self._value(node.value)))
                self._release_attributes(node)
                self._state = None
            case cst.Break() | cst.Continue() if self._jumps:
                self._jumps[-1].append(self._state)
                self._state = None
            case _:
                for child in self._source.children(node):
                    self._run(child)
        if self._state is not None:  # an exception may come after any statement
            for states in self._in_try:
                states.append(self._state)

    @property
    def _now(self) -> State:
        return self._state or State()

    def _choice(self, branches: Iterable[cst.CSTNode | None]) -> None:
        before, ends = self._state, []
        for branch in branches:
            self._state = before
            if branch is not None:
                self._run(branch)
            ends.append(self._state)
        self._state = self._merged(ends)

    def _merged(self, states: Iterable[State | None]) -> State | None:
        alive = [state for state in states if state is not None]
        if len(alive) < 2:
            return next(iter(alive), None)
        names: dict[str, Memories] = {}
        escaped: dict[Memory, cst.CSTNode] = {}
        for state in alive:
            escaped = state.escaped | escaped
            for name, value in state.names.items():
                names[name] = names.get(name, value) | value
        for name in names:
            if name not in self._locals and any(name not in state.names for state in alive):
                names[name] |= outside(self._scope)
        return State(names, escaped)

    def _loop(self, loop: Loop) -> None:
        items = self._value(loop.iter) if isinstance(loop, cst.For) else NOTHING
        # The loop itself holds what it runs over, and may come to the same item again.
        holder = f"{LOOP_ITEMS} {len(self._jumps)}"
        self._state = replace(self._now, names=self._now.names | {holder: items})
        for _ in range(_MOST_ROUNDS):
            before = self._state
            self._jumps.append([])
            if isinstance(loop, cst.For):
                self._bind(loop.target, items)
            else:
                self._value(loop.test)
            self._run(loop.body)
            self._state = self._merged([before, self._state, *self._jumps.pop()])
            if self._state == before:
                break
        else:
            self._escape(NOTHING.union(*self._now.names.values()), loop)
        self._state = replace(self._now, names=self._now.names | {holder: NOTHING})
        self._choice([loop.orelse, None])

    def _try(self, statement: cst.Try | cst.TryStar) -> None:
        self._in_try.append([self._now])
        self._run(statement.body)
        finished = self._state
        self._state = interrupted = self._merged(self._in_try.pop())
        self._choice(statement.handlers)
        handled, self._state = self._state, finished
        if statement.orelse:
            self._run(statement.orelse)
        self._state = self._merged([self._state, handled])
        if statement.finalbody:
            self._state = self._merged([self._state, interrupted])
            self._run(statement.finalbody)

    def _assignment(self, statement: cst.Assign | cst.AnnAssign) -> None:
        if statement.value is None:
            return
        self._value(statement.value)
        if isinstance(statement, cst.Assign):
            lefts = [each.target for each in statement.targets]
        else:
            lefts = [statement.target]
        for left in lefts:
            for target, value in syntax.paired(left, statement.value) or [(left, statement.value)]:
                self._unpack(target, value)

    def _unpack(self, left: cst.BaseExpression, right: cst.BaseExpression) -> None:
        value = self.at[right][0]
        if not isinstance(left, cst.Tuple | cst.List) or not isinstance(right, cst.Call):
            self._bind(left, value)
            return
        is_split = syntax.callee(right) in operations.PIECES
        differ = self._behaviour_of(right).results_differ
        for index, element in enumerate(left.elements):
            part = set()
            for memory in value:
                is_apart = is_split or (differ and memory.origin is right and not memory.is_old)
                part.add(memory._replace(pieces=memory.pieces | {(right, index)}) if is_apart else memory)
            self._bind(element.value, frozenset(part))

    def _augmented(self, statement: cst.AugAssign) -> None:
        added = self._value(statement.value)
        target = self._value(statement.target)
        if isinstance(statement.value, _CONTAINERS) and not isinstance(statement.target, cst.Subscript):
            self._add(target, added, statement)
            self._bind(statement.target, target | added)
            return
        self.written |= target
        if isinstance(statement.target, cst.Name):
            # A number becomes a tensor of its own, and a list takes the items of another.
            items = added if any(memory.is_container for memory in target | added) else NOTHING
            self._add(target, items, statement)
            self._bind(statement.target, (target | items) or self._new(statement))

    def _bind(self, target: cst.CSTNode, value: Memories) -> None:
        if isinstance(target, cst.Tuple | cst.List):
            for part in syntax.targets(target):
                self._bind(part, value)
        elif isinstance(target, cst.Subscript):
            container = self._value(target.value)
            self.at[target] = container, self._now
            self.written |= container
            copies_value = syntax.has_slice(target) or self._is_new_tensor(container)
            if not copies_value:
                self._add(container, value, target)
        elif isinstance(target, cst.Attribute) and self._is_autograds_context(target.value):
            return
        elif path := syntax.dotted(target):
            self._bind_path(target, path, value)
        else:
            self._escape(value, target)

    def _bind_path(self, target: cst.CSTNode, path: str, value: Memories) -> None:
        root = syntax.root(path)
        if root in self._captured or (root == path and path not in self._locals) or path.endswith(".data"):
            self._escape(value, target)
        names = {}
        for name, held in self._now.names.items():
            if name.startswith(f"{path}."):
                self._escape(held, target)
            else:
                names[name] = held
        names[path] = value
        self._state = replace(self._now, names=names)

    def _is_autograds_context(self, owner: cst.BaseExpression) -> bool:
        """What a custom Function keeps on `ctx` is saved for backward, and traced as such."""
        function = self._scope
        if not isinstance(function, cst.FunctionDef) or "staticmethod" not in syntax.decorator_names(
            function
        ):
            return False
        is_forward = function.name.value in ("forward", "setup_context")
        return is_forward and [syntax.dotted(owner)] == syntax.parameters(function)[:1]

    def _is_new_tensor(self, value: Memories) -> bool:
        return not any(m.is_outside or m.is_container or isinstance(m.origin, cst.Param) for m in value)

    def _add(self, container: Memories, items: Memories, where: cst.CSTNode) -> None:
        """All who hold the container now hold the items."""
        if not items:
            return
        own = {memory for memory in container if memory.is_container}
        is_foreign = any(memory.is_outside or isinstance(memory.origin, cst.Param) for memory in container)
        if is_foreign or not own or not own.isdisjoint(self._now.escaped) or overlap(container, items):
            self._escape(items, where)
        names = {name: held | items if held & own else held for name, held in self._now.names.items()}
        self._state = replace(self._now, names=names)

    def _escape(self, value: Memories, where: cst.CSTNode) -> None:
        self.escaped |= value
        if new := [memory for memory in value if memory not in self._now.escaped and not memory.is_outside]:
            self._state = replace(self._now, escaped=self._now.escaped | dict.fromkeys(new, where))

    def _release_attributes(self, where: cst.CSTNode) -> None:
        """Other code runs now, and may read the attributes that this function has assigned."""
        attributes = [name for name in self._now.names if "." in name]
        for name in attributes:
            self._escape(self._now.names[name], where)
        if attributes:
            variables = {name: value for name, value in self._now.names.items() if "." not in name}
            self._state = replace(self._now, names=variables)

    # Expressions

    def _value(self, node: cst.BaseExpression) -> Memories:
        value = self._evaluate(node)
        self.at[node] = value, self._now
        return value

    def _values(self, nodes: Iterable[cst.BaseExpression]) -> Memories:
        return NOTHING.union(*[self._value(node) for node in nodes])

    def _evaluate(self, node: cst.BaseExpression) -> Memories:
        if syntax.is_constant(node) or isinstance(node, cst.Lambda):
            return NOTHING
        match node:
            case cst.Name(value=name):
                is_unbound = name in self._locals and self._source.unit.cell is None
                return self._now.names.get(name, NOTHING if is_unbound else outside(node))
            case cst.Attribute():
                return self._attribute(node)
            case cst.Subscript():
                self._values(each.slice.value for each in node.slice if isinstance(each.slice, cst.Index))
                return self._value(node.value)
            case cst.Call():
                return self._call(node)
            case cst.List() | cst.Tuple() | cst.Set() | cst.Dict():
                return self._display(node)
            case cst.BaseComp():
                return self._comprehension(node)
            case cst.BinaryOperation():
                operands = self._values([node.left, node.right])
                is_joined = isinstance(node.left, _CONTAINERS) or isinstance(node.right, _CONTAINERS)
                if is_joined or (self._holds_list(node.left) or self._holds_list(node.right)):
                    return operands | self._new(node, is_container=True)
                return self._new(node)
            case cst.UnaryOperation(operator=cst.Plus()):
                return self._value(node.expression)
            case cst.UnaryOperation():
                self._value(node.expression)
                return self._new(node)
            case cst.Comparison():
                self._values([node.left, *(each.comparator for each in node.comparisons)])
                return self._new(node)
            case cst.IfExp():
                self._value(node.test)
                return self._values([node.body, node.orelse])
            case cst.BooleanOperation():
                return self._values([node.left, node.right])
            case cst.NamedExpr():
                value = self._value(node.value)
                self._bind(
                    node.target, value | self._now.names.get(syntax.dotted(node.target) or "", NOTHING)
                )
                return value
        # `yield`, `await`, and whatever else Python may learn.
        for child in self._source.find(node, cst.Name):
            self._escape(self._now.names.get(child.value, NOTHING), node)
        self._release_attributes(node)
        return outside(node)

    def _holds_list(self, operand: cst.BaseExpression) -> bool:
        """`first + second` joins two lists, where `first[0] + second` adds tensors."""
        is_item = isinstance(operand, cst.Subscript) and not isinstance(operand.slice[0].slice, cst.Slice)
        if is_item or isinstance(operand, cst.Attribute):
            return False
        return any(memory.is_container for memory in self.at[operand][0])

    def _attribute(self, node: cst.Attribute) -> Memories:
        owner = self._value(node.value)
        if node.attr.value in operations.METADATA and syntax.dotted(node.value) != "self":
            return NOTHING
        path = syntax.dotted(node)
        if path in self._now.names:
            return self._now.names[path]
        # Another name of the same object may have assigned it.
        for name, held in self._now.names.items():
            if name.endswith(f".{node.attr.value}"):
                owner |= held
        return owner or outside(node)

    def _display(self, node: cst.List | cst.Tuple | cst.Set | cst.Dict) -> Memories:
        items = NOTHING
        for element in node.elements:
            item = self._value(element.value)
            if isinstance(node, cst.List | cst.Dict):  # one of two items with the same memory may be replaced
                self._escape(
                    frozenset(memory for memory in item if overlap(items, frozenset([memory]))), node
                )
            items |= item
        return items | self._new(node, is_container=True)

    def _comprehension(self, node: cst.BaseComp) -> Memories:
        assert isinstance(node, cst.BaseSimpleComp | cst.DictComp)
        outer = self._now.names
        bound = set()
        loop: cst.CompFor | None = node.for_in
        while loop is not None:
            items = self._value(loop.iter)
            names = [syntax.dotted(target) or "" for target in syntax.targets(loop.target)]
            bound.update(names)
            self._state = replace(self._now, names=self._now.names | dict.fromkeys(names, items))
            self._values(condition.test for condition in loop.ifs)
            loop = loop.inner_for_in
        items = self._value(node.value if isinstance(node, cst.DictComp) else node.elt)
        restored = {name: value for name, value in self._now.names.items() if name not in bound}
        restored.update((name, outer[name]) for name in bound & outer.keys())
        self._state = replace(self._now, names=restored)
        return items | self._new(node, is_container=True)

    def _call(self, call: cst.Call) -> Memories:
        owner = syntax.receiver(call)
        self._value(owner or call.func)
        given = self._values(argument.value for argument in call.args)
        if owner is not None and self._is_autograds_context(owner):
            return NOTHING
        if owner is not None and any(memory.is_container for memory in self.at[owner][0]):
            if syntax.callee(call) in operations.ADD_ONE | operations.ADD_MANY:
                self._add(self.at[owner][0], given, call)
                return self.at[owner][0] | given
            if syntax.callee(call) in operations.READ_ITEMS:
                return self.at[owner][0] | given
        behaviour = self._behaviour_of(call)
        self._escape(self._of(behaviour.keeps), call)
        self.written |= self._of(behaviour.writes)
        if behaviour.reaches_state:
            self._release_attributes(call)
        result = self._of(behaviour.returns)
        if behaviour.returns_held:
            result |= outside(call)
        if behaviour.returns_container:
            result |= self._new(call, is_container=True)
        elif behaviour.returns_new:
            result |= self._new(call)
        return result

    def _of(self, expressions: Iterable[cst.BaseExpression]) -> Memories:
        return NOTHING.union(*[self.at[each][0] for each in expressions if each in self.at])

    def _new(self, node: cst.CSTNode, is_container: bool = False) -> Memories:
        if node in self._made:
            self._age(node)
        self._made.add(node)
        return frozenset([Memory(node, is_container=is_container)])

    def _age(self, node: cst.CSTNode) -> None:
        """What a node made in the round before is other memory than what it makes now."""

        def aged(memory: Memory) -> Memory:
            return memory._replace(is_old=True) if memory.origin is node and not memory.is_outside else memory

        names = {name: frozenset(map(aged, value)) for name, value in self._now.names.items()}
        escaped = {aged(memory): where for memory, where in self._now.escaped.items()}
        self._state = State(names, escaped)
