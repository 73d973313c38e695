"""What guessing hands back, and the two ways in which it fails."""

from collections.abc import Collection
from dataclasses import dataclass

from depinplace.protocol.programs import as_flags


@dataclass(frozen=True)
class Recipe:
    """The text of `--init` and of each `--input`, and a few words on where they came from."""

    init: str
    inputs: tuple[str, ...]
    origin: str
    is_from_project: bool = False

    def has_stand_ins(self, besides: Collection[str] = ()) -> bool:
        """`besides` are the texts that the user gave."""
        for text in (self.init, *self.inputs):
            if text not in besides and ("PassThrough(" in text or "GuessedConfig(" in text):
                return True
        return False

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
