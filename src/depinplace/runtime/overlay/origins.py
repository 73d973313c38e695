"""Places a run of edited source in the lines of the original."""

from __future__ import annotations

from depinplace.protocol.run import Plan
from depinplace.runtime.python.sites import Sites
from depinplace_codemods.facts.places import Line


def original_lines(plan: Plan, sites: Sites) -> tuple[Line, ...]:
    """The user's current stack, as lines of the source before any edit."""
    lines = []
    for site in sites.current().sites:
        origins = plan.replay.origins.get(site.unit, ()) if plan.replay else ()
        lines.append((site.unit, origins[site.line - 1] if site.line <= len(origins) else site.line))
    return tuple(lines)
