"""Plays GitHub: evaluates expressions, runs each `run:` step in bash, and stands in for third-party actions."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from programs import ROOT

EXAMPLES = ROOT / "examples" / "workflows"
ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "GITHUB_"))},
    "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
}
BRANCH = "topic/$(touch${IFS}expanded);'\""  # a shell that expands it leaves a file behind

_EXPRESSION = re.compile(r"\$\{\{(.*?)\}\}", re.DOTALL)
_TOKEN = re.compile(r"'[^']*'|cancelled\(\)|&&|\|\||!(?!=)|[a-z][\w.-]*")
_OPERATORS = {"&&": " and ", "||": " or ", "!": " not ", "cancelled()": "False"}


def git(folder, *words):
    command = ["git", "-c", "user.name=Dev", "-c", "user.email=dev@example.com", *map(str, words)]
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, check=True, capture_output=True)
    return done.stdout.decode()


def load(path):
    return yaml.safe_load(path.read_text())


def evaluate(expression, context):
    """Translates the expression to Python, token by token."""

    def in_python(match):
        token = match[0]
        if token.startswith("'"):
            return token
        return _OPERATORS.get(token) or repr(context.get(token, ""))

    return eval(_TOKEN.sub(in_python, f"({expression})"))


def expand(value, context):
    return _EXPRESSION.sub(lambda match: str(evaluate(match[1], context)), str(value))


def expand_all(values, context):
    return {name: expand(value, context) for name, value in values.items()}


def prefixed(prefix, values):
    return {f"{prefix}.{name}": value for name, value in values.items()}


def is_due(item, context, all_passed):
    condition = item.get("if", "True")
    return (all_passed or "cancelled()" in condition) and expand(condition, context) == "True"


class Runner:
    """A repository with one branch. After a job, `log`, `summary`, `outputs` and `left` hold what it made."""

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
                context |= prefixed(f"needs.{title}.outputs", expand_all(job.get("outputs", {}), own))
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
                perform = self._run if "run" in step else self._use
                passed, outputs = perform(step, context)
                context |= prefixed(f"steps.{step.get('id')}.outputs", outputs)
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
            **expand_all(step.get("env", {}), context),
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
        given = expand_all(step.get("with", {}), context)
        match step["uses"].partition("@")[0]:
            case "OWNER/depinplace":
                return self._use_own_action(given | self.inputs)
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

    def _use_own_action(self, given):
        action = load(ROOT / "action.yml")
        defaults = {name: declared["default"] for name, declared in action["inputs"].items()}
        assert set(given) <= set(defaults)
        context = prefixed("inputs", defaults | given)
        passed = self._steps(action["runs"]["steps"], context)
        self.outputs = {name: expand(output["value"], context) for name, output in action["outputs"].items()}
        self.left = git(self.workspace, "status", "--porcelain", "--ignored", "-z").split("\0")[:-1]
        return passed, self.outputs

    @property
    def commands(self):
        """The lines of the log that GitHub would obey."""
        return [line for line in self.log.split("\n") if line.lstrip().startswith("::") or "##[" in line]
