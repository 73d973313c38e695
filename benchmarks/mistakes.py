"""The mistakes that people make in training loops, as changes to a healthy one. Shares no code with depinplace.

A mistake is a generator that takes a syntax tree. For each place where the mistake can be made, it yields a
function that makes it there and returns the statements that are to blame.
"""

import ast
import builtins
import copy
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

Block = list[ast.stmt]
Change = Callable[[], Block]
Mistake = Callable[[ast.Module], Iterator[Change]]


def computed_early(tree: ast.Module) -> Iterator[Change]:
    """What follows an update runs before it: the next loss, the next state, or a target network's update.

    A target's update never moves along with a computation. That would add a mistake that raises no error.
    """
    for block in _blocks(tree):
        updates = _updates(block)
        next_starts = [update.start for update in updates[1:]] + [len(block)]
        for update, next_start in zip(updates, next_starts, strict=False):
            between = block[update.stop : next_start]
            following = [statement for statement in between if not _reports(statement)]
            computations = [statement for statement in following if _names(statement, ast.Store)]
            if computations:
                yield partial(_move, computations, block, block, update.start)
            if following[:1] != computations:
                yield partial(_move, following[:1], block, block, update.start)


def all_losses_first(tree: ast.Module) -> Iterator[Change]:
    """Three or more losses are computed together, and then the updates follow each other."""
    for block in _blocks(tree):
        updates = _updates(block)
        if len(updates) < 3:
            continue
        between = []
        for update, following in itertools.pairwise(updates):
            between += block[update.stop : following.start]
        yield partial(_move, between, block, block, updates[0].start)


def updates_swapped(tree: ast.Module) -> Iterator[Change]:
    for block in _blocks(tree):
        for first, second in itertools.pairwise(_updates(block)):
            if first.stop == second.start:
                yield partial(_move, block[second], block, block, first.start)


def hoisted_from_loop(tree: ast.Module) -> Iterator[Change]:
    """What looks the same in each iteration is computed once, before the loop."""
    for block in _blocks(tree):
        for position, loop in enumerate(block):
            if not isinstance(loop, ast.For):
                continue
            for statement in loop.body:
                if isinstance(statement, ast.Assign) and _looks_invariant(statement, loop):
                    yield partial(_move, [statement], loop.body, block, position)


def one_forward_for_two_losses(tree: ast.Module) -> Iterator[Change]:
    """A call that is made before an update, and again after it, is made only once."""

    def share(block: Block, position: int, early: ast.Call, late: ast.Call) -> Block:
        assignment = ast.parse(f"shared = {_without_detach(late)}").body[0]
        for call in (early, late):
            _replace(tree, call, ast.Name("shared", ast.Load()))
        block.insert(position, assignment)
        return [assignment]

    for block in _blocks(tree):
        for update in _updates(block):
            later = {_without_detach(call): call for call in _layer_calls(block[update.stop :])}
            for position, statement in enumerate(block[: update.start]):
                for call in _layer_calls([statement]):
                    if again := later.get(_without_detach(call)):
                        yield partial(share, block, position, call, again)


def detach_forgotten(tree: ast.Module) -> Iterator[Change]:
    def remove(block: Block, statement: ast.stmt) -> Block:
        block.remove(statement)
        return []

    def unwrap(statement: ast.stmt, call: ast.Call, tensor: ast.expr) -> Block:
        _replace(statement, call, tensor)
        return [statement]

    for block, statement in _simple_statements(tree):
        for node in ast.walk(statement):
            match node:
                case ast.Call(func=ast.Attribute(attr="detach")) if _only_rebinds(statement):
                    yield partial(remove, block, statement)
                case ast.Call(func=ast.Attribute(attr="detach", value=tensor)):
                    yield partial(unwrap, statement, node, tensor)


def no_grad_forgotten(tree: ast.Module) -> Iterator[Change]:
    def unwrap(block: Block, context: ast.With) -> Block:
        position = block.index(context)
        block[position : position + 1] = context.body
        return context.body

    for block, context in _no_grad_contexts(tree):
        yield partial(unwrap, block, context)


def inference_mode_for_no_grad(tree: ast.Module) -> Iterator[Change]:
    def switch(context: ast.With) -> Block:
        context.items[0].context_expr = ast.parse("torch.inference_mode()", mode="eval").body
        return [context]

    for _, context in _no_grad_contexts(tree):
        yield partial(switch, context)


def written_in_place(tree: ast.Module) -> Iterator[Change]:
    """`x = x * y` is written as `x *= y`."""
    for block, statement in _simple_statements(tree):
        if augmented := _as_augmented(statement):
            yield partial(_swap, block, statement, augmented)


def loss_summed_into_leaf(tree: ast.Module) -> Iterator[Change]:
    """`loss = 0` becomes a tensor that requires grad, and the terms are added with `+=`."""

    def sum_into_leaf(start: ast.Assign, name: str) -> Block:
        start.value = ast.parse("torch.zeros((), requires_grad=True)", mode="eval").body
        blamed: Block = [start]
        for block, statement in list(_simple_statements(tree)):
            augmented = _as_augmented(statement)
            if augmented and ast.unparse(augmented.target) == name:
                blamed += _swap(block, statement, augmented)
        return blamed

    for _, statement in _simple_statements(tree):
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=0)):
                yield partial(sum_into_leaf, statement, name)


