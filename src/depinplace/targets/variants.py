"""`--also`: the same target with other arguments, as further targets."""

from __future__ import annotations

import argparse
import shlex
from dataclasses import replace
from typing import NoReturn

from depinplace.protocol.errors import CannotCheck
from depinplace.protocol.programs import is_notebook
from depinplace.targets.target import Request, parse_steps


def expand(request: Request) -> list[Request]:
    """The request itself, and then one for each `--also`."""
    plain = replace(request, also=None)
    requests = [plain]
    for text in request.also or ():
        requests.append(_variant(plain, text))
    return requests


def _variant(request: Request, text: str) -> Request:
    try:
        words = tuple(shlex.split(text))
    except ValueError as error:
        raise CannotCheck(f"--also {text!r}: {error}.") from None
    if not words:
        raise CannotCheck('--also needs the arguments to add, as in --also "--mode joint".')
    if request.command:
        return replace(request, command=request.command + words)
    if request.entry:
        return _with_entry_flags(request, words)
    if is_notebook(request.path or ""):
        raise CannotCheck("A notebook takes no arguments, so --also cannot vary it. Leave out --also.")
    return replace(request, arguments=(request.arguments or ()) + words)


class _EntryFlags(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        for flag in ("--entry", "--init", "--reference", "--device"):
            self.add_argument(flag)
        self.add_argument("--steps", type=parse_steps)
        self.add_argument("--seed", type=int)
        for flag in ("--eval", "--input-grad"):
            self.add_argument(flag, action=argparse.BooleanOptionalAction)
        self.add_argument("--input", dest="inputs", action="append")

    def error(self, message: str) -> NoReturn:
        raise CannotCheck(f"With --entry, --also takes flags such as --eval, --init and --input: {message}.")


def _with_entry_flags(request: Request, words: tuple[str, ...]) -> Request:
    flags = vars(_EntryFlags().parse_args(words))
    if "inputs" in flags:
        flags["inputs"] = tuple(flags["inputs"])
    return replace(request, variant=shlex.join(words), **flags)
