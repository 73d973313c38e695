"""Training loops: every step has to receive the gradients of the program as written."""

import pytest

import cases
from oracle import assert_close, assert_same_program, observe

SAFE = cases.in_folder("training")
STALE = cases.in_folder("stale")


@pytest.mark.parametrize("name", SAFE)
def test_safe_repair(repair, name):
    report = repair(SAFE[name])
    if not name.startswith("other_path"):
        assert "saved_tensors_hooks" not in report.diff


@pytest.mark.parametrize("name", STALE)
def test_a_stale_graph_is_repaired_only_on_request(project, repair, name):
    case = STALE[name]
    case.copy_to(project)
    report = project.fix("train.py")
    assert (report.exit_code, case.files_in(project)) == (1, case.files)
    assert {finding.repair.status for finding in report.findings} == {"needs-unsafe-fixes"}

    assert "weaker check" in str(repair(case, unsafe_fixes=True))


def test_safe_repairs_are_written_while_an_unsafe_one_waits(project):
    case = cases.named("safe_and_unsafe")
    case.copy_to(project)
    report = project.fix("train.py")
    assert report.exit_code == 1
    assert [finding.repair.status for finding in report.findings] == ["applied", "needs-unsafe-fixes"]
    assert "still bridged" in str(report)
    assert project.read("train.py") == case.files["train.py"].replace("y += 1", "y = y + 1")
    assert_close(observe(case.files_in(project), as_written=True), observe(case.files, as_written=True))


def test_a_second_phase_is_reached_or_else_named(project):
    cases.named("second_phase").copy_to(project)
    last_line = len(project.read("train.py").splitlines())
    (finding,) = project.check("train.py").findings
    assert (finding.kind, finding.write.line) == ("overwritten-saved-tensor", last_line)

    short = project.check("train.py", steps=3)
    assert short.findings == ()
    (note,) = short.notes
    assert f"cut short before the training at train.py:{last_line}" in note


def test_an_endless_reordered_loop_is_stopped_at_a_comparable_point(project):
    case = cases.named("endless")
    case.copy_to(project)
    report = project.fix("train.py", steps=4)
    assert report.exit_code == 0, str(report)
    assert (report.targets[0].stopped, report.targets[0].steps) == (True, 8)

    def with_an_end(source):
        return source.replace("while True:", "for _ in range(6):")

    assert_same_program(with_an_end(project.read("train.py")), with_an_end(case.files["train.py"]))


def test_the_default_reaches_a_fault_in_every_fifth_iteration(project):
    cases.named("every_fifth_iteration").copy_to(project)
    (finding,) = project.check("train.py").findings
    assert finding.write.source.strip() == "y += 1"

    short = project.check("train.py", steps=3)
    assert short.findings == ()
    assert [place.source.strip() for place in short.never_ran] == ["y += 1"]
    assert "never reached" in str(short)
