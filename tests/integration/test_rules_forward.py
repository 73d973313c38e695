"""Faults within a forward pass: the lines that change, and the numbers of the repaired program."""

import pytest

from oracle import assert_same_program, changed_lines
from programs import script


def added(project, source):
    project.write("train.py", source, header="")
    report = project.fix("train.py")
    assert report.exit_code == 0 and report.findings, str(report)
    assert_same_program(project.read("train.py"), source)
    return [line[1:] for line in changed_lines(source, project.read("train.py")) if line[0] == "+"], report


ONE_LINE = {
    "y += x": "y = y + x",
    "y -= x - 1": "y = y - (x - 1)",
    "y *= x + 1  # why": "y = y * (x + 1)  # why",
    "y /= 2 * x.exp()": "y = y / (2 * x.exp())",
    "y += 2 * x": "y = y + 2 * x",
    "y+=1": "y = y + 1",
    "y **= 2": "y = y ** 2",
    "y %= 0.3": "y = y % 0.3",
    "y += x if flag else 1": "y = y + (x if flag else 1)",
    "y += x.double()": "y = (y + x.double()).to(y.dtype)",
    "y.clamp_(max=0.5)": "y = y.clamp(max=0.5)",
    "y.mul_(2).add_(1)": "y = y.mul(2).add_(1)",
    "y = y.mul_(2) + 1": "y = y.mul(2) + 1",
    "y.unsqueeze_(0)": "y = y.unsqueeze(0)",
    "torch.relu_(y)": "y = torch.relu(y)",
    "y = F.relu(y, inplace=True)": "y = F.relu(y, inplace=False)",
    "y = F.leaky_relu(y, 0.1, True)": "y = F.leaky_relu(y, 0.1, False)",
    "F.elu(y, inplace=True)": "y = F.elu(y, inplace=False)",
    "y[0] = 0": "y = torch.tanh(x).clone()",
    "y[y > 0] *= 2": "y = torch.tanh(x).clone()",
    "y[:, :2] += 1": "y = torch.tanh(x).clone()",
    "y[0], y[1] = x[1], x[0]": "y = torch.tanh(x).clone()",
    "y.fill_diagonal_(0)": "y = torch.tanh(x).clone()",
    "y[0].copy_(x[1])": "y = torch.tanh(x).clone()",
    "if not flag: y += 1; y = y * 2": "if not flag: y = y + 1; y = y * 2",
    "y = (lambda t: t.mul_(2))(y)": "y = (lambda t: t.mul(2))(y)",
}


@pytest.mark.parametrize(("write", "expected"), ONE_LINE.items())
def test_one_write(project, write, expected):
    lines, report = added(project, script(f"y = torch.tanh(x)\n{write}\nreturn y"))
    assert lines == [expected]
    assert report.runs == 2


