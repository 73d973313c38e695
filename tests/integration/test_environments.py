"""The program runs as it does alone: in its own environment, and whatever was imported ahead of it."""

import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import nbformat
import pytest
import torch

import depinplace
from programs import FIXTURES

PACKAGES = FIXTURES / "environments/site-packages"
pytestmark = pytest.mark.skipif(os.name != "posix", reason="builds an environment with bin/python")


@pytest.fixture
def programs(project):
    for file in (FIXTURES / "environments").glob("*.py"):
        shutil.copy(file, project.root)
    return project


@pytest.fixture
def environment(tmp_path):
    """It borrows torch, and has packages that the tool's own environment lacks."""
    folder = tmp_path / "my env"
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    shutil.copytree(PACKAGES, packages, dirs_exist_ok=True)
    borrowed = [Path(torch.__file__).parents[1], sysconfig.get_path("purelib")]
    (packages / "borrowed.pth").write_text("".join(f"{path}\n" for path in borrowed))
    return folder


def files_in(folder):
    return {path for path in folder.rglob("*") if "__pycache__" not in path.parts}


def test_a_missing_package_names_the_python_and_the_flag(programs):
    error = programs.check("train.py").targets[0].error
    assert "'only_there'" in error and sys.executable in error and "--python" in error


def test_an_entry_and_a_script_in_the_environment_of_the_settings(programs, environment):
    settings = '[tool.depinplace]\npython = "../my env"\n'
    settings += '[[tool.depinplace.targets]]\npath = "model.py"\nentry = "Model"\n'
    settings += '[[tool.depinplace.targets]]\npath = "train.py"\n'
    programs.write("pyproject.toml", settings.encode())
    before = files_in(environment)
    report = depinplace.fix()
    assert (report.exit_code, report.written) == (0, ("model.py",)), str(report)
    assert report.findings[0].targets == ("model.py --entry Model", "train.py")
    assert files_in(environment) == before


@pytest.mark.slow
def test_a_command_finds_the_environments_python(programs, environment):
    report = depinplace.check(command=["sh", "-c", "python train.py"], python=environment / "bin/python")
    assert report.exit_code == 1, str(report)


@pytest.mark.slow
def test_a_notebook(programs, environment):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(programs.read("train.py"))])
    nbformat.write(notebook, "train.ipynb")
    report = depinplace.fix("train.ipynb", python=environment)
    assert (report.exit_code, report.written) == (0, ("model.py",)), str(report)


def test_a_tool_without_torch_uses_the_active_environment_and_says_so(programs, environment, monkeypatch):
    monkeypatch.setattr("depinplace.targets.interpreters.find_spec", lambda name: None)
    monkeypatch.setenv("VIRTUAL_ENV", str(environment))
    report = depinplace.check("train.py")
    assert report.exit_code == 1 and f"ran in {environment}/bin/python" in str(report)


def test_a_library_that_starts_cuda_is_not_imported_ahead_of_the_fork(programs, environment):
    report = depinplace.check("starts_cuda.py", python=environment)
    assert report.exit_code == 0, str(report)


@pytest.mark.slow
def test_a_library_that_has_to_come_before_torch_does(programs, environment):
    report = depinplace.check("simulator_first.py", python=environment)
    assert (report.exit_code, report.runs) == (0, 1), str(report)
