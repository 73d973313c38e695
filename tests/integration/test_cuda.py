"""Programs for a GPU: on a GPU, and where there is none.

Plain PyTorch on the GPU is the oracle for both. `.ci/gpu` runs these tests on a real one.
"""

import importlib.resources
import re
from contextlib import closing

import pytest
import torch

import cases
import simulated_gpu
from depinplace.runtime.autograd import gpu_saves
from gpu import IS_REAL, Gpu
from programs import FIXTURES, ROOT

PROGRAMS = FIXTURES / "gpu"
RAISES = "modified by an inplace operation"
needs_no_gpu = pytest.mark.skipif(IS_REAL, reason="there is a GPU")


def each_program(*folders):
    paths = []
    for folder in folders:
        paths += sorted((PROGRAMS / folder).glob("*.py"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


@pytest.fixture(scope="session")
def gpu():
    if not IS_REAL and (obstacle := simulated_gpu.obstacle()):
        pytest.skip(obstacle)
    with closing(Gpu()) as found:
        yield found


@pytest.fixture
def on_cpu():
    """Where there is no GPU, no option is needed."""
    return {"device": "cpu"} if IS_REAL else {}


def copy(project, path, name="train.py"):
    project.write(name, path.read_bytes())
    return project.read(name)


def summary(report):
    return [(finding.kind, finding.write and finding.write.line) for finding in report.findings]


def assert_repaired(report):
    assert report.exit_code == 0 and report.findings, str(report)
    assert "saved_tensors_hooks" not in report.diff


@each_program("faulty", "only_on_gpu")
def test_a_fault_gets_the_same_repair_with_and_without_a_gpu(project, gpu, on_cpu, path):
    original = copy(project, path)
    assert RAISES in gpu.error_of(original)

    with_gpu = gpu.fix("train.py", dry_run=True)
    without = project.fix("train.py", **on_cpu)

    assert_repaired(without)
    assert (summary(with_gpu), with_gpu.diff) == (summary(without), without.diff), str(with_gpu)
    assert {found.device for found in with_gpu.verifications} == {"cuda:0"}
    assert gpu.difference(project.read("train.py"), original) == ""
    assert {finding.only_on_gpu for finding in without.findings} == {path.parent.name == "only_on_gpu"}


@each_program("healthy")
def test_a_program_that_is_healthy_on_a_gpu_is_not_blamed(project, gpu, on_cpu, path):
    assert gpu.error_of(copy(project, path)) == ""
    for report in (gpu.check("train.py"), project.check("train.py", **on_cpu)):
        assert (report.exit_code, summary(report)) == (0, []), str(report)


@pytest.mark.parametrize("twin", list(dict.fromkeys(gpu_saves.TWINS.values())), ids=lambda twin: twin.name)
def test_the_result_that_the_cpu_saves_for_a_gpu_is_the_one_in_its_derivative(twin):
    table = importlib.resources.files("torchgen") / "packaged" / "autograd" / "derivatives.yaml"
    entry = re.search(rf"^- name: {twin.name}\(.*-> \((.*)\)\n((?:  .*\n)+)", table.read_text(), re.MULTILINE)
    results, derivative = entry.groups()
    declared = results.split(", ")[twin.saved_result]
    name = declared.partition(" ")[2] or f"result{twin.saved_result}"
    assert name in re.findall(r"\w+", derivative)


def test_a_write_to_a_leaf(project, gpu):
    assert "leaf" in gpu.error_of(copy(project, PROGRAMS / "leaf_view.py"))
    assert_repaired(gpu.fix("train.py"))
    assert gpu.error_of(project.read("train.py")) == ""


def test_an_entry(project, gpu):
    copy(project, ROOT / "examples" / "residual.py", "model.py")
    report = gpu.fix("model.py", entry="Block", device="cuda")
    assert_repaired(report)
    assert report.verifications[0].device == "cuda:0"


@pytest.mark.skipif(IS_REAL, reason="only the simulated GPU can refuse float64")
def test_a_device_without_float64(project, gpu, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPU_NO_FLOAT64", "1")
    project.write("double.py", "torch.ones(1, device='cuda', dtype=torch.float64)")
    assert "no float64" in str(gpu.check("double.py"))
    copy(project, PROGRAMS / "leaf_view.py")
    assert_repaired(gpu.fix("train.py"))


@needs_no_gpu
@each_program("without_one")
def test_the_cpu_stands_in_and_the_report_says_so(project, path):
    if path.stem == "accelerator" and not hasattr(torch, "accelerator"):
        pytest.skip("needs torch 2.6")
    copy(project, path)
    report = project.fix("train.py")
    assert_repaired(report)
    assert "out = out + " in report.diff
    assert re.search("asks for (CUDA|MPS), and there is none here, so it ran on the CPU", str(report))


@pytest.mark.slow
@needs_no_gpu
def test_a_command_whose_optimizer_imports_dynamo_after_the_redirection(project):
    copy(project, PROGRAMS / "faulty" / "transformer_residual.py")
    report = project.check(command=("python", "train.py"), device="cpu")
    assert (report.exit_code, summary(report)) == (1, [("overwritten-saved-tensor", 15)]), str(report)


@needs_no_gpu
@each_program("falls_back")
def test_a_program_that_falls_back_is_told_of_the_fault_that_a_gpu_has(project, path):
    copy(project, path)
    report = project.fix("train.py")
    assert_repaired(report)
    assert report.findings[0].only_on_gpu
    assert "there is none here" not in str(report)


@needs_no_gpu
def test_an_entry_that_names_a_gpu(project):
    copy(project, PROGRAMS / "masked_model.py", "model.py")
    assert_repaired(project.fix("model.py", entry="Model"))


@needs_no_gpu
def test_a_failure_on_the_cpu_is_not_laid_at_the_program(project):
    project.write("train.py", "torch.ones(1).cuda()\ntorch.cuda.CUDAGraph().capture_begin()")
    report = project.check("train.py")
    assert report.exit_code == 2
    assert "while the CPU stood in for a GPU" in str(report)
    assert "by itself" not in str(report)


@pytest.mark.slow
@needs_no_gpu
def test_ranks_that_ask_for_nccl(project):
    copy(project, PROGRAMS / "nccl.py")
    assert_repaired(project.fix(command=("torchrun", "--standalone", "--nproc-per-node=2", "train.py")))


def rule_cases():
    found = []
    for folder in ("training", "stale", "refused"):
        for name, case in cases.in_folder(folder).items():
            found.append(pytest.param(case, id=name))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("case", rule_cases())
def test_the_programs_of_the_rules_get_the_same_findings(project, gpu, case):
    case.copy_to(project)
    expected = project.check("train.py")
    on_gpu = "import torch; torch.set_default_device('cuda')\n"
    project.write("train.py", project.read("train.py").replace("import torch\n", on_gpu, 1), header="")
    report = gpu.check("train.py")
    assert (report.targets[0].device, summary(report)) == ("cuda:0", summary(expected)), str(report)