CASES = {
    "a dict item and an attribute": (
        """
        out = {"p": x.sigmoid()}
        out["p"] *= 2
        box = Box()
        box.h = out["p"].exp()
        box.h += 1
        return box.h
        """,
        "class Box: pass",
        ['out["p"] = out["p"] * 2', "box.h = box.h + 1"],
    ),
    "out=": (
        """
        scratch = torch.empty(4, 4)
        for k in (1, 2):
            torch.sin(torch.ones(4, 4) * k, out=scratch)
            x = x * scratch
        return x
        """,
        "",
        ["scratch = torch.sin(torch.ones(4, 4) * k)"],
    ),
    "only the first of two writes": (
        "y = x.exp()\ny += 1\ny *= 2\nreturn y",
        "",
        ["y = y + 1"],
    ),
    "a second name": (
        "h = x * 2\nskip = h\nh += h.sin()\nreturn h * skip",
        "",
        ["h += h.clone().sin()"],
    ),
    "a second name that is not read again": (
        "h = x * 2\nold = h\nz = old.sin()\nh += z\nreturn h",
        "",
        ["h = h + z"],
    ),
    "a reader on a path that did not run": (
        "h = x * 2\nskip = h\nh += h.sin()\nif flag:\n    return skip\nreturn h",
        "",
        ["h += h.clone().sin()"],
    ),
    "a list that is filled on a path that did not run": (
        "h, kept = x * 2, []\nif flag:\n    kept.append(h)\nh += h.sin()\nreturn torch.stack([h, *kept])",
        "",
        ["h += h.clone().sin()"],
    ),
    "an in-place result that a second name still shows": (
        "h = x * 2\nskip = h\nh = F.elu(h, inplace=True)\nh.tanh_()\nif flag:\n    return skip\nreturn h",
        "",
        ["h = h.copy_(F.elu(h.clone(), inplace=True))"],
    ),
    "an in-place result that the caller may still read": (
        "h = x * 2\nout = squash(h)\nif flag:\n    return h\nreturn out",
        "def squash(t):\n    t = F.elu(t, inplace=True)\n    t[0] = 0\n    return t",
        ["t = t.copy_(F.elu(t.clone(), inplace=True))"],
    ),
    "a layer that may be built without the flag gains no write": (
        "h = x * 2\nskip = h\nh = act(h)\nh.tanh_()\nif flag:\n    return skip\nreturn h",
        "act = nn.ELU(inplace=True)",
        ["with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):", "h = act(h)"],
    ),
    "resize_, which only a second run sees": (
        "m = torch.rand(4, 4)\ny = x * m\nm.resize_(2, 8)\nreturn y + m[0, 0]",
        "",
        ["y = x * m.clone()"],
    ),
    "an argument that another path passes on as it is": (
        "h = x if flag else x * 2\nh += h.sin()\nreturn h * x",
        "",
        ["h += h.clone().sin()"],
    ),
    "a list on another path, and an in-place layer on the way": (
        "h, kept = x * 2, []\nif flag:\n    kept.append(h)\nh = act(h)\nh += h.sin()\nreturn h + sum(kept)",
        "act = nn.Hardtanh(inplace=True)",
        ["h += h.clone().sin()"],
    ),
    "dropout, which returns its input in eval mode": (
        "g = x * 2\nh = drop(g)\nh += h.sin()\nreturn h * g",
        "drop = nn.Dropout(0.1)",
        ["h += h.clone().sin()"],
    ),
    "a helper that returns its argument on another path": (
        "g = x * 2\nh = scaled(g, flag)\nh += h.sin()\nreturn h * g",
        "def scaled(t, skip):\n    if not skip:\n        t = t / 3\n    return t",
        ["h += h.clone().sin()"],
    ),
    "a helper that always makes a new tensor": (
        "g = x * 2\nh = scaled(g)\nh += h.sin()\nreturn h * g",
        "def scaled(t):\n    t = t / 3\n    return t",
        ["h = h + h.sin()"],
    ),
    "a caller that did not run": (
        "return bump(x * 2)",
        """
        def bump(t):
            t += t.sin()
            return t

        def unused(a):
            return bump(a) + a
        """,
        ["t += t.clone().sin()"],
    ),
    "a helper that writes for its caller": (
        "h = x * 2\nshrink(h)\nreturn h",
        "def shrink(v):\n    v /= v.norm()",
        ["v /= v.clone().norm()"],
    ),
    "a recurrence": (
        "h = x * 1\nfor t in range(1, 4):\n    h[t] = h[t - 1].sin()\nreturn h",
        "",
        ["h[t] = h[t - 1].clone().sin()"],
    ),
    "a recurrence of two lines needs no copy of the whole": (
        "h = x * 1\nfor t in range(3):\n    h[t + 1, 0] = h[t, 1]\n    h[t + 1, 1] = h[t, 0].sin()\nreturn h",
        "",
        ["h[t + 1, 1] = h[t, 0].clone().sin()"],
    ),
    "a shortcut that is empty in another configuration": (
        "g = x * 2\nh = shortcut(g)\nh += h.sin()\nreturn h * g",
        "shortcut = nn.Linear(4, 4) if __name__ else nn.Sequential()",
        ["h += h.clone().sin()"],
    ),
    "a list of layers that may hold an Identity": (
        "g = x * 2\nh = ops[0](g)\nh += h.sin()\nreturn h * g",
        "ops = [nn.Linear(4, 4), nn.Identity()]",
        ["h += h.clone().sin()"],
    ),
    "a saved result that is the input in another configuration": (
        "g = x * 2\nh = act(g)\nh[0] = 0\nreturn h * g",
        "act = nn.Tanh() if __name__ else nn.Identity()",
        ["with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):", "h = act(g)"],
    ),
    "an array that an environment reuses": (
        "state = np.ones(4, 'float32')\nfor _ in range(2):\n    x = x * net(torch.from_numpy(state))\n"
        "    state += 1\nreturn x",
        "import numpy as np\nnet = nn.Linear(4, 4)",
        ["x = x * net(torch.from_numpy(state).clone())"],
    ),
    "a mask that is reused": (
        "for t in range(3):\n    x = x.masked_fill(seen, 0) + x\n    seen[t] = True\nreturn x",
        "seen = torch.zeros(4, dtype=torch.bool)",
        ["x = x.masked_fill(seen.clone(), 0) + x"],
    ),
    "an operand that is the target": (
        "h = x * 2\nh *= h\nreturn h",
        "",
        ["h = h * h"],
    ),
    "one of several results": (
        "top, where = x.max(1)\nwhere += 1\nreturn top * where",
        "",
        ["where = where + 1"],
    ),
    "a layer in a Sequential": (
        "return net(x)",
        "net = nn.Sequential(\n    nn.ReLU(inplace=True),\n    nn.Tanh(),\n    nn.ELU(1.0, True),\n)",
        ["nn.ELU(1.0, False),"],
    ),
    "a factory that also builds harmless layers": (
        "return second(first(x * 2).mul(2).tanh())",
        "def block(inplace=True):\n    return nn.Sequential(nn.ELU(inplace=inplace))\n"
        "first = block()\nsecond = block()",
        ["second = block(inplace=False)"],
    ),
    "one instance at harmless and harmful places": (
        "h = x * 2\nact(h)\nh = h.tanh()\nh = act(h)\nreturn h",
        "act = nn.ELU(inplace=True)",
        ["h = act(h.clone())"],
    ),
    "a forward hook": (
        "return layer(x)",
        "def steer(module, inputs, output):\n    output += 1\nlayer = nn.Tanh()\nlayer.register_forward_hook(steer)",
        ["return output + 1"],
    ),
    "a custom Function": (
        "h = x * 2\nh += Square.apply(h)\nreturn h",
        """
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, t):
                ctx.save_for_backward(t)
                return t.clone().mul_(t)

            @staticmethod
            def backward(ctx, grad):
                return 2 * ctx.saved_tensors[0] * grad
        """,
        ["h = h + Square.apply(h)"],
    ),
    "second-order gradients": (
        "h = x.tanh()\n(slope,) = torch.autograd.grad(h.sum(), x, create_graph=True)\nh.abs_()\nreturn slope * h",
        "",
        ["h = h.abs()"],
    ),
    "autocast": (
        "with torch.autocast('cpu'):\n    h = (x @ x).relu()\n    h += x\nreturn h",
        "",
        ["h = (h + x).to(h.dtype)"],
    ),
    "no plain edit exists": (
        "h = x * 2\nkeep = [h]\nz = torch.sin(*keep)\nh[0] = 0\nreturn z * keep[0]",
        "",
        ["with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):", "z = torch.sin(*keep)"],
    ),
}
for reentrant in (True, False):
    CASES[f"checkpoint, reentrant={reentrant}"] = (
        f"h = x * 2\nh += checkpoint(torch.sin, h, use_reentrant={reentrant})\nreturn h",
        "from torch.utils.checkpoint import checkpoint",
        [f"h = h + checkpoint(torch.sin, h, use_reentrant={reentrant})"],
    )


