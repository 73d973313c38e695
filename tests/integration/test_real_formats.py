"""The formats for code hosts, from real runs in a subfolder of a repository."""

import os
import sys

import pytest

from consumers import applied, commands, prose, valid_sarif
from depinplace.report import sarif
from programs import FIXTURES, ROOT

AWKWARD = (FIXTURES / "reports/awkward_text.py").read_bytes()


@pytest.fixture(autouse=True)
def in_a_repository(project):
    (project.root.parent / ".git").mkdir()


def results_of_fix(project, name):
    return valid_sarif(sarif.render(project.fix(name)))["runs"][0]["results"]


def test_the_fixes_give_the_file_that_was_written(project):
    project.write("my train.py", AWKWARD)
    marked, replacements = set(), []
    for result in results_of_fix(project, "my train.py"):
        region = result["locations"][0]["physicalLocation"]["region"]
        line = AWKWARD.decode().split("\n")[region["startLine"] - 1]
        marked.add(line[region["startColumn"] - 1 : region["endColumn"] - 1])
        [change] = result["fixes"][0]["artifactChanges"]
        assert change["artifactLocation"]["uri"] == "project/my%20train.py"
        replacements += change["replacements"]
    assert marked == {"é += 1", "z *= 2"}
    assert applied(AWKWARD.decode(), replacements) == project.read("my train.py") != AWKWARD.decode()


def test_the_first_replacement_is_all_of_a_repair_that_moves_lines(project):
    before = (ROOT / "examples/gan.py").read_text().replace("100_000", "3")
    project.write("gan.py", before.encode())
    [result] = results_of_fix(project, "gan.py")
    first = result["fixes"][0]["artifactChanges"][0]["replacements"][0]
    assert applied(before, [first]) == project.read("gan.py") != before


@pytest.mark.skipif(sys.platform == "win32", reason="the file name cannot exist there")
def test_annotations_and_the_summary(project, tmp_path):
    name = "a,b: %0A 100% `x` [red] é\n::error::.py"
    project.write(name, AWKWARD)
    summary = tmp_path / "summary.md"
    summary.write_text("Earlier.\n")
    on_github = os.environ | {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary)}

    done = project.cli("check", name, "--format=github", env=on_github)

    assert done.returncode == 1
    marked = sorted((level, at["file"], at["line"]) for level, at, _ in commands(done.stdout + done.stderr))
    assert marked == [("error", f"project/{name}", "4"), ("error", f"project/{name}", "6")]
    assert prose(summary.read_text(encoding="utf-8"))[:2] == ["Earlier.", "depinplace: 2 faulty lines left"]
