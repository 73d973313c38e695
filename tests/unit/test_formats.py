"""`--format github` and `--format sarif`, read back as their consumers read them.

Set SARIF_SCHEMA to a copy of sarif-schema-2.1.0.json to validate against it too.
"""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt

from depinplace.findings import Finding, Place, Repair, TargetResult, Verification
from depinplace.report import github, kinds, sarif, text
from depinplace.report.public import Report
from depinplace.sources import diffs

NAME = "a,b: %0A 100% `x` [red] é\n::error::.py"
HOSTILE = "%25 ::set-output:: ##[error] ``` [red](1) {0} <b>\\\n::warning::x\n```\n# title"
WRITE = Place(NAME, 5, 5, 3, 9, source=f"  y += 1  # {HOSTILE}")
SAVED = Place("layers.py", 4, 4, 5, 12, source="y = x.exp()")
FINDING = Finding("overwritten-saved-tensor", HOSTILE, WRITE, SAVED, Place("train.py", 6, 7, 1, 2))
REPAIR = Repair("out-of-place", "write y = y + 1", True, "applied", "")
CELL = Place("n.ipynb", 2, 2, 1, 7, cell=3, file_line=41)
EVERYTHING = Report(
    findings=(
        replace(FINDING, repair=REPAIR),
        replace(FINDING, write=CELL),
        replace(FINDING, write=replace(WRITE, path="../../outside.py")),
        *(Finding(kind, "Somewhere.", None, None, None) for kind in kinds.KINDS),
    ),
    targets=(TargetResult(NAME, "unchecked", HOSTILE, output=HOSTILE),),
    error=HOSTILE,
)
FAULTY = """\
import torch

x = torch.ones(3, requires_grad=True)
é = x.exp(); é += 1  # 100% [red] ``` ::error::
z = é.tanh()
z *= 2
z.sum().backward()
"""


@pytest.fixture(autouse=True)
def in_a_subfolder(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path / "sub")


def commands(log):
    """Level, properties and message of what GitHub's runner takes for a command."""

    def unescaped(value, *codes):
        for code in ("%0D", "%0A", *codes, "%25"):
            value = value.replace(code, unquote(code))
        return value

    found = []
    for line in re.split("[\r\n]", log):
        if match := re.fullmatch(r"\s*::(\S*?)(?: (.*?))?::(.*)", line):
            pairs = (pair.split("=", 1) for pair in (match[2] or "").split(",") if pair)
            found.append((match[1], {k: unescaped(v, "%3A", "%2C") for k, v in pairs}, unescaped(match[3])))
        else:
            assert "##[" not in line
    return found


def code_blocks(markdown):
    return [token.content for token in MarkdownIt().parse(markdown) if token.type == "fence"]


def prose(markdown):
    return [
        token.content for token in MarkdownIt().parse(markdown) if token.content and token.type != "fence"
    ]


def results(report):
    return json.loads(sarif.render(report))["runs"][0]["results"]


def applied(source, replacements):
    """SARIF gives every region in the file as it was. Without `endColumn`, one ends with its line's text."""
    lines = source.split("\n")

    def offset(line, column):
        return (
            sum(len(earlier) + 1 for earlier in lines[: line - 1]) + (column or len(lines[line - 1]) + 1) - 1
        )

    for replacement in sorted(replacements, key=lambda r: -r["deletedRegion"]["startLine"]):
        region = replacement["deletedRegion"]
        assert region["endLine"] <= len(lines)
        start = offset(region["startLine"], region["startColumn"])
        end = offset(region["endLine"], region.get("endColumn"))
        source = source[:start] + replacement["insertedContent"]["text"] + source[end:]
    return source


def depinplace(*words, **environment):
    command = [sys.executable, "-m", "depinplace", *words]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, encoding="utf-8")


def test_an_annotation_keeps_the_path_from_the_root_and_the_message():
    [(level, properties, message)] = commands(github.render(Report((FINDING,))))
    assert level == "error"
    assert properties == {
        "file": f"sub/{NAME}",
        "line": "5",
        "endLine": "5",
        "col": "3",
        "endColumn": "8",
        "title": "depinplace overwritten-saved-tensor",
    }
    assert message == f"{HOSTILE}\nSaved at sub/layers.py:4:5."


