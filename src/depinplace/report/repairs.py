"""The sentences about a finding's repair."""

from __future__ import annotations

from depinplace.findings import Finding


def about_repair(finding: Finding) -> str:
    repair = finding.repair
    if repair is None:
        return f"No repair passed verification: {finding.rejected}." if finding.rejected else ""
    lead = {
        "applied": "Repaired" if repair.safe else "Repaired (unsafe)",
        "proposed": "Repair" if repair.safe else "Unsafe repair",
        "needs-unsafe-fixes": "Unsafe repair, applied only with --unsafe-fixes",
        "suggested": "Installed packages are never edited. Verified change to suggest to the library",
    }[repair.status]
    return f"{lead}: {repair.description}. {repair.note}".strip()
