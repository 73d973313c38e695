"""Measures the sandbox's share of a small `fix`. docs/limits.md has the method.

python benchmarks/sandbox.py
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from depinplace import pipeline
from depinplace.targets.servers import Servers
from depinplace.targets.target import Request

PROGRAM = Path(__file__).resolve().parents[1] / "examples" / "residual.py"
WHOLE_ROUNDS, WARM_ROUNDS = 3, 15


def whole_fix() -> float:
    command = [sys.executable, "-m", "depinplace", "fix", "model.py", "--entry", "Block", "--dry-run"]
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return time.perf_counter() - started


def warm_fix(servers: Servers, level: str) -> float:
    """Without the import of torch, whose time varies by more than the sandbox takes."""
    request = Request("model.py", entry="Block", sandbox=level != "none")
    started = time.perf_counter()
    report = pipeline.perform(pipeline.Job(request, repair=True, dry_run=True), shared=servers)
    assert report.diff and report.targets[0].sandbox == level, str(report)
    return time.perf_counter() - started


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    seconds: dict[str, list[float]] = {"overlay": [], "none": []}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copy(PROGRAM, "model.py")
        whole = min(whole_fix() for _ in range(WHOLE_ROUNDS))
        with contextlib.closing(Servers()) as servers:
            for _ in range(WARM_ROUNDS):
                for level, times in seconds.items():
                    times.append(warm_fix(servers, level))
    added = min(seconds["overlay"]) - min(seconds["none"])
    print(f"the overlay adds {1000 * added:.0f} ms to a fix of {whole:.2f} s: {added / whole:.1%}")


if __name__ == "__main__":
    main()
