"""The hooks of .pre-commit-hooks.yaml, run by the real pre-commit."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from programs import FIXTURES, ROOT

pytest.importorskip("pre_commit")

FAULTY = (FIXTURES / "hosts/faulty.py").read_text()
SETTINGS = '[[tool.depinplace.targets]]\npath = "train.py"\n'


def run(*command, cwd="."):
    return subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def commit(cwd="."):
    run("git", "add", "--all", cwd=cwd)
    return run(
        "git", "-c", "user.name=Dev", "-c", "user.email=dev@example.com", "commit", "-m", "Work", cwd=cwd
    )


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Enters an empty repository, and gives a function that installs a hook there."""
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    hooks, project = tmp_path / "hooks", tmp_path / "project"
    for folder in (hooks, project):
        run("git", "init", folder, cwd=tmp_path)
    shutil.copy(ROOT / ".pre-commit-hooks.yaml", hooks)
    commit(hooks)
    monkeypatch.chdir(project)

    def install(**hook):
        revision = run("git", "rev-parse", "HEAD", cwd=hooks).stdout.strip()
        config = {"repos": [{"repo": str(hooks), "rev": revision, "hooks": [hook]}]}
        Path(".pre-commit-config.yaml").write_text(json.dumps(config))
        assert run(sys.executable, "-m", "pre_commit", "install").returncode == 0

    return install


def test_a_faulty_commit_is_stopped_and_repaired_and_the_next_one_passes(install):
    install(id="depinplace")
    Path("pyproject.toml").write_text(SETTINGS)
    Path("train.py").write_text(FAULTY)

    stopped = commit()
    assert stopped.returncode == 1 and "files were modified by this hook" in stopped.stdout
    assert Path("train.py").read_text() == FAULTY.replace("y += 1", "y = y + 1")

    passed = commit()
    assert passed.returncode == 0 and "Passed" in passed.stdout
    assert run("git", "status", "--porcelain", "--ignored").stdout == ""

    Path("notes.md").write_text("No code here.\n")
    assert "Skipped" in commit().stdout


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs sh")
def test_the_check_hook_writes_nothing_in_a_project_in_a_subfolder(install):
    install(id="depinplace-check", entry="sh -c 'cd models && depinplace check'")
    Path("models").mkdir()
    Path("models/pyproject.toml").write_text(SETTINGS)
    Path("models/train.py").write_text(FAULTY)

    stopped = commit()
    assert stopped.returncode == 1 and "train.py:5:1  overwritten-saved-tensor" in stopped.stdout
    assert Path("models/train.py").read_text() == FAULTY


def test_args_name_the_target_and_a_run_that_cannot_check_stops_the_commit(install):
    install(id="depinplace-check", args=["missing.py"])
    Path("train.py").write_text(FAULTY)

    stopped = commit()
    assert stopped.returncode == 1 and "No such file: missing.py" in stopped.stdout
