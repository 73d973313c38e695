"""What training a longer run may still reach, judged from the source and from the lines that have trained.

An update is a backward pass, an optimizer's step, or the unfreezing of parameters. One that never ran is awaited,
unless the run's configuration shuts it out: it lies behind a switch such as `if args.amp` that the run has passed,
or in a function that only such code mentions. Functions go by their names.
"""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from depinplace.runtime.control.candidates import called_name, unfreezings, update_calls
from depinplace_codemods.facts.places import Line, Unit

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.While)


class Position(NamedTuple):
    """Where one of the user's frames is."""

    unit: Unit
    line: int


class _File:
    """What is looked up in a file, again and again."""

    def __init__(self, tree: ast.AST) -> None:
        self.parents: dict[ast.AST, ast.AST] = {}
        self.mentions: dict[str, list[ast.expr]] = defaultdict(list)
        self.calls: list[ast.Call] = []
        self.changing: set[str] = set()  # names and attributes that are assigned as training goes on
        for node in ast.walk(tree):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, ast.Call):
                self.calls.append(node)
            elif isinstance(node, ast.Name | ast.Attribute):
                self._note_name(node)

    def _note_name(self, node: ast.Name | ast.Attribute) -> None:
        if isinstance(node.ctx, ast.Load):
            self.mentions[_last_name(node)].append(node)
            return
        in_loop = any(isinstance(outer, _LOOPS) for outer in self.within_function(node))
        function = self.function_of(node)
        in_method = isinstance(node, ast.Attribute) and function is not None and function.name != "__init__"
        if in_loop or (in_method and ast.unparse(node).startswith("self.")):
            self.changing.add(_last_name(node))

    @functools.cached_property
    def thresholds(self) -> list[ast.Compare]:
        """The comparisons that may change with time, but for those that come round, as `step % 50 == 0` does."""
        found = []
        for node in self.parents:
            if isinstance(node, ast.Compare) and not self.is_switch(node) and not _is_periodic(node):
                found.append(node)
        return found

    def within_function(self, node: ast.AST) -> Iterator[ast.AST]:
        """The node and those around it, up to and without its function."""
        while node in self.parents and not isinstance(node, _FUNCTIONS):
            yield node
            node = self.parents[node]

    def function_of(self, node: ast.AST) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
        while node in self.parents:
            node = self.parents[node]
            if isinstance(node, _FUNCTIONS):
                return node
        return None

    def is_switch(self, test: ast.expr) -> bool:
        """Whether a condition only consults settings. One that counts or computes may change with time."""
        match test:
            case ast.BoolOp(values=values):
                return all(map(self.is_switch, values))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return self.is_switch(operand)
            case ast.Compare(
                left=left, ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], comparators=[right]
            ):
                return isinstance(right, ast.Constant) and self.is_switch(left) and self.is_switch(right)
            case ast.Compare(left=left, comparators=[right]):
                return self.is_switch(left) and self.is_switch(right)
            case ast.Tuple(elts=elements) | ast.List(elts=elements):
                return all(map(self.is_switch, elements))
            case ast.Subscript(value=settings, slice=ast.Constant(value=str())):
                return self.is_switch(settings)
            case ast.Constant(value=value):
                return isinstance(value, str) or not value
            case ast.Name() | ast.Attribute():
                return _last_name(test) not in self.changing
        return False


@functools.lru_cache(maxsize=256)
def _file(tree: ast.AST) -> _File:
    return _File(tree)


