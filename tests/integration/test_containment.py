"""A run sees its own writes, the user's files never do, and no process is left. At each level of the sandbox."""

import os
import re
import shutil
import socket
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from depinplace import pipeline
from depinplace.protocol.sandbox import Sandbox
from depinplace.targets import sandboxes
from depinplace.targets.servers import Servers
from depinplace.targets.target import Request
from programs import FIXTURES

LEVELS = ["overlay", "landlock", "python"]
pytestmark = pytest.mark.skipif(os.name != "posix", reason="the programs use a POSIX shell")


@pytest.fixture
def furnished(project):
    shutil.copytree(FIXTURES / "files", project.root, dirs_exist_ok=True)
    for name, data in {"old.txt": b"old", "data/a.bin": b"a", "checkpoint.pt": b"precious"}.items():
        project.write(name, data)
    (project.root / "link.txt").symlink_to("old.txt")
    (project.root.parent / "outside.txt").write_text("out")
    return project


def at_level(level, monkeypatch, work):
    monkeypatch.setenv("DEPINPLACE_SANDBOX", level)
    report = work()
    if report.targets[0].sandbox in LEVELS[LEVELS.index(level) + 1 :]:
        pytest.skip(f"this machine does not offer {level}")
    return report


@pytest.fixture
def fix_at(furnished, monkeypatch):
    return lambda level, script: at_level(level, monkeypatch, lambda: furnished.fix(script, dry_run=True))


@pytest.fixture
def check_at(furnished, monkeypatch):
    return lambda level, script: at_level(level, monkeypatch, lambda: furnished.check(script))


def assert_repairable(report):
    assert (report.exit_code, report.runs) == (1, 2) and report.diff, str(report)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    "script", ["open_and_append.py", "folders.py", "renames_and_links.py", "libraries.py"]
)
def test_files_keep_their_bytes_and_every_run_starts_from_them(furnished, fix_at, level, script):
    before = furnished.tree()
    report = fix_at(level, script)
    assert_repairable(report)
    assert furnished.tree() == before
    assert (furnished.root.parent / "outside.txt").read_text() == "out"
    assert not list(furnished.root.rglob("__pycache__"))
    assert (f"Sandbox: {level}" in str(report)) == (level != "overlay")


@pytest.fixture
def checkpoints(furnished, monkeypatch):
    """The folder of each writer, with the bytes that a plain run would keep there."""
    writers = re.findall(r"^def (\w+)", furnished.read("writers.py"), flags=re.MULTILINE)
    assert len(writers) >= 25
    kept = {}
    for name in writers:
        data = f"three weeks of training with {name}".encode()
        kept[furnished.write(f"kept/{name}/checkpoint", data).parent] = data
    monkeypatch.setenv("TORCH_HOME", str(furnished.root / "kept/below_torch_home"))
    return kept


def test_in_the_overlay_every_writer_works_and_none_reaches_a_file(furnished, checkpoints, check_at):
    before = furnished.tree()
    report = check_at("overlay", "writers.py")
    assert (report.exit_code, furnished.tree()) == (1, before), str(report)


def test_under_landlock_no_writer_reaches_a_file_and_the_refusal_is_ours(furnished, checkpoints, check_at):
    before = furnished.tree()
    report = check_at("landlock", "writers.py")
    assert (report.exit_code, furnished.tree()) == (2, before), str(report)
    assert "--no-sandbox" in report.targets[0].error and "by itself" not in str(report)
    assert "shell_redirection" in report.targets[0].output and "torch_save" not in report.targets[0].output


def test_without_the_kernel_no_writer_costs_a_checkpoint(checkpoints, check_at):
    check_at("python", "writers.py")
    for folder, data in checkpoints.items():
        assert data in [file.read_bytes() for file in folder.iterdir()], folder.name


def test_the_overlay_covers_the_home_folder_and_other_places(furnished, check_at, monkeypatch, tmp_path):
    check_at("overlay", "faulty.py")  # skips before the shell could run at a lower level
    (tmp_path / "home").mkdir()
    (tmp_path / "home/best.pt").write_text("best")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert check_at("overlay", "elsewhere.py").exit_code == 1
    assert [(tmp_path / name).read_text() for name in ("outside.txt", "home/best.pt")] == ["out", "best"]


