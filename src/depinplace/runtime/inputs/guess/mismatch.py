"""Turns a failure into pairs of sizes: what arrived, and what was wanted."""

import math
import re
from dataclasses import dataclass
from itertools import permutations

from depinplace.runtime.inputs.guess.candidate import BATCH
from depinplace.runtime.inputs.guess.trial import Outcome
from depinplace.runtime.inputs.guess.watcher import Operation


@dataclass(frozen=True)
class Mismatch:
    got: int
    wanted: int
    cost: float = 0.0
    """Zero where a layer said which is which."""


def layer_demand(operation: Operation | None) -> tuple[int, int, int | None] | None:
    """The axis, the size on it and the rank, if fixed, that the failing layer wants of its input."""
    if operation is None or len(operation.operands) < 2:
        return None
    name, weight = operation.name, operation.operands[1].shape
    if not weight or operation.operands[1].sources:
        return None
    if name.startswith("conv") and len(weight) > 2:
        return 1, weight[0 if "transpose" in name else 1], len(weight)
    if name in ("batch_norm", "group_norm", "instance_norm", "prelu"):
        return 1, weight[0], None
    if name in ("linear", "layer_norm", "rms_norm"):
        return -1, weight[-1], None
    if name in ("matmul", "mm", "__matmul__"):
        return -1, weight[-min(2, len(weight))], None
    return None


def numbers_in(message: str) -> list[int]:
    message = re.sub(
        r"\.(cpp|h|py)\"?:\d+|(dimension|dim|index|number|argument|position|mat|#) ?-?\d+|\d+[dD]\b",
        "",
        message,
    )
    return list(
        dict.fromkeys(n for n in map(int, re.findall(r"(?<![\d.])\d{1,9}(?![\d.]\d)", message)) if n > 0)
    )


def mismatches(outcome: Outcome) -> list[Mismatch]:
    message, operation = outcome.message, outcome.operation
    sides = [pair for left, right in outcome.compared for pair in zip(left[::-1], right[::-1], strict=False)]
    found = [mismatch for a, b in sides for mismatch in (Mismatch(a, b), Mismatch(b, a, 0.3))]
    if match := re.search(
        r"to have (\d+) channels, but got (\d+)|Expected (\d+),? (?:but )?got (\d+)", message
    ):
        wanted, got = (int(group) for group in match.groups() if group)
        found.append(Mismatch(got, wanted))
    elif match := re.search(r"got:? (\d+),? (?:but )?expected:? (\d+)", message):
        found.append(Mismatch(int(match[1]), int(match[2])))
    elif match := re.search(r"sum exactly to (\d+).*split_sizes=\[([\d, ]+)\]", message):
        found.append(Mismatch(int(match[1]), sum(map(int, match[2].split(",")))))
    elif match := re.search(r"shape '\[(.+)\]' is invalid for input of size (\d+)", message):
        sizes, total = [int(size) for size in match[1].split(", ")], int(match[2])
        known = abs(math.prod(sizes))
        if -1 not in sizes:
            found += [Mismatch(total, known), Mismatch(known, total, 0.5)]
            # `h // window, window` only multiplies back to `h` if the window divides it.
            shape = operation.operands[0].shape if operation else ()
            found += [Mismatch(a, math.lcm(a, b), 0.8) for a in shape[1:] for b in sizes[:1:-1] if 1 < b < 64]
        elif operation and operation.operands[0].shape:
            shape = operation.operands[0].shape
            if sizes[0] == -1 and shape[0]:
                found.append(Mismatch(total // shape[0], known))
            found += [Mismatch(size, math.lcm(size, known), 1) for size in shape[1:]]
            found += [Mismatch(size, other, 1) for size in shape[1:] for other in sizes if other != BATCH]
    elif match := re.search(r"axis of length (\d+) in chunks of (\d+)", message):  # einops
        found.append(Mismatch(int(match[1]), math.lcm(int(match[1]), int(match[2]))))
    elif (
        (demand := layer_demand(operation))
        and operation
        and len(operation.operands[0].shape) > demand[0] > -2
    ):
        found += [Mismatch(size, demand[1]) for size in operation.operands[0].shape[demand[0] :][:1]]
    elif match := re.search(
        r"tensor a \((\d+)\).*tensor b \((\d+)\)|size (\d+) but got size (\d+)|(\d+) != (\d+)", message
    ):
        first, second = (int(group) for group in match.groups() if group)
        found += [Mismatch(first, second, 0.5), Mismatch(second, first, 0.5)]
    if not any(m.got != m.wanted for m in found):
        if operation and len(operation.operands) > 1:
            left, right = (operand.shape for operand in operation.operands[:2])
            pairs = [*zip(left[-1:], right[-2:], strict=False), *zip(left[::-1], right[::-1], strict=False)]
            found += [Mismatch(*pair, 1.5) for a, b in pairs for pair in ((a, b), (b, a))]
        found += [Mismatch(a, b, 1.5) for a, b in permutations(numbers_in(message)[:5], 2)]
    unique: dict[tuple[int, int], Mismatch] = {}
    for mismatch in found:
        if mismatch.got != mismatch.wanted and min(mismatch.got, mismatch.wanted) > 0:
            unique.setdefault((mismatch.got, mismatch.wanted), mismatch)
    return list(unique.values())
