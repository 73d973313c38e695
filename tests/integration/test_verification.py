"""Verification can fail: it is handed repairs that look right and are not, and rejects each one."""

import pytest

from depinplace.diagnosis import entries
from depinplace.repair.verdict import Verifier
from depinplace.sources.documents import Documents
from depinplace.targets.runs import Runner
from depinplace.targets.target import Request, resolve
from depinplace_codemods.edits import Edit, Splice
from depinplace_codemods.facts.places import Unit
from programs import D_FIRST, G_LAST, LOSSES, loop, script


@pytest.fixture
def verdicts(project, servers):
    """The reason for rejecting each set of replacements, or "" where it passes."""

    def verify(source, *candidates, **options):
        unit = Unit(str(project.write("train.py", source, header="").resolve()))
        documents, reasons = Documents(), []
        with Runner(servers) as runner:
            target = resolve(Request(path="train.py", **options), str(project.root), documents)
            (subject,) = entries.diagnose(runner, target, record=True)
            assert subject.faults and not subject.error
            for replacements in candidates:
                changes = [
                    Splice(unit, number, line.index(old), line.index(old) + len(old), new)
                    for old, new in replacements.items()
                    for number, line in enumerate(source.splitlines(), 1)
                    if old in line
                ]
                assert len(changes) == len(replacements)
                edit = Edit(tuple(changes), "", 1)
                reasons.append(Verifier(runner, documents, [subject]).verify([edit], traced=False).failure)
        return reasons

    return verify


FORWARD = {  # the program, a wrong repair, why it is rejected, and a right repair
    "an item assignment is still in place": (
        "h = x.tanh()\nh[0] *= 2\nreturn h",
        {"h[0] *= 2": "h[0] = h[0] * 2"},
        "PyTorch still raises",
        {"x.tanh()": "x.tanh().clone()"},
    ),
    "half becomes float": (
        "h = x.half().tanh()\nh += x\nreturn h",
        {"h += x": "h = h + x"},
        "differs",
        {"h += x": "h = (h + x).half()"},
    ),
    "the write is hidden from a second name": (
        "h = x * 2\nskip = h\nh += h.sin()\nreturn h * skip",
        {"h += h.sin()": "h = h + h.sin()"},
        "differs",
        {"h.sin()": "h.clone().sin()"},
    ),
    "the shortcut of a pre-activation block": (
        "h = x.tanh()\nreturn F.relu(h, inplace=True) @ x + h",
        {"inplace=True": "inplace=False"},
        "differs",
        {"x.tanh()": "x.tanh().clone()"},
    ),
    "a gradient that is off by 8e-4": (
        "h = x.tanh()\nh += 1\nreturn h",
        {"h += 1": "h = h + 1 + 8e-4 * (h - h.detach())"},
        "gradient",
        {"h += 1": "h = h + 1"},
    ),
    "a tiny gradient that is cut": (
        "h = (x * 1e-12).tanh()\nh += x.sin() * 1e-12\nreturn h + 1",
        {"h += x.sin()": "h = h + x.detach().sin()"},
        "gradient",
        {"h += x.sin()": "h = h + x.sin()"},
    ),
    ".data hides the error": (
        "h = x.tanh()\nh += 1\nreturn h",
        {"h += 1": "h.data += 1"},
        "gradient",
        {"h += 1": "h = h + 1"},
    ),
    "a logged metric changes": (
        "h = x.tanh()\nlogged = h.detach()\nh += 1\nprint(logged.sum().item())\nreturn h",
        {"h += 1": "h = h + 1"},
        "a value read at train.py",
        {"x.tanh()": "x.tanh().clone()"},
    ),
    "a buffer is no longer updated": (
        "bank = nn.BatchNorm1d(4)\nmean = bank.running_mean\ny = x * (mean + 1) + x * mean\nmean += 1\nreturn y",
        {"mean += 1": "mean = mean + 1"},
        "final value",
        {"x * mean": "x * mean.clone()"},
    ),
}


