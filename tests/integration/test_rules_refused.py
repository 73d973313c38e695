"""Writes that PyTorch refuses on the spot. The oracle is the same program, written as it was meant."""

import pytest
import torch

from oracle import observe
from programs import script

REVERSE = """
class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        return t.view_as(t)

    @staticmethod
    def backward(ctx, grad):
        return -grad
"""
HOOKED = "layer = nn.Linear(4, 4)\nlayer.register_full_backward_hook(lambda *args: None)"

CASES = {
    "a leaf": (
        "write-to-leaf",
        "h = torch.ones(4, 4, requires_grad=True)\nh += x\nreturn h.sin()",
        "return (1 + x).sin()",
        "",
    ),
    "as_strided_ on a leaf, which only a second run sees": (
        "write-to-leaf",
        "h = torch.ones(4, 4, requires_grad=True)\nh.as_strided_((4, 4), (1, 4))\nreturn (h + x).sin()",
        "return (1 + x).sin()",
        "",
    ),
    "a view of a leaf": (
        "write-to-leaf",
        "h = torch.ones(4, 4, requires_grad=True)\ntop = h[:2]\ntop *= x[:2]\nreturn h.sin()",
        "return torch.cat([x[:2], torch.ones(2, 4)]).sin()",
        "",
    ),
    "collocation points that a helper normalises": (
        "write-to-leaf",
        "p = torch.rand(4, 4, requires_grad=True)\n"
        "return sum(torch.autograd.grad(u(p, x).sum(), p, create_graph=True)[0] for _ in range(2))",
        "p = torch.rand(4, 4, requires_grad=True)\n"
        "return 2 * torch.autograd.grad((3 * p * x).sin().sum(), p, create_graph=True)[0]",
        "def u(points, x):\n    points *= 3\n    return (points * x).sin()",
    ),
    "chunk, with a second fault behind it": (
        "write-to-restricted-view",
        "a, b = (x * 2).chunk(2)\nb.clamp_(min=0)\ns = b.exp()\ns += 1\nreturn a * s",
        "a, b = (x * 2).chunk(2)\nreturn a * (b.clamp(min=0).exp() + 1)",
        "",
    ),
    "unbind, for the sake of the base": (
        "write-to-restricted-view",
        "h = x * 2\nfor k, row in enumerate(h.unbind(0)):\n    row.mul_(k)\nreturn h",
        "return x * 2 * torch.arange(4)[:, None]",
        "",
    ),
    "a loop over a tensor": (
        "write-to-restricted-view",
        "h = x * 2\nfor row in h:\n    row += 1\nreturn h.sin()",
        "return (x * 2 + 1).sin()",
        "",
    ),
    "uneven chunks, for the sake of the base": (
        "write-to-restricted-view",
        "h = x.repeat(2, 1)[:7]\na, b, c = h.chunk(3)\nc *= 2\nreturn h",
        "return x.repeat(2, 1)[:7] * torch.tensor([1.0] * 6 + [2])[:, None]",
        "",
    ),
    "the base of pieces that are used later": (
        "write-to-restricted-view",
        "h = x * 2\na, b = h.split(2)\nh += 1\nreturn a * b",
        "a, b = (x * 2 + 1).split(2)\nreturn a * b",
        "",
    ),
    "an expanded tensor": (
        "write-to-expanded-tensor",
        "h = x[:1].expand(4, 4)\nh += x\nreturn h * x",
        "return (x[:1] + x) * x",
        "",
    ),
    "an expanded parameter": (
        "write-to-expanded-tensor",
        "h = scale.expand_as(x)\nh.clamp_(max=1)\nreturn h * x",
        "return scale.clamp(max=1) * x",
        "scale = nn.Parameter(torch.arange(4.0) / 3.5)",
    ),
    "a leaf that is still written when backward starts": (
        "write-to-leaf",
        "p = torch.ones(4, 4, requires_grad=True)\nshift(p)\n(p * p * x).sum().backward(retain_graph=True)\nreturn x",
        "(x / 4).sum().backward(retain_graph=True)\nreturn x",
        "def shift(t):\n    t -= 0.5",
    ),
    "Grad-CAM": (
        "write-to-restricted-view",
        "h = F.relu(layer(x), inplace=True)\nreturn h + kept[0]",
        "h = layer(x)\nreturn h.relu() + h.detach()",
        f"{HOOKED}\nkept = []\nlayer.register_forward_hook(lambda m, i, out: kept.append(out.detach()))",
    ),
    "a view from a custom Function": (
        "write-to-restricted-view",
        "h = Reverse.apply(x * 2)\nh.relu_()\nreturn h",
        "return Reverse.apply(x * 2).relu()",
        REVERSE,
    ),
    "a full backward hook": (
        "write-to-restricted-view",
        "h = layer(x)\nh = F.relu(h, inplace=True)\nreturn h",
        "return layer(x).relu()",
        HOOKED,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_refused_write(project, name):
    kind, faulty, meant, prelude = CASES[name]
    project.write("train.py", script(faulty, prelude), header="")
    report = project.fix("train.py")
    assert report.exit_code == 0, str(report)
    assert report.findings[0].kind == kind
    assert "The reference is" in report.findings[0].message
    assert "saved_tensors_hooks" not in report.diff
    torch.testing.assert_close(observe(project.read("train.py")), observe(script(meant, prelude)))


STEPPED_BY_HAND = """
    w = torch.ones(3, requires_grad=True)
    for _ in range(3):
        w.pow(2).sum().backward()
        w -= 0.25 * w.grad
        w.grad.zero_()
"""


def test_a_parameter_write_is_repaired_only_on_request(project):
    project.write("train.py", STEPPED_BY_HAND)
    before = project.tree()
    report = project.fix("train.py")
    assert (report.exit_code, project.tree()) == (1, before)
    assert report.findings[0].repair.status == "needs-unsafe-fixes"
    assert "torch.no_grad()" in str(report)

    assert project.fix("train.py", unsafe_fixes=True).exit_code == 0
    assert observe(project.read("train.py"))["w"].tolist() == [0.125] * 3
