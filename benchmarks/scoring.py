"""What the benchmarks of repairs share."""

import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable

import torch

from depinplace.report.public import Report


class Tally:
    """Counts the answers to each of several questions."""

    def __init__(self) -> None:
        self._counts: dict[str, Counter[object]] = defaultdict(Counter)

    def add(self, question: str, answer: object) -> None:
        self._counts[question][answer] += 1

    def add_healthy(self, question: str, name: str, report: Report) -> None:
        """For the report on a program that has no fault."""
        self.add(question, ("clean", "blamed", "unchecked")[report.exit_code])
        if report.exit_code:
            print(name, report, flush=True)

    def __str__(self) -> str:
        lines = [f"torch {torch.__version__}"]
        for question, counts in sorted(self._counts.items()):
            lines.append(f"{question}: {dict(counts.most_common())}")
        return "\n".join(lines)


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
