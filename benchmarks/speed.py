"""Time and memory as ratios, each pair measured side by side on one thread. docs/speed.md has the method.

python benchmarks/speed.py [--device cuda] [--rounds N] [step] [start] [whole] [memory] [scaling] [repaired]
"""

import argparse
import compileall
import contextlib
import functools
import os
import runpy
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import psutil
import torch

import depinplace
import depinplace_codemods
import growing
import workloads
from depinplace import pipeline
from depinplace.protocol.run import Outcome
from depinplace.protocol.tracing import TracePlan
from depinplace.runtime.python.sites import Sites
from depinplace.runtime.tracing.assembly import Tracing
from depinplace.targets.servers import Servers
from depinplace.targets.target import Request

HERE = Path(__file__).resolve().parent
TOOL = [sys.executable, "-m", "depinplace"]
HEADER = "import torch\nfrom torch import nn\n"
STEPS = 20

Work = Callable[[], object]
Clock = Callable[[], float]
Context = Callable[[], AbstractContextManager[Any]]


def cpu_seconds() -> float:
    """Of this process and all its descendants, running or ended."""
    own = os.times()
    seconds = time.process_time() + own.children_user + own.children_system
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            times = child.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


def seconds_after_gpu() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def ratios(rounds: int, clock: Clock, plain: Work, **others: Work) -> str:
    """The median of the ratios within each round, and their range."""
    seconds: dict[Work, list[float]] = {work: [] for work in (plain, *others.values())}
    for _ in range(rounds):
        for work, taken in seconds.items():
            before = clock()
            work()
            taken.append(clock() - before)
    bases = seconds[plain]
    listed = []
    for name, work in others.items():
        each = [taken / base for taken, base in zip(seconds[work], bases, strict=True)]
        listed.append(f"{name} {statistics.median(each):.2f}x ({min(each):.2f} to {max(each):.2f})")
    return f"{', '.join(listed)} of {statistics.median(bases):.3f} s"


def as_on_the_command_line() -> AbstractContextManager[None]:
    """Also watches for lines that never run, and looks up the names that the rules need."""
    return Tracing(Sites([str(HERE)]), Outcome(), for_repair=True).active(TracePlan())


def train(one_step: workloads.Step, context: Context, steps: int = STEPS) -> None:
    with context():
        for _ in range(steps):
            one_step()


def step(options: argparse.Namespace) -> None:
    clock = time.process_time if options.device == "cpu" else seconds_after_gpu
    contexts: dict[str, Context] = {
        "trace()": depinplace.trace,
        "command line": as_on_the_command_line,
        "detect_anomaly": torch.autograd.detect_anomaly,
        "allow_mutation": torch.autograd.graph.allow_mutation_on_saved_tensors,
    }
    for workload in (workloads.residual_blocks, workloads.gru_loop, workloads.transformer):
        one_step = workload(options.device)
        for context in contexts.values():  # `start` measures what a process pays only once
            train(one_step, context, steps=1)
        plain = functools.partial(train, one_step, contextlib.nullcontext)
        others = {name: functools.partial(train, one_step, context) for name, context in contexts.items()}
        print(f"{workload.__name__}:", ratios(options.rounds, clock, plain, **others))


_FIRST_TRACE = """
import time, torch
before = time.process_time()
import depinplace
with depinplace.trace():
    pass
print(time.process_time() - before)
"""


def start(options: argparse.Namespace) -> None:
    """What `step` leaves out, as a process pays it only once: our imports, and registering the kernels."""
    compile_packages()
    command = [sys.executable, "-c", _FIRST_TRACE]
    seconds = [float(subprocess.check_output(command)) for _ in range(options.rounds)]
    print(f"the first trace() of a process: {statistics.median(seconds):.2f} s")


def compile_packages() -> None:
    """As pip does, except in an editable install."""
    for package in (depinplace, depinplace_codemods):
        compileall.compile_dir(package.__path__[0], quiet=1)


def whole(options: argparse.Namespace) -> None:
    """The tool's processes overlap, so the wall clock gives a lower ratio than CPU time, on an idle machine."""
    source = (HERE.parent / "examples" / "residual.py").read_text()
    use = "\nBlock(8)(torch.randn(3, 3, 16, 16)).sum().backward()\n"
    Path("plain.py").write_text(source.replace("x += detail", "x = x + detail") + use)

    def plain() -> None:
        subprocess.run([sys.executable, "plain.py"], check=True)

    def fix() -> None:
        Path("model.py").write_text(source)
        subprocess.run([*TOOL, "fix", "model.py", "--entry", "Block"], check=True, capture_output=True)

    compile_packages()
    fix()  # fills the cache of files
    print("whole, wall clock:", ratios(options.rounds, time.perf_counter, plain, fix=fix))
    print("whole, CPU time:", ratios(options.rounds, cpu_seconds, plain, fix=fix))


