"""Verification can fail: it is handed repairs that look right and are not, and rejects each one."""

import re

import pytest
import torch

import marked_edits
from depinplace.runtime.reference import storage, tolerance
from programs import FIXTURES

PROGRAMS = FIXTURES / "verification"


def each_program(folder):
    paths = sorted((PROGRAMS / folder).glob("*.py"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def copy(project, path):
    project.write("train.py", path.read_bytes())


def expected_words(path):
    return re.search("The report says: (.+)", path.read_text())[1]


@pytest.fixture
def rejections(project, servers):
    def verify(path, *marks, **options):
        copy(project, path)
        return marked_edits.rejections(servers, "train.py", marks, **options)

    return verify


@pytest.fixture
def noisy(monkeypatch):
    """A program whose gradients differ from run to run by `noise` of their size."""

    def configure(**sizes):
        for name, size in sizes.items():
            monkeypatch.setenv(name.upper(), str(size))
        return PROGRAMS / "noisy.py"

    return configure


@each_program("wrong")
def test_the_wrong_repair_is_rejected_and_the_right_one_passes(rejections, path):
    wrong, right = rejections(path, "wrong", "right")
    assert expected_words(path) in wrong
    assert right == ""


def test_the_callers_input_is_compared(rejections):
    wrong, right = rejections(PROGRAMS / "callers_input.py", "wrong", "right", entry="Model", inputs=("2x3",))
    assert "input 0" in wrong
    assert right == ""


def test_rounding_in_a_gradient_that_is_truly_zero_does_not_reject_a_right_repair(rejections):
    assert rejections(PROGRAMS / "zero_gradient.py", "right") == [""]


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param({"width": 64, "depth": 2, "steps": 8, "noise": 1e-7}, id="last_bit"),
        pytest.param({"width": 64, "depth": 2, "steps": 8, "noise": 1e-4}, id="beyond_the_tolerance"),
        pytest.param({"width": 1024, "depth": 3, "steps": 6, "noise": 1e-7}, id="beyond_the_disk_budget"),
    ],
)
def test_noise_hides_neither_a_right_repair_nor_an_error_of_8e_4(rejections, noisy, sizes):
    # In this order, the wrong repair meets a reference that has been prepared for the noise.
    right, wrong = rejections(noisy(**sizes), "right", "wrong", steps="all")
    assert right == ""
    assert "the gradient of net.layers.0.weight" in wrong


def test_the_report_tells_of_noise_that_was_measured(project, noisy):
    copy(project, noisy(width=64, depth=1, steps=3, noise=1e-3))
    report = project.fix("train.py")
    assert report.exit_code == 0 and report.findings, str(report)
    assert "within its own measured noise" in " ".join(report.notes)


def test_too_much_noise_is_no_reference(project, noisy):
    copy(project, noisy(width=64, depth=1, steps=3, noise=0.3))
    before = project.tree()
    report = project.fix("train.py")
    assert (report.exit_code, project.tree()) == (1, before)
    assert "not reproducible" in str(report)
    assert [finding.repair.status for finding in report.findings] == ["unverified"]


def test_a_sketch_still_catches_an_error_of_8e_4(tmp_path):
    gradient = torch.randn(1 << 18, generator=torch.Generator().manual_seed(0))
    stored = storage.ValueWriter(str(tmp_path / "values")).add("", gradient, whole=False)
    assert stored.count == gradient.numel() // 64
    one_element = gradient.clone()
    one_element[12345] += 8e-4 * gradient.abs().max()
    reader = storage.ValueReader(str(tmp_path / "values"))
    for changed, is_caught in [(gradient * 1.0008, True), (one_element, True), (gradient * 1.000001, False)]:
        assert tolerance.is_rounding(reader.difference(stored, changed), torch.float32) != is_caught


def test_randomness_that_no_seed_controls_is_replayed(project):
    copy(project, PROGRAMS / "unseeded.py")
    report = project.fix("train.py")
    assert report.exit_code == 0 and report.findings, str(report)
    assert [verification.largest_error for verification in report.verifications] == [0]


@each_program("unprovable")
def test_a_repair_without_proof_is_shown_and_not_written(project, path):
    copy(project, path)
    before = project.tree()
    report = project.fix("train.py")
    assert (report.exit_code, project.tree()) == (1, before)
    assert expected_words(path) in str(report)
    assert [finding.repair.status for finding in report.findings] == ["unverified"]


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
