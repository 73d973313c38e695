"""Wrong gradients for which PyTorch raises nothing."""

import pytest
import torch

from oracle import observe
from programs import script

CHECKPOINT = "from torch.utils.checkpoint import checkpoint"
KEEPS_INPUT = """
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        ctx.t = t
        return t * t

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.t * grad
"""
WRITES_GRADIENT = """
class Damp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        return t.clone()

    @staticmethod
    def backward(ctx, grad):
        damped = grad
        damped[0] = 0
        return damped
"""
CASES = {
    "an attribute of ctx": (
        "for _ in range(2):\n    x += Square.apply(x) / 9\nreturn x",
        "for _ in range(2):\n    x = x + x * x / 9\nreturn x",
        KEEPS_INPUT,
    ),
    "a tuple in ctx": (
        "x += Square.apply(x)\nreturn x",
        "return x + x * x",
        KEEPS_INPUT.replace("ctx.t = t", "ctx.t = (t, 2)").replace("2 * ctx.t", "ctx.t[0] * ctx.t[1]"),
    ),
    "through .data": (
        "h = x.sigmoid()\nh.data.mul_(2)\nreturn h",
        "h = x.sigmoid()\nreturn h + h.detach()",
        "",
    ),
    "through numpy": (
        "h = x.sigmoid()\npixels = h.detach().numpy()\npixels *= 2\nreturn h",
        "h = x.sigmoid()\nreturn h + h.detach()",
        "",
    ),
    "a numpy buffer that is refilled": (
        "buffer = np.ones((4, 4), 'float32')\nb = torch.from_numpy(buffer)\ny = x * b\nbuffer[:] = 5\nreturn y + x * b",
        "return 6 * x",
        "import numpy as np",
    ),
    "data assignment": (
        "y = x * scale\nscale.data = scale.data * 3\nreturn y",
        "return x * 2",
        "scale = nn.Parameter(torch.full((4,), 2.0))",
    ),
    "save_on_cpu": (
        "with torch.autograd.graph.save_on_cpu():\n    h = x.tanh()\n    h += 1\nreturn h",
        "return x.tanh() + 1",
        "",
    ),
    "inside a checkpoint": (
        "def inner(t):\n    h = t.tanh()\n    h += 1\n    return h.sin()\n"
        "return checkpoint(inner, x, use_reentrant=False)",
        "return (x.tanh() + 1).sin()",
        CHECKPOINT,
    ),
    "a checkpoint's keyword argument": (
        "m = torch.ones(4)\ny = checkpoint(lambda t, by: (t + by).sin(), x, by=m, use_reentrant=False)\n"
        "m += 1\nreturn y",
        "return (x + 1).sin()",
        CHECKPOINT,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_silent_fault(project, name):
    faulty, meant, prelude = CASES[name]
    project.write("train.py", script(faulty, prelude), header="")
    today, right = observe(script(faulty, prelude))["w.grad"], observe(script(meant, prelude))["w.grad"]
    report = project.fix("train.py")
    assert report.exit_code == 0, str(report)
    (finding,) = report.findings
    assert finding.kind == "silent-wrong-gradient"
    assert finding.gradient_error == pytest.approx(
        float((today - right).abs().max() / right.abs().max()), rel=1e-3
    )
    torch.testing.assert_close(observe(project.read("train.py"))["w.grad"], right)


@pytest.mark.parametrize("passes", [1, 2])
def test_a_write_to_a_gradient_that_another_branch_shares(project, passes):
    def repeated(source):
        return source + "(f(w * 1) * torch.randn(4, 4)).sum().backward()\n" * (passes - 1)

    project.write("train.py", repeated(script("return x.sin() + Damp.apply(x)", WRITES_GRADIENT)), header="")
    (finding,) = project.fix("train.py").findings
    assert (finding.kind, finding.write.source.strip()) == ("silent-wrong-gradient", "damped[0] = 0")
    meant = repeated(script("return x.sin() + torch.cat([x[:1].detach(), x[1:]])"))
    torch.testing.assert_close(observe(project.read("train.py"))["w.grad"], observe(meant)["w.grad"])


def test_a_backward_that_uses_up_its_state_is_no_fault(project):
    scratch = KEEPS_INPUT.replace("ctx.t = t", "ctx.t, ctx.scratch = t, t.clone()")
    scratch = scratch.replace("2 * ctx.t * grad", "ctx.scratch.mul_(2) * grad")
    project.write(
        "train.py", script("h = x * 2\ny = Square.apply(h)\nh.zero_()\nreturn y", scratch), header=""
    )
    assert project.check("train.py").exit_code == 0


def test_a_saved_tensor_keeps_its_attributes(project):
    keeper = KEEPS_INPUT.replace("ctx.t = t", "ctx.save_for_backward(t)").replace(
        "ctx.t", "ctx.saved_tensors[0].note"
    )
    project.write("train.py", script("x.note = 3\nreturn Square.apply(x)", keeper), header="")
    assert project.check("train.py").exit_code == 0


@pytest.mark.parametrize("use", ["Damp.apply(x)", "torch.cat([Damp.apply(x), x])"])
def test_a_write_to_a_gradient_that_nobody_shares_is_left_alone(project, use):
    project.write("train.py", script(f"h = {use}.tanh()\nh += 1\nreturn h", WRITES_GRADIENT), header="")
    report = project.fix("train.py")
    assert [finding.write.source.strip() for finding in report.findings] == ["h += 1"]
    assert report.exit_code == 0


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_tensor_that_a_checkpoint_captures(project, reentrant):
    """The closure would see a rebound name too, so no edit helps."""
    body = f"m = torch.ones(4)\ny = checkpoint(lambda t: (t * m).sin(), x, use_reentrant={reentrant})\nm *= 2\nreturn y"
    project.write("train.py", script(body, CHECKPOINT), header="")
    report = project.fix("train.py", unsafe_fixes=True)
    assert [(f.kind, f.write.source.strip()) for f in report.findings] == [
        ("silent-wrong-gradient", "m *= 2")
    ]
    assert (report.exit_code, report.diff) == (1, "")


def test_the_line_of_a_numpy_write_is_found_when_it_recurs(project):
    project.write(
        "train.py",
        """
        w = torch.ones(3, requires_grad=True)
        for step in range(3):
            y = w.sigmoid()
            pixels = y.detach().numpy()
            pixels *= 255
            y.sum().backward()
        """,
    )
    (finding,) = project.check("train.py").findings
    assert finding.write.source.strip() == "pixels *= 255"


def test_statistics_that_an_eval_mode_backward_needs(project):
    source = """
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=0.5))
        first = model.eval()(torch.randn(5, 4)).sin().sum()
        second = model.train()(3 * torch.randn(5, 4)).sin().sum()
        (first + second).backward()
    """
    before = project.write("train.py", source).read_text()
    report = project.fix("train.py")
    assert [finding.kind for finding in report.findings] == ["silent-wrong-gradient"]
    assert report.findings[0].repair.rule == "split-backward"
    meant = before.replace("second =", "first.backward()\nsecond =").replace("(first + second)", "second")
    torch.testing.assert_close(observe(project.read("train.py")), observe(meant))
