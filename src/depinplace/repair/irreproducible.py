"""Guesses why two runs of the unedited program differ."""

from __future__ import annotations

import re

from depinplace.diagnosis.subject import Subject
from depinplace.protocol.errors import CannotCheck
from depinplace.sources.documents import Documents, display

# What may differ in each run, and is written in C, where it cannot be recorded.
_UNRECORDED = re.compile(
    r"""
      (?<!random)(?<!torch)\.seed\(\s*\)  # of a torch.Generator. Those of the modules are replayed.
    | \.(now|utcnow|today|getpid|uuid1|process_time)\(\s*\)
    | \b(os\.getrandom|as_completed|imap_unordered|mk[sd]?temp|torch\.empty)\(
    | /dev/u?random
    """,
    re.VERBOSE,
)
_MOST_LINES = 3


def likely_cause(subject: Subject, documents: Documents) -> str:
    """A sentence without its full stop. Empty if nothing suggests a cause."""
    if lines := _unrecorded_lines(subject, documents):
        return f"The cause may be at {', '.join(lines[:_MOST_LINES])}"
    if subject.result.device not in ("", "cpu"):
        return (
            "The cause may be GPU kernels that add in any order: try torch.use_deterministic_algorithms(True)"
        )
    return ""


def _unrecorded_lines(subject: Subject, documents: Documents) -> list[str]:
    found = []
    for path in sorted(subject.files):
        try:
            units = documents[path].units
        except CannotCheck:
            continue
        for unit in units:
            cell = "" if unit.cell is None else f":cell {unit.cell}"
            for number, line in enumerate(documents.text(unit).split("\n"), 1):
                code = line.partition("#")[0]
                if _UNRECORDED.search(code):
                    found.append(f"{display(path)}{cell}:{number}")
    return found
