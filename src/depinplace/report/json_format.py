"""One JSON object with the fields of `Results`."""

from __future__ import annotations

import dataclasses
import json

from depinplace.findings import Results

SCHEMA = 1
_IN_NOTEBOOKS = ("cell", "file_line")


def render(report: Results) -> str:
    fields = dataclasses.asdict(
        report, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None or k not in _IN_NOTEBOOKS}
    )
    return json.dumps({"schema": SCHEMA, "exit_code": report.exit_code, **fields}, indent=2) + "\n"
