"""Seeded random projects with in-place faults, and with paths that a run of `train.py` does not take."""

import random

import oracle
from generator import loops, models
from generator.program import Program

_SHARE_OF_LOOPS = 0.3


def generate(seed) -> Program:
    rng = random.Random(seed)
    family = loops if rng.random() < _SHARE_OF_LOOPS else models
    while True:
        program = family.draw(rng)
        # A draw can be invalid for other reasons than autograd's, as `a += a.t()` is.
        if oracle.attempt(program.files, as_written=True) is not None:
            return program