def peaks(command: list[str]) -> tuple[float, float]:
    """Memory of all processes together (PSS) and temporary disk, in MB, polled every 20 ms."""
    memory = disk = 0
    with tempfile.TemporaryDirectory() as scratch:
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = psutil.Popen(command, env=os.environ | {"TMPDIR": scratch}, **quiet)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                memory = max(
                    memory, sum(p.memory_full_info().pss for p in (process, *process.children(True)))
                )
                disk = max(disk, sum(file.stat().st_size for file in Path(scratch).rglob("*")))
            time.sleep(0.02)
    assert process.returncode == 0, command
    return memory / 1e6, disk / 1e6


def memory(options: argparse.Namespace) -> None:
    shutil.copy(HERE / "workloads.py", ".")
    Path("resnet.py").write_text("import workloads\nstep = workloads.resnet50()\nstep()\nstep()\n")
    plain, traced = peaks([sys.executable, "resnet.py"])[0], peaks([*TOOL, "check", "resnet.py"])[0]
    print(f"memory of check, ResNet-50: {traced / plain:.2f}x of {plain:.0f} MB")
    large = HEADER + (
        "model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(24)))\n"
        "optimizer = torch.optim.Adam(model.parameters())\n"
        "for _ in range(4):\n"
        "    y = model(torch.randn(8, 2048)).tanh()\n"
        "    y += 1\n"
        "    optimizer.zero_grad(); y.pow(2).mean().backward(); optimizer.step()\n"
    )
    Path("large.py").write_text(large)
    fixing, disk = peaks([*TOOL, "fix", "large.py"])
    plain = peaks([sys.executable, "large.py"])[0]
    state = 24 * 2049 * 2048 * 4 * 4 / 1e6  # parameters, gradients and Adam's two moments
    print(
        f"memory of fix, 100M parameters: {fixing / plain:.2f}x of {plain:.0f} MB;",
        f"disk {disk / state:.2f}x of {state:.0f} MB",
    )


def scaling(options: argparse.Namespace) -> None:
    # Importing torch would flatter the ratios, so the runs share one import.
    with contextlib.closing(Servers(always=[])) as servers:

        def fix(files: growing.Files) -> None:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                for name, source in files.items():
                    Path(name).write_text(source)
                job = pipeline.Job(Request(path="train.py", steps="all"), repair=True)
                report = pipeline.perform(job, shared=servers)
                assert report.exit_code == 0 and report.findings, report

        fix(growing.steps(1))  # starts the server
        for project, size in growing.SMALL_SIZES.items():
            small = functools.partial(fix, project(size))
            large = functools.partial(fix, project(10 * size))
            print(f"{project.__name__}, {size} and {10 * size}:", end=" ")
            print(ratios(options.rounds, cpu_seconds, small, tenfold=large))


_MODEL = (
    HEADER
    + """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(4)
        )
        self.boxes = nn.Linear(256, 84)

    def forward(self, tokens):
        x = tokens * 16
        for layer in self.layers:
            {}
        y = self.boxes(x).sigmoid()
        {}
        return y
"""
)


def repaired(options: argparse.Namespace) -> None:
    Path("ours.py").write_text(_MODEL.format("x += layer(x)", "y[..., :2] = 2 * y[..., :2] - 0.5"))
    Path("expert.py").write_text(
        _MODEL.format("x = x + layer(x)", "y = torch.cat([2 * y[..., :2] - 0.5, y[..., 2:]], -1)")
    )
    subprocess.run([*TOOL, "fix", "ours.py", "--entry", "Model"], check=True, capture_output=True)
    tokens = torch.randn(4, 64, 256)

    def stepper(path: str) -> Work:
        model = runpy.run_path(path)["Model"]()
        return lambda: model(tokens).sum().backward()

    rounds = STEPS * options.rounds
    print("repaired model:", ratios(rounds, time.process_time, stepper("expert.py"), ours=stepper("ours.py")))


def main() -> None:
    parts = {part.__name__: part for part in (step, start, whole, memory, scaling, repaired)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; all by default")
    parser.add_argument("--device", default="cpu", help="for `step`: cpu or cuda")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.stdout.reconfigure(line_buffering=True)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in options.parts or parts:
            parts[name](options)


if __name__ == "__main__":
    main()
