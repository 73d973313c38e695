"""Constructor arguments and inputs are found with no flags, and work when pasted back."""

import functools
import itertools
import os
import random
import runpy
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from depinplace.runtime.inputs import GuessError, Recipe, SpecError, build, guessing, make_inputs
from depinplace.runtime.inputs.guessing import guess
from programs import FIXTURES

MODELS = FIXTURES / "guessing"


def load(name):
    return SimpleNamespace(**runpy.run_path(str(MODELS / name)))


forwards, constructors = load("forwards.py"), load("constructors.py")
faulty, hopeless = load("faulty.py"), load("hopeless.py")
Head, Sized = forwards.Head, constructors.Sized


def guessed(entry, init=None, inputs=(), training=None, **namespace):
    return guess(entry, {"F": F, **namespace}, init, inputs, training=training)


def pasted(entry, **namespace):
    """Guesses, then runs from the text alone. Gives the model, its positional inputs and its output."""
    recipe = guessed(entry, **namespace)
    model = build(entry, namespace, recipe.init)
    args, kwargs = make_inputs(recipe.inputs, namespace, model)
    return model, args, model(*args, **kwargs)


def spy_on_forward(entry):
    """The search still reads the real source and signature, through `__wrapped__`."""
    calls = []
    original = entry.forward

    @functools.wraps(original)
    def forward(*args):
        calls.append(args)
        return original(*args)

    return type(entry.__name__, (entry,), {"forward": forward}), calls


@pytest.fixture
def short_search(monkeypatch):
    monkeypatch.setattr(guessing, "ATTEMPTS", 60)


# What the user gave, and what the code offers


@pytest.mark.parametrize(
    ("entry", "given", "said"),
    [
        (Head, {"init": "dim=nothing"}, "--init"),
        (Sized, {"inputs": ["2x3x"]}, "2x3x"),
        (lambda: 3, {}, r"not an nn\.Module"),
    ],
)
def test_a_mistake_of_the_user_is_not_searched_around(entry, given, said):
    with pytest.raises(SpecError, match=said):
        guessed(entry, **given)


def test_given_flags_are_kept():
    assert guessed(Sized, "dim=11").inputs == ("3x11",)
    assert guessed(Sized, inputs=["2x9"]).init == "dim=9"
    assert guessed(Sized, "5", ["2x9"]) == Recipe("5", ("2x9",), "given")


@pytest.mark.parametrize(
    ("arguments", "init"),
    [([9], "*get_init_inputs()"), ([[], {"dim": 9}], "*get_init_inputs()[0], **get_init_inputs()[1]")],
)
def test_get_inputs(arguments, init):
    recipe = guessed(Sized, get_init_inputs=lambda: arguments, get_inputs=lambda: [torch.rand(5, 9)])
    assert recipe == Recipe(init, ("*get_inputs()",), "get_inputs()")


@pytest.mark.parametrize(
    ("name", "value", "inputs"),
    [
        ("example_inputs", (torch.ones(5, 7),), ("*model.example_inputs",)),
        ("example_inputs", lambda self: torch.ones(5, 7), ("model.example_inputs()",)),
        ("example_input_array", torch.zeros(5, 7), ("5x7",)),
        ("dummy_inputs", {"x": torch.ones(5, 7)}, ("**model.dummy_inputs",)),
        ("pretrained_cfg", {"input_size": (3, 5, 7)}, ("2x3x5x7",)),
    ],
)
def test_offered_by_the_model(name, value, inputs):
    assert guessed(type("Offering", (Head,), {name: value})).inputs == inputs


@pytest.mark.parametrize("shape", [(5, 99), (10**6, 10**6, 7)])
def test_offer_that_does_not_fit_is_passed_over(shape):
    assert guessed(Head, get_inputs=lambda: [torch.rand(shape)]).inputs == ("3x7",)


# Inputs


def test_easy_case_takes_one_call():
    spied, calls = spy_on_forward(Head)
    assert guessed(spied) == Recipe("", ("3x7",), "worked out from the layers")
    assert len(calls) == 1


def test_no_two_axes_are_alike():
    _, (image,), _ = pasted(nn.Conv2d(3, 4, 3))
    assert image.shape[1] == 3
    assert len(set(image.shape)) == 4


@pytest.mark.parametrize("cells", [12 * 12, 19 * 43])
def test_flatten_fixes_the_image_size(cells):
    layers = nn.Conv2d(1, 2, 5), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2 * cells, 10)
    _, (image,), output = pasted(nn.Sequential(*layers))
    assert output.shape == (len(image), 10)


