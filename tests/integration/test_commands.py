"""Any command, with its threads, its Python children and its ranks."""

import os
import shutil

import pytest
import torch

from programs import FIXTURES, TRAIN

distributed = pytest.mark.skipif(
    not torch.distributed.is_available() or os.name != "posix", reason="needs gloo"
)


@pytest.fixture
def programs(project):
    shutil.copytree(FIXTURES / "commands", project.root, dirs_exist_ok=True)
    project.write("checkpoint.pt", b"precious")
    return project


def fix_only(path, programs, *target, **options):
    """Repairs `y += 1` in that file, and leaves all else as it was."""
    expected = programs.tree()
    expected[path] = expected[path].replace(b"y += 1", b"y = y + 1")
    report = programs.fix(*target, **options)
    assert (report.exit_code, report.written) == (0, (path,)), str(report)
    assert programs.tree() == expected
    return report


def test_a_shell_script_that_sets_pythonpath_and_keeps_a_sitecustomize(programs):
    fix_only("library.py", programs, command=("sh", "run.sh"))


@pytest.mark.parametrize("method", ["thread", "fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_training_in_a_child(programs, method):
    fix_only("library.py", programs, "child.py", arguments=(method,))


def test_a_child_that_needs_no_torch_loads_no_large_library(programs):
    report = programs.check("quick_child.py")
    assert report.exit_code == 0, str(report)


def test_unseeded_randomness_and_dataloader_workers(programs):
    fix_only("noise.py", programs, "noise.py")


def test_pytest_with_warnings_as_errors_an_intended_fault_and_a_long_test(programs):
    report = fix_only("library.py", programs, command=("pytest", "-q"), steps=3)
    assert (len(report.findings), report.notes) == (1, ())


@pytest.mark.slow
def test_lightning(programs):
    pytest.importorskip("lightning_utilities")
    report = fix_only("with_lightning.py", programs, "with_lightning.py", steps=5)
    assert report.targets[0].stopped


def test_a_write_inside_an_installed_package_is_only_suggested(programs):
    before = programs.tree()
    report = programs.fix("calls_gate.py")
    (finding,) = report.findings
    assert (report.exit_code, programs.tree(), report.diff) == (1, before, "")
    assert finding.write.path == "calls_gate.py"
    assert (finding.library.path, finding.library.line) == ("site-packages/gates/__init__.py", 3)
    assert finding.repair.status == "suggested" and "+    y = y + 1" in finding.repair.diff


def test_a_write_by_an_installed_package_is_repaired_at_the_users_line(programs):
    report = programs.fix("calls_double.py")
    assert (report.exit_code, report.written) == (0, ("calls_double.py",))


@distributed
@pytest.mark.slow
def test_torchrun_finds_a_fault_on_one_rank(programs):
    torchrun = ("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
    report = fix_only("ranks.py", programs, command=(*torchrun, "ranks.py", "one-writes"), steps=3)
    assert report.findings[0].ranks == (1,)
    assert report.verifications[0].gradients == 2 * 3 * 6  # ranks, steps and parameters


@distributed
def test_a_collective_that_changes_a_saved_tensor(programs):
    report = programs.fix("ranks.py", arguments=("collective",), steps=2)
    assert report.exit_code == 0, str(report)
    (finding,) = report.findings
    assert (finding.kind, finding.ranks) == ("silent-wrong-gradient", (0, 1))


@distributed
@pytest.mark.parametrize("case", ["replicated", pytest.param("sharded", marks=pytest.mark.slow)])
def test_healthy_ranks_are_clean(programs, case):
    if case == "sharded" and not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this torch has no public FSDP2")
    report = programs.fix("ranks.py", arguments=(case,), steps=3)
    assert (report.exit_code, report.findings) == (0, ()), str(report)


@distributed
def test_a_rank_that_dies_does_not_hang_the_tool(programs):
    report = programs.check("ranks.py", arguments=("one-dies",), timeout=120)
    assert report.exit_code == 2 and "--timeout" not in str(report)


def test_a_script_that_fails_in_a_pipeline_is_not_called_clean(project):
    project.write("train.py", "torch.ones(1, requires_grad=True).sum().backward()\nopen('missing.csv')\n")
    report = project.check(command=("sh", "-c", "python train.py | cat"))
    assert report.exit_code == 2
    assert "FileNotFoundError" in report.targets[0].error


@pytest.mark.slow
def test_an_optimizer_in_a_command_may_import_dynamo(project):
    """It is then imported under the recorder's patches, and in torch 2.3 it inspects them."""
    project.write("train.py", TRAIN)
    report = project.fix(command=("python", "train.py"))
    assert (report.exit_code, report.written) == (0, ("train.py",)), str(report)
