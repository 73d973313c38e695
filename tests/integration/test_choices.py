"""The user's say in a repair: alternatives, `--use`, `--interactive`, `--also`, and what else to run."""

import io
import json
import runpy
import shutil

import pytest

from depinplace import pipeline
from depinplace.targets.target import Request
from programs import FIXTURES

# With x = (3, 6) and y = exp(1, 2) + 1, the loss is the sum of 2x/46 + y, and of x/46 or the untouched x.
AS_WRITTEN, WITH_ONE_LINER = "12.694\n", "21.499\n"


@pytest.fixture
def programs(project):
    shutil.copytree(FIXTURES / "choices", project.root, dirs_exist_ok=True)
    return project


@pytest.fixture
def fix(programs, servers):
    def fix_with(**choices):
        job = pipeline.Job(Request("read_by_caller.py"), repair=True, **choices)
        return pipeline.perform(job, shared=servers)

    return fix_with


@pytest.fixture
def printed_loss(capsys):
    def run():
        capsys.readouterr()
        runpy.run_path("read_by_caller.py")
        return capsys.readouterr().out

    return run


def test_the_refused_one_liner_is_an_alternative_with_its_reader_and_its_effect(fix, printed_loss):
    report = fix()
    assert (report.exit_code, printed_loss()) == (0, AS_WRITTEN), str(report)
    other = json.loads(report.to_json())["findings"][0]["alternatives"][0]
    assert (other["rule"], other["safe"], other["place"]["line"]) == ("augmented-assignment", False, 16)
    assert "+    h = h / " in other["diff"] and "12.7 to 21.5" in other["effect"]
    assert "Or, with --use augmented-assignment --unsafe-fixes" in str(report)


def test_use_takes_an_unsafe_repair_only_with_unsafe_fixes(fix, printed_loss):
    withheld = fix(use=("augmented-assignment",))
    assert (withheld.exit_code, withheld.findings[0].repair.status) == (1, "needs-unsafe-fixes")
    report = fix(use=("augmented-assignment",), unsafe_fixes=True)
    assert (report.exit_code, printed_loss()) == (0, WITH_ONE_LINER), str(report)


def test_an_unknown_rule_is_refused_before_anything_runs(fix):
    report = fix(use=("augmented",))
    assert (report.exit_code, report.runs) == (2, 0) and "augmented-assignment" in report.error


@pytest.mark.parametrize(("typed", "loss"), [("a\n", AS_WRITTEN), ("2\ny\n", WITH_ONE_LINER)])
def test_what_is_chosen_is_written(fix, printed_loss, monkeypatch, typed, loss):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    report = fix(interactive=True)
    assert (report.exit_code, printed_loss()) == (0, loss), str(report)


def test_a_declined_line_stays_and_still_counts(programs, fix, monkeypatch):
    before = programs.read("read_by_caller.py")
    monkeypatch.setattr("sys.stdin", io.StringIO("n\ny\n"))
    report = fix(interactive=True)
    assert (report.exit_code, report.verifications[0].check) == (1, "bridged"), str(report)
    assert programs.read("read_by_caller.py") == before.replace("\ny += 1", "\ny = y + 1")


def test_also_traces_and_verifies_each_configuration(programs):
    assert [place.line for place in programs.check("two_modes.py").never_ran] == [10]
    programs.write(
        "pyproject.toml", b'[[tool.depinplace.targets]]\npath = "two_modes.py"\nalso = "--joint"\n'
    )
    report = programs.fix()
    assert (report.exit_code, report.never_ran, len(report.verifications)) == (0, (), 2), str(report)
    assert [finding.targets for finding in report.findings] == [
        ("two_modes.py -- --joint",),
        ("two_modes.py",),
    ]
    assert programs.check("two_modes.py", also=("--joint",)).findings == ()


def test_a_clean_entry_points_to_the_training_script(programs):
    programs.write("model.py", "net = nn.Linear(2, 2)")
    programs.write("scripts/train it.py", "from model import net\nnet(torch.ones(2)).sum().backward()")
    report = programs.check("model.py", entry="net", inputs=("3x2",))
    assert report.exit_code == 0 and "run: depinplace fix 'scripts/train it.py'" in str(report), str(report)
