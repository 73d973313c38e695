"""`--entry`: finding the model, calling it, and the hard places within one."""

import runpy
import shlex
import shutil

import pytest
import torch

from programs import FIXTURES

ENTRIES = FIXTURES / "entries"


def copy(name):
    """Into the working directory, which is the project."""
    if (ENTRIES / name).is_dir():
        shutil.copytree(ENTRIES / name, ".", dirs_exist_ok=True)
    else:
        shutil.copy(ENTRIES / name, name)
    return name


def test_the_finding_names_the_write_the_save_and_the_run(block):
    report = block.fix("model.py", entry="Block")
    (finding,) = report.findings
    write, saved = finding.write, finding.saved
    assert (write.path, write.line, write.column, write.end_column) == ("model.py", 13, 9, 28)
    assert saved.source[saved.column - 1 : saved.end_column - 1] == "self.second(h)"
    assert finding.saved_by == "addmm"
    assert (report.exit_code, report.harmless, report.written) == (0, 1, ("model.py",))
    assert report.targets[0].backwards == 3
    model = runpy.run_path("model.py")["Block"]()
    model(torch.ones(2, 4)).sum().backward()
    assert model.second.weight.grad.any()


def test_the_printed_flags_can_be_pasted(project):
    flags = shlex.split(project.check(copy("tagger.py"), entry="Tagger").targets[0].flags)
    assert flags[::2] == ["--init", "--input"]
    report = project.fix("tagger.py", entry="Tagger", init=flags[1], inputs=(flags[3],))
    assert (report.exit_code, report.written) == (0, ("tagger.py",)), str(report)


@pytest.mark.parametrize(
    ("target", "entry"),
    [("pkg/nets/model.py", "Model"), ("pkg.nets.model", "build"), ("pkg/nets/model.py", "instance")],
)
def test_a_fault_in_another_file_of_the_package(project, target, entry):
    copy("package")
    shutil.copy(FIXTURES / "block.py", "pkg/layers.py")
    report = project.fix(target, entry=entry)
    assert (report.exit_code, report.written) == (0, ("pkg/layers.py",)), str(report)


def test_a_misspelt_entry_gets_the_nearest_name(block):
    report = block.check("model.py", entry="Blok")
    assert report.exit_code == 2
    assert "Did you mean --entry Block?" in str(report)


def test_a_file_that_only_defines_modules_has_each_checked(project):
    report = project.fix(copy("several.py"))
    assert [(target.name.split()[-1], target.status) for target in report.targets] == [
        ("Faulty", "faulty"),
        ("Fine", "clean"),
        ("Impossible", "unchecked"),
    ]
    assert (report.exit_code, report.written) == (2, ("several.py",))
    assert "--input" in report.targets[2].error


def test_state_that_faults_from_the_second_call(project):
    assert project.fix(copy("bank.py"), entry="Bank", inputs=("3x4",)).exit_code == 0
    assert "x * self.mean.clone()" in project.read("bank.py")


def test_options_decide_what_is_reached(project):
    copy("gated.py")
    assert project.check("gated.py", entry="Net", eval=True).exit_code == 0
    assert project.check("gated.py", entry="Net", input_grad=False).exit_code == 0
    assert project.fix("gated.py", entry="Net").findings[0].repaired


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_the_line_inside_a_scripted_function(project):
    report = project.fix(copy("scripted.py"), entry="Pinn", eval=True)
    assert report.exit_code == 0, str(report)
    assert [finding.write.source.strip()[:7] for finding in report.findings] == ["u[:, 0]"]
    assert "saved_tensors_hooks" not in report.diff


@pytest.mark.slow
def test_a_compiled_model_is_traced_eagerly_and_run_compiled(block):
    report = block.fix(copy("compiled.py"), entry="fast", inputs=("3x4",))
    assert report.exit_code == 0, str(report)
    assert [found.check for found in report.verifications] == ["plain", "compiled"]


def test_arguments_that_cannot_be_guessed_come_from_a_network_of_the_project(project):
    copy("project")
    report = project.fix("layers.py", entry="Stage")
    assert (report.exit_code, report.written) == (0, ("layers.py",)), str(report)
    assert shlex.split(report.targets[0].flags) == ["--init", "layout='w12_r2'", "--input", "3x12"]
    assert "Stage: its constructor arguments and inputs come from Network() in network.py." in report.notes


def test_a_real_submodule_is_preferred_to_a_stand_in(project):
    copy("project")
    report = project.check("layers.py", entry="Squared")
    assert report.exit_code == 0, str(report)
    init = "**arguments_of(Squared, import_module('network').Network)"
    assert shlex.split(report.targets[0].flags) == ["--init", init, "--input", "3x12"]


def test_the_call_in_a_training_script_is_read_and_not_run(project):
    copy("project")
    report = project.check("layers.py", entry="Scorer", sandbox=False)
    assert shlex.split(report.targets[0].flags)[:2] == ["--init", "layout='w13', classes=9"], str(report)
    assert "Scorer: its constructor arguments come from the call at train.py:14." in report.notes
    assert "has_run" not in project.tree()


def test_a_missing_private_api_is_never_clean(block, monkeypatch):
    block.write("site/sitecustomize.py", "del torch._C._current_autograd_node")
    monkeypatch.setenv("PYTHONPATH", "site")
    report = block.check(command=("python", "model.py"))
    assert report.exit_code == 2
    assert "lacks torch._C._current_autograd_node" in str(report)
