"""Each rule alone, on stated facts: what it writes, and what it refuses."""

import pytest

import edit_cases
from depinplace_codemods import rules

CASES = edit_cases.all_cases()
REFUSED = [name for name, case in CASES.items() if "refused" in case.facts]
NOT_OFFERED = [name for name, case in CASES.items() if case.facts.get("offered") is False]
PROVED = [name for name in CASES if name not in REFUSED + NOT_OFFERED]


@pytest.mark.parametrize("name", PROVED)
def test_the_first_proved_edit(name):
    case = CASES[name]
    edits = case.edits()
    proved = [edit for edit in edits if edit.obstacle is None]
    assert proved, [edit.obstacle.reason for edit in edits]
    assert case.edited(proved[0]) == case.after != case.before
    assert proved[0].holds if proved[0].safe else proved[0].note


@pytest.mark.parametrize("name", REFUSED)
def test_every_edit_has_an_obstacle(name):
    case = CASES[name]
    edits = case.edits()
    assert [case.edited(edit) for edit in edits if edit.obstacle is None] == []
    assert case.facts["refused"] in "; ".join(edit.obstacle.reason for edit in edits)


@pytest.mark.parametrize("name", NOT_OFFERED)
def test_no_edit_is_offered(name):
    case = CASES[name]
    assert [case.edited(edit) for edit in case.edits()] == []


@pytest.mark.parametrize("rule", [rules.name_of(rule) for rule, _ in rules.RULES])
def test_each_rule_has_cases_of_both_sorts(rule):
    assert any(CASES[name].rule == rule for name in PROVED)
    assert any(CASES[name].rule == rule for name in REFUSED + NOT_OFFERED)
