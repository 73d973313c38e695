"""The tracer's shortcuts hide no fault, and `trace()` reports what it cannot bridge."""

import runpy

import pytest

import depinplace
from programs import FIXTURES

SHORTCUTS = FIXTURES / "shortcuts"


def guilty_lines(report):
    return [finding.write and finding.write.source for finding in report.findings]


def marked_lines(path):
    return [line for line in path.read_text().splitlines() if line.endswith("# guilty")]


@pytest.mark.parametrize(
    "name", ["batch_norm_input", "batch_norm_statistics", "cell_state", "cell_result", "optimizer_state"]
)
def test_a_write_beside_a_shortcut_is_found_in_one_run(name):
    path = SHORTCUTS / f"{name}.py"
    with depinplace.trace() as report:
        runpy.run_path(str(path))
    assert guilty_lines(report) == marked_lines(path)


def test_the_command_line_finds_a_write_inside_a_shortcut_in_a_further_run(project):
    path = SHORTCUTS / "accumulated_gradient.py"
    project.write("train.py", path.read_bytes())
    assert guilty_lines(project.check("train.py")) == marked_lines(path)


@pytest.mark.parametrize(
    ("path", "error", "kind"),
    [
        ("shortcuts/accumulated_gradient.py", "modified by an inplace", "overwritten-saved-tensor"),
        ("siblings/two_losses.py", "a second time", "backward-through-freed-graph"),
        ("siblings/two_splits.py", "is being modified inplace", "write-to-restricted-view"),
        ("siblings/expanded_parameter.py", "single memory location", "write-to-expanded-tensor"),
    ],
)
def test_what_needs_a_further_run_raises_under_trace_and_is_reported(path, error, kind):
    raised = ""
    try:  # inside `pytest.raises` the error would count as expected, and be no finding
        with depinplace.trace() as report:
            runpy.run_path(str(FIXTURES / path))
    except RuntimeError as caught:
        raised = str(caught)
    assert error in raised
    assert [finding.kind for finding in report.findings] == [kind]