def test_annotations_have_columns_only_within_one_line_of_a_python_file():
    findings = replace(FINDING, write=replace(WRITE, end_line=6)), replace(FINDING, write=CELL)
    (_, several, _), (_, notebook, message) = commands(github.render(Report(findings)))
    assert (several["endLine"], notebook["line"]) == ("6", "41")
    assert not {"col", "endColumn"} & {*several, *notebook}
    assert message.startswith("Cell 3, line 2.")


def test_what_could_not_be_checked_comes_first_and_what_was_repaired_last():
    found = commands(github.render(EVERYTHING))
    assert [level for level, _, _ in found] == ["error"] * (len(EVERYTHING.findings) + 1) + ["warning"]
    assert found[0][2] == f"Could not check {NAME}. {HOSTILE}"


def test_the_workspace_is_the_root_of_a_checkout_without_git(tmp_path, monkeypatch):
    (tmp_path / ".git").rmdir()
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    assert commands(github.render(Report((FINDING,))))[0][1]["file"] == f"sub/{NAME}"


def test_the_explanation_holds_no_command_once_defused():
    log = text.render(EVERYTHING) + " \t::error::x\r::error::y\n"
    assert commands(github.defused(log)) == []
    assert github.defused("x[::2] += 1\n") == "x[::2] += 1\n"


def test_the_summary_has_every_finding_and_the_whole_diff_as_text():
    diff = diffs.unified("a.py", b"y += 1  # ````\n\n\n", b"y = y + 1  # ````\n\n\n")
    report = Report((FINDING,) * 12, diff=diff, verifications=(Verification("plain", "cpu", 1, 9),))
    summary = github.summary(report)
    headings = [f"{number}. overwritten-saved-tensor" for number in range(1, 13)]
    assert prose(summary) == ["depinplace: 12 faulty lines left", *headings, "Diff"]
    closing, first, *_, last = code_blocks(summary)
    assert "9 gradients" in closing and "Paths count from sub/." in closing
    assert HOSTILE in first and last == diff


def test_a_summary_stays_within_githubs_limit():
    summary = github.summary(Report((replace(FINDING, message="é" * 200_000),) * 3))
    assert len(summary.encode()) < 2**20 and "does not fit" in prose(summary)[-1]


def test_sarif_has_what_code_scanning_requires():
    [run] = json.loads(sarif.render(EVERYTHING))["runs"]
    rules = run["tool"]["driver"]["rules"]
    assert all(rule[key]["text"] for rule in rules for key in ("shortDescription", "fullDescription", "help"))
    for result in run["results"]:
        assert rules[result["ruleIndex"]]["id"] == result["ruleId"]
        assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]
    [invocation] = run["invocations"]
    assert not invocation["executionSuccessful"] and len(invocation["toolExecutionNotifications"]) == 2


def test_sarif_places(tmp_path):
    plain, notebook, outside, nowhere = (
        r["locations"][0]["physicalLocation"] for r in results(EVERYTHING)[:4]
    )
    uri = plain["artifactLocation"]["uri"]
    assert re.fullmatch(r"[\w./%-]+", uri, re.ASCII) and unquote(uri) == f"sub/{NAME}"
    assert plain["region"] == {"startLine": 5, "endLine": 5, "startColumn": 3, "endColumn": 9}
    assert notebook["region"] == {"startLine": 41, "endLine": 41}
    assert outside["artifactLocation"] == {"uri": (tmp_path.resolve().parent / "outside.py").as_uri()}
    assert nowhere["artifactLocation"]["uri"] == "sub"


