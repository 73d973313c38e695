"""The errors that autograd raises beside the in-place error: each is found, placed and bridged."""

import runpy

import pytest
import torch

from programs import FIXTURES

SIBLINGS = FIXTURES / "siblings"
FREED = "backward-through-freed-graph"

# For each finding: its kind, and the lines of the write, of the save and of the backward pass.
EXPECTED = {
    "carried_state": [("stale-graph", 14, 11, 13)],
    "computed_once": [(FREED, 12, 9, 12)],
    "two_losses": [(FREED, 12, 11, 14)],
    "freed_buffer": [(FREED, None, None, 11)],
    "inference_saved": [
        ("inference-tensor-saved", None, 25, None),
        ("inference-tensor-saved", None, 26, None),
    ],
    "inference_write": [
        ("write-to-inference-tensor", 11, 9, None),
        ("write-to-inference-tensor", 12, 10, None),
    ],
    "expanded_parameter": [("write-to-expanded-tensor", 12, 7, None)],
    "masked_expanded": [("write-to-expanded-tensor", 9, 8, None)],
    "row_of_expanded": [("write-to-expanded-tensor", 9, 8, None)],
    "leaf_accumulator": [("write-to-leaf", 11, None, None)],
    "in_transforms": [("overwritten-saved-tensor", 12, 11, 16)],
    "after_vjp": [("overwritten-saved-tensor", 6, 5, 7)],
    "two_splits": [("write-to-restricted-view", 10, 8, None)],
    "views_of_pieces": [("write-to-restricted-view", 10, 9, None)],
}


def summary(finding):
    places = finding.write, finding.saved, finding.backward
    return finding.kind, *(place and place.line for place in places)


@pytest.mark.parametrize("name", EXPECTED)
def test_found_at_its_lines_with_a_reference(project, name):
    project.write("train.py", (SIBLINGS / f"{name}.py").read_bytes())
    report = project.check("train.py")
    assert [summary(finding) for finding in report.findings] == EXPECTED[name]
    assert report.exit_code == 1
    assert "no reference" not in str(report)


@pytest.mark.parametrize(
    "derivative",
    [
        "torch.autograd.grad(energy(points.requires_grad_()), points)[0]",
        "torch.autograd.functional.jacobian(energy, points, vectorize=True)",
        "torch.func.vmap(torch.func.grad(energy))(points)",
    ],
)
def test_a_repair_is_verified_on_the_gradients_that_a_pass_returns(project, derivative):
    source = (SIBLINGS / "returned_gradients.py").read_bytes()
    project.write("train.py", source + f"slope = {derivative}\n".encode())
    report = project.fix("train.py")
    assert (report.exit_code, report.verifications[0].gradients) == (0, 1), str(report)
    repaired = runpy.run_path("train.py")
    x = repaired["points"]
    torch.testing.assert_close(repaired["slope"], 2 * (x.tanh() + x) * (2 - x.tanh() ** 2))


def check_call_of(project, function):
    project.write("train.py", (SIBLINGS / "other_errors.py").read_bytes() + f"{function}()\n".encode())
    return project.check("train.py")


@pytest.mark.parametrize(
    ("choice", "line", "cause"),
    [
        ("vector", 19, "reduce it with"),
        ("numpy", 23, "plotted or logged"),
        ("custom", 27, "a custom backward"),
        ("no_leaf", 33, "so it is no leaf"),
        ("argument_of_transform", 37, "writes to its argument"),
        ("item_in_vmap", 41, "a torch.func transform cannot follow"),
        ("not_in_the_table", 45, "requires grad"),
        ("assigned_parameter", 58, "updated by assignment"),
    ],
)
def test_another_error_of_autograd_gets_its_line_and_its_usual_cause(project, choice, line, cause):
    report = check_call_of(project, choice)
    assert report.exit_code == 2
    assert f"at train.py:{line}." in report.targets[0].error
    assert cause in report.targets[0].error


@pytest.mark.parametrize("choice", ["shape", "own"])
def test_an_error_from_elsewhere_is_not_laid_at_autograd(project, choice):
    report = check_call_of(project, choice)
    assert "failed by itself" in report.targets[0].error


def test_an_inference_tensor_is_followed_to_where_it_was_made(project):
    project.write("train.py", (SIBLINGS / "inference_saved.py").read_bytes())
    assert "comes from train.py:" in project.check("train.py").findings[0].message


def test_a_write_to_what_no_backward_pass_used_is_a_suspect(project):
    source = project.write("train.py", (FIXTURES / "suspects" / "waiting.py").read_bytes()).read_text()
    marked = [line for line in source.splitlines() if line.endswith("# suspect")]
    report = project.check("train.py")
    assert [place.source for place in report.suspects] == marked
    assert [finding.write.source for finding in report.findings] == ["faulty += 5"]
