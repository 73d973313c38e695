"""Decides when a search that gets no further is given up."""

import inspect
import math
import re
from collections.abc import Collection, Sequence
from types import CodeType

from depinplace.runtime.inputs.guess.budget import Budget
from depinplace.runtime.inputs.guess.mismatch import mismatches
from depinplace.runtime.inputs.guess.reading import blamed_names, read
from depinplace.runtime.inputs.guess.trial import TrialResult

# In attempts, as the budget counts them.
_IF_UNRELATED = 200
_IF_UNCHANGING = 300
_REPEATS = 40
_ABOUT_INPUTS = r"(?i)unpack|dim|\dD\b|index|indices|size|shape|dtype|scalar type|NoneType"
_ABOUT_THE_MACHINE = r"not compiled with|NVIDIA driver|No CUDA|process group"


class Patience:
    """Follows the error of the best attempt. One that no guess has any effect on is not worth the budget."""

    def __init__(self, functions: Sequence[CodeType], budget: Budget) -> None:
        self._functions = functions
        self._budget = budget
        self._stop = math.inf
        self._best: TrialResult | None = None
        self._spent_at_best = 0.0
        self._unrelated = False
        self._repeats: int | None = None
        """How often the best attempt's line has given that same error. None once it has given another."""

    def renew(self, best: TrialResult, arguments: Collection[str]) -> None:
        self._best, self._spent_at_best = best, self._budget.spent
        self._unrelated = self._is_unrelated(best, arguments)
        self._repeats = 0
        # A check in the model's own code says the same until it is satisfied, and so do most about sizes.
        if _is_own_check(best) or mismatches(best) or best.says(_ABOUT_INPUTS):
            self._repeats = None

    def note(self, result: TrialResult) -> None:
        best = self._best
        if best is None or self._repeats is None:
            return
        if (result.progress, result.lines[:1]) != (best.progress, best.lines[:1]):
            return
        self._repeats += 1
        if result.message != best.message:
            self._repeats = None

    def limit(self, attempts: int) -> None:
        """Allows no more than this many further attempts."""
        self._stop = min(self._stop, self._budget.spent + attempts)

    def has_run_out(self) -> bool:
        in_vain = self._budget.spent - self._spent_at_best
        if self._unrelated and in_vain >= _IF_UNRELATED:
            return True
        if (self._repeats or 0) >= _REPEATS and in_vain >= _IF_UNCHANGING:
            return True
        return self._budget.spent >= self._stop

    def _is_unrelated(self, result: TrialResult, arguments: Collection[str]) -> bool:
        """A missing name, package or GPU, or a statement that none of the `arguments` leads to."""
        error = result.error
        if isinstance(error, ImportError) or type(error) is NameError or result.says(_ABOUT_THE_MACHINE):
            return True
        if not result.lines:
            return False
        code, line = result.lines[0]
        mentions = read(code).mentions
        if removed := re.match(r"module '[\w.]+' has no attribute '(\w+)'", result.message):
            # Unless the source spells it out, the name may be one of our guesses.
            return removed[1] in mentions.get(line, ())
        if result.operation or not isinstance(error, Exception):
            return False
        if code not in self._functions or line not in mentions:
            return False  # what leads to a statement of another class is not known
        own = inspect.getargs(code)
        blamed = blamed_names(result.lines[:1], self._functions, ())
        return not blamed.keys() & {*arguments, *own.args, own.varargs, own.varkw}


def _is_own_check(result: TrialResult) -> bool:
    if not result.lines:
        return False
    code, line = result.lines[0]
    return line in read(code).raising
