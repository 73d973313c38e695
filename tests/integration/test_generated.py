"""Generated programs, held against plain PyTorch and against cloning on pack.

The long run is `python tests/support/promise.py 0 10000`.
"""

import dataclasses
import functools
import re

import pytest

import depinplace
import oracle
import promise
from generator import generate

cached = functools.cache(generate)


def test_a_fault_is_traced_exactly_when_pytorch_has_one_and_the_reference_is_right():
    faulty = 0
    for seed in range(150):
        program = cached(seed)
        with depinplace.trace() as report:
            reference = oracle.observe(program.files)
        assert bool(report.findings) == promise.is_faulty(program), program
        assert not oracle.difference(reference, oracle.observe(program.files, as_written=True)), program
        faulty += bool(report.findings)
    assert 75 < faulty < 140


@pytest.mark.parametrize("seed", range(60))
def test_what_is_written_is_the_same_program_on_every_path(seed, tmp_path, servers):
    program = cached(seed)
    report, verdict = promise.fix(program, tmp_path, servers)
    assert verdict.word in promise.GOOD, f"{verdict}\n{program}\n{report}\n{report.diff}"


OUT_OF_PLACE = (r"(?m)^( +)(\w+) ([-+*/])= (.*)", r"\1\2 = \2 \3 (\4)")
FLAG_OFF = (r"(inplace=|ReLU\()True", r"\1False")
CLONED_OPERAND = (r"self\.(weight|scale)(\)?)\n( +)(if|self\.scale)", r"self.\1.clone()\2\n\3\4")
LIMITED = (r"g_loss\.backward\(\)", "g_loss.backward(inputs=list(G.parameters()))")
STEP_MOVED_DOWN = (r"(?s)( +\S*opt_d\.step\(\)\n)(.*g_loss\.backward\(\)\n)", r"\2\1")
STEP_MOVED_AND_LIMITED = (STEP_MOVED_DOWN, LIMITED)


def rewritten(files, substitutions):
    for pattern, replacement in substitutions:
        files = {name: re.sub(pattern, replacement, text) for name, text in files.items()}
    return files


@pytest.mark.parametrize(
    ("substitutions", "path"),
    [
        ([OUT_OF_PLACE], "bfloat16"),
        ([OUT_OF_PLACE], "evaluate"),
        ([OUT_OF_PLACE], "flagged"),
        ([OUT_OF_PLACE], "hooked"),
        ([OUT_OF_PLACE], "relies_on_helper"),
        ([OUT_OF_PLACE], "overrides_method"),
        ([OUT_OF_PLACE], "streaming"),
        ([FLAG_OFF], "calls_as_statement"),
        ([CLONED_OPERAND], "plain_model"),
        (STEP_MOVED_AND_LIMITED, "--joint"),
        (STEP_MOVED_AND_LIMITED, "--finetune"),
        (STEP_MOVED_AND_LIMITED, "--prune"),
        (STEP_MOVED_AND_LIMITED, "more steps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "edit",
)
def test_the_oracle_catches_a_careless_edit_that_passes_on_the_path_that_ran(substitutions, path):
    for seed in range(1000):
        program = cached(seed)
        only_this = [other for other in program.other_paths if other.name == path]
        edited = rewritten(program.files, substitutions)
        if only_this and edited != program.files:
            program = dataclasses.replace(program, other_paths=only_this)
            if f"on the path '{path}'" in promise.change_of_meaning(program, edited, is_complete=False):
                return
    pytest.fail(f"No program goes wrong on the path {path!r}.")


def test_the_oracle_accepts_an_edit_that_changes_nothing_and_rejects_a_fault_that_stays():
    for seed in range(20):
        program = cached(seed)
        edited = rewritten(program.files, [(r"\.tanh\(\)", ".tanh().clone()")])
        assert not promise.change_of_meaning(program, edited, is_complete=False)
        assert bool(promise.change_of_meaning(program, program.files)) == promise.is_faulty(program)
