"""The real steps of action.yml and of the example workflows, against a local repository and a bare remote."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest

from github_runner import BRANCH, ENVIRONMENT, EXAMPLES, Runner, git, load
from programs import FIXTURES, ROOT

WORKFLOWS = sorted(EXAMPLES.glob("*.yml"))
HOSTILE = "a,b %0A `touch expanded` $(touch expanded) [red] ##[error]é\n::error::x.py"

FAULTY = (FIXTURES / "hosts/faulty.py").read_text()
REPAIRED = FAULTY.replace("y += 1", "y = y + 1")
NEEDS_UNSAFE = (FIXTURES / "hosts/needs_unsafe.py").read_text()

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the steps need a POSIX bash")


def settings(*paths):
    return "".join(f"[[tool.depinplace.targets]]\npath = {json.dumps(path)}\n" for path in paths)


def test_a_faulty_commit_gets_a_fix_commit_and_a_second_run_changes_nothing(tmp_path):
    runner = Runner(tmp_path, {f"my models/{HOSTILE}": FAULTY})
    runner.inputs = {"working-directory": "my models", "args": shlex.quote(HOSTILE)}
    faulty = runner.head

    assert runner.workflow("push.yml") == {"repair": True, "push": True}
    assert runner.pushed(f"my models/{HOSTILE}") == REPAIRED
    assert git(runner.remote, "diff", "--name-only", "-z", faulty, runner.head) == f"my models/{HOSTILE}\0"
    assert (
        git(runner.remote, "log", "-1", "--format=%P %an", runner.head) == f"{faulty} github-actions[bot]\n"
    )
    [annotation] = runner.commands
    assert annotation.startswith("::warning file=my models/a%2Cb %250A `touch expanded` $(touch expanded) ")
    assert "é%0A%3A%3Aerror%3A%3Ax.py,line=5," in annotation
    assert "+y = y + 1" in runner.summary and "Verified on plain PyTorch" in runner.summary
    assert not list(tmp_path.rglob("expanded"))

    repaired = runner.head
    assert runner.workflow("push.yml") == {"repair": True}
    assert (runner.head, runner.artifacts, runner.commands) == (repaired, {}, [])
    assert runner.left == ["?? demo.egg-info/"]


def test_autofix_gets_the_safe_repair_alone_while_an_unsafe_one_remains(tmp_path):
    files = {"a.py": FAULTY, "b.py": NEEDS_UNSAFE, "pyproject.toml": settings("a.py", "b.py")}
    runner = Runner(tmp_path, files)
    faulty = runner.head

    assert runner.workflow("autofix.yml") == {"repair": False}
    assert runner.outputs["exit-code"] == "1"
    assert git(runner.remote, "diff", "--name-only", faulty, runner.head) == "a.py\n"
    assert runner.pushed("a.py") == REPAIRED
    assert [line.partition(",")[0] for line in runner.commands] == [
        "::error file=b.py",
        "::warning file=a.py",
    ]


@pytest.mark.slow
def test_a_fork_gets_a_patch_with_the_unsafe_repair_that_was_asked_for(tmp_path):
    runner = Runner(tmp_path, {"b.py": NEEDS_UNSAFE, "pyproject.toml": settings("b.py")})
    runner.fork, runner.inputs = True, {"unsafe-fixes": "true"}
    faulty = runner.head

    assert runner.workflow("push.yml") == {"repair": False}
    assert runner.outputs["exit-code"] == "0" and runner.head == faulty
    assert "gh run download 7 -R team/demo -n depinplace-patch" in runner.commands[-1]
    git(runner.clone, "apply", runner.artifacts["depinplace-patch"])
    assert "no_grad" in (runner.clone / "b.py").read_text()


def test_check_marks_the_line_and_writes_nothing(tmp_path):
    runner = Runner(tmp_path, {"a.py": FAULTY, "pyproject.toml": settings("a.py")})

    assert runner.workflow("check.yml") == {"check": False}
    assert (runner.outputs["exit-code"], runner.outputs["changed"]) == ("1", "false")
    assert runner.left == ["?? demo.egg-info/"]
    assert [line.partition(",end")[0] for line in runner.commands] == ["::error file=a.py,line=5"]
    [result] = json.loads(Path(runner.outputs["sarif"]).read_text())["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"]["region"]["startLine"] == 5


def test_the_checkout_loses_what_the_program_left_and_keeps_what_earlier_steps_did(tmp_path):
    litter = (
        'mkdir -p .cache/deep; touch .cache/deep/x .log; echo run >> notes.txt; rm .gone; echo "::error::"'
    )
    runner = Runner(tmp_path, {".gitignore": ".cache\n", "notes.txt": "one\n", ".gone": "", "run.sh": litter})

    runner.action("echo two >> notes.txt; touch earlier", mode="fix", args="--verbose -- sh run.sh")
    assert runner.left == [" M notes.txt", "?? earlier"]
    assert (runner.workspace / "notes.txt").read_text() == "one\ntwo\n"
    assert (runner.outputs["exit-code"], runner.outputs["changed"]) == ("2", "false")
    assert len(runner.commands) == 1 and "Could not check sh run.sh" in runner.commands[0]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"mode": "fix; touch expanded"}, "must be check or fix"),
        ({"unsafe_fixes": "$(touch expanded)"}, "must be true, false or empty"),
        ({"args": "'unclosed"}, "Cannot read the `args` input"),
        ({"args": "--nonsense"}, "status 2 and no report"),
        ({"args": '"$(touch expanded)" --format text'}, "No such file: $(touch expanded)"),
    ],
)
def test_bad_inputs_stay_text_and_are_named(tmp_path, inputs, message):
    runner = Runner(tmp_path, {"a.py": FAULTY})

    assert not runner.action(**inputs)
    assert (runner.outputs["exit-code"], runner.left) == ("2", [])
    assert message in runner.commands[-1] and message in runner.summary


def bare_python(folder, without):
    """An environment that shares the packages of this one, apart from some."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for entry in Path(find_spec("torch").origin).parents[1].iterdir():
        if not re.search(without, entry.name):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python", packages


