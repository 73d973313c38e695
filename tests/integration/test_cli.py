"""The command line: its streams, its exit codes and its errors."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from programs import FIXTURES, TRAIN


def test_dry_run_prints_a_diff_for_git_and_explains_on_stderr(block):
    before = block.tree()
    result = block.cli("fix", "model.py", "--entry", "Block", "--diff")
    assert (result.returncode, block.tree()) == (1, before)
    assert "model.py:13:9  overwritten-saved-tensor" in result.stderr
    assert "^" * len("h += self.second(h)") + " overwrites it" in result.stderr
    subprocess.run(["git", "apply"], input=result.stdout, text=True, check=True)
    assert "h = h + self.second(h)" in block.read("model.py")


def test_json_without_fork(project):
    project.write("train.py", TRAIN, header="")
    result = project.cli("fix", "train.py", "--format", "json", env={**os.environ, "DEPINPLACE_NO_FORK": "1"})
    report = json.loads(result.stdout)
    (finding,) = report["findings"]
    assert (result.returncode, report["schema"], finding["repair"]["status"]) == (0, 1, "applied")
    assert [finding[part]["line"] for part in ("saved", "write", "backward")] == [7, 8, 10]
    assert finding["write"].keys() == {"path", "line", "end_line", "column", "end_column", "source"}


def test_help_import_and_completion_do_not_import_torch(project):
    code = "import sys, depinplace, depinplace.cli; depinplace.fix; "
    code += "sys.exit('torch' in sys.modules or 'libcst' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert "--unsafe-fixes" in project.cli("fix", "--help").stdout
    completion = {
        "_DEPINPLACE_COMPLETE": "complete_bash",
        "COMP_WORDS": "depinplace fix --dr",
        "COMP_CWORD": "2",
    }
    assert project.cli(env=os.environ | completion).stdout.split() == ["--dry-run"]


ERRORS = {
    "a missing file": (None, {"path": "nothing.py"}, "No such file: nothing.py"),
    "a missing command": (None, {"command": ("no-such-program",)}, "Command not found"),
    "no target": (None, {}, "Nothing to run"),
    "a syntax error": ("def f(:\n", {"path": "m.py"}, "m.py:4: syntax error"),
    "bytes that are not UTF-8": (b"x = 1\ny = 2\n# caf\xe9\n", {"path": "m.py"}, "coding line"),
    "a file past the limit": (b"#" * (3 << 20), {"path": "m.py"}, "larger than the limit"),
    "nesting past the limit": ("x = 1" + " + 1" * 500, {"path": "m.py"}, "nests deeper"),
    "an unknown entry": ("class Net(nn.Linear): pass", {"path": "m.py", "entry": "Nett"}, "Candidates: Net"),
    "a missing import": (
        "import no_such_package",
        {"path": "m.py"},
        "'no_such_package', which is not installed",
    ),
    "a bad input": ("m = nn.Tanh()", {"path": "m.py", "entry": "m", "inputs": ("2x(",)}, "--input"),
    "an input that does not fit": (
        "m = nn.Linear(2, 2)",
        {"path": "m.py", "entry": "m", "inputs": ("4x3",)},
        "failed with --input 4x3",
    ),
    "an input without an entry": ("", {"path": "m.py", "inputs": ("2",)}, "--entry"),
    "no backward": ("print(torch.ones(1))", {"path": "m.py"}, "reached no backward pass"),
    "a seed beyond 64 bits": ("", {"path": "m.py", "seed": 2**70}, "--seed"),
    "a time-out": ("import time\ntime.sleep(60)", {"path": "m.py", "timeout": 0.5}, "--timeout"),
    "a killed program": ("import os\nos.abort()", {"path": "m.py"}, "killed by signal"),
}


@pytest.mark.parametrize("name", ERRORS)
def test_could_not_check(project, name):
    source, options, said = ERRORS[name]
    if source is not None:
        project.write("m.py", source)
    before = project.tree()
    report = project.fix(**options)
    assert (report.exit_code, project.tree()) == (2, before)
    assert said in str(report)


def test_a_crash_is_shown_as_the_users_own_with_the_faults_before_it(project):
    project.write("train.py", TRAIN + "raise KeyError('\\x1b[2J mine')\n", header="")
    before = project.tree()
    report = project.fix("train.py")
    assert (report.exit_code, project.tree(), len(report.findings)) == (2, before, 1)
    assert 'train.py", line 12' in str(report) and "depinplace/" not in str(report)
    assert "\x1b" not in str(report)


def hear_ctrl_c():
    """A test run in the background inherits an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_an_interruption_keeps_the_checkpoint_and_leaves_no_process(project, tmp_path, name):
    shutil.copytree(FIXTURES / "files", project.root, dirs_exist_ok=True)
    project.write("checkpoint.pt", b"three weeks of training")
    before = project.tree()
    command = [sys.executable, "-m", "depinplace", "fix", "hangs.py", "--verbose"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=hear_ctrl_c,
    ) as tool:
        pids = [
            int(word) for word in next(line for line in tool.stderr if line.startswith("ready")).split()[1:]
        ]
        pids += [child.pid for child in psutil.Process(tool.pid).children(recursive=True)]
        tool.send_signal(getattr(signal, name))
        said = tool.stderr.read()
    if name == "SIGINT":
        assert tool.returncode == 2 and "Interrupted" in said
        assert "faulty.py:7:5  overwritten-saved-tensor" in said
    for _ in range(300):
        if not all(map(is_gone, pids)):
            time.sleep(0.1)
    assert all(map(is_gone, pids))
    assert project.tree() == before
    assert bool(list(tmp_path.glob("depinplace-*"))) == (name == "SIGKILL")
    project.cli("check", "missing.py", env=os.environ | {"TMPDIR": str(tmp_path)})
    assert not list(tmp_path.glob("depinplace-*"))


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_progress_and_markup_stays_text(block):
    import pty

    block.write(
        "model.py", block.read("model.py").replace("second(h)", "second(h)  # [red]x[/red]"), header=""
    )
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "depinplace", "check", "model.py", "--entry", "Block"]
    with subprocess.Popen(command, stdout=writer, stderr=writer, env=os.environ | {"TERM": "xterm"}):
        os.close(writer)
        shown = b""
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error
            while chunk := os.read(reader, 4096):
                shown += chunk
    assert b"Tracing model.py" in shown and b"# [red]x[/red]" in shown and b"\x1b[" in shown