@pytest.mark.parametrize("name", CASES)
def test_case(project, name):
    body, prelude, expected = CASES[name]
    assert added(project, script(body, prelude))[0] == expected
    second = project.fix("train.py")
    assert (second.exit_code, second.findings, second.diff) == (0, (), "")


def test_a_caller_in_another_file_keeps_the_write_visible(project):
    project.write("ops.py", "def unit(t):\n    t /= t.norm()\n    return t\n")
    project.write("index.py", "from ops import unit\ndef index(bank):\n    unit(bank)\n    return bank\n")
    project.write("train.py", script("return unit(x * 2)", "import index\nfrom ops import unit"), header="")
    assert project.fix("train.py").exit_code == 0
    assert "t /= t.clone().norm()" in project.read("ops.py")


def test_thirty_faults_of_mixed_kinds_take_few_runs(project):
    kinds = [
        "h{n} = x.tanh()\nh{n} += 1\nx = h{n} * 0.9",
        "h{n} = x.tanh()\nh{n}[0] = 1\nx = h{n} * 0.9",
        "h{n} = x * 2\ns{n} = h{n}\nh{n} += h{n}.sin()\nx = (h{n} + s{n}) / 5",
        "h{n} = x.sigmoid()\nh{n}.mul_(3)\nx = h{n} - 1",
        "x = F.elu(x.tanh(), inplace=True) * 1.1",
    ]
    lines, report = added(
        project, script("\n".join(kinds[n % 5].format(n=n) for n in range(30)) + "\nreturn x")
    )
    assert (len(lines), len(report.findings)) == (30, 30)
    assert report.runs <= 8


