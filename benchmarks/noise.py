"""Repairs a network of 100 million parameters whose gradients differ in each run. docs/comparison.md has the method.

python benchmarks/noise.py [--device cuda]
"""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

from depinplace.targets.servers import Servers
from speed import TOOL, peaks

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.append(str(TESTS / "support"))

import marked_edits  # noqa: E402

PROGRAM = TESTS / "fixtures" / "verification" / "noisy.py"
WIDTH, DEPTH, STEPS, NOISE = 2048, 24, 4, 1e-7
STATE_MB = DEPTH * WIDTH**2 * 4 * 4 / 1e6  # in float32: parameters, gradients and Adam's two moments


def memory_and_disk() -> None:
    shutil.copy(PROGRAM, "train.py")
    fixing, disk = peaks([*TOOL, "fix", "train.py", "--steps", "all"])
    plain, _ = peaks([sys.executable, "train.py"])
    print(f"memory of fix: {fixing / plain:.2f}x of {plain:.0f} MB")
    print(f"its temporary disk: {disk / STATE_MB:.2f}x of {STATE_MB:.0f} MB")


def small_error() -> None:
    shutil.copy(PROGRAM, "train.py")
    with contextlib.closing(Servers()) as servers:
        right, wrong = marked_edits.rejections(servers, "train.py", ["right", "wrong"], steps="all")
    print("the right repair:", right or "accepted")
    print("one gradient off by 8e-4:", wrong or "ACCEPTED")
    if right or not wrong:
        sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu or cuda. Only the host's memory is measured.")
    device = parser.parse_args().device
    os.environ.update(WIDTH=str(WIDTH), DEPTH=str(DEPTH), STEPS=str(STEPS), NOISE=str(NOISE))
    os.environ.update(DEVICE=device, OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        memory_and_disk()
        small_error()


if __name__ == "__main__":
    main()
