"""The report that the Python interface returns."""

from __future__ import annotations

from dataclasses import dataclass

from depinplace.findings import Results
from depinplace.report import html, json_format, text


@dataclass(frozen=True)
class Report(Results):
    def to_json(self) -> str:
        return json_format.render(self)

    def __str__(self) -> str:
        return text.render(self)

    def _repr_html_(self) -> str:
        return html.render(self)