@pytest.mark.parametrize("name", FORWARD)
def test_wrong_repair_of_a_forward(verdicts, name):
    body, wrong, reason, right = FORWARD[name]
    rejected, accepted = verdicts(script(body), wrong, right)
    assert reason in rejected
    assert accepted == ""


def test_moving_a_step_down_leaks_and_inputs_stops_the_leak(verdicts):
    source = loop(f"{LOSSES}{D_FIRST}opt_d.step()\n{G_LAST}", "G[0].bias.requires_grad_(False)")
    moved = {"opt_d.step()": "pass", "opt_g.step()": "opt_d.step(); opt_g.step()"}
    trainable = "[p for p in G.parameters() if p.requires_grad]"
    leak, frozen, recomputed, right = verdicts(
        source,
        moved,
        moved | {"g_loss.backward()": "g_loss.backward(inputs=list(G.parameters()))"},
        {"g_loss.backward()": "F.softplus(-D(fake)).mean().backward()"},
        moved | {"g_loss.backward()": f"g_loss.backward(inputs={trainable})"},
    )
    assert "the gradient of D.0.weight" in leak
    assert "it fails" in frozen
    assert "differs" in recomputed
    assert right == ""


def test_noise_in_a_gradient_that_is_truly_zero_does_not_reject_a_right_repair(verdicts):
    source = loop(
        "h = G(torch.randn(16, 3))\ny = h.tanh()\ny += h.sin() + h.cos()\n"
        "opt_g.zero_grad()\ny.pow(2).mean().backward()\nopt_g.step()",
        "G = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8))\nopt_g = torch.optim.Adam(G.parameters(), 0.1)",
    )
    assert verdicts(source, {"y += h.sin() + h.cos()": "y = (h.cos() + y) + h.sin()"}) == [""]


def test_a_sketch_still_catches_an_error_of_8e_4(tmp_path):
    import torch

    from depinplace.runtime.reference import values

    torch.manual_seed(0)
    gradient = torch.randn(1 << 18)
    stored = values.ValueWriter(str(tmp_path / "values")).add("", gradient, whole=False)
    assert stored.count == gradient.numel() // 64
    one_element = gradient.clone()
    one_element[12345] += 8e-4 * gradient.abs().max()
    reader = values.ValueReader(str(tmp_path / "values"))
    for changed, is_caught in [(gradient * 1.0008, True), (one_element, True), (gradient * 1.000001, False)]:
        assert (reader.difference(stored, changed).gap.largest > values.tolerance(torch.float32)) == is_caught


def test_the_callers_input_is_compared(verdicts):
    source = "from torch import nn\nclass M(nn.Module):\n"
    source += "    def forward(self, x):\n        x += x.sin()\n        return x * 2\n"
    hidden, kept = verdicts(
        source, {"x += ": "x = x + "}, {"x.sin()": "x.clone().sin()"}, entry="M", inputs=("2x3",)
    )
    assert "input 0" in hidden
    assert kept == ""


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("import os\nh = (x * os.getpid() % 7).tanh()\nh += 1\nreturn h", "not reproducible"),
        ("h = x.tanh()\nh += 1\nreturn h * 0", "proves nothing"),
        ("h = x.tanh()\nh += 1\nreturn h * float('nan')", "proves nothing"),
    ],
)
def test_nothing_is_written_without_proof(project, body, said):
    project.write("train.py", script(body), header="")
    before = project.tree()
    report = project.fix("train.py")
    assert (report.exit_code, project.tree()) == (1, before)
    assert said in str(report)


def test_a_known_good_reference(block):
    good = block.read("model.py").replace("h += ", "h = h + ")
    block.write("good.py", good.replace("class Block", "class Good"), header="")
    block.write("other.py", good.replace("h * 2", "h * 2.01"), header="")
    before = block.tree()
    report = block.fix("model.py", entry="Block", reference="other.py")
    assert (report.exit_code, block.tree()) == (2, before)
    assert "does not match --reference" in str(report)

    report = block.fix("model.py", entry="Block", reference="good.py:Good")
    assert report.exit_code == 0
    assert [found.check for found in report.verifications if found.gradients] == ["plain", "known-good"]
