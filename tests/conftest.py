"""Small temporary projects, run through the real tool. They share one import of torch."""

import os
import subprocess
import sys
import textwrap
from contextlib import closing
from pathlib import Path

import pytest

from depinplace import pipeline
from depinplace.protocol.control import Budget
from depinplace.targets.servers import Servers
from depinplace.targets.target import Request
from programs import FIXTURES, HEADER

# Programs may call `python`, `pytest` and `torchrun` by name.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption(
        "--update-diffs", action="store_true", help="rewrite the diffs under tests/fixtures/rules"
    )


class Project:
    def __init__(self, root, servers):
        self.root, self._servers = root, servers

    def write(self, name, text, header=HEADER):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else (header + textwrap.dedent(text)).encode())
        return path

    def read(self, name):
        return (self.root / name).read_bytes().decode()

    def tree(self):
        paths = (path for path in self.root.rglob("*") if "__pycache__" not in path.parts)
        return {str(path.relative_to(self.root)): path.is_file() and path.read_bytes() for path in paths}

    def check(self, path=None, **options):
        return pipeline.perform(
            pipeline.Job(Request(path=path, **options), repair=False), shared=self._servers
        )

    def fix(self, path=None, dry_run=False, unsafe_fixes=None, use=(), **options):
        job = pipeline.Job(Request(path=path, **options), True, dry_run, unsafe_fixes, use=use)
        return pipeline.perform(job, shared=self._servers)

    def cli(self, *args, **options):
        command = [sys.executable, "-m", "depinplace", *args]
        return subprocess.run(command, cwd=self.root, capture_output=True, text=True, **options)


@pytest.fixture(scope="session")
def servers():
    with closing(Servers(always=["import torch._dynamo"])) as shared:
        yield shared


@pytest.fixture
def project(tmp_path, monkeypatch, servers):
    root = tmp_path / "project"
    root.mkdir()
    monkeypatch.chdir(root)
    # A run's length is counted in passes, so that a busy machine gives the same answer.
    monkeypatch.setattr("depinplace.targets.target.BUDGET", Budget(seconds=10**6, passes=400))
    return Project(root, servers)


@pytest.fixture
def block(project):
    """A project whose model.py has one fault, on line 13."""
    project.write("model.py", (FIXTURES / "block.py").read_bytes())
    return project


@pytest.fixture
def repair(project, request, monkeypatch):
    """Repairs a case, runs the result against the oracle, and compares the diff with the expected one."""
    monkeypatch.setattr("depinplace.repair.alternatives.MOST_RUNS", 0)  # each would cost a further run

    def repair_case(case, **options):
        case.copy_to(project)
        report = project.fix("train.py", **options)
        assert report.exit_code == 0 and report.findings, str(report)
        case.assert_same_numbers(project)
        case.assert_expected_diff(report, update=request.config.getoption("--update-diffs"))
        return report

    return repair_case