def test_view_fixes_the_image_size():
    assert guessed(forwards.LeNet).inputs == ("3x1x28x28",)


def test_index_that_is_in_range_only_by_luck():
    recipe, model = guessed(forwards.Margin), forwards.Margin()
    for _ in range(100):
        args, _ = make_inputs(recipe.inputs, {}, model)
        assert model(*args).shape[-1] == 2


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_script_module():
    model = torch.jit.script(nn.Sequential(nn.Conv1d(5, 2, 3), nn.Tanh()))
    assert guessed(model).inputs == ("3x5x20",)


def test_ids_lengths_and_state():
    assert guessed(forwards.Tagger).inputs == ("torch.randint(11, (3, 6))", "torch.full((3,), 6)", "2x3x5")


def test_loss_with_integer_targets():
    _, (scores, targets), loss = pasted(forwards.Focal)
    assert (targets.dtype, targets.shape, loss.shape) == (torch.int64, scores.shape[:1], ())


def test_list_of_feature_maps():
    _, (maps,), _ = pasted(forwards.TopDown)
    assert [(m.shape[1], m.shape[2]) for m in maps] == [(4, 16), (8, 8), (12, 4)]


def test_inputs_that_are_joined():
    assert guessed(forwards.Critic).inputs == ("3x17", "3x6")


def test_dict_input():
    _, (batch,), output = pasted(forwards.Keyed)
    assert (sorted(batch), output.shape[-1]) == (["left", "right"], 2)


def test_finite_output_is_preferred():
    assert guessed(forwards.Logged).inputs == ("torch.rand(3, 7)",)
    assert guessed(forwards.Logged().double()).inputs == ("torch.rand(3, 7, dtype=torch.float64)",)


def test_eval_mode():
    assert guessed(forwards.OnlyEval, training=False).inputs == ("3x7",)


def test_documented_shapes_are_tried():
    assert guessed(forwards.Mixer).inputs == ("3x5x7", "3x11x13x5")


def test_shape_that_the_error_spells_out():
    assert guessed(forwards.Posed).inputs == ("3x13x2x9",)


def test_sizes_behind_an_assert_without_a_message():
    _, (x, table), _ = pasted(forwards.Strict)
    assert table.shape == (len(x) + 20, 19, 2)


def test_one_value_for_each_channel():
    assert guessed(forwards.Shift).init == "mean=[0.5, 0.5, 0.5]"


def test_mask_means_a_sequence():
    assert guessed(forwards.Scorer).inputs[:2] == ("3x6x7", "torch.randint(2, (3, 6))")


def test_string_that_is_tested_for_a_prefix():
    assert guessed(forwards.Prefixed).init == "text='wide'"


def test_shape_that_the_file_uses_itself():
    namespace = runpy.run_path(str(MODELS / "with_demo.py"))
    assert guess(namespace["Net"], namespace, None, [], training=None).inputs == ("2x37x41",)


def test_labels_that_must_each_occur_twice():
    recipe = guessed(forwards.Pairs)
    for _ in range(50):
        (_, labels), _ = make_inputs(recipe.inputs, {}, forwards.Pairs())
        assert labels.unique(return_counts=True)[1].min() >= 2


def test_list_of_dicts():
    _, (_, targets), _ = pasted(forwards.Matcher)
    assert [sorted(target) for target in targets] == [["boxes", "shift"]] * 3


def test_input_packed_with_its_state():
    assert guessed(forwards.Agent).inputs == ("(torch.randn(3, 5), (torch.randn(3, 9), torch.randn(3, 9)))",)


def test_state_for_each_layer():
    _, (x, states), _ = pasted(forwards.Stacked)
    assert [state.shape for state in states[:2]] == [(len(x), 9)] * 2


def test_skip_connections_as_separate_arguments():
    _, (a, b, c), _ = pasted(forwards.Up)
    assert a.shape[-1] == 2 * b.shape[-1] == 4 * c.shape[-1]


def test_kernel_fixes_one_side_and_flatten_the_other():
    layers = nn.Conv2d(1, 2, (22, 1)), nn.MaxPool2d((1, 4)), nn.Flatten(), nn.Linear(2 * 101, 3)
    assert pasted(nn.Sequential(*layers))[2].shape[-1] == 3


# Constructor arguments


