"""Generated programs, held against plain PyTorch and against cloning on pack."""

import os

import pytest
import torch

import depinplace
from depinplace.runtime.programs import live
from generator import generate
from oracle import assert_same_program, observe


def raises_on_plain_pytorch(source):
    try:
        observe(source)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return True
    return False


def test_a_fault_is_traced_exactly_when_pytorch_raises_and_the_reference_is_right():
    faulty = 0
    with live.kept_ready():
        for seed in range(300):
            source = generate(seed)
            with depinplace.trace() as report:
                reference = observe(source)
            assert bool(report.findings) == raises_on_plain_pytorch(source), source
            torch.testing.assert_close(reference, observe(source, as_written=True), msg=source)
            faulty += bool(report.findings)
    assert 60 < faulty < 240


def assert_same_on_the_other_path(repaired, source, context):
    """No run verified this path, so only the rules stand guard. It may have faults of its own."""
    repaired, source = (
        text.replace("OTHER_PATH = False", "OTHER_PATH = True") for text in (repaired, source)
    )
    try:
        expected = observe(source, as_written=True)
    except RuntimeError as error:
        assert "single memory location" in str(error)  # `a += a.t()`
        return
    torch.testing.assert_close(
        observe(repaired, as_written=True), expected, rtol=1e-4, atol=1e-6, msg=context
    )


def fix_generated(project, seed):
    """Whatever is written has to be the same program. Returns what became of it."""
    source = generate(seed, whole=True)
    project.write("train.py", source, header="")
    report = project.fix("train.py")
    context = f"seed {seed}\n{source}\n{report}\n{report.diff}"
    assert bool(report.findings) == raises_on_plain_pytorch(source), context
    assert report.exit_code != 2, context
    if report.exit_code == 1:
        result, original = (observe(text, as_written=True) for text in (project.read("train.py"), source))
        torch.testing.assert_close(result, original, rtol=1e-4, atol=1e-6, msg=context)
        return "no gradient" if "proves nothing" in str(report) else "declined"
    assert_same_program(project.read("train.py"), source)
    assert_same_on_the_other_path(project.read("train.py"), source, context)
    return "wrapped" if "saved_tensors_hooks" in report.diff else "repaired" if report.findings else "healthy"


@pytest.mark.parametrize("seed", [*range(16), 982])
def test_fix(project, seed):
    assert fix_generated(project, seed) != "declined"


@pytest.mark.slow
@pytest.mark.parametrize("start", range(0, int(os.environ.get("PROGRAMS", 5000)), 100))
def test_fix_at_length(project, start):
    results = {seed: fix_generated(project, seed) for seed in range(start, start + 100)}
    for word in sorted(set(results.values())):
        seeds = [seed for seed, result in results.items() if result == word]
        print(f"{word}: {len(seeds)}", seeds if word in ("declined", "wrapped") else "")
    assert list(results.values()).count("declined") <= 2
