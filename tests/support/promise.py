"""Holds `depinplace fix` to its promise on generated programs: what it writes is the same program on every path.

    python tests/support/promise.py 0 10000 --log FILE     # the seeds from 0 to 9,999; run it again to resume
    python tests/support/promise.py 17 --keep FOLDER

The verdict rests on the oracle alone. It takes paths that depinplace never ran, so only the rules guard them.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import oracle
import warm
from depinplace import pipeline
from depinplace.targets.target import Request
from generator import generate

GOOD = ("healthy", "repaired", "wrapped", "no gradient")
_LOW_PRECISION = 0.1  # bfloat16 rounds to 0.4%, and an edit may change the order of a sum


@dataclass(frozen=True)
class Verdict:
    word: str  # one of GOOD, or `declined`, `unchecked`, `missed`, `blamed`, `crashed` or `wrong`
    reason: str = ""


def is_faulty(program):
    plain = oracle.attempt(program.files)
    return plain is None or bool(oracle.difference(plain, oracle.observe(program.files, as_written=True)))


def change_of_meaning(program, repaired, is_complete=True):
    """Words for how the repaired files are another program, or "". Unless `is_complete`, faults may remain."""
    expected = oracle.observe(program.files, as_written=True)
    if found := _change(repaired, expected, as_written=not is_complete):
        return f"on the path that ran, {found}"
    for path in program.other_paths:
        if found := _change_on(path, program.files, repaired):
            return f"on the path '{path.name}', {found}"
    return ""


def _change_on(path, original, repaired):
    """What ran on plain PyTorch still has to. A path with faults of its own is compared as written."""
    outside = {path.script: path.outside} if path.outside else {}
    how = {"args": path.args, "script": path.script}
    expected = oracle.attempt(original | outside, as_written=True, **how)
    if expected is None:
        return ""
    plain = oracle.attempt(original | outside, **how)
    has_faults = plain is None or bool(oracle.difference(plain, expected))
    tolerance = _LOW_PRECISION if path.low_precision else 1e-4
    return _change(repaired | outside, expected, tolerance, as_written=has_faults, **how)


def _change(files, expected, tolerance=1e-4, **how):
    try:
        actual = oracle.observe(files, **how)
    except Exception as error:
        return f"it raises {error!r:.200}"
    return oracle.difference(actual, expected, tolerance)


def judge(program, report, repaired):
    faulty = is_faulty(program)
    if repaired != program.files and (change := change_of_meaning(program, repaired, report.exit_code == 0)):
        return Verdict("wrong", change)
    for note in report.notes:
        if "a bug in depinplace" in note:  # the other rules may still have repaired the program
            return Verdict("crashed", note)
    if report.exit_code == 2:
        return Verdict("unchecked")
    if not report.findings:
        return Verdict("missed" if faulty else "healthy")
    if not faulty:
        return Verdict("blamed")
    if report.exit_code == 1:
        return Verdict("no gradient" if "proves nothing" in str(report) else "declined")
    if repaired == program.files:
        return Verdict("wrong", "it is called repaired, and nothing was written")
    return Verdict("wrapped" if "saved_tensors_hooks" in report.diff else "repaired")


def write(files, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)


def fix(program, folder, servers):
    """Returns the report and the verdict."""
    write(program.files, folder)
    with contextlib.chdir(folder):
        report = pipeline.perform(pipeline.Job(Request(path=oracle.SCRIPT), repair=True), shared=servers)
    repaired = {name: (folder / name).read_text() for name in program.files}
    return report, judge(program, report, repaired)


def _keep(program, report, verdict, folder):
    write(program.files, folder / "project")
    write({path.script: path.outside for path in program.other_paths if path.outside}, folder / "outside")
    (folder / "report.txt").write_text(f"{verdict.word} {verdict.reason}\n\n{report}\n{report.diff}")


def _line_for(seed, servers, keep):
    program = generate(seed)
    with tempfile.TemporaryDirectory() as folder:
        report, verdict = fix(program, Path(folder), servers)
    if keep and verdict.word not in ("healthy", "repaired"):
        _keep(program, report, verdict, keep / str(seed))
    return f"{seed}\t{program.family}\t{verdict.word}\t{verdict.reason}"


def _logged_lines(log):
    if not log.is_file():
        return {}
    return {int(line.split()[0]): line for line in log.read_text().splitlines()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int, nargs="?")
    parser.add_argument("--keep", type=Path, help="a folder for the programs that are not plainly repaired")
    parser.add_argument(
        "--log", type=Path, default=os.devnull, help="verdicts so far; their seeds are skipped"
    )
    options = parser.parse_args()
    lines = _logged_lines(options.log)
    tally = Counter()
    with warm.servers() as servers, options.log.open("a", buffering=1) as log:
        for seed in range(options.first, options.end or options.first + 1):
            if seed not in lines:
                lines[seed] = _line_for(seed, servers, options.keep)
                print(lines[seed], file=log)
                print(lines[seed], flush=True)
            _, family, word, _ = lines[seed].split("\t")
            tally[family, word] += 1
    for (family, word), count in sorted(tally.items()):
        print(f"{family}s {word}: {count}")
    return any(word not in GOOD for _, word in tally)


if __name__ == "__main__":
    sys.exit(main())
