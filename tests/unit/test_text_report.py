"""What a person reads of a finding, and what `--interactive` makes of their answers."""

import io
import json
from dataclasses import replace

import pytest

from depinplace.findings import Alternative, Finding, Place, Repair
from depinplace.report import interactive
from depinplace.report.public import Report

READER = Place("net.py", 20, 20, 16, 28, source="        deep = self.high(x)")
REPAIR = Repair("copy", "copy `x` first", True, "proposed", "-old\n+copied\n", holds="`x` is always a tensor")
ONE_LINER = Alternative(
    "rebind",
    "rebind `x`",
    False,
    "-old\n+rebound\n",
    "`x` is read again",
    READER,
    "the loss moves from 1 to 2",
)
FINDING = Finding(
    "overwritten-saved-tensor",
    "This write (div_) overwrites `x` (float32, 3), which pow saved for backward.",
    write=Place("net.py", 8, 8, 5, 11, source="    x /= n"),
    saved=Place("net.py", 7, 7, 9, 17, source="    n = x.pow(2)"),
    backward=None,
    repair=REPAIR,
    saved_by="pow",
    tensor="float32, 3",
    tensor_name="x",
    reader=READER,
    alternatives=(ONE_LINER,),
)


def test_a_finding_shows_its_lines_its_argument_and_its_alternatives():
    assert str(Report((FINDING,))).splitlines()[:10] == [
        "net.py:8:5  overwritten-saved-tensor",
        "    7 |  n = x.pow(2)",
        "      |      -------- pow saves `x` (float32, 3) for backward",
        "    8 |  x /= n",
        "      |  ^^^^^^ overwrites it",
        "   20 |  deep = self.high(x)",
        "      |         ------------ may read what the write wrote",
        "  Repair: copy `x` first.",
        "  Holds beyond this run: `x` is always a tensor.",
        "  Or, with --use rebind --unsafe-fixes: rebind `x`. In its way: `x` is read again (net.py:20). "
        "Measured: the loss moves from 1 to 2.",
    ]


def test_json_and_html_hold_the_same():
    report = Report((replace(FINDING, only_on_gpu=True),), suspects=(READER,))
    fields = json.loads(report.to_json())
    assert fields["findings"][0]["alternatives"][0]["place"]["line"] == fields["suspects"][0]["line"] == 20
    for said in ("on a GPU only", "may read what the write wrote", "--use rebind", "1 suspect"):
        assert said in report._repr_html_()


def test_a_message_that_says_more_than_the_labels_is_shown():
    finding = replace(FINDING, message=f"{FINDING.message} Slices share a version counter.")
    assert "Slices share a version counter." in str(Report((finding,)))


def test_an_unverified_repair_is_shown_with_its_diff_and_is_not_counted():
    finding = replace(FINDING, repair=replace(REPAIR, status="unverified"), rejected="two runs differ")
    report = Report((finding,))
    shown = "Unverified repair, which is never written: copy `x` first.\n"
    shown += "  It could not be verified: two runs differ.\n    -old\n    +copied\n"
    assert shown in str(report)
    assert "1 faulty line remains" in str(report) and "Holds" not in str(report)
    assert report.exit_code == 1


UNSAFE = replace(FINDING, repair=replace(REPAIR, rule="detach", safe=False, status="needs-unsafe-fixes"))
HOPELESS = replace(FINDING, repair=replace(REPAIR, status="unverified"), alternatives=())


@pytest.mark.parametrize(
    ("typed", "chosen"),
    [
        ("y\nY\ny\n", ["copy", None, "detach", "copy"]),
        ("2\nn\n1\n", ["rebind", None, None, "copy"]),
        ("a\n", ["copy", None, None, "copy"]),
        ("y\nq\ny\n", ["copy", None, None, None]),
        ("y\n", ["copy", None, None, None]),
        ("\n3\n0\n?\nn\nn\n2\n", [None, None, None, "rebind"]),
    ],
)
def test_answers(monkeypatch, typed, chosen):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    assert interactive.choose([FINDING, HOPELESS, UNSAFE, FINDING]) == chosen


def test_the_question_shows_each_diff_as_text_and_leaves_stdout_alone(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    interactive.choose([replace(FINDING, message="\x1b[2J")])
    printed = capsys.readouterr()
    assert printed.out == "" and "\x1b" not in printed.err
    for said in (
        "1. copy: copy `x` first.",
        "+copied",
        "2. rebind (unsafe): rebind `x`. In its way",
        "+rebound",
    ):
        assert said in printed.err
