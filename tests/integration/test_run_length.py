"""How long a run lasts, and what is said of one that was cut short. The budget counts passes, not seconds."""

import shutil
import sys

import pytest
import torch

from depinplace.protocol.control import Budget
from depinplace.targets import target
from programs import FIXTURES


@pytest.fixture
def programs(project, monkeypatch):
    monkeypatch.setattr(target, "BUDGET", Budget(seconds=10**6, passes=240))
    shutil.copytree(FIXTURES / "length", project.root, dirs_exist_ok=True)
    return project


def assert_repaired(programs, report):
    assert (report.exit_code, report.written) == (0, ("net.py",)), str(report)
    assert "h = h + x" in programs.read("net.py")
    assert report.targets[0].stopped


@pytest.mark.parametrize("script", ["later_epoch.py", "second_call.py", "library_loop.py"])
def test_endless_loops_are_cut_to_reach_a_later_fault_and_the_cuts_are_replayed(programs, script):
    assert_repaired(programs, programs.fix(script))


@pytest.mark.skipif(not torch.distributed.is_available() or sys.platform != "linux", reason="needs gloo")
def test_ranks_cut_and_stop_together(programs):
    report = programs.fix("ranks.py", timeout=120)
    assert_repaired(programs, report)
    assert report.findings[0].ranks == (1,)


def test_a_failure_after_a_cut_is_not_blamed_on_the_program(programs):
    report = programs.fix("counts_on_its_loop.py")
    assert_repaired(programs, report)
    assert "may be the cause: AssertionError" in str(report)


def test_a_loop_that_is_no_statement_is_stopped_too(programs):
    assert_repaired(programs, programs.fix("comprehension.py"))


def test_a_program_that_a_cut_breaks_is_run_with_whole_loops(programs):
    report = programs.check("needs_whole_episodes.py")
    assert (report.exit_code, report.runs) == (0, 2) and "with whole loops" in str(report)
    assert report.targets[0].backwards > 150


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_stage_that_needs_the_end_of_a_stopped_one_is_unchecked_and_blocks_no_repair(programs):
    healthy = programs.check("two_stages.py")
    assert healthy.exit_code == 2 and "by itself" not in str(healthy)
    assert "--steps all" in healthy.targets[0].error
    faulty = programs.fix("two_stages.py", arguments=("--unfrozen",))
    assert (faulty.exit_code, faulty.written) == (2, ("net.py",)), str(faulty)


def test_a_healthy_run_is_clean_in_its_first_steps_and_ends_with_its_training(programs):
    report = programs.check("healthy.py")
    assert (report.exit_code, report.notes) == (0, ()), str(report)
    assert f"no fault in the first {report.targets[0].backwards} steps" in str(report)
    assert [place.line for place in report.never_ran] == [12]


def test_a_backward_pass_that_the_cut_leaves_out_is_exit_2_unless_steps_were_given(programs):
    report = programs.check("long_warm_up.py")
    assert (report.exit_code, report.findings) == (2, ())
    assert "long_warm_up.py:8" in report.targets[0].error and "--steps all" in report.targets[0].error
    assert [place.line for place in report.never_ran] == [8, 7]
    assert programs.check("long_warm_up.py", steps=5).exit_code == 0
    whole = programs.check("long_warm_up.py", steps="all")
    assert (whole.exit_code, whole.targets[0].backwards, whole.targets[0].stopped) == (1, 440, False)


def test_layers_that_are_unfrozen_only_after_the_cut_are_unchecked(programs):
    report = programs.check("unfrozen_at_a_step.py", arguments=("100000",))
    assert report.exit_code == 2 and "training at unfrozen_at_a_step.py:11" in report.targets[0].error
    assert programs.check("unfrozen_at_a_step.py", arguments=("50",)).exit_code == 0


def test_a_loop_with_a_threshold_runs_undisturbed_for_half_of_the_budget(programs, monkeypatch):
    monkeypatch.setattr(target, "BUDGET", Budget(seconds=10**6, passes=900))
    report = programs.check("term_after_warm_up.py")
    assert [finding.write.line for finding in report.findings] == [13], str(report)


def test_on_the_real_files_no_loop_is_cut(programs):
    report = programs.check("second_call.py", sandbox=False)
    assert (report.exit_code, report.findings) == (2, ())
    assert "second_call.py:11" in report.targets[0].error


def test_a_suspect_is_listed_and_is_not_harmless(programs):
    report = programs.check("suspect.py")
    assert (report.exit_code, [place.line for place in report.suspects]) == (2, [4]), str(report)
    assert report.harmless == 1
    assert programs.check("suspect.py", steps=2).exit_code == 0


def test_a_line_that_ran_in_a_worker_was_reached(programs):
    report = programs.check("workers.py")
    assert (report.exit_code, report.never_ran) == (0, ())
