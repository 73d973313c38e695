"""The GPU of the tests: a real one where there is one, and otherwise the simulated one.

Run as a script, this is the oracle on that GPU. It answers one question for each line of its input.
"""

import json
import linecache
import subprocess
import sys

import torch

import oracle
import simulated_gpu
from depinplace import pipeline
from depinplace.targets.servers import Servers
from depinplace.targets.target import Request
from programs import ROOT

IS_REAL = torch.cuda.is_available()


class Gpu:
    def __init__(self):
        self.python = sys.executable
        if not IS_REAL:
            self.python = simulated_gpu.python_in(ROOT / "build" / "simulated-gpu")
        self._servers = Servers(always=["import torch._dynamo"])
        self._oracle = subprocess.Popen(
            [self.python, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def check(self, path, **options):
        job = pipeline.Job(Request(path=path, python=self.python, **options), repair=False)
        return pipeline.perform(job, shared=self._servers)

    def fix(self, path, dry_run=False, unsafe_fixes=None, **options):
        job = pipeline.Job(Request(path=path, python=self.python, **options), True, dry_run, unsafe_fixes)
        return pipeline.perform(job, shared=self._servers)

    def error_of(self, program):
        """What the program raises on plain PyTorch. Empty if it runs."""
        return self._ask(program, None)

    def difference(self, repaired, original):
        """How the repaired program, on plain PyTorch, differs from the original as written."""
        return self._ask(repaired, original)

    def _ask(self, *question):
        print(json.dumps(question), file=self._oracle.stdin, flush=True)
        return json.loads(self._oracle.stdout.readline())

    def close(self):
        self._servers.close()
        self._oracle.communicate()


def _observe(program, as_written=False):
    torch.cuda.manual_seed_all(0)
    linecache.cache["<program>"] = (
        len(program),
        None,
        program.splitlines(True),
        "<program>",
    )  # for TorchScript
    try:
        return oracle.observe(program, as_written)
    finally:
        torch.set_default_device(None)


def _answer(program, original):
    try:
        seen = _observe(program)
        if original is None:
            return ""
        return oracle.difference(seen, _observe(original, as_written=True))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(_answer(*json.loads(line))), flush=True)
