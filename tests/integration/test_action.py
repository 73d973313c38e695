"""The real steps of action.yml and of the example workflows, against a local repository and a bare remote.

`Runner` plays GitHub: it evaluates expressions, runs each `run:` step in bash, and stands in for the
third-party actions.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "workflows"
WORKFLOWS = sorted(EXAMPLES.glob("*.yml"))
ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "GITHUB_"))},
    "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
}
BRANCH = "topic/$(touch${IFS}expanded);'\""
HOSTILE = "a,b %0A `touch expanded` $(touch expanded) [red] ##[error]é\n::error::x.py"

FAULTY = """\
import torch

x = torch.ones(3, requires_grad=True)
y = x.exp()
y += 1
y.sum().backward()
"""
REPAIRED = FAULTY.replace("y += 1", "y = y + 1")
NEEDS_UNSAFE = """\
import torch

w = torch.nn.Parameter(torch.ones(3))
w.mul_(0.5)
(w * w).sum().backward()
"""

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the steps need a POSIX bash")


def git(folder, *words):
    command = ["git", "-c", "user.name=Dev", "-c", "user.email=dev@example.com", *map(str, words)]
    return subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, check=True, capture_output=True
    ).stdout.decode()


def load(path):
    return yaml.safe_load(path.read_text())


def settings(*paths):
    return "".join(f"[[tool.depinplace.targets]]\npath = {json.dumps(path)}\n" for path in paths)


def evaluate(expression, context):
    def python(match):
        word = match[0]
        operators = {"&&": " and ", "||": " or ", "!": " not ", "cancelled()": "False"}
        return word if word[0] == "'" else operators.get(word) or repr(context.get(word, ""))

    return eval(re.sub(r"'[^']*'|cancelled\(\)|&&|\|\||!(?!=)|[a-z][\w.-]*", python, f"({expression})"))


def expand(value, context):
    return re.sub(r"\$\{\{(.*?)\}\}", lambda m: str(evaluate(m[1], context)), str(value), flags=re.S)


def is_due(item, context, all_passed):
    condition = item.get("if", "True")
    return (all_passed or "cancelled()" in condition) and expand(condition, context) == "True"


class Runner:
    def __init__(self, folder, files):
        self.folder, self.remote, self.clone = folder, folder / "remote.git", folder / "clone"
        self.fork, self.inputs, self.artifacts = False, {}, {}
        git(folder, "init", "--bare", self.remote)
        git(folder, "clone", self.remote, self.clone)
        self.commit(files)
        # Stands in for the project's own installation, which leaves files in the checkout.
        (folder / "bin").mkdir()
        (folder / "bin" / "pip").write_text(
            "#!/bin/sh\nmkdir demo.egg-info && touch demo.egg-info/PKG-INFO\n"
        )
        (folder / "bin" / "pip").chmod(0o755)

    def commit(self, files):
        for name, text in files.items():
            (self.clone / name).parent.mkdir(parents=True, exist_ok=True)
            (self.clone / name).write_text(text)
        git(self.clone, "add", "--all")
        git(self.clone, "commit", "-m", "Change the model")
        git(self.clone, "push", "origin", f"HEAD:refs/heads/{BRANCH}")

    @property
    def head(self):
        return git(self.remote, "rev-parse", BRANCH).strip()

    def pushed(self, name):
        return git(self.remote, "show", f"{self.head}:{name}")

    def event(self):
        return {
            "github.repository": "team/demo",
            "github.head_ref": BRANCH,
            "github.event.repository.default_branch": "main",
            "github.event.pull_request.head.sha": self.head,
            "github.event.pull_request.head.repo.full_name": "fork/demo" if self.fork else "team/demo",
        }

    def workflow(self, name):
        """Whether each job that ran has passed."""
        self.log, self.summary, self.artifacts = "", "", {}
        context, passed = self.event(), {}
        for title, job in load(EXAMPLES / name)["jobs"].items():
            if is_due(job, context, all(passed.values())):
                own = dict(context)
                passed[title] = self.job(job["steps"], own)
                context |= {
                    f"needs.{title}.outputs.{k}": expand(v, own) for k, v in job.get("outputs", {}).items()
                }
        return passed

    def action(self, before="true", **inputs):
        """A job of the Action alone, after the shell command `before`."""
        self.log, self.summary = "", ""
        self.inputs = {name.replace("_", "-"): str(value) for name, value in inputs.items()}
        checkout = {"uses": "actions/checkout", "with": {"ref": self.head}}
        return self.job([checkout, {"run": before}, {"uses": "OWNER/depinplace"}], {})

    def job(self, steps, context):
        self.workspace, self.temp = (Path(tempfile.mkdtemp(dir=self.folder)) for _ in range(2))
        context["runner.temp"] = str(self.temp)
        return self._steps(steps, context)

    def _steps(self, steps, context):
        all_passed = True
        for step in steps:
            if is_due(step, context, all_passed):
                passed, outputs = self._run(step, context) if "run" in step else self._use(step, context)
                context |= {f"steps.{step.get('id')}.outputs.{k}": value for k, value in outputs.items()}
                all_passed &= passed
        return all_passed

    def _run(self, step, context):
        output, summary = self.temp / "output", self.temp / "summary"
        for file in (output, summary):
            file.write_text("")
        environment = {
            **ENVIRONMENT,
            "PATH": f"{self.folder / 'bin'}:{ENVIRONMENT['PATH']}",
            "GITHUB_ACTIONS": "true",
            "GITHUB_ACTION_PATH": str(ROOT),
            "GITHUB_OUTPUT": str(output),
            "GITHUB_REPOSITORY": "team/demo",
            "GITHUB_RUN_ID": "7",
            "GITHUB_STEP_SUMMARY": str(summary),
            "GITHUB_WORKSPACE": str(self.workspace),
            "RUNNER_TEMP": str(self.temp),
            **{name: expand(value, context) for name, value in step.get("env", {}).items()},
        }
        done = subprocess.run(
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", expand(step["run"], context)],
            cwd=self.workspace / expand(step.get("working-directory", "."), context),
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(done.stdout)
        self.log += done.stdout
        self.summary += summary.read_text()
        return done.returncode == 0, dict(line.split("=", 1) for line in output.read_text().splitlines())

    def _use(self, step, context):
        given = {name: expand(value, context) for name, value in step.get("with", {}).items()}
        match step["uses"].partition("@")[0]:
            case "OWNER/depinplace":
                action = load(ROOT / "action.yml")
                defaults = {name: declared["default"] for name, declared in action["inputs"].items()}
                assert set(given | self.inputs) <= set(defaults)
                inner = {f"inputs.{name}": value for name, value in (defaults | given | self.inputs).items()}
                passed = self._steps(action["runs"]["steps"], inner)
                self.outputs = {name: expand(o["value"], inner) for name, o in action["outputs"].items()}
                self.left = git(self.workspace, "status", "--porcelain", "--ignored", "-z").split("\0")[:-1]
                return passed, self.outputs
            case "actions/checkout":
                git(self.workspace, "init")
                git(self.workspace, "remote", "add", "origin", self.remote.as_uri())
                git(self.workspace, "fetch", "--depth=1", "origin", given["ref"])
                git(self.workspace, "checkout", "--detach", "FETCH_HEAD")
            case "actions/upload-artifact":
                self.artifacts[given["name"]] = Path(given["path"])
            case "actions/download-artifact":
                os.makedirs(given["path"])
                shutil.copy(self.artifacts[given["name"]], given["path"])
            case "autofix-ci/action":  # it has all that `git add --all` finds committed
                git(self.workspace, "add", "--all")
                git(self.workspace, "commit", "-m", given["commit-message"])
                git(self.workspace, "push", "origin", f"HEAD:refs/heads/{BRANCH}")
            case other:
                assert other == "actions/setup-python"
        return True, {}

    @property
    def commands(self):
        """The lines of the log that GitHub would obey."""
        return [line for line in self.log.split("\n") if line.lstrip().startswith("::") or "##[" in line]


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
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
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
