"""What a cut may have left out, judged from source. `# here` marks where the program is."""

import ast
import textwrap

import pytest

from depinplace.runtime.control import candidates
from depinplace.runtime.control.ahead import Ahead, Position
from depinplace.runtime.control.loops import add_counters
from depinplace_codemods.facts.places import Unit

UNIT = Unit("train.py")
LOOP = "for step in steps:\n    a.backward()  # here\n"


def awaited(source):
    lines = list(enumerate(source.splitlines(), 1))
    stack = [Position(UNIT, number) for number, line in lines if "# here" in line]
    ahead = Ahead({UNIT: ast.parse(source)}, set(stack), stack)
    return [source.splitlines()[number - 1].strip() for _, number in sorted(ahead.awaited_updates())]


@pytest.mark.parametrize(
    "rest",
    [
        "    if step > warm_up:\n        b.backward()",
        "    if step % 50 == 0:\n        b.backward()",
        "    late = step > 9\n    if late:\n        b.backward()",
        "if args.finetune:\n    b.backward()",
        "def tune():\n    b.backward()\ntune()",
        "class Stage(Base):\n    def training_step(self):\n        b.backward()\nfit(Stage())",
    ],
)
def test_a_longer_run_may_reach(rest):
    assert awaited(LOOP + rest) == ["b.backward()"]


@pytest.mark.parametrize(
    "rest",
    [
        "    if args.amp and scaler is not None:\n        b.backward()",
        "    if mode == 'gan' or args.weight > 0:\n        optimizer.step()",
        "def unused():\n    b.backward()\n    unused()",
        "    if args.gan:\n        tune()\ndef tune():\n    b.backward()",
        "scheduler.step()\nenv.step(action)",
    ],
)
def test_no_length_would_reach(rest):
    assert awaited(LOOP + rest) == []


@pytest.mark.parametrize(
    "unfreezing",
    ["p.requires_grad = True", "net.requires_grad_()", "net.unfreeze()", "set_requires_grad(net, True)"],
)
def test_an_unfreezing_is_awaited_if_training_may_follow(unfreezing):
    assert awaited(f"{LOOP}    if step == 9000:\n        {unfreezing}") == [unfreezing]
    assert awaited(f"{LOOP}{unfreezing}\nb.backward()") == [unfreezing, "b.backward()"]
    assert awaited(f"{LOOP}{unfreezing}\nsave(net)") == []


def test_freezing_is_not_awaited():
    assert awaited(f"{LOOP}    if step == 9000:\n        net.requires_grad_(False)") == []


@pytest.mark.parametrize(
    ("rest", "may_change"),
    [
        ("    if step % 50 == 0:\n        average()", True),
        ("    net(x, noisy=step > warm_up)", True),
        ("    while len(memory) > 99:\n        memory.pop()", True),
        ("    try:\n        next(batches)\n    except StopIteration:\n        restart()", True),
        ("    if step % 50 == 0:\n        print(step)", False),
        ("    if args.clip:\n        clip()", False),
    ],
)
def test_whether_a_later_iteration_may_take_another_path(rest, may_change):
    assert Ahead({UNIT: ast.parse(LOOP + rest)}, set(), []).may_change_path() is may_change


@pytest.mark.parametrize(
    ("rest", "may_pass"),
    [
        ("    if step > warm_up:\n        loss = loss + penalty()", True),
        ("    net.requires_grad_(self.global_step >= 5000)", True),
        ("    if step % 50 == 0:\n        average()", False),
        ("    if args.weight > 0:\n        loss = loss + penalty()", False),
        ("for epoch in epochs:\n    if epoch > 2:\n        tune()", False),
    ],
)
def test_whether_the_present_loop_may_pass_a_threshold(rest, may_pass):
    ahead = Ahead({UNIT: ast.parse(LOOP + rest)}, set(), [Position(UNIT, 2)])
    assert ahead.may_pass_threshold() is may_pass


def test_lines_that_cannot_matter_are_no_candidates():
    source = """
        def __init__(self):
            self.bias[0] = prior
            self.act = nn.ReLU(inplace=True)
        nn.init.zeros_(w)
        seen = defaultdict(list)
        seen[key] = value
        total += loss.item()
        x[mask] = 0
    """
    assert candidates.in_place_lines(ast.parse(textwrap.dedent(source))) == {4, 9}


def test_counters_change_nothing_that_a_program_sees():
    source = """
        class Table:
            for name in "ab":
                str(name)
        for x in range(4):
            if x == 1:
                continue
            seen.append(x)
        else:
            seen.append("else")
    """
    tree = ast.parse(textwrap.dedent(source))
    add_counters(tree)
    names = {"seen": []}
    exec(compile(tree, "program", "exec"), names)
    assert "_depinplace_loop" in ast.unparse(tree)
    assert names["seen"] == [0, 2, 3, "else"]
    assert not [name for name in (*names, *vars(names["Table"])) if "depinplace" in name]
