"""Time and memory as ratios, each pair measured side by side on one thread.

python benchmarks/speed.py [step] [whole] [memory] [scaling] [repaired]
"""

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
from pathlib import Path
from typing import Any

import psutil
import torch

import workloads
from depinplace import pipeline
from depinplace.protocol.run import Outcome
from depinplace.protocol.tracing import TracePlan
from depinplace.runtime.autograd import kernels
from depinplace.runtime.python.sites import Sites
from depinplace.runtime.tracing.assembly import Tracing
from depinplace.targets.servers import Servers
from depinplace.targets.target import Request

HERE = Path(__file__).resolve().parent
TOOL = [sys.executable, "-m", "depinplace"]
HEADER = "import torch\nfrom torch import nn\n"


def timed(call: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    call()
    return clock() - start


def ratios(rounds: int, plain: Callable[[], float], **others: Callable[[], float]) -> str:
    """The median of the ratios within each round, after one round to warm up."""
    table = [(plain(), {name: other() for name, other in others.items()}) for _ in range(rounds + 1)][1:]
    medians = {name: statistics.median(row[name] / base for base, row in table) for name in others}
    listed = ", ".join(f"{name} {ratio:.2f}x" for name, ratio in medians.items())
    return f"{listed} of {statistics.median(base for base, _ in table):.3f} s"


def step() -> None:
    def under(context: Callable[[], Any], one_step: Callable[[], None]) -> float:
        with context():
            return timed(one_step, time.process_time)

    for workload in (workloads.resnet50, workloads.transformer, workloads.gru_loop):
        run = functools.partial(under, one_step=workload())
        tracing = Tracing(Sites([str(HERE)]), Outcome(), for_repair=True)
        contexts = {
            "traced": lambda: tracing.active(TracePlan()),
            "detect_anomaly": torch.autograd.detect_anomaly,
            "allow_mutation": torch.autograd.graph.allow_mutation_on_saved_tensors,
        }
        with kernels.installed:
            others = {name: functools.partial(run, context) for name, context in contexts.items()}
            print(f"{workload.__name__}:", ratios(31, lambda: run(contextlib.nullcontext), **others))  # noqa: B023


def whole() -> None:
    source = (HERE.parent / "examples" / "residual.py").read_text()
    use = "\nBlock(8)(torch.randn(3, 3, 16, 16)).sum().backward()\n"
    Path("plain.py").write_text(source.replace("x += detail", "x = x + detail") + use)

    def fix() -> float:
        Path("model.py").write_text(source)
        return timed(
            lambda: subprocess.run(
                [*TOOL, "fix", "model.py", "--entry", "Block"], check=True, capture_output=True
            )
        )

    print(
        "whole:",
        ratios(7, lambda: timed(lambda: subprocess.run([sys.executable, "plain.py"], check=True)), fix=fix),
    )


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


def memory() -> None:
    shutil.copy(HERE / "workloads.py", ".")
    Path("resnet.py").write_text("import workloads\nstep = workloads.resnet50(16, 224)\nstep()\nstep()\n")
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


def scaling() -> None:
    start = HEADER + "w = torch.randn(8, 8, requires_grad=True)\n"
    fault = "    h{0} = x.tanh()\n    h{0} += 1\n    x = h{0} - 0.9\n"
    end = "    return x\nf(w * 1).sum().backward()\n"
    idle = "def unused_{0}(a, b):\n    c = a * {0} + b\n    c += 1\n    return c.sum(), [a, b]\n\n"
    programs: dict[str, tuple[int, Callable[[int], str]]] = {
        "steps": (
            100,
            lambda n: f"{start}for _ in range({n}):\n    y = w.exp()\n    y += 1\n    y.sum().backward()\n",
        ),
        "recurrence": (
            300,
            lambda n: (
                f"{start}h = torch.zeros({n}, 8)\nfor t in range(1, {n}):\n    h[t] = (h[t - 1] @ w + 1).tanh()\n"
                "h.sum().backward()\n"
            ),
        ),
        "faults": (30, lambda n: f"{start}def f(x):\n{''.join(map(fault.format, range(n)))}{end}"),
        "file size": (
            200,
            lambda n: f"{start}{''.join(map(idle.format, range(n)))}def f(x):\n{fault.format(0)}{end}",
        ),
    }
    # Importing torch would flatter the ratios, so the runs share one import.
    with contextlib.closing(Servers(always=[])) as servers:

        def fix(source: str) -> float:
            Path("train.py").write_text(source)
            start = time.perf_counter()
            report = pipeline.perform(
                pipeline.Job(Request(path="train.py", steps=10**6), True), shared=servers
            )
            assert report.exit_code == 0 and report.findings, report
            return time.perf_counter() - start

        for name, (size, program) in programs.items():
            small, large = (functools.partial(fix, program(n)) for n in (size, 10 * size))
            print(f"{name}, {size} and {10 * size}:", ratios(2, small, tenfold=large))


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


def repaired() -> None:
    Path("ours.py").write_text(_MODEL.format("x += layer(x)", "y[..., :2] = 2 * y[..., :2] - 0.5"))
    Path("expert.py").write_text(
        _MODEL.format("x = x + layer(x)", "y = torch.cat([2 * y[..., :2] - 0.5, y[..., 2:]], -1)")
    )
    subprocess.run([*TOOL, "fix", "ours.py", "--entry", "Model"], check=True, capture_output=True)
    tokens = torch.randn(4, 64, 256)

    def stepper(path: str) -> Callable[[], float]:
        model = runpy.run_path(path)["Model"]()
        return lambda: timed(lambda: model(tokens).sum().backward(), time.process_time)

    print("repaired model:", ratios(61, stepper("expert.py"), ours=stepper("ours.py")))


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    warnings.simplefilter("ignore")
    parts = {part.__name__: part for part in (step, whole, memory, scaling, repaired)}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in sys.argv[1:] or parts:
            parts[name]()
