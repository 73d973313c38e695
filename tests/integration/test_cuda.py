"""The same tracer on a GPU, where backward runs on a thread of its own and optimizers use foreach kernels."""

import pytest
import torch
from test_rules_training import SAFE, STALE

from programs import loop, script

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_GPU = "from torch import nn\ntorch.set_default_device('cuda')\n"


def fix_on_gpu(project, source, **options):
    project.write("train.py", source.replace("from torch import nn\n", ON_GPU), header="")
    report = project.fix("train.py", **options)
    assert report.exit_code == 0, str(report)
    assert report.targets[0].device == "cuda:0"
    assert "saved_tensors_hooks" not in report.diff
    return report


def test_an_entry(block):
    report = block.fix("model.py", entry="Block", device="cuda")
    assert (report.exit_code, report.verifications[0].device) == (0, "cuda:0"), str(report)


@pytest.mark.parametrize("name", ["a GAN", "a fused step", "GradScaler", "shared parameters", "SGD by hand"])
def test_optimizer_order(project, name):
    assert fix_on_gpu(project, SAFE[name][0].replace("GradScaler('cpu')", "GradScaler('cuda')")).findings


def test_a_stale_graph(project):
    assert fix_on_gpu(project, loop(*STALE["state inside the model"][:2]), unsafe_fixes=True).findings


@pytest.mark.parametrize(
    ("body", "faults"),
    [
        ("h = x.sigmoid()\nh.data.mul_(2)\nreturn h", 1),
        ("with torch.autocast('cuda'):\n    h = F.dropout(x @ x).relu()\n    h += x\nreturn h", 1),
        (
            "def g(t):\n    h = t.tanh()\n    h += 1\n    return h\nreturn checkpoint(g, x, use_reentrant=True)",
            1,
        ),
        (
            "def g(t):\n    h = t.tanh()\n    h += 1\n    return h.sin()\nreturn checkpoint(g, x, use_reentrant=False)",
            1,
        ),
        (
            "bn = nn.BatchNorm2d(1)\nh = x[:, None, :, None]\nreturn bn(h).relu_() + bn(nn.Conv2d(1, 1, 1)(h))",
            0,
        ),
        ("return nn.LSTM(4, 4, 2, dropout=0.1)(x)[0] + nn.GRUCell(4, 4)(x)", 0),
        ("with torch.autograd.graph.save_on_cpu():\n    h = x.tanh()\nh += 1\nreturn h", 0),
    ],
)
def test_forward(project, body, faults):
    report = fix_on_gpu(project, script(body, "from torch.utils.checkpoint import checkpoint"))
    assert len(report.findings) == faults