class Ahead:
    def __init__(self, trees: dict[Unit, ast.AST], ran: Collection[Line], stack: Sequence[Position]) -> None:
        """`ran` has the updates that ran, and the calls that led to them. `stack` is where the program is."""
        self._trees, self._ran, self._stack = trees, ran, stack
        self._callable: dict[ast.AST, bool] = {}
        self._skips_later = False

    def awaited_updates(self, only_in_present_loops: bool = False) -> set[Line]:
        awaited = self._awaited(update_calls, skips_later=only_in_present_loops)
        # To unfreeze after the last training changes nothing.
        return awaited | self._awaited(unfreezings, only_in_present_loops or not self.may_train_later())

    def _awaited(self, find: Callable[[ast.AST], Sequence[ast.expr]], skips_later: bool) -> set[Line]:
        self._callable, self._skips_later = {}, skips_later
        awaited = set()
        for unit, tree in self._trees.items():
            for node in find(tree):
                if not self._has_run(unit, node) and self._may_run(unit, node):
                    awaited.add((unit, node.lineno))
        return awaited

    def repeated_calls(self) -> set[Line]:
        """Calls after the present loops that are spelled as one that is training now, such as a second `fit`."""
        training = {ast.unparse(call.func) for call in self._calls_on_stack()}
        return {
            (unit, call.lineno) for unit, call in self._later_calls() if ast.unparse(call.func) in training
        }

    def may_train_later(self) -> bool:
        """Whether any training may follow the present loops."""
        names = self._training_names()
        return any(called_name(call) in names for _, call in self._later_calls())

    def may_change_path(self) -> bool:
        """Whether a later iteration may take another path than the first ones, as `if step % 50 == 0` does."""
        return any(_has_changing_condition(_file(tree), tree) for tree in self._trees.values())

    def may_pass_threshold(self) -> bool:
        """Whether the present loops may act otherwise from some step on, as with `if step > warm_up`."""
        self._callable, self._skips_later = {}, True
        for unit, tree in self._trees.items():
            if any(self._may_run(unit, comparison) for comparison in _file(tree).thresholds):
                return True
        return False

    def _training_names(self) -> set[str]:
        """Of the calls that train now, and of the functions and classes that lead to any update."""
        names = {"backward", *map(called_name, self._calls_on_stack())}
        pending = list(names)
        while pending:
            for unit, mention in self._mentions(pending.pop()):
                file = _file(self._trees[unit])
                if (function := file.function_of(mention)) is None:
                    continue
                for definition in (function, file.parents[function]):
                    if (name := getattr(definition, "name", None)) and name not in names:
                        names.add(name)
                        pending.append(name)
        return names

    def _calls_on_stack(self) -> Iterator[ast.Call]:
        """The outermost call on each line: `fit`, and not `range`, in `fit(range(3))`."""
        for unit, line in self._stack:
            if unit in self._trees:
                calls = (call for call in _file(self._trees[unit]).calls if line in _lines(call))
                if call := next(calls, None):
                    yield call

    def _later_calls(self) -> Iterator[tuple[Unit, ast.Call]]:
        for unit in {position.unit for position in self._stack} & self._trees.keys():
            for call in _file(self._trees[unit]).calls:
                if self._is_later(unit, call) and not self._is_shut_out(unit, call):
                    yield unit, call

    def _is_later(self, unit: Unit, node: ast.stmt | ast.expr) -> bool:
        """Whether it is in a function that is running, below the line and the loops that the function is in."""
        file = _file(self._trees[unit])
        for position in self._stack:
            if position.unit != unit or position.line >= node.lineno:
                continue
            here = next((call for call in reversed(file.calls) if position.line in _lines(call)), None)
            if here and file.function_of(here) is file.function_of(node):
                loops = [outer for outer in file.within_function(here) if isinstance(outer, _LOOPS)]
                if not any(node.lineno in _lines(outer) for outer in (here, *loops)):
                    return True
        return False

    def _has_run(self, unit: Unit, node: ast.AST) -> bool:
        return any((unit, line) in self._ran for line in _lines(node))

    def _may_run(self, unit: Unit, node: ast.expr) -> bool:
        if self._is_shut_out(unit, node) or (self._skips_later and self._is_later(unit, node)):
            return False
        function = _file(self._trees[unit]).function_of(node)
        if function is None:
            return True
        if function not in self._callable:
            self._callable[function] = False  # for a function that mentions itself
            self._callable[function] = self._has_run(unit, function) or self._may_be_called(unit, function)
        return self._callable[function]

    def _may_be_called(self, unit: Unit, function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
        owner = _file(self._trees[unit]).parents[function]
        if not isinstance(owner, ast.ClassDef):
            return self._is_mentioned(function.name)
        if not self._has_run(unit, owner) and not self._is_mentioned(owner.name):
            return False
        # A base class from a library may call a method that the project never mentions.
        return self._is_mentioned(function.name) or bool(owner.bases and not self._has_run(unit, owner))

    def _is_mentioned(self, name: str) -> bool:
        return any(self._may_run(unit, mention) for unit, mention in self._mentions(name))

    def _mentions(self, name: str) -> Iterator[tuple[Unit, ast.expr]]:
        for unit, tree in self._trees.items():
            for mention in _file(tree).mentions.get(name, ()):
                yield unit, mention

    def _is_shut_out(self, unit: Unit, node: ast.AST) -> bool:
        file = _file(self._trees[unit])
        for inner in file.within_function(node):
            choice = file.parents[inner]
            if not isinstance(choice, ast.If | ast.IfExp) or inner is choice.test:
                continue
            was_taken = any(self._has_run(unit, part) for part in _branch(choice, inner))
            if not was_taken and file.is_switch(choice.test) and not self._is_later(unit, choice):
                return True
        return False


def _has_changing_condition(file: _File, tree: ast.AST) -> bool:
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.If) and all(map(_is_print, node.body + node.orelse)):
            continue
        if isinstance(node, ast.If | ast.IfExp | ast.While) and not file.is_switch(node.test):
            return True
        if isinstance(node, ast.Compare | ast.BoolOp) and not file.is_switch(node):
            return True
        if isinstance(node, ast.Match | ast.ExceptHandler):
            return True
        pending.extend(ast.iter_child_nodes(node))
    return False


def _is_periodic(comparison: ast.Compare) -> bool:
    return any(isinstance(part, ast.Mod) for part in ast.walk(comparison))


def _is_print(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Name(id="print"))):
            return True
    return False


def _branch(choice: ast.If | ast.IfExp, inner: ast.AST) -> Sequence[ast.AST]:
    if isinstance(choice, ast.IfExp):
        return [inner]
    if inner in choice.body:
        return choice.body
    return choice.orelse


def _last_name(node: ast.Name | ast.Attribute) -> str:
    if isinstance(node, ast.Name):
        return node.id
    return node.attr


def _lines(node: ast.AST) -> range:
    return range(getattr(node, "lineno", 0), getattr(node, "end_lineno", 0) + 1)
