"""The Python interface."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypedDict

from typing_extensions import Unpack

from depinplace.diagnosis import explanation
from depinplace.findings import TargetResult
from depinplace.protocol.run import Outcome
from depinplace.report.public import Report


class _Options(TypedDict, total=False):
    """The options of the command line. `inputs` is one `--input` each, and `command` what follows `--`."""

    command: Sequence[str]
    entry: str
    init: str
    inputs: Sequence[str]
    reference: str
    also: Sequence[str]
    steps: int | Literal["all"]
    seed: int
    device: str
    eval: bool
    input_grad: bool
    timeout: float
    python: str | os.PathLike[str]
    sandbox: bool


def check(
    target: str | os.PathLike[str] | None = None, *, verbose: bool = False, **options: Unpack[_Options]
) -> Report:
    """`depinplace check`. What could not be checked is told in the report, whose `exit_code` is then 2."""
    return _perform(target, options, repair=False, verbose=verbose)


def fix(
    target: str | os.PathLike[str] | None = None,
    *,
    dry_run: bool = False,
    unsafe_fixes: bool | None = None,
    use: Sequence[str] = (),
    verbose: bool = False,
    **options: Unpack[_Options],
) -> Report:
    """`depinplace fix`. With `unsafe_fixes` None, the settings decide."""
    rules = _strings("use", use)
    return _perform(
        target, options, repair=True, dry_run=dry_run, unsafe_fixes=unsafe_fixes, use=rules, verbose=verbose
    )


def _perform(target: str | os.PathLike[str] | None, options: _Options, **job: Any) -> Report:
    # Imported here, as they would double the time that `trace` takes to start.
    from depinplace import pipeline
    from depinplace.targets.target import Request

    return pipeline.perform(pipeline.Job(Request(**_request_fields(target, options)), **job))


def _request_fields(target: str | os.PathLike[str] | None, options: _Options) -> dict[str, Any]:
    given: dict[str, Any] = dict(options)
    for name in ("command", "inputs", "also"):
        if given.get(name) is not None:
            given[name] = _strings(name, given[name])
    if given.get("python") is not None:
        given["python"] = os.fspath(given["python"])
    if target is not None:
        given["path"] = os.fspath(target)
    return given


def _strings(name: str, values: Sequence[str]) -> tuple[str, ...]:
    if isinstance(values, str):
        raise TypeError(f"{name} takes a list of strings, not one string")
    return tuple(map(os.fspath, values))


@contextmanager
def trace() -> Iterator[Report]:
    """Diagnoses the code in the `with` block, in this process. The report is filled in when the block ends.

    Backward gets the values that forward saw, so the block runs past its faults. Nothing is repaired.
    """
    from depinplace.runtime.programs import live

    report, outcome = Report(error="The traced block has not ended yet."), Outcome()
    error = "It ended in an exception."
    try:
        with live.traced(outcome):
            yield report
        error = ""
        if not outcome.extent.backwards and not outcome.trace.faults:
            error = "It reached no backward pass."
    finally:
        # The caller already holds the frozen report, so it is filled in where it is.
        vars(report).update(vars(_live_report(outcome, error)))


def _live_report(outcome: Outcome, error: str) -> Report:
    explainer = explanation.Explainer(lambda unit: "".join(linecache.getlines(unit.path)))
    groups = explanation.by_line(outcome.trace.faults)
    findings = tuple(explainer.finding(group) for group in groups if not explainer.is_suppressed(group[0]))
    status = "clean"
    if error:
        status = "unchecked"
    elif groups:
        status = "faulty"
    target = TargetResult(
        "the traced block", status, error, device=outcome.process.device, backwards=outcome.extent.backwards
    )
    sites = sorted(outcome.trace.suspects, key=lambda site: (site.unit.path, site.line))
    return Report(
        findings,
        (target,),
        suppressed=len(groups) - len(findings),
        runs=1,
        suspects=tuple(filter(None, map(explainer.place, sites))),
    )
