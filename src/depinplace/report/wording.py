"""The sentences that several formats share."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace

from depinplace.findings import Finding, Place, Results, TargetResult, Verification

CUT_SHORT = "The run was cut short"
SUSPECT = (
    "This write overwrote a saved tensor. No backward pass has used it yet, and one that does will fail."
)
_MOST_LISTED = 10
_LEFT_OPEN = {
    "landlock": (
        "Sandbox: landlock. No overlay was available, so writes from native code and shell commands were "
        "refused. Their changes of modes and dates were real."
    ),
    "python": (
        "Sandbox: python. No better one was available, so only Python's file calls were contained. "
        "Native code (h5py, OpenCV, LMDB) and shell commands reached the real files."
    ),
    "none": "Sandbox: none. The program ran on the real files.",
}


def printable(text: str) -> str:
    """Spells out control characters, so that a file's text cannot steer a terminal."""
    return "".join(map(_printable_character, text))


def _printable_character(character: str) -> str:
    if character in "\n\t" or unicodedata.category(character) not in ("Cc", "Cf", "Cs", "Zl", "Zp"):
        return character
    return ascii(character)[1:-1]


def counted(number: int, noun: str, plural: str = "") -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number} {plural or noun + 's'}"


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_MOST_LISTED])
    if len(names) > _MOST_LISTED:
        return f"{shown} and {len(names) - _MOST_LISTED} more"
    return shown


def sentence(clause: str) -> str:
    return f"{clause.removesuffix('.')}."


def file_and_line(place: Place) -> str:
    return str(place).removesuffix(f":{place.column}")


def main_place(finding: Finding) -> Place | None:
    return finding.write or finding.saved or finding.backward


def problems(report: Results) -> list[str]:
    """Why the work, or a part of it, could not be done."""
    found = [about_target(target) for target in report.targets if target.error]
    if report.error:
        found.append(report.error)
    return found


def about_target(target: TargetResult) -> str:
    if target.status == "unchecked":
        if target.stopped and target.error.startswith(CUT_SHORT):
            return f"Could not check all of {target.name}: {_no_fault(target)}. {target.error}"
        return f"Could not check {target.name}. {target.error}"
    ran = f"Ran {target.name} {target.flags}".strip()
    ran += f" for {counted(target.backwards, 'backward pass', 'backward passes')}"
    if target.steps:
        ran += f" and {counted(target.steps, 'optimizer step')}"
    if target.stopped:
        ran += ", then stopped it (--steps says how far it runs)"
    if target.status == "clean":
        return f"{ran}: {_no_fault(target)}."
    return f"{ran}: faults found. {target.error}".rstrip()


def _no_fault(target: TargetResult) -> str:
    if target.stopped:
        return f"no fault in the first {counted(target.steps or target.backwards, 'step')}"
    return "no fault"


def about_verification(found: Verification) -> str:
    matched = (
        f"{counted(found.outputs, 'output')}, {counted(found.gradients, 'gradient')} and "
        f"{counted(found.values, 'other value')}"
    )
    result = f"{matched} match the reference, largest relative error {found.largest_error:.2g}."
    return {
        "plain": f"Verified on plain PyTorch ({found.device}): {result}",
        "bridged": f"Verified with the other faults still bridged by the tracer ({found.device}): {result}",
        "library": f"The suggested change was verified ({found.device}): {result}",
        "known-good": f"Compared with --reference ({found.device}): {result}",
        "compiled": "The repaired program also runs under torch.compile.",
        "unsafe": (
            f"Unsafe repairs get a weaker check ({found.device}): with them the faults are gone, the first loss "
            "matches, and no parameter loses its gradient."
        ),
    }[found.check]


def summary(report: Results) -> Iterator[str]:
    """All that follows the findings, apart from the targets."""
    yield from report.notes
    for level, left_open in _LEFT_OPEN.items():
        if any(target.sandbox == level for target in report.targets):
            yield left_open
    if report.suspects:
        yield (
            f"{counted(len(report.suspects), 'suspect')} overwrote a saved tensor that no backward pass has used "
            f"yet, and would break one that does: {_lines(report.suspects)}."
        )
    if report.never_ran:
        yield (
            "Not checked, as the run never reached this training code or in-place write: "
            f"{counted(len(report.never_ran), 'line')} ({_lines(report.never_ran)})."
        )
    if report.suppressed:
        yield f"{counted(report.suppressed, 'finding')} suppressed by `# depinplace: ignore`."
    if report.findings:
        yield _tally(report)
    yield from map(about_verification, _totals(report.verifications))
    if report.error:
        yield report.error


def _lines(places: Sequence[Place]) -> str:
    return listed(list(map(file_and_line, places)))


def _totals(verifications: Sequence[Verification]) -> list[Verification]:
    """There is one verification for each target."""
    totals: dict[tuple[str, str], Verification] = {}
    for found in verifications:
        total = totals.get((found.check, found.device), Verification(found.check, found.device))
        totals[found.check, found.device] = replace(
            found,
            outputs=total.outputs + found.outputs,
            gradients=total.gradients + found.gradients,
            values=total.values + found.values,
            largest_error=max(total.largest_error, found.largest_error),
        )
    return list(totals.values())


def _tally(report: Results) -> str:
    statuses = [finding.repair.status for finding in report.findings if finding.repair]
    repaired, proposed = statuses.count("applied"), statuses.count("proposed")
    left = len(report.findings) - repaired - proposed
    parts = []
    if repaired:
        parts.append(f"repaired {counted(repaired, 'faulty line')}")
    if proposed:
        parts.append(f"would repair {counted(proposed, 'faulty line')} (nothing was written)")
    if left:
        parts.append(counted(left, "faulty line remains", "faulty lines remain"))
    if report.harmless:
        parts.append(f"left {counted(report.harmless, 'harmless in-place line')} alone")
    return sentence("; ".join(parts).capitalize())
