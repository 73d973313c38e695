"""Hands the verifier edits that no rule would offer.

A program marks them in comments, each of which gives the statement that replaces the one on its line:

    h += 1  # wrong: h.data += 1  # right: h = h + 1
"""

import re
from pathlib import Path

from depinplace.diagnosis import entries
from depinplace.repair.verdict import Verifier
from depinplace.sources.documents import Documents
from depinplace.targets.runs import Runner
from depinplace.targets.target import Request, resolve
from depinplace_codemods.edits import Edit, Splice
from depinplace_codemods.facts.places import Unit


def rejections(servers, path, marks, **options):
    """For each mark, why the edit with that mark is rejected. Empty where it passes."""
    documents = Documents()
    with Runner(servers) as runner:
        target = resolve(Request(path=path, **options), str(Path.cwd()), documents)
        (subject,) = entries.diagnose(runner, target, record=True)
        assert subject.faults and not subject.error, subject.error
        verifier = Verifier(runner, documents, [subject])
        return [verifier.verify([_edit(Path(path), mark)], traced=False).failure for mark in marks]


def _edit(path, mark):
    unit = Unit(str(path.resolve()))
    changes = []
    for number, line in enumerate(path.read_text().splitlines(), 1):
        if marked := re.search(f"# {mark}: ([^#]+)", line):
            indentation = len(line) - len(line.lstrip())
            changes.append(Splice(unit, number, indentation, len(line), marked[1].strip()))
    assert changes, f"{path} marks no edit as {mark}"
    return Edit(tuple(changes), description=mark, rank=0)