def test_downloaded_weights_stay_cached(furnished, monkeypatch, tmp_path):
    (tmp_path / "torch/hub").mkdir(parents=True)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    furnished.write("download.py", "open(torch.hub.get_dir() + '/weights.pth', 'w').close()")
    furnished.check("download.py")
    assert os.listdir(tmp_path / "torch/hub") == ["weights.pth"]


def test_without_the_kernel_the_programs_backups_survive(furnished, monkeypatch, tmp_path):
    monkeypatch.setenv("DEPINPLACE_SANDBOX", "python")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    report = furnished.check("backup_then_shell.py")
    assert (furnished.read("checkpoint.pt"), furnished.read("previous.pt")) == ("new\n", "precious")
    (archive,) = tmp_path.glob("depinplace-kept-*/**/data.zip")
    assert zipfile.ZipFile(archive).read("a.bin") == b"a"
    assert "previous.pt" in str(report) and "depinplace-kept-" in str(report)


def test_without_the_kernel_a_checkpoint_that_replaces_a_removed_one_is_kept(furnished, check_at):
    report = check_at("python", "newer_then_shell.py")
    assert furnished.read("checkpoint-2.pt") == "the next"
    assert "checkpoint.pt changed during the run" in str(report)


def test_no_sandbox_runs_on_the_real_files_and_still_verifies_the_edit(furnished):
    furnished.write("logs.py", "import faulty\nfaulty.train()\nopen('old.txt', 'a').write('+')")
    furnished.write("pyproject.toml", b"[tool.depinplace]\nno-sandbox = true\n")
    source = furnished.read("faulty.py")
    report = furnished.fix("logs.py", dry_run=True)
    assert_repairable(report)
    assert (furnished.read("old.txt"), furnished.read("faulty.py")) == ("old++", source)
    assert "Sandbox: none" in str(report)


def test_a_level_that_fails_gives_way_to_the_next(furnished, monkeypatch):
    """The overlay cannot be built where its folder is already there."""
    mkdir = Path.mkdir

    def also_layers(path, *args, **kwargs):
        mkdir(path, *args, **kwargs)
        if path.name == "tmp":
            mkdir(path.parent / "layers", exist_ok=True)

    monkeypatch.setattr(Path, "mkdir", also_layers)
    report = furnished.fix("folders.py", dry_run=True)
    assert_repairable(report)
    assert report.targets[0].sandbox in ("landlock", "python")


def test_only_errors_of_the_overlay_are_blamed_on_it():
    assert "--no-sandbox" in sandboxes.blame(Sandbox.OVERLAY, "OSError: [Errno 30] Read-only file system")
    assert not sandboxes.blame(Sandbox.OVERLAY, "KeyError: 'mine'")


def test_sockets_and_shared_memory_work(furnished, fix_at):
    with socket.socket(socket.AF_UNIX) as service:
        link = Path(tempfile.mkdtemp())  # a socket's path has to be short
        try:
            service.bind(str(link / "service"))
            service.listen()
            (furnished.root / "service").symlink_to(link / "service")
            assert_repairable(fix_at("overlay", "sockets.py"))
            with service.accept()[0] as connection:
                assert connection.recv(5) == b"hello"
        finally:
            shutil.rmtree(link)


@pytest.mark.parametrize("forks", [True, False])
def test_no_process_outlives_the_run(furnished, monkeypatch, tmp_path, forks):
    os.mkfifo(tmp_path / "alive")
    monkeypatch.setenv("ALIVE", str(tmp_path / "alive"))
    monkeypatch.setenv("DEPINPLACE_NO_FORK", "" if forks else "1")
    with open(os.open(tmp_path / "alive", os.O_RDONLY | os.O_NONBLOCK), "rb") as alive:
        assert furnished.check("orphan.py", sandbox=False).exit_code == 1
        os.set_blocking(alive.fileno(), True)
        assert alive.read() == b""  # ends when the last writer has died


def test_variables_set_before_torch_is_imported_take_effect(furnished):
    with closing(Servers()) as own:
        report = pipeline.perform(pipeline.Job(Request("early_variable.py"), True, dry_run=True), shared=own)
    assert_repairable(report)


def test_a_database_is_contained_if_sqlite_was_imported_before_the_run(furnished, tmp_path, monkeypatch):
    site = tmp_path / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text("import sqlite3\n")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    job = pipeline.Job(Request("libraries.py"), repair=False)
    with closing(Servers()) as own:
        report = at_level("python", monkeypatch, lambda: pipeline.perform(job, shared=own))
    assert report.exit_code == 1, str(report)
    assert not (furnished.root / "runs.db").exists()
