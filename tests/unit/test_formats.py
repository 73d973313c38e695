"""`--format github` and `--format sarif`, read back as their consumers read them. All SARIF is validated."""

import re
from dataclasses import replace
from urllib.parse import unquote

import jsonschema
import pytest

from consumers import applied, code_blocks, commands, prose, valid_sarif
from depinplace.findings import Alternative, Finding, Place, Repair, TargetResult, Verification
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


@pytest.fixture(autouse=True)
def in_a_subfolder(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path / "sub")


def with_edits(*edits, status="applied"):
    replacements = ()
    for path, before, after in edits:
        replacements += diffs.replacements(path, before, after, "utf-8")
    return replace(FINDING, repair=replace(REPAIR, status=status, replacements=replacements))


def results(report):
    return valid_sarif(sarif.render(report))["runs"][0]["results"]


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
    [run] = valid_sarif(sarif.render(EVERYTHING))["runs"]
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
        ("a\nb\nc\n", "a\nc\n"),
        ("a\r\nb\r\n", "a\r\nwith x:\r\n    b\r\n"),
        ("a\nb", "a\nwith x:\n    b"),
        ("a\nb\nc", "b\nc\na"),
    ],
)
def test_sarif_fixes_give_the_repaired_file(before, after):
    finding = with_edits(("a.py", before.encode(), after.encode()))
    [change] = results(Report((finding,)))[0]["fixes"][0]["artifactChanges"]
    assert len(change["replacements"]) == 1
    assert change["artifactLocation"]["uri"] == "sub/a.py"
    assert applied(before, change["replacements"]) == after


def test_a_fix_touches_no_line_but_its_own():
    """Otherwise a suggestion would undo one on the next line, and there could be none on a file's last line."""
    [result] = results(Report((with_edits(("a.py", b"a\nb\n", b"a\nB\n")),)))
    [replacement] = result["fixes"][0]["artifactChanges"][0]["replacements"]
    assert replacement["deletedRegion"] == {"startLine": 2, "startColumn": 1, "endLine": 2}


def test_the_schema_check_can_fail():
    log = sarif.render(Report((FINDING,)))
    for wrong in (log.replace('"startLine": 5', '"startLine": 0'), log.replace("layers.py", "my layers.py")):
        with pytest.raises(jsonschema.ValidationError):
            valid_sarif(wrong)


@pytest.mark.parametrize("status", ["needs-unsafe-fixes", "suggested", "unverified"])
def test_sarif_offers_no_fix_that_fix_would_not_apply(status):
    finding = with_edits(("a.py", b"a\n", b"b\n"), status=status)
    assert results(Report((finding,)))[0]["fixes"] == []


def test_a_repair_that_spans_files_is_not_offered():
    [result] = results(Report((with_edits(("a.py", b"a\n", b"A\n"), ("b.py", b"b\n", b"B\n")),)))
    assert result["fixes"] == []
    assert "`depinplace fix` writes all of it" in result["message"]["text"]


def test_a_fix_that_would_undo_another_is_not_offered():
    before = b"a\nb\nc\nd\n"
    around, inside, below = (
        with_edits(("a.py", before, after)) for after in (b"A\nb\nC\nd\n", b"a\nB\nc\nd\n", b"a\nb\nc\nD\n")
    )
    found = results(Report((around, inside, below, below)))
    assert [len(result["fixes"]) for result in found] == [0, 0, 1, 1]


def test_hosts_are_told_the_reader_the_argument_and_the_alternatives():
    other = Alternative("one-liner", "rebind y", False, "", "x is read again", SAVED, "the loss doubles")
    finding = replace(FINDING, repair=replace(REPAIR, holds="y is new"), reader=CELL, alternatives=(other,))
    [(_, _, annotation)] = commands(github.render(Report((finding,))))
    [result] = results(Report((finding,)))
    for message in (annotation, result["message"]["text"]):
        assert "Holds beyond this run: y is new." in message
        assert "--use one-liner --unsafe-fixes" in message and "the loss doubles" in message
    assert "is read at sub/n.ipynb:cell 3:2:1" in annotation
    assert result["relatedLocations"][2]["physicalLocation"]["region"]["startLine"] == 41


def test_a_suspect_is_marked_and_is_no_alert():
    report = Report(suspects=(SAVED,))
    [(level, properties, _)] = commands(github.render(report))
    assert (level, properties["file"], properties["line"]) == ("notice", "sub/layers.py", "4")
    [run] = valid_sarif(sarif.render(report))["runs"]
    [notification] = run["invocations"][0]["toolExecutionNotifications"]
    assert (run["results"], notification["level"]) == ([], "warning")


def test_a_cut_is_an_error_also_when_the_faults_before_it_were_repaired():
    target = TargetResult("train.py", "faulty", "The run was cut short before train.py:9.", stopped=True)
    report = Report((replace(FINDING, repair=REPAIR),), (target,))
    assert report.exit_code == 2
    assert "cut short" in commands(github.render(report))[0][2]
    assert prose(github.summary(report))[0] == "depinplace: repaired 1 line; could not check"
