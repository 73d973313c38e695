"""Wrong gradients for which PyTorch raises nothing.

A program calls its function `written`. Its function `meant` computes the same with no write.
"""

import pytest
import torch

from oracle import observe
from programs import FIXTURES

SILENT = FIXTURES / "silent"
KIND = "silent-wrong-gradient"


def each_program(folder):
    return pytest.mark.parametrize("path", sorted((SILENT / folder).glob("*.py")), ids=lambda path: path.stem)


def copy(project, path, old="", new=""):
    source = path.read_text().replace(old, new)
    project.write("train.py", source.encode())
    return source


def gradient(source):
    return observe(source)["w.grad"]


def meant_gradient(source):
    return gradient(source.replace("= written(", "= meant("))


def writes(report):
    return [(finding.kind, finding.write.source.strip()) for finding in report.findings]


@each_program("repaired")
def test_the_error_is_measured_and_repaired(project, path):
    source = copy(project, path)
    today, right = gradient(source), meant_gradient(source)
    report = project.fix("train.py")
    assert report.exit_code == 0, str(report)
    (finding,) = report.findings
    assert finding.kind == KIND
    error = (today - right).abs().max() / right.abs().max()
    assert finding.gradient_error == pytest.approx(float(error), rel=1e-3)
    torch.testing.assert_close(gradient(project.read("train.py")), right)


@each_program("healthy")
def test_a_healthy_function_is_not_blamed(project, path):
    copy(project, path)
    assert project.check("train.py").exit_code == 0


@pytest.mark.parametrize("passes", [1, 2])
def test_a_write_to_a_gradient_that_another_branch_shares(project, passes):
    source = copy(project, SILENT / "shared_gradient.py", "range(2)", f"range({passes})")
    assert writes(project.fix("train.py")) == [(KIND, "damped[0] = 0")]
    torch.testing.assert_close(gradient(project.read("train.py")), meant_gradient(source))


def test_a_write_to_a_gradient_that_nobody_shares_is_left_alone(project):
    copy(project, SILENT / "unshared_gradient.py")
    report = project.fix("train.py")
    assert (report.exit_code, writes(report)) == (0, [("overwritten-saved-tensor", "h += 1")])


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_tensor_that_a_checkpoint_captures(project, reentrant):
    copy(project, SILENT / "captured_by_checkpoint.py", "use_reentrant=True", f"use_reentrant={reentrant}")
    report = project.fix("train.py", unsafe_fixes=True)
    assert writes(report) == [(KIND, "m *= 2")]
    assert (report.exit_code, report.diff) == (1, "")


def test_the_line_of_a_numpy_write_is_found_when_it_recurs(project):
    copy(project, SILENT / "numpy_write_recurs.py")
    assert writes(project.check("train.py")) == [(KIND, "pixels *= 255")]


def test_statistics_that_an_eval_mode_backward_needs(project):
    source = copy(project, SILENT / "statistics.py")
    (finding,) = project.fix("train.py").findings
    assert (finding.kind, finding.repair.rule) == (KIND, "split-backward")
    meant = source.replace("second =", "first.backward()\nsecond =").replace("(first + second)", "second")
    torch.testing.assert_close(observe(project.read("train.py")), observe(meant))
