"""The text of `--init` and `--input`."""

import runpy
import shlex

import pytest
import torch

from depinplace.runtime.inputs import Recipe, SpecError, build, make_inputs
from programs import FIXTURES

Head = runpy.run_path(str(FIXTURES / "guessing/forwards.py"))["Head"]


def test_inputs_are_shapes_expressions_names_and_splats():
    specs = ["2x3", "*[1, model.fc.in_features]", "mask=torch.ones(4).bool()", "y = 5x1", "**{'z': N == 2}"]
    args, kwargs = make_inputs(specs, {"N": 2}, Head().double())
    assert (args[0].shape, args[0].dtype, args[1:]) == ((2, 3), torch.float64, [1, 7])
    assert (kwargs["mask"].tolist(), kwargs["y"].shape, kwargs["z"]) == ([True] * 4, (5, 1), True)


def test_inputs_are_fresh_at_each_call():
    stored = torch.ones(2, requires_grad=True)
    first, second = (make_inputs(["2x3", "stored"], {"stored": stored}, Head())[0] for _ in range(2))
    first[1].zero_()
    assert not torch.equal(first[0], second[0])
    assert stored.tolist() == second[1].tolist() == [1, 1]


@pytest.mark.parametrize("specs", [["2x"], ["2x3x"], [""], ["nothing"], ["*3"], ["a=2x2", "a=3x3"]])
def test_malformed_input(specs):
    with pytest.raises(SpecError, match="--input"):
        make_inputs(specs, {}, Head())


@pytest.mark.parametrize("init", ["dim=", "dim=nothing", "1) + (2", "dim=1, dim=2"])
def test_malformed_init(init):
    with pytest.raises(SpecError, match="--init"):
        build(Head, {}, init)


def test_a_class_is_built_and_an_instance_is_kept():
    instance = Head()
    assert build(instance, {}, "") is instance
    assert build(Head, {"WIDE": 9}, "dim=WIDE + 1").fc.in_features == 10
    with pytest.raises(SpecError, match=r"not an nn\.Module"):
        build(lambda: 3, {}, "")


def test_flags_survive_a_shell():
    recipe = Recipe("mode='up', dim=8", ("2x8", "*get_inputs()"), "")
    assert shlex.split(recipe.flags) == ["--init", recipe.init, "--input", "2x8", "--input", "*get_inputs()"]
