"""Seeded random programs of views, writes and savers. Every tensor in them has the shape 4x4."""

import random

from programs import HEADER

SAVERS = (
    *("{a}.tanh()", "torch.sigmoid({a})", "{a}.sin()", "{a} * {b}", "{a} @ {b} / 4", "F.relu({a})"),
    *("{a}.softmax(1)", "{a} / (2 + {b}.abs())", "{a} + {b}", "{a} * 0.5", "layer({a})", "{a}.clone()"),
    *("{a}[0] * {b}", "torch.where({a} > 0, {a}, {b})", "{a} * {a}.norm().clamp(max=1)"),
)
VIEWS = ("{a}", "{a}.t()", "{a}[:]", "{a}.view_as({a})", "{a}[None][0]")
WRITES = (
    *(
        "{a} += {b}.cos()",
        "{a} *= 0.7",
        "{a} -= 0.5 * {b} - 1",
        "{a} /= 2 + {b}.abs()",
        "{a}.mul_({b}.sin())",
    ),
    *(
        "{a}.clamp_(-0.5, 0.5)",
        "{a}.mul_(0.5).add_(0.1)",
        "{a}.tanh_()",
        "{a}[1] = {b}[2] * 2",
        "{a}[:, 2:] *= 0.5",
    ),
    *("{a}[{a} > 0.3] = 0.3", "{a}.fill_diagonal_(0.1)", "{a} = F.elu({a}, inplace=True)", "{a} = act({a})"),
    *("{a}[0].copy_({b}[1].sin())", "{a}[0], {a}[1] = {a}[1].sin(), {a}[0].cos()"),
)
CALLS = ("{new} = pure({a})", "{a} = bump({a})", "shrink({a})", "{new} = bump({a} * 1)")
# What a branch that the run does not take may do.
BRANCHES = (
    "{a} = {b}",
    "{a} = {b}.t()",
    "kept.append({a})",
    "{a} = {a} + {b}",
    "{a} *= 0.8",
    "return {a} + {b}",
)
PRELUDE = """
OTHER_PATH = False
layer = nn.Linear(4, 4)
act = nn.LeakyReLU(0.3, inplace=True)

def pure(t):
    u = t.tanh()
    u += t
    return u

def bump(t):
    t += 0.3 * t.sin()
    return t

def shrink(t):
    t *= 0.9
"""
ONE_BACKWARD = """
w = torch.randn(4, 4, requires_grad=True)
result = f(w * 1)
(result * torch.randn(4, 4)).sum().backward()
"""
TWO_OPTIMIZERS = """
first, second = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
opt_1 = torch.optim.SGD([*first.parameters(), *layer.parameters()], 0.1, momentum=0.5)
opt_2 = torch.optim.SGD(second.parameters(), 0.1)
for step in range(2):
    score = second(f(first(torch.randn(4, 4))))
    loss_1, loss_2 = score.sin().mean(), (score - 1).pow(2).mean()
    opt_{0}.zero_grad()
    loss_{0}.backward(retain_graph=True)
    opt_{0}.step()
    opt_{1}.zero_grad()
    loss_{1}.backward()
    opt_{1}.step()
result = score.detach()
"""


def generate(seed, whole=False):
    """With `whole`, there are also helper functions, loops, two optimizers, and branches under OTHER_PATH."""
    rng, branching = random.Random(seed), random.Random(-seed - 1)
    names, lines = ["x"], ["    kept = []"]

    def statement(kinds, indent):
        template = rng.choice(rng.choice(kinds))
        new = f"v{len(names)}"
        line = template.format(a=rng.choice(names[-3:]), b=rng.choice(names), new=new)
        if template in SAVERS + VIEWS:
            passed_on = whole and branching.random() < 0.1
            line = f"{new} = {line}" + f" if not OTHER_PATH else {names[-1]}" * passed_on
        if line.startswith(f"{new} ="):
            names.append(new)
        lines.append(f"{'    ' * indent}{line}")
        if whole and branching.random() < 0.2:
            branch = branching.choice(BRANCHES).format(a=branching.choice(names), b=branching.choice(names))
            lines.extend(["    " * indent + "if OTHER_PATH:", "    " * (indent + 1) + branch])

    kinds = [SAVERS, SAVERS, VIEWS, WRITES, WRITES] + [CALLS] * whole
    for _ in range(rng.randint(3, 8)):
        if whole and rng.random() < 0.12:
            lines.append("    for _ in range(2):")
            for _ in range(rng.randint(1, 3)):
                statement(kinds, 2)
        else:
            statement(kinds, 1)
    lines.append(f"    return {' + '.join(dict.fromkeys([names[-1], rng.choice(names)]))} + sum(kept)")
    training = (
        TWO_OPTIMIZERS.format(*rng.sample([1, 2], 2)) if whole and rng.random() < 0.25 else ONE_BACKWARD
    )
    return "\n".join([HEADER, PRELUDE, "def f(x):", *lines, training])