def test_tensor_argument_gets_the_rank_that_is_unpacked():
    assert guessed(constructors.Anchored).init == "reference=torch.rand(3, 32, 16, 16)"


def test_name_that_is_looked_up_in_torch():
    assert guessed(constructors.Named).init == "which='ReLU'"


def test_convolution_that_must_double_the_side():
    _, (x,), output = pasted(constructors.Doubling)
    assert output.shape[-1] == 2 * x.shape[-1]


def test_meaning_comes_from_use_not_from_the_name():
    model, _, outputs = pasted(constructors.Odd, nn=nn)
    assert (model.convs[0].kernel_size, model.finish[1].p, len(outputs)) == ((3, 3), 0.1, 2)


def test_width_divisible_by_heads():
    _, (x,), _ = pasted(constructors.Attention)
    assert (x.dim(), x.shape[-1] % 12) == (3, 0)


def test_config_read_by_attribute_and_by_key():
    expected = "opt=GuessedConfig(model=GuessedConfig(width=32), **{'n-out': 32}, dropout=0.1)"
    assert guessed(constructors.Configured).init == expected
    assert pasted(constructors.Configured)[2].shape == (3, 32)


def test_stand_in_submodule_is_no_alias_of_its_input():
    model, (x,), _ = pasted(constructors.Residual)
    assert model.inner(x).data_ptr() != x.data_ptr()


def test_pretrained_weights_are_never_asked_for():
    assert guessed(constructors.Pretrained).init == "pretrained=False"
    assert set(constructors.Pretrained.asked_for) == {False}


# Faulty models


@pytest.mark.parametrize(
    "entry", [faulty.WritesLeaf, faulty.WritesChunk, faulty.WritesExpanded, faulty.WritesSaved]
)
def test_in_place_error_says_nothing_against_the_shapes(entry):
    assert guessed(entry).inputs == ("3x7",)


def test_shape_error_behind_a_fault_is_still_found():
    assert guessed(faulty.Product).inputs == ("3x6x7",)


def test_forward_that_differentiates_its_input():
    assert guessed(forwards.Slope).inputs == ("3x7",)


# Failure and bounds


def test_a_configuration_that_holds_itself_is_not_nested_without_end(short_search):
    with pytest.raises(GuessError) as caught:
        guessed(hopeless.Bottomless)
    assert 1 < caught.value.best.init.count("GuessedConfig(") <= 5


def test_a_slow_machine_gets_the_same_answer(monkeypatch):
    expected = guessed(forwards.Up)
    hours = itertools.count(step=3600)
    for clock in ("time", "monotonic", "perf_counter", "process_time"):
        monkeypatch.setattr(time, clock, lambda: next(hours))
    assert guessed(forwards.Up) == expected


def test_failure_shows_the_best_attempt_and_the_flag(short_search):
    with pytest.raises(GuessError, match=r"(?s)--input 3x7.*no calibration table.*Correct --input") as caught:
        guessed(hopeless.Broken)
    assert caught.value.best.inputs == ("3x7",)
    assert isinstance(caught.value.cause, LookupError)


@pytest.mark.parametrize("entry", [hopeless.Unfinished, hopeless.Outdated, hopeless.Mistaken])
def test_error_that_no_guess_changes_ends_the_search_early(entry):
    spied, calls = spy_on_forward(entry)
    with pytest.raises(GuessError, match=r"not calibrated|no_such"):
        guessed(spied)
    assert 0 < len(calls) < guessing.ATTEMPTS / 4


def test_endless_forward_is_stopped(short_search):
    with pytest.raises(GuessError, match="too long"):
        guessed(hopeless.Endless)


def test_huge_allocation_is_refused(short_search):
    with pytest.raises(GuessError, match=r"(?s)too much memory.*Correct --init"):
        guessed(hopeless.Huge)


def test_huge_default_is_shrunk():
    assert guessed(lambda width=20_000: nn.Linear(width, width)).init == "width=1250"


def test_search_leaves_no_mark(short_search, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    before = random.getstate(), torch.get_rng_state().tolist(), sys.gettrace(), open
    with pytest.raises(GuessError):
        guessed(hopeless.Noisy)
    assert (random.getstate(), torch.get_rng_state().tolist(), sys.gettrace(), open) == before
    assert (os.listdir(), capfd.readouterr().out) == ([], "")


def test_same_in_another_process_and_without_dynamo():
    command = [sys.executable, MODELS / "print_guess.py"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "7"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.stdout == f"{guessed(nn.Bilinear).flags} False\n"
