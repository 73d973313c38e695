"""Which Python runs a target."""

import os
import sys

import pytest

from depinplace.protocol.errors import CannotCheck
from depinplace.targets import interpreters

pytestmark = pytest.mark.skipif(os.name != "posix", reason="builds environments with bin/python")


def environment(folder, has_torch=True):
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/python").symlink_to(sys.executable)
    if has_torch:
        (folder / "lib/python3.10/site-packages/torch").mkdir(parents=True)
    return str(folder / "bin/python")


@pytest.fixture
def without_torch(monkeypatch):
    monkeypatch.setattr(interpreters, "find_spec", lambda name: None)
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("given", ["env", "env/bin/python", "./env/"])
def test_a_program_or_its_folder_is_taken_without_following_the_link(tmp_path, given):
    python = environment(tmp_path / "env")
    assert interpreters.choose(given, str(tmp_path)) == python


def test_a_python_that_is_not_there(tmp_path):
    with pytest.raises(CannotCheck, match="--python nowhere: no such program"):
        interpreters.choose("nowhere", str(tmp_path))


def test_a_tool_that_has_torch_uses_its_own(tmp_path, monkeypatch):
    environment(tmp_path / "env")
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "env"))
    assert interpreters.choose(None, str(tmp_path)) == sys.executable


@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX"])
def test_the_active_environment_comes_before_the_projects(without_torch, tmp_path, monkeypatch, variable):
    active = environment(tmp_path / "active")
    environment(tmp_path / ".venv")
    monkeypatch.setenv(variable, str(tmp_path / "active"))
    assert interpreters.choose(None, str(tmp_path)) == active


def test_an_empty_base_environment_gives_way_to_the_projects(without_torch, tmp_path, monkeypatch):
    environment(tmp_path / "base", has_torch=False)
    own = environment(tmp_path / ".venv")
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "base"))
    assert interpreters.choose(None, str(tmp_path)) == own


def test_the_path_is_searched_past_the_tools_own_folder(without_torch, tmp_path, monkeypatch):
    other = environment(tmp_path / "other")
    monkeypatch.setenv("PATH", os.pathsep.join(map(os.path.dirname, (sys.executable, other))))
    assert interpreters.choose(None, str(tmp_path)) == other
