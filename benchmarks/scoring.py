"""What the benchmarks of repairs share."""

import argparse
import json
import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

import torch

from depinplace.report.public import Report

Answers = dict[str, str | bool | float]  # for one program, by question


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    def absolute(path: str) -> Path:
        return Path(path).resolve()

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="a regular expression for the names to run")
    parser.add_argument("--keep", type=absolute, help="a folder for the faulty programs and their reports")
    parser.add_argument("--log", type=absolute, help="a file of results; programs in it are not run again")
    return parser


class Tally:
    """Counts the answers to each of several questions. With a log, a run resumes where the last one ended."""

    def __init__(self, log: Path | None) -> None:
        self._log = log
        self._programs: dict[str, Answers] = {}
        if log and log.exists():
            self._programs.update(map(json.loads, log.read_text().splitlines()))

    def __contains__(self, name: str) -> bool:
        return name in self._programs

    def add(self, name: str, answers: Answers) -> None:
        self._programs[name] = answers
        if self._log:
            with self._log.open("a") as log:
                print(json.dumps([name, answers]), file=log)

    def add_healthy(self, name: str, report: Report) -> None:
        """For the report on a program that has no fault."""
        self.add(name, {"healthy programs": ("clean", "blamed", "unchecked")[report.exit_code]})
        if report.exit_code:
            print(name, report, flush=True)

    def __str__(self) -> str:
        by_question = defaultdict(list)
        for answers in self._programs.values():
            for question, answer in answers.items():
                by_question[question].append(answer)
        lines = [f"torch {torch.__version__}"]
        for question, given in sorted(by_question.items()):
            lines.append(f"{question}: {_summary(given)}")
        return "\n".join(lines)


def _summary(answers: list) -> str:
    if not isinstance(answers[0], float):
        return str(dict(Counter(answers).most_common()))
    ordered = sorted(answers)
    count = len(ordered)
    low, median, high = ordered[count // 10], ordered[count // 2], ordered[count * 9 // 10]
    return f"median {median:.3f} of {count}, the middle 80% from {low:.3f} to {high:.3f}"


def is_wrapped(report: Report) -> bool:
    return "saved_tensors_hooks" in report.diff


def anomaly_output(run: Callable[[], object]) -> str:
    """All that PyTorch prints under `detect_anomaly`: the traceback of the error, and that of the forward call."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with torch.autograd.detect_anomaly(check_nan=False):
                run()
        except RuntimeError:
            return traceback.format_exc() + "".join(str(warning.message) for warning in caught)
    return ""
