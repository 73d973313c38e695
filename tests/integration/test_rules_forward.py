"""Faults within a forward pass: the lines that change, and the numbers of the repaired program."""

import pytest

import cases
from programs import FIXTURES

ONE_WRITE = cases.in_folder("one_write")
FORWARD = cases.in_folder("forward")
HEALTHY = cases.in_folder("healthy")


@pytest.mark.parametrize("name", ONE_WRITE)
def test_one_write_takes_one_trace_and_one_verification(repair, name):
    assert repair(ONE_WRITE[name]).runs == 2


@pytest.mark.parametrize("name", FORWARD)
def test_a_repair_leaves_no_fault(project, repair, name):
    repair(FORWARD[name])
    second = project.fix("train.py")
    assert (second.exit_code, second.findings, second.diff) == (0, (), "")


def test_thirty_faults_of_mixed_kinds_take_few_runs(repair):
    report = repair(cases.named("thirty_faults"))
    assert len(report.findings) == 30
    assert report.runs <= 8


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_program_is_left_alone(project, name):
    case = HEALTHY[name]
    case.copy_to(project)
    report = project.fix("train.py")
    assert (report.exit_code, report.findings) == (0, ()), str(report)
    assert case.files_in(project) == case.files


@pytest.mark.parametrize(
    ("reader", "rule"), [("", "augmented-assignment"), ("import model\n", "copy-operand")]
)
def test_another_project_in_the_repository_counts_only_if_it_imports_from_this_one(project, reader, rule):
    (project.root / ".git").mkdir()
    project.write("nets/pyproject.toml", b"")
    project.write("nets/model.py", (FIXTURES / "block.py").read_bytes())
    project.write("serve.py", reader + "def serve(net):\n    net.head.half()\n", header="")
    (finding,) = project.fix("nets/model.py", entry="Block").findings
    assert finding.repair.rule == rule
