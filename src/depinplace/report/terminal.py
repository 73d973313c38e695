"""Writes to the terminal: in colour and with progress where a person is watching, and plain elsewhere."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from depinplace.findings import Results
from depinplace.report import github, text, wording

_QUIET_SECONDS = 15


@contextmanager
def progress(verbose: bool, spinner: bool = True) -> Iterator[Callable[[str], None]]:
    """Gives the function that says what the tool is doing."""
    if verbose:
        yield lambda message: log(f"{message}\n")
        return
    if not spinner or not sys.stderr.isatty():
        yield _now_and_then()
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("Starting") as status:
        yield lambda message: status.update(Text(wording.printable(message)))


def _now_and_then() -> Callable[[str], None]:
    """For a log, where quick work leaves no line of progress, and long work a few."""
    last_shown = time.monotonic()

    def say(message: str) -> None:
        nonlocal last_shown
        if time.monotonic() - last_shown >= _QUIET_SECONDS:
            log(f"{wording.printable(message)}\n")
            last_shown = time.monotonic()

    return say


def _in_colour(rows: Iterable[text.Row], stream: TextIO) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(file=stream, soft_wrap=True)
    for row in rows:
        console.print(Text(wording.printable(row.text), style=row.style))


def log(output: str) -> None:
    """Writes text that may come from the user's files or program to stderr."""
    if os.environ.get("GITHUB_ACTIONS"):
        output = github.defused(output)
    print(output, end="", file=sys.stderr, flush=True)


def show(rows: Iterable[text.Row]) -> None:
    """On stderr, as stdout is kept for what other programs read."""
    if sys.stderr.isatty():
        _in_colour(rows, sys.stderr)
        return
    for row in rows:
        log(f"{wording.printable(row.text)}\n")


def explain(report: Results) -> None:
    show(text.rows(report))


def show_diff(diff: str) -> None:
    if sys.stdout.isatty():
        _in_colour(text.diff_rows(diff), sys.stdout)
    else:
        write(diff)


def write(output: str) -> None:
    """Byte for byte, as `git apply` needs a diff."""
    sys.stdout.buffer.write(output.encode("utf-8", "surrogateescape"))
    sys.stdout.buffer.flush()