def test_it_installs_itself_and_pushes_a_repair_though_another_target_is_broken(tmp_path, monkeypatch):
    python, packages = bare_python(tmp_path / "env", without="depinplace")
    if not all((packages / name).exists() for name in ("pip", "hatchling", "torch")):
        pytest.skip("building offline needs pip, hatchling and torch in this environment")
    monkeypatch.setitem(ENVIRONMENT, "PIP_NO_INDEX", "1")
    monkeypatch.setitem(ENVIRONMENT, "PIP_NO_BUILD_ISOLATION", "0")  # pip reads 0 as "no isolation"
    runner = Runner(tmp_path, {"a.py": FAULTY, "pyproject.toml": settings("missing.py", "a.py")})
    runner.inputs = {"python": str(python)}

    assert runner.workflow("push.yml") == {"repair": False, "push": True}
    assert (runner.outputs["exit-code"], runner.left) == ("2", [" M a.py", "?? demo.egg-info/"])
    assert runner.pushed("a.py") == REPAIRED
    assert (packages / "depinplace" / "cli.py").is_file() and (packages / "torch").is_symlink()


def test_it_never_installs_a_torch_of_its_own(tmp_path):
    python, _ = bare_python(tmp_path / "env", without=".")
    runner = Runner(tmp_path, {"a.py": FAULTY})

    assert not runner.action(python=python)
    assert "has no torch" in runner.commands[0] and runner.outputs["exit-code"] == "2"


def push_job(tmp_path, edit, meanwhile=lambda runner: None):
    """Hands the job that can write a patch of whatever the shell command `edit` does."""
    names = ["a.py", "n.ipynb", "README.md", ".github/tool.py", "a.py\nb.sh"]
    runner = Runner(tmp_path, {name: f"# {name}\n" for name in names})
    (runner.clone / "link.py").symlink_to("a.py")
    runner.commit({})
    subprocess.run(edit, shell=True, cwd=runner.clone, check=True)
    git(runner.clone, "add", "--all")
    (tmp_path / "depinplace.patch").write_text(git(runner.clone, "diff", "--cached", "--binary", "-C", "-C"))
    runner.log, runner.summary, runner.artifacts = "", "", {"depinplace-patch": tmp_path / "depinplace.patch"}
    event = runner.event()
    meanwhile(runner)
    before = git(runner.remote, "for-each-ref")
    passed = runner.job(load(EXAMPLES / "push.yml")["jobs"]["push"]["steps"], event)
    assert passed == (git(runner.remote, "for-each-ref") != before)
    return passed, runner.log


