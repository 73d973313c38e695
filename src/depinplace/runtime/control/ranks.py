"""Makes the ranks of a distributed run stop at the same point, though their clocks and findings differ.

The first rank to finish a backward pass decides for all, through a file in the run's folder. A collective would
add to the traffic that is being checked.
"""

from __future__ import annotations

import hashlib
import os
import pickle
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch

from depinplace.protocol import folder as run_folder

_Decision = TypeVar("_Decision")


def world_size() -> int:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size()
    return 1


def on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or world_size())


class Agreement:
    def __init__(self, folder: str, label: str) -> None:
        # A command may start several groups in turn. The end of a label counts those that are alike.
        group = [
            os.environ.get("MASTER_PORT"),
            os.environ.get("TORCHELASTIC_RUN_ID"),
            label.rpartition("-")[2],
        ]
        self._folder = Path(folder, "ranks", hashlib.sha256(repr(group).encode()).hexdigest()[:12])
        self._folder.mkdir(parents=True, exist_ok=True)

    def any_has_fault(self, has_fault: bool) -> bool:
        if has_fault:
            (self._folder / "fault").touch()
        return (self._folder / "fault").exists()

    def settle(self, number: int, own: _Decision) -> _Decision:
        proposal = self._folder / f"{os.getpid()}.proposal"
        proposal.write_bytes(pickle.dumps(own))
        with suppress(FileExistsError):
            os.link(proposal, self._folder / str(number))
        proposal.unlink()
        settled: _Decision = run_folder.load(self._folder / str(number))
        return settled
