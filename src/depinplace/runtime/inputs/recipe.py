"""What guessing hands back, and the two ways in which it fails."""

from dataclasses import dataclass

from depinplace.protocol.programs import as_flags


@dataclass(frozen=True)
class Recipe:
    """The text of `--init` and of each `--input`, and a few words on where they came from."""

    init: str
    inputs: tuple[str, ...]
    origin: str

    @property
    def flags(self) -> str:
        return as_flags(self.init, self.inputs)


class SpecError(Exception):
    """The text of `--init` or `--input` is malformed."""


class GuessError(Exception):
    """No attempt ran to the end. `best` got furthest, and `cause` is what stopped it."""

    def __init__(self, message: str, best: Recipe, cause: BaseException) -> None:
        super().__init__(message)
        self.best = best
        self.cause = cause