HEALTHY = {
    "a fresh result": "h = x * 2\nh += 1\nh.relu_()\nreturn h",
    "saved, and never needed": "h = x * 2\nlog = h.softmax(0)\nlog.clamp_(min=0.1)\nreturn h",
    "a frozen layer": "h = x * 2\nh += nn.Linear(4, 4).requires_grad_(False)(h)\nreturn h",
    "an operand that mul_ copies itself": "h = x * 2\nh *= x\nreturn h",
    "GRUCell and BatchNorm": "bn = nn.BatchNorm1d(4)\nreturn bn(nn.GRUCell(4, 4)(x)) + bn(x)",
    "a scripted GRUCell": "return getattr(torch.jit, 'script', lambda cell: cell)(nn.GRUCell(4, 4))(x)",
    "RReLU": "return F.rrelu(x, training=True) + F.rrelu(x * 2, training=True, inplace=True)",
    "a power of a number": "return 2 ** x + torch.where(x > 0, x, 0.0)",
    "torch.func": "return torch.func.vmap(torch.func.grad(lambda t: t.sin().sum()))(x)",
    "sparse": "s = torch.eye(4).to_sparse()\ny = torch.sparse.mm(s, x)\ns.clone().mul_(2)\nreturn y",
    "nested": "n = torch.nested.as_nested_tensor([x[:2], x[1:]], layout=torch.jagged)\nreturn n.sin().values()",
    "meta": "m = torch.ones(2, device='meta', requires_grad=True)\nm.exp().sum().backward()\nreturn x",
    "a subclass": "class T(torch.Tensor): pass\nh = x.as_subclass(T) * 2\nh += 1\nreturn h.sin()",
    "inference mode": "with torch.inference_mode():\n    torch.ones(2).add_(1).sum().item()\nreturn x.sin()",
    "hooks that compress": (
        "with torch.autograd.graph.saved_tensors_hooks(lambda t: t.half(), lambda t: t.float()):\n"
        "    h = x.tanh()\nh += 1\nreturn h"
    ),
    "a straight-through estimator": "h = x.sigmoid()\nh.data = h.data.round()\nreturn h",
    "a silent write that changes no gradient": "h = x.relu()\nh.data.mul_(2)\nreturn h",
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_program_is_left_alone(project, name):
    source = script(HEALTHY[name])
    project.write("train.py", source, header="")
    report = project.fix("train.py")
    assert (report.exit_code, report.findings) == (0, ()), str(report)
    assert project.read("train.py") == source
