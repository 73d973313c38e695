"""`--interactive`: shows each finding with its repairs, and asks which one to take. Nothing is written here."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from depinplace.findings import Finding
from depinplace.report import repairs, terminal, text, wording
from depinplace.report.text import Row

_HELP = """\
y - take repair 1
n - leave this line as it is
a - take the safe repair of this finding and of all later ones
q - leave this line and all later ones as they are
A number takes that repair. What you choose is verified together before anything is written.
"""


class _Offer(NamedTuple):
    rule: str
    safe: bool
    explanation: str
    diff: str


def choose(findings: Sequence[Finding]) -> list[str | None]:
    """For each finding, the rule whose repair was chosen, or None to leave it. The end of input means `q`."""
    chosen: list[str | None] = []
    answer = ""
    for number, finding in enumerate(findings, 1):
        offers = _offers(finding)
        if not offers:
            chosen.append(None)
            continue
        if answer not in ("a", "q"):
            terminal.show(_rows(finding, offers))
            answer = _ask(f"({number}/{len(findings)})", offers)
        chosen.append(_rule_for(answer, offers))
    return chosen


def _offers(finding: Finding) -> list[_Offer]:
    offers = []
    repair = finding.repair
    if repair and repair.status in ("proposed", "needs-unsafe-fixes"):
        explanation = f"{wording.sentence(repair.description)} {repair.note}".strip()
        offers.append(_Offer(repair.rule, repair.safe, explanation, repair.diff))
    for other in finding.alternatives:
        offers.append(_Offer(other.rule, other.safe, repairs.with_consequences(other), other.diff))
    return offers


def _rows(finding: Finding, offers: Sequence[_Offer]) -> Iterator[Row]:
    yield Row("")
    yield from text.fault_rows(finding)
    for number, offer in enumerate(offers, 1):
        if offer.safe:
            yield Row(f"  {number}. {offer.rule}: {offer.explanation}", "bold")
        else:
            yield Row(f"  {number}. {offer.rule} (unsafe): {offer.explanation}", "yellow")
        yield from text.diff_rows(offer.diff, indent="     ")


def _ask(position: str, offers: Sequence[_Offer]) -> str:
    numbers = [str(number) for number in range(1, len(offers) + 1)]
    answers = ["y", "n", *numbers, "a", "q"]
    while True:
        terminal.log(f"{position} Take repair 1 [{','.join(answers)},?]? ")
        line = sys.stdin.readline()
        if not line:
            terminal.log("\n")
            return "q"
        answer = line.strip().lower()
        if answer in answers:
            return answer
        terminal.log(_HELP)


def _rule_for(answer: str, offers: Sequence[_Offer]) -> str | None:
    if answer.isdigit():
        return offers[int(answer) - 1].rule
    # `a` also answers for findings that were not shown, so it never changes the mathematics.
    if answer == "y" or (answer == "a" and offers[0].safe):
        return offers[0].rule
    return None
