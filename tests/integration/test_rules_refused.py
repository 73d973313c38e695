"""Writes that PyTorch refuses on the spot. The oracle is the same program, written as it was meant."""

import pytest

import cases
from oracle import observe

REFUSED = cases.in_folder("refused")


@pytest.mark.parametrize("name", REFUSED)
def test_refused_write(repair, name):
    report = repair(REFUSED[name])
    assert "The reference is" in report.findings[0].message
    assert "saved_tensors_hooks" not in report.diff


def test_a_parameter_write_is_repaired_only_on_request(project):
    cases.named("stepped_by_hand").copy_to(project)
    before = project.tree()
    report = project.fix("train.py")
    assert (report.exit_code, project.tree()) == (1, before)
    assert report.findings[0].repair.status == "needs-unsafe-fixes"
    assert "torch.no_grad()" in str(report)

    assert project.fix("train.py", unsafe_fixes=True).exit_code == 0
    assert observe(project.read("train.py"))["w"].tolist() == [0.125] * 3
