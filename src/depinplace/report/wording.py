"""The sentences that several formats share."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Sequence

from depinplace.findings import Results, TargetResult, Verification

_MOST_LISTED = 10
_LEFT_OPEN = {
    "landlock": (
        "Sandbox: landlock. This machine offers no overlay, so writes from native code and shell commands were "
        "refused. Their changes of modes and dates were real."
    ),
    "python": (
        "Sandbox: python. This machine offers no better one, so only Python's file calls were contained. "
        "Native code (h5py, OpenCV, LMDB) and shell commands reached the real files."
    ),
    "none": "Sandbox: none. The program ran on the real files.",
}


def printable(text: str) -> str:
    """Spells out control characters, so that a file's text cannot steer a terminal."""
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(
        c if c in "\n\t" or unicodedata.category(c) not in hidden else ascii(c)[1:-1] for c in text
    )


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def about_target(target: TargetResult) -> str:
    if target.status == "unchecked":
        return f"Could not check {target.name}. {target.error}"
    extent = counted(target.backwards, "backward pass", "backward passes")
    extent += f" and {counted(target.steps, 'optimizer step')}" if target.steps else ""
    ending = ", then stopped it (--steps runs it further)" if target.stopped else ""
    result = "no fault" if target.status == "clean" else "faults found"
    return f"Ran {target.name} {target.flags}".strip() + f" for {extent}{ending}: {result}."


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
            f"Unsafe repairs get a weaker check ({found.device}): their faults are gone, the first loss matches, "
            "and no parameter loses its gradient."
        ),
    }[found.check]


def summary(report: Results) -> Iterator[str]:
    """All that follows the findings, apart from the targets."""
    yield from report.notes
    for level, sentence in _LEFT_OPEN.items():
        if any(target.sandbox == level for target in report.targets):
            yield sentence
    if report.never_ran:
        lines = [str(place).rpartition(":")[0] for place in report.never_ran]
        more = f" and {len(lines) - _MOST_LISTED} more" if len(lines) > _MOST_LISTED else ""
        what = counted(len(lines), "in-place line")
        yield f"Not checked, as the run never reached a write there: {what} ({', '.join(lines[:_MOST_LISTED])}{more})."
    if report.suppressed:
        yield f"{counted(report.suppressed, 'finding')} suppressed by `# depinplace: ignore`."
    if report.findings:
        yield _tally(report)
    yield from map(about_verification, _totals(report.verifications))
    if report.error:
        yield report.error


def _totals(verifications: Sequence[Verification]) -> Iterator[Verification]:
    """There is one verification for each target."""
    for check, device in dict.fromkeys((found.check, found.device) for found in verifications):
        alike = [found for found in verifications if (found.check, found.device) == (check, device)]
        outputs, gradients, values = map(
            sum, zip(*((v.outputs, v.gradients, v.values) for v in alike), strict=True)
        )
        yield Verification(check, device, outputs, gradients, values, max(v.largest_error for v in alike))


def _tally(report: Results) -> str:
    statuses = [finding.repair.status if finding.repair else "" for finding in report.findings]
    repaired, proposed = statuses.count("applied"), statuses.count("proposed")
    left = len(statuses) - repaired - proposed
    parts = [f"repaired {counted(repaired, 'faulty line')}"] if repaired else []
    parts += [f"would repair {counted(proposed, 'faulty line')} (nothing was written)"] if proposed else []
    parts += [f"{counted(left, 'faulty line')} {'remains' if left == 1 else 'remain'}"] if left else []
    parts += [f"left {counted(report.harmless, 'harmless in-place line')} alone"] if report.harmless else []
    sentence = "; ".join(parts)
    return f"{sentence[0].upper()}{sentence[1:]}."