def test_the_push_job_takes_edits_of_python_files_and_notebooks(tmp_path):
    assert push_job(tmp_path, "echo x | tee -a a.py n.ipynb")[0]


@pytest.mark.parametrize(
    "edit",
    [
        "true",
        "echo x >> a.py; echo x >> README.md",
        "echo x >> .github/tool.py",
        "echo x >> a.py?b.sh",
        "echo x > new.py",
        "cp a.py copy.py",
        "mv a.py moved.py",
        "rm a.py",
        "chmod +x a.py",
        "ln -sf README.md a.py",
        "ln -sf README.md link.py",
    ],
)
def test_the_push_job_refuses_any_other_patch(tmp_path, edit):
    passed, log = push_job(tmp_path, edit)
    assert not passed and "Nothing was pushed" in log


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda runner: runner.commit({"later.py": ""}),
        lambda runner: git(runner.remote, "update-ref", f"refs/heads/{BRANCH}", f"{runner.head}~"),
        lambda runner: git(runner.remote, "branch", "--move", BRANCH, "renamed"),
    ],
    ids=["advanced", "rewound", "gone"],
)
def test_the_push_job_leaves_a_branch_that_has_moved(tmp_path, meanwhile):
    passed, log = push_job(tmp_path, "echo x >> a.py", meanwhile)
    assert not passed and "stale info" in log


@pytest.mark.parametrize("file", WORKFLOWS, ids=lambda file: file.name)
def test_a_job_either_runs_the_pull_request_or_can_write(file):
    workflow = load(file)
    assert workflow[True] == "pull_request"  # YAML reads the key `on` as true
    assert "secrets." not in file.read_text()
    for job in workflow["jobs"].values():
        used = {step["uses"].partition("@")[0]: step for step in job["steps"] if "uses" in step}
        if job.get("permissions", workflow["permissions"]) == {"contents": "read"}:
            assert used["actions/checkout"]["with"]["persist-credentials"] is False
        else:
            assert set(used) == {"actions/checkout", "actions/download-artifact"}
    for job in (*workflow["jobs"].values(), load(ROOT / "action.yml")["runs"]):
        assert not any("${{" in step.get("run", "") for step in job["steps"])


@pytest.mark.slow
def test_the_gitlab_job_fails_and_leaves_a_patch(tmp_path):
    runner = Runner(tmp_path, {"a.py": FAULTY, "pyproject.toml": settings("a.py")})
    job = load(EXAMPLES / "gitlab" / "job.yml")["depinplace"]

    done = subprocess.run(["bash", "-ec", "\n".join(job["script"])], cwd=runner.clone, env=ENVIRONMENT)
    assert done.returncode == 1
    git(runner.clone, "apply", *job["artifacts"]["paths"])
    assert (runner.clone / "a.py").read_text() == REPAIRED


def lint(tool, *words, cwd=ROOT):
    if not shutil.which(tool, path=ENVIRONMENT["PATH"]):
        pytest.skip(f"{tool} is not on PATH")
    done = subprocess.run([tool, *words], cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_actionlint_accepts_the_workflows_and_their_use_of_the_action(tmp_path):
    """It checks an action's metadata, inputs and outputs only where the action is local."""
    git(tmp_path, "init")
    shutil.copy(ROOT / "action.yml", tmp_path)
    (tmp_path / ".github" / "workflows").mkdir(parents=True)
    for file in WORKFLOWS:
        local = re.sub(r"OWNER/depinplace@\w+", "./", file.read_text())
        (tmp_path / ".github" / "workflows" / file.name).write_text(local)
    lint("actionlint", cwd=tmp_path)
    lint("actionlint", *WORKFLOWS)


def test_zizmor_finds_nothing():
    lint("zizmor", "--offline", "--strict-collection", "action.yml", *WORKFLOWS)
