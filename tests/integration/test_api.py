"""The Python interface and the pytest plugin."""

import json
import subprocess
import sys
import threading

import pytest
import torch

import depinplace
from programs import FIXTURES


def test_check_and_fix_return_the_report_of_the_command_line(block):
    printed = json.loads(block.cli("check", "model.py", "--entry", "Block", "--format", "json").stdout)
    assert json.loads(depinplace.check("model.py", entry="Block").to_json()) == printed
    assert depinplace.fix(block.root / "model.py", entry="Block", inputs=["2x4"]).written == ("model.py",)


def patchable_state():
    owners = (
        torch,
        torch.Tensor,
        torch.autograd,
        torch.nn.Module,
        torch._C._autograd,
        torch.jit,
        threading.Thread,
    )
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(
        "aten::add_.Tensor", "TESTING_ONLY_GenericWrapper"
    )
    functions = [
        {name: id(value) for name, value in vars(owner).items() if callable(value) or name == "data"}
        for owner in owners
    ]
    return (
        functions,
        has_kernel,
        sys.gettrace(),
        sys.getprofile(),
        str(torch._C._dispatch_tls_local_include_set()),
    )


def faulty_step(w):
    y = w.exp()
    y += 1  # <b>
    y.sum().backward()


def test_trace_diagnoses_live_code_and_undoes_every_patch():
    with depinplace.trace():  # imports what it needs
        pass
    before = patchable_state()
    w = torch.zeros(2, requires_grad=True)
    with depinplace.trace() as report:
        faulty_step(w)
    assert w.grad.tolist() == [1, 1]
    assert (report.exit_code, report.findings[0].write.source.strip()) == (1, "y += 1  # <b>")
    assert "y += 1  # &lt;b&gt;" in report._repr_html_()

    with pytest.raises(KeyError), depinplace.trace() as report:
        raise KeyError
    assert report.exit_code == 2
    assert patchable_state() == before
    with pytest.raises(RuntimeError, match="inplace"):
        faulty_step(w)


def test_a_block_without_backward_is_not_clean():
    with depinplace.trace() as report:
        torch.ones(1).add_(1)
    assert report.exit_code == 2


def test_trace_lists_a_suspect():
    w = torch.zeros(2, requires_grad=True)
    with depinplace.trace() as report:
        unused = w.exp()
        unused += 1
        w.sum().backward()
    assert (report.findings, [place.source.strip() for place in report.suspects]) == ((), ["unused += 1"])


def test_trace_in_ipython(tmp_path):
    command = [sys.executable, FIXTURES / "api/in_ipython.py", tmp_path]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "^^^^^^ overwrites it" in shown and "y += 1" in shown


def test_the_pytest_plugin_fails_a_test_on_a_silent_fault(project):
    project.write("test_it.py", (FIXTURES / "api/test_it.py").read_bytes())
    on, off = (
        subprocess.run(["pytest", "-q", *flag], capture_output=True, text=True)
        for flag in (["--depinplace"], [])
    )
    assert "FAILED test_it.py::test_silent" in on.stdout and "1 failed, 2 passed" in on.stdout
    assert "silent-wrong-gradient" in on.stdout and "changes it unnoticed" in on.stdout
    assert "FAILED test_it.py::test_is_traced" in off.stdout and "1 failed, 2 passed" in off.stdout
