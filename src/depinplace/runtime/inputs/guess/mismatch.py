"""Turns a failure into pairs of sizes: what arrived, and what was wanted."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import permutations, product

from depinplace.runtime.inputs.guess.candidate import BATCH, Shape
from depinplace.runtime.inputs.guess.trial import TrialResult
from depinplace.runtime.inputs.guess.watcher import FailedOperation

_NOT_SIZES = r"\.(cpp|h|py)\"?:\d+|(dimension|dim|index|number|argument|position|mat|#) ?-?\d+|\d+[dD]\b"
_WANTED_FIRST = r"to have (\d+) channels, but got (\d+)|Expected (\d+),? (?:but )?got (\d+)"
_EITHER_WAY = r"tensor a \((\d+)\).*tensor b \((\d+)\)|size (\d+) but got size (\d+)|(\d+) != (\d+)"


@dataclass(frozen=True)
class Mismatch:
    got: int
    wanted: int
    cost: float = 0.0
    """Zero where a layer said which is which."""


def layer_demand(operation: FailedOperation | None) -> tuple[int, int, int | None] | None:
    """The axis, the size on it and the rank, if fixed, that the failing layer wants of its input."""
    if operation is None or len(operation.operands) < 2:
        return None
    name, weight = operation.name, operation.operands[1].shape
    if not weight or operation.operands[1].sources:
        return None
    if name.startswith("conv_transpose") and len(weight) > 2:
        return 1, weight[0], len(weight)
    if name.startswith("conv") and len(weight) > 2:
        return 1, weight[1], len(weight)
    if name in ("batch_norm", "group_norm", "instance_norm", "prelu"):
        return 1, weight[0], None
    if name in ("linear", "layer_norm", "rms_norm"):
        return -1, weight[-1], None
    if name in ("matmul", "mm", "__matmul__"):
        return -1, weight[-min(2, len(weight))], None
    return None


def numbers_in(message: str) -> list[int]:
    numbers = map(int, re.findall(r"(?<![\d.])\d{1,9}(?![\d.]\d)", re.sub(_NOT_SIZES, "", message)))
    return list(dict.fromkeys(filter(None, numbers)))


def mismatches(result: TrialResult) -> list[Mismatch]:
    found = []
    for left, right in result.compared:
        for first, second in zip(left[::-1], right[::-1], strict=False):
            found += [Mismatch(first, second), Mismatch(second, first, 0.3)]
    found += _stated(result)
    if all(mismatch.got == mismatch.wanted for mismatch in found):
        found += _possible(result)
    unique: dict[tuple[int, int], Mismatch] = {}
    for mismatch in found:
        if mismatch.got != mismatch.wanted and min(mismatch.got, mismatch.wanted) > 0:
            unique.setdefault((mismatch.got, mismatch.wanted), mismatch)
    return list(unique.values())


def _stated(result: TrialResult) -> Iterable[Mismatch]:
    message = result.message
    arrived: Shape = ()
    if result.operands:
        arrived = result.operands[0].shape
    if match := re.search(_WANTED_FIRST, message):
        wanted, got = _numbers(match)
        return [Mismatch(got, wanted)]
    if match := re.search(r"got:? (\d+),? (?:but )?expected:? (\d+)", message):
        return [Mismatch(*_numbers(match))]
    if match := re.search(r"sum exactly to (\d+).*split_sizes=\[([\d, ]+)\]", message):
        return [Mismatch(int(match[1]), sum(map(int, match[2].split(","))))]
    if match := re.search(r"shape '\[(.+)\]' is invalid for input of size (\d+)", message):
        return _of_reshape(arrived, list(map(int, match[1].split(", "))), int(match[2]))
    if match := re.search(r"axis of length (\d+) in chunks of (\d+)", message):  # einops
        length, chunk = _numbers(match)
        return [Mismatch(length, math.lcm(length, chunk))]
    if (demand := layer_demand(result.operation)) and len(arrived) > max(demand[0], 0):
        axis, size, _ = demand
        return [Mismatch(arrived[axis], size)]
    if match := re.search(_EITHER_WAY, message):
        first, second = _numbers(match)
        return [Mismatch(first, second, 0.5), Mismatch(second, first, 0.5)]
    return []


def _numbers(match: re.Match[str]) -> list[int]:
    return list(map(int, filter(None, match.groups())))


def _of_reshape(shape: Shape, sizes: list[int], total: int) -> Iterator[Mismatch]:
    known = abs(math.prod(sizes))
    if -1 not in sizes:
        yield Mismatch(total, known)
        yield Mismatch(known, total, 0.5)
        # `h // window, window` only multiplies back to `h` if the window divides it.
        for size, window in product(shape[1:], sizes[:1:-1]):
            if 1 < window < 64:
                yield Mismatch(size, math.lcm(size, window), 0.8)
    elif shape:
        if sizes[0] == -1 and shape[0]:
            yield Mismatch(total // shape[0], known)
        for size in shape[1:]:
            yield Mismatch(size, math.lcm(size, known), 1)
        for size, other in product(shape[1:], sizes):
            if other != BATCH:
                yield Mismatch(size, other, 1)


def _possible(result: TrialResult) -> Iterator[Mismatch]:
    """Where the error names no pair: the sizes that two operands may need to share, and any two numbers in it."""
    if len(result.operands) > 1:
        left, right = result.operands[0].shape, result.operands[1].shape
        multiplied = zip(left[-1:], right[-2:], strict=False)
        broadcast = zip(left[::-1], right[::-1], strict=False)
        for first, second in (*multiplied, *broadcast):
            yield Mismatch(first, second, 1.5)
            yield Mismatch(second, first, 1.5)
    for first, second in permutations(numbers_in(result.message)[:5], 2):
        yield Mismatch(first, second, 1.5)
