"""Files as people save them, and writing them back."""

import errno
import os
import subprocess
import sys

import pytest

from depinplace.protocol.errors import CannotCheck
from depinplace.sources import writing
from depinplace.sources.documents import Documents
from programs import FIXTURES

PROGRAM = (FIXTURES / "files/two_faults.py").read_text()


def mixed(text):
    return "".join(line + "\r" * (n % 2) + "\n" for n, line in enumerate(text.splitlines())).encode()


SAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "mixed line ends": mixed,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".replace("    y", "    'é'; y").encode("latin-1"),
    "GBK": lambda text: f"# -*- coding: gbk -*- 模型\n{text}".replace("    y", "    '梯度'; y").encode("gbk"),
    "CJK and emoji": lambda text: (
        text.replace("    z =", "    '梯度🔥'; z =").replace("kept", "保持").encode()
    ),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "form feeds": lambda text: text.replace("def f", "\f\n\fdef f").replace("    z =", "\f    z =").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "one-line ifs": lambda text: (
        text.replace("\n    y =", " \n    if True : y =", 1).replace("    z[", "    if 1: z[").encode()
    ),
    "backslashes": lambda text: (
        text.replace("    z = ", "    z = \\\n        ").replace(" 1\n", " \\\n  1\n").encode()
    ),
    "a line separator in a string": lambda text: text.replace(
        "import torch", "import torch; '\u2028\x1c\x85'"
    ).encode(),
    "a string of 400 pieces": lambda text: (text + "blob = (\n" + "  'abc'\n" * 400 + ")\n").encode(),
    "a comprehension": lambda text: (
        text.replace("z = y", "[z] = [y").replace("; kept", " for _ in 'a']; kept").encode()
    ),
}
if sys.version_info >= (3, 12):
    SAVED["3.12 syntax"] = lambda text: f'type A[T] = list[T]\nf"{{"a"}}"\n{text}'.replace(
        "f(x)", "f[T](x)"
    ).encode()
if sys.version_info >= (3, 13):
    SAVED["3.13 syntax"] = lambda text: text.replace("f(x)", "f[T = int](x)").encode()


@pytest.mark.parametrize("name", SAVED)
def test_the_same_repair_with_every_other_byte_kept(project, name):
    save = SAVED[name]
    path = project.write("my models/é net.py", save(PROGRAM))
    report = project.fix("my models/é net.py", dry_run=True)
    assert len(report.findings) == 2, str(report)
    subprocess.run(["git", "apply"], input=report.diff.encode("utf-8", "surrogateescape"), check=True)
    assert path.read_bytes() == save(
        PROGRAM.replace("y += 1", "y = y + 1").replace("tanh()", "tanh().clone()")
    )
    write = report.findings[0].write
    assert write.source[write.column - 1 :].startswith("y +=")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_inserted_and_moved_lines_take_the_files_line_ends(project, ending):
    source = (
        "import torch\nw = torch.nn.Parameter(torch.ones(2))\nw.sum().backward()\nif True:\n\tw -= w.grad"
    )
    project.write("train.py", source.replace("\n", ending).encode())
    assert project.fix("train.py", unsafe_fixes=True).exit_code == 0
    assert project.read("train.py") == source.replace("\tw -=", "\twith torch.no_grad():\n\t\tw -=").replace(
        "\n", ending
    )


def test_a_diff_made_in_a_subfolder_applies_above(project, monkeypatch):
    project.write("pyproject.toml", b"")
    project.write("net.py", PROGRAM, header="")
    project.write("scripts/train.py", "import sys\nsys.path.append('..')\nimport net\n")
    monkeypatch.chdir("scripts")
    report = project.fix("train.py", dry_run=True)
    assert "start from ../" in report.notes[0]
    subprocess.run(["git", "apply"], input=report.diff.encode(), cwd=project.root, check=True)
    assert project.check("train.py").exit_code == 0


def test_a_file_that_libcst_cannot_parse_is_named(project):
    project.write("train.py", PROGRAM + "blob = (\n" + "  'abc'\n" * 3500 + ")\n", header="")
    assert {finding.rejected for finding in project.fix("train.py").findings} == {
        "libcst cannot parse train.py"
    }


def test_mode_and_symlink_are_kept(block):
    real = block.root / "model.py"
    real.chmod(0o750)
    (block.root / "link.py").symlink_to("model.py")
    assert block.fix("link.py", entry="Block").exit_code == 0
    assert (block.root / "link.py").is_symlink() and real.stat().st_mode & 0o777 == 0o750


def test_a_read_only_file_is_left_alone_and_the_diff_is_not_lost(block):
    (block.root / "model.py").chmod(0o444)
    before = block.tree()
    report = block.fix("model.py", entry="Block")
    assert (report.exit_code, block.tree(), report.written) == (2, before, ())
    assert "read-only" in report.error and "+        h = h + " in report.diff


@pytest.fixture
def two_files(project):
    paths = [str(project.write(name, b"old = 1\n").resolve()) for name in ("a.py", "b.py")]
    documents = Documents()
    assert [documents[path].data for path in paths] == [b"old = 1\n"] * 2
    began = os.stat(paths[1]).st_mtime_ns
    return lambda: writing.write_all(documents, dict.fromkeys(paths, b"new = 1\n"), began)


@pytest.mark.parametrize(("function", "failing_call"), [("fsync", 4), ("replace", 2)])
def test_a_full_disk_writes_no_file(project, two_files, monkeypatch, function, failing_call):
    before, original, calls = project.tree(), getattr(os, function), []

    def failing(*args):
        calls.append(args)
        if len(calls) == failing_call:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(*args)

    monkeypatch.setattr(os, function, failing)
    with pytest.raises(CannotCheck, match=r"b\.py: No space left"):
        two_files()
    assert project.tree() == before


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize(("name", "left"), [("SIGHUP", b"new = 1\n"), ("SIGKILL", b"old = 1\n")])
def test_a_signal_between_two_files_leaves_all_edits_or_none(project, two_files, name, left):
    writer = subprocess.run([sys.executable, FIXTURES / "files/killed_while_writing.py", name])
    assert writer.returncode < 0
    assert project.read("a.py") == "new = 1\n"
    notes = writing.recover()
    assert project.tree() == {"a.py": left, "b.py": left}
    assert len(notes) == (name == "SIGKILL")


def test_a_file_that_changed_during_the_run_stops_all_writing(project, two_files):
    project.write("b.py", b"edited = 1\n")
    with pytest.raises(CannotCheck, match=r"b\.py changed during the run"):
        two_files()
    assert project.tree() == {"a.py": b"old = 1\n", "b.py": b"edited = 1\n"}
