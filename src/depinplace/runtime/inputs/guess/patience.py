"""Decides when a search that gets no further is given up."""

import inspect
import re
from collections.abc import Collection, Sequence
from types import CodeType

from depinplace.runtime.inputs.guess.mismatch import mismatches
from depinplace.runtime.inputs.guess.reading import blamed_names, read
from depinplace.runtime.inputs.guess.trial import Outcome

_MAX_ATTEMPTS = 4000
_USUAL = 2000
_IF_UNRELATED = 100
_SECONDS_IF_UNRELATED = 2.0
_IF_UNCHANGING = 120
_REPEATS_IF_SLOW = 40
_SECONDS_IF_UNCHANGING = 5.0
_ABOUT_INPUTS = r"(?i)unpack|dim|\dD\b|index|indices|size|shape|dtype|scalar type|NoneType"
_ABOUT_THE_MACHINE = r"not compiled with|NVIDIA driver|No CUDA|process group"


class Patience:
    """Follows the error of the best attempt. One that no guess has any effect on is not worth the time limit."""

    def __init__(self, functions: Sequence[CodeType]) -> None:
        self._functions = functions
        self._attempts = 0
        self._stop = _MAX_ATTEMPTS
        self._best: Outcome | None = None
        self._since = (0, 0.0)
        """The number of attempts and the time left when the best one was made."""
        self._unrelated = False
        self._repeats: int | None = None
        """How often the best attempt's line has given that same error. None once it has given another."""

    def renew(self, best: Outcome, arguments: Collection[str], time_left: float) -> None:
        self._best, self._since = best, (self._attempts, time_left)
        self._unrelated = self._is_unrelated(best, arguments)
        # A check in the model's own code says the same until it is satisfied, and so do most about sizes.
        is_check = any(line in read(code).raising for code, line in best.lines[:1])
        about_inputs = mismatches(best) or re.search(_ABOUT_INPUTS, best.message)
        self._repeats = None if is_check or about_inputs else 0

    def note(self, outcome: Outcome) -> None:
        self._attempts += 1
        best = self._best
        if best is None or self._repeats is None:
            return
        if (outcome.progress, outcome.lines[:1]) == (best.progress, best.lines[:1]):
            self._repeats = self._repeats + 1 if outcome.message == best.message else None

    def limit(self, attempts: int) -> None:
        """Allows no more than this many further attempts."""
        self._stop = min(self._stop, self._attempts + attempts)

    def has_run_out(self, time_left: float) -> bool:
        attempts, seconds = self._attempts - self._since[0], self._since[1] - time_left
        if self._unrelated and (attempts >= _IF_UNRELATED or seconds > _SECONDS_IF_UNRELATED):
            return True
        repeats = self._repeats or 0
        if repeats >= _IF_UNCHANGING or (repeats >= _REPEATS_IF_SLOW and seconds > _SECONDS_IF_UNCHANGING):
            return True
        return attempts >= _USUAL or self._attempts >= self._stop

    def _is_unrelated(self, outcome: Outcome, arguments: Collection[str]) -> bool:
        """A missing name, package or GPU, or a statement that none of the `arguments` leads to."""
        error = outcome.error
        if isinstance(error, ImportError) or type(error) is NameError:
            return True
        if re.search(_ABOUT_THE_MACHINE, outcome.message):
            return True
        if removed := re.match(r"module '[\w.]+' has no attribute '(\w+)'", outcome.message):
            # Unless the source spells it out, the name may be one of our guesses.
            return any(removed[1] in read(code).mentions.get(line, ()) for code, line in outcome.lines[:1])
        if outcome.operation or not isinstance(error, Exception) or not outcome.lines:
            return False
        code, line = outcome.lines[0]
        if code not in self._functions or line not in read(code).mentions:
            return False  # what leads to a statement of another class is not known
        own = inspect.getargs(code)
        blamed = blamed_names(outcome.lines[:1], self._functions, ())
        return not blamed.keys() & {*arguments, *own.args, own.varargs, own.varkw}
