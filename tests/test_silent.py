"""Wrong gradients for which PyTorch raises nothing."""

import pytest
import torch

from oracle import observe
from test_rules_forward import script

CHECKPOINT = "from torch.utils.checkpoint import checkpoint"
CASES = {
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
