"""One JSON object with the fields of `Results`."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from depinplace.findings import Results

SCHEMA = 1
_ONLY_IN_NOTEBOOKS = ("cell", "file_line")


def render(report: Results) -> str:
    fields = dataclasses.asdict(report, dict_factory=_object)
    return json.dumps({"schema": SCHEMA, "exit_code": report.exit_code, **fields}, indent=2) + "\n"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    for name in _ONLY_IN_NOTEBOOKS:
        if fields.get(name) is None:
            fields.pop(name, None)
    return fields