def test_a_sarif_message_links_to_the_saving_line_and_to_nothing_of_the_users():
    [result] = results(Report((FINDING,)))
    own, links = result["message"]["text"].split(" [Saved here]")
    assert links == "(1). [Backward runs here](2)."
    assert r"\[red\](1) {{0}}" in own and re.sub(r"\\(.)|([{}])\2", r"\1\2", own) == HOSTILE
    saved = result["relatedLocations"][0]
    assert (saved["id"], saved["physicalLocation"]["artifactLocation"]["uri"]) == (1, "sub/layers.py")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a\nb\nc\n", "a\nB\nc\n"),
        ("a\nb\nc\n", "b\nc\na\n"),
        ("a\nb\n", "new\na\nb\n"),
        ("a\r\nb\r\n", "a\r\nwith x:\r\n    b\r\n"),
        ("a\nb", "a\nwith x:\n    b"),
        ("a\nb\nc", "b\nc\na"),
    ],
)
def test_sarif_fixes_give_the_repaired_file(before, after):
    repair = replace(
        REPAIR, replacements=diffs.replacements("a.py", before.encode(), after.encode(), "utf-8")
    )
    [change] = results(Report((replace(FINDING, repair=repair),)))[0]["fixes"][0]["artifactChanges"]
    assert change["artifactLocation"]["uri"] == "sub/a.py"
    assert applied(before, change["replacements"]) == after


@pytest.mark.parametrize("status", ["needs-unsafe-fixes", "suggested"])
def test_sarif_offers_no_fix_that_fix_would_not_apply(status):
    assert results(Report((replace(FINDING, repair=replace(REPAIR, status=status)),)))[0]["fixes"] == []


@pytest.fixture(scope="module")
def real_sarif(tmp_path_factory):
    """The log of a real `fix`, and the file after it."""
    root = tmp_path_factory.mktemp("repository")
    for name in (".git", "sub"):
        (root / name).mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root / "sub")
        Path("my train.py").write_text(FAULTY, encoding="utf-8")
        done = depinplace("fix", "my train.py", "--format", "sarif")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), (root / "sub" / "my train.py").read_text(encoding="utf-8")


def test_the_fixes_of_a_real_run_give_the_file_that_it_wrote(real_sarif):
    log, repaired = real_sarif
    found = log["runs"][0]["results"]
    regions = [result["locations"][0]["physicalLocation"]["region"] for result in found]
    lines = FAULTY.split("\n")
    marked = {lines[r["startLine"] - 1][r["startColumn"] - 1 : r["endColumn"] - 1] for r in regions}
    assert marked == {"é += 1", "z *= 2"}
    changes = [change for result in found for change in result["fixes"][0]["artifactChanges"]]
    assert {change["artifactLocation"]["uri"] for change in changes} == {"sub/my%20train.py"}
    assert applied(FAULTY, [r for change in changes for r in change["replacements"]]) == repaired != FAULTY


@pytest.mark.skipif(not os.environ.get("SARIF_SCHEMA"), reason="SARIF_SCHEMA names no schema")
def test_sarif_is_valid_against_the_schema(real_sarif, request):
    import jsonschema

    schema = json.loads((request.config.invocation_params.dir / os.environ["SARIF_SCHEMA"]).read_bytes())
    validator = jsonschema.validators.validator_for(schema)(schema, format_checker=jsonschema.FormatChecker())
    repaired = replace(REPAIR, replacements=diffs.replacements(NAME, b"a\nb", b"a\nc", "utf-8"))
    findings = replace(FINDING, repair=repaired), *EVERYTHING.findings[1:]
    for report in (Report(), replace(EVERYTHING, findings=findings)):
        validator.validate(json.loads(sarif.render(report)))
    validator.validate(real_sarif[0])


@pytest.mark.skipif(sys.platform == "win32", reason="the file name cannot exist there")
def test_a_real_run_annotates_and_appends_to_the_summary(tmp_path):
    Path(NAME).write_text(FAULTY, encoding="utf-8")
    summary = tmp_path / "summary.md"
    summary.write_text("Earlier.\n")

    done = depinplace(
        "check", NAME, "--format=github", GITHUB_ACTIONS="true", GITHUB_STEP_SUMMARY=str(summary)
    )
    assert done.returncode == 1
    marked = sorted((level, p["file"], p["line"]) for level, p, _ in commands(done.stdout + done.stderr))
    assert marked == [("error", f"sub/{NAME}", "4"), ("error", f"sub/{NAME}", "6")]
    assert prose(summary.read_text(encoding="utf-8"))[:2] == ["Earlier.", "depinplace: 2 faulty lines left"]
