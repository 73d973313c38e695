"""Breaks the training loops in healthy_loops/ in the ways people do, and scores the repairs.

    python benchmarks/loops.py [--only sac] [--keep FOLDER] [--log FILE]

A repair is right if it gives the numbers of one of the broken loop's meanings, none of which comes from
depinplace. The first is the loop as written: with every graph retained, and a copy of all that is saved for
backward. The others undo a mistake: the healthy loop, and for a loop with two mistakes, a loop with one of them
as written.
"""

import ast
import contextlib
import itertools
import random
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))

import mistakes
import oracle
import warm
from depinplace import pipeline
from depinplace.report.public import Report
from depinplace.targets.servers import Servers
from depinplace.targets.target import Request
from mutations import blanket_rewrite
from scoring import Answers, Tally, anomaly_output, argument_parser, is_wrapped

_HEALTHY = Path(__file__).resolve().parent / "healthy_loops"
_PAIRS_PER_LOOP = 2
_FREED_GRAPH = "through the graph a second time"
_AUTOGRAD_ERROR = re.compile(f"{_FREED_GRAPH}|modified by an inplace|in an in-place|[Ii]nference tensor")


@dataclass(frozen=True)
class BrokenLoop:
    name: str
    kind: str
    tree: ast.Module
    restored: list[dict]  # what the oracle sees of the loop with one mistake undone, or both

    @property
    def source(self) -> str:
        return ast.unparse(self.tree) + "\n"

    @property
    def family(self) -> str:
        """The first word of the healthy loop's file name."""
        return re.split("[_-]", self.name)[0]


def error_of(tree: ast.Module) -> str:
    """What autograd says to the program, or "" if it runs or fails for another reason."""
    try:
        oracle.execute(ast.unparse(tree))
    except Exception as error:
        return str(error) if _AUTOGRAD_ERROR.search(str(error)) else ""
    return ""


def as_written(tree: ast.Module) -> dict | None:
    """What the oracle sees of the loop, or None if PyTorch refuses one of its operations."""
    return oracle.attempt(ast.unparse(mistakes.retaining_graphs(tree)), as_written=True)


def kind_of(mistake: mistakes.Mistake) -> str:
    return mistake.__name__.replace("_", " ")


def broken_once(tree: ast.Module) -> Iterator[tuple[str, ast.Module]]:
    for mistake in mistakes.MISTAKES:
        kind = kind_of(mistake)
        for changed in mistakes.variants(tree, mistake):
            error = error_of(changed)
            if error:
                yield kind, changed
            if _FREED_GRAPH in error:
                retaining = mistakes.retaining_graphs(changed)
                if error_of(retaining):
                    yield kind, retaining


def broken_twice(singles: list[tuple[str, ast.Module]], rng: random.Random) -> Iterator[ast.Module]:
    """Adds to a broken loop a mistake of another kind, which also breaks the healthy loop."""
    kinds = {kind for kind, _ in singles}
    for kind, tree in rng.sample(singles, len(singles)):
        for mistake in rng.sample(mistakes.MISTAKES, len(mistakes.MISTAKES)):
            if kind_of(mistake) not in kinds - {kind}:
                continue
            if failing := list(filter(error_of, mistakes.variants(tree, mistake))):
                yield rng.choice(failing)
                break


def broken_loops(path: Path) -> Iterator[BrokenLoop]:
    tree = ast.parse(path.read_text())
    healthy = oracle.observe(path.read_text())
    singles = list(broken_once(tree))
    pairs = itertools.islice(broken_twice(singles, random.Random(path.stem)), _PAIRS_PER_LOOP)
    half_restored = list(filter(None, (as_written(changed) for _, changed in singles)))
    distinct = {}
    for kind, changed in singles:
        distinct.setdefault(ast.unparse(changed), (kind, changed, [healthy]))
    for changed in pairs:
        distinct.setdefault(ast.unparse(changed), ("two mistakes", changed, [healthy, *half_restored]))
    for number, fields in enumerate(distinct.values(), 1):
        yield BrokenLoop(f"{path.stem}-{number}", *fields)