MISTAKES = (
    computed_early,
    all_losses_first,
    updates_swapped,
    hoisted_from_loop,
    one_forward_for_two_losses,
    detach_forgotten,
    no_grad_forgotten,
    inference_mode_for_no_grad,
    written_in_place,
    loss_summed_into_leaf,
)


def variants(tree: ast.Module, mistake: Mistake) -> Iterator[ast.Module]:
    """A copy of the tree for each place where the mistake can be made."""
    for index in range(len(list(mistake(tree)))):
        changed = copy.deepcopy(tree)
        change = list(mistake(changed))[index]
        for statement in change():
            vars(statement)["is_blamed"] = True
        yield ast.fix_missing_locations(changed)


def retaining_graphs(tree: ast.Module) -> ast.Module:
    """The advice in PyTorch's message about a freed graph, which is how many come to the in-place error."""
    changed = copy.deepcopy(tree)
    for node in ast.walk(changed):
        if isinstance(node, ast.Call) and _method(node) == "backward":
            node.keywords = [ast.keyword("retain_graph", ast.Constant(True))]
    return changed


def blamed_lines(tree: ast.Module) -> set[int]:
    """The lines of `ast.unparse(tree)` that hold a mistake. One that removed a line has none."""
    printed = ast.parse(ast.unparse(tree))
    lines = set()
    for original, statement in zip(_statements(tree), _statements(printed), strict=True):
        if "is_blamed" in vars(original):
            lines.update(range(statement.lineno, statement.end_lineno + 1))
    return lines


def _statements(tree: ast.AST) -> list[ast.stmt]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]


def _blocks(tree: ast.Module) -> list[Block]:
    return [node.body for node in (tree, *_statements(tree)) if hasattr(node, "body")]


def _simple_statements(tree: ast.Module) -> Iterator[tuple[Block, ast.stmt]]:
    for block in _blocks(tree):
        for statement in block:
            if not hasattr(statement, "body"):
                yield block, statement


def _no_grad_contexts(tree: ast.Module) -> Iterator[tuple[Block, ast.With]]:
    for block in _blocks(tree):
        for statement in block:
            if isinstance(statement, ast.With) and ast.unparse(statement.items[0]) == "torch.no_grad()":
                yield block, statement


def _method(node: ast.AST) -> str:
    match node:
        case ast.Call(func=ast.Attribute(attr=name)) | ast.Expr(ast.Call(func=ast.Attribute(attr=name))):
            return name
    return ""


def _updates(block: Block) -> list[slice]:
    """Each run of statements from a `zero_grad` to the last `step` that follows it directly."""
    updates = []
    start = None
    methods = [*map(_method, block), ""]
    for position, (method, following) in enumerate(itertools.pairwise(methods)):
        if method == "zero_grad" and start is None:
            start = position
        if method == "step" and following != "step" and start is not None:
            updates.append(slice(start, position + 1))
            start = None
    return updates


def _reports(statement: ast.stmt) -> bool:
    return ast.unparse(statement).startswith(("print(", "return "))


def _names(node: ast.AST, context: type[ast.expr_context]) -> list[str]:
    return [
        name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, context)
    ]


def _looks_invariant(statement: ast.Assign, loop: ast.For) -> bool:
    """Drawing a batch does not look so."""
    bound_elsewhere = Counter(_names(loop, ast.Store)) - Counter(_names(statement, ast.Store))
    mentioned = {*_names(statement, ast.Load), *_names(statement, ast.Store)}
    is_random = any(_method(node).startswith("rand") for node in ast.walk(statement))
    return not is_random and mentioned.isdisjoint(bound_elsewhere) and not _only_rebinds(statement)


def _only_rebinds(statement: ast.stmt) -> bool:
    """As `state = state.detach()` does."""
    if not isinstance(statement, ast.Assign):
        return False
    own = {*_names(statement, ast.Store), *_names(statement.targets[0], ast.Load), *vars(builtins)}
    return own.issuperset(_names(statement.value, ast.Load))


def _layer_calls(statements: Block) -> Iterator[ast.Call]:
    for statement in statements:
        for node in ast.walk(statement):
            if isinstance(node, ast.Call) and re.fullmatch(r"(self\.)?\w+", ast.unparse(node.func)):
                yield node


def _without_detach(call: ast.Call) -> str:
    return ast.unparse(call).replace(".detach()", "")


def _as_augmented(statement: ast.stmt) -> ast.AugAssign | None:
    match statement:
        case ast.Assign(targets=[ast.Name() as target], value=ast.BinOp(ast.Name() as left, operator, right)):
            if left.id == target.id:
                return ast.AugAssign(target, operator, right)
    return None


def _move(statements: Block, source: Block, destination: Block, position: int) -> Block:
    for statement in statements:
        source.remove(statement)
    destination[position:position] = statements
    return statements


def _swap(block: Block, old: ast.stmt, new: ast.stmt) -> Block:
    block[block.index(old)] = new
    return [new]


def _replace(tree: ast.AST, old: ast.expr, new: ast.expr) -> None:
    class Replacer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return new if node is old else self.generic_visit(node)

    Replacer().visit(tree)
