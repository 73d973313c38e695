"""How many attempts a search has left.

The clock has no say, so that a busy machine gives the same answer as an idle one. An attempt on a whole network
takes a hundred times as long as one on a small block, so a heavy attempt counts as several: each of the amounts
below takes about as long as the smallest attempt does.
"""

from __future__ import annotations

PASSED_OVER_PER_ATTEMPT = 50  # candidates that are made and then not tried
LINES_PER_ATTEMPT = 2_000
OPERATIONS_PER_ATTEMPT = 40
ELEMENTS_PER_ATTEMPT = 4_000_000  # read or written
PRODUCTS_PER_ATTEMPT = 120_000_000  # in convolutions and matrix products


class OverBudget(BaseException):
    """Not an Exception, so that the model's own `except Exception` cannot swallow it."""


class Budget:
    def __init__(self, attempts: float, whole: Budget | None = None) -> None:
        self.attempts = attempts
        self.spent = 0.0
        self._whole = whole

    @property
    def is_spent(self) -> bool:
        return self.spent >= self.attempts

    def spend(self, attempts: float) -> None:
        self.spent += attempts
        if self._whole:
            self._whole.spend(attempts)

    def part(self, fraction: float) -> Budget:
        """A share of what is left. What it spends is spent here too."""
        return Budget(fraction * (self.attempts - self.spent), self)