def score(source: str, meanings: list[dict], context=contextlib.nullcontext) -> str:
    with context():
        seen = oracle.attempt(source)
    if seen is None:
        return "fails"
    for meaning in meanings:
        if not oracle.difference(seen, meaning):
            return "right"
    return "wrong"


def run_tool(source: str, servers: Servers, repair: bool) -> tuple[Report, str]:
    """Returns the report, and the source that is left. The oracle runs with another seed."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        script = Path(oracle.SCRIPT)
        script.write_text(source)
        job = pipeline.Job(Request(path=oracle.SCRIPT, seed=1), repair, unsafe_fixes=True)
        return pipeline.perform(job, shared=servers), script.read_text()


def is_safe(report: Report) -> bool:
    return all(finding.repair.safe for finding in report.findings if finding.repair)


def verdict(report: Report, repaired: str, written: dict | None, meanings: list[dict]) -> str:
    """A safe repair promises the loop as written. An unsafe one may also undo a mistake."""
    if report.exit_code:
        return "declined"
    if written and is_safe(report):
        meanings = [written]
    return "right" if score(repaired, meanings) == "right" else "wrong"


def lines_named(report: Report) -> set[int]:
    lines = set()
    for finding in report.findings:
        for place in filter(None, (finding.write, finding.saved, finding.backward)):
            lines.add(place.line)
    return lines


def manner_of(report: Report) -> str:
    if is_wrapped(report):
        return "wrapped"
    return "plain" if is_safe(report) else "unsafe"


def answers_of_peers(loop: BrokenLoop, meanings: list[dict]) -> Answers:
    allowing = torch.autograd.graph.allow_mutation_on_saved_tensors
    answers: Answers = {
        "blanket rewrite": score(blanket_rewrite(loop.source), meanings),
        "allow_mutation_on_saved_tensors": score(loop.source, meanings, allowing),
    }
    if blamed := mistakes.blamed_lines(loop.tree):
        printed = anomaly_output(lambda: oracle.execute(loop.source))
        shown = set(map(int, re.findall(r'"<program>", line (\d+)', printed)))
        answers["detect_anomaly names a changed line"] = bool(blamed & shown)
    return answers


def measure(loop: BrokenLoop, servers: Servers, keep: Path | None) -> Answers:
    written = as_written(loop.tree)
    meanings = list(filter(None, (written, *loop.restored)))
    report, repaired = run_tool(loop.source, servers, repair=True)
    result = verdict(report, repaired, written, meanings)

    answers = answers_of_peers(loop, meanings)
    answers["depinplace"] = result
    answers[f"depinplace on '{loop.kind}'"] = result
    answers[f"depinplace on the family '{loop.family}'"] = result
    if result == "right":
        answers["its right repairs"] = manner_of(report)
    if blamed := mistakes.blamed_lines(loop.tree):
        answers["depinplace names a changed line"] = bool(blamed & lines_named(report))

    print(f"{result:9}{manner_of(report):8}{loop.name} ({loop.kind}; {report.runs} runs)", flush=True)
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
        (keep / f"{loop.name}.py").write_text(loop.source)
        (keep / f"{loop.name}.txt").write_text(f"{report}\n{report.diff}")
    return answers


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    tally = Tally(options.log)
    with warm.servers() as servers:
        for path in sorted(_HEALTHY.glob("*.py")):
            if not re.search(options.only, path.stem):
                continue
            if path.stem not in tally:
                report, _ = run_tool(path.read_text(), servers, repair=False)
                tally.add_healthy(path.stem, report)
            for loop in broken_loops(path):
                if loop.name not in tally:
                    tally.add(loop.name, measure(loop, servers, options.keep))
    print(tally)


if __name__ == "__main__":
    main()
