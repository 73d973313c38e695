"""Injects faults into scratch copies of torchvision, timm and transformers, and scores the repairs.

python benchmarks/injection.py [--per-model 5] [--only timm/cait]
"""

import argparse
import contextlib
import importlib.util
import itertools
import os
import random
import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from architectures import ARCHITECTURES, Architecture
from depinplace import pipeline
from depinplace.report.public import Report
from depinplace.targets.servers import Servers
from depinplace.targets.target import Request
from mutations import Mutation, blanket_rewrite, mutations

Numbers = dict[str, torch.Tensor]
_REJECTED = re.compile("modified by an inplace|modified inplace|used in an in-place|single memory location")
_MOST_TRIES = 30
_FILE = "scratch_model.py"


def tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for member in members for tensor in tensors(member)]


def numbers(source: str, model: Architecture, context: Callable[[], Any] = contextlib.nullcontext) -> Numbers:
    """Outputs, parameters and gradients on plain PyTorch, with weights and inputs that the tool never saw."""
    Path(_FILE).write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location("scratch_model", os.path.abspath(_FILE))
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(source, os.path.abspath(_FILE), "exec"), vars(module))
    torch.manual_seed(123)
    net = module.build().train()
    for parameter in net.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
    with context():
        outputs = tensors(net(eval(model.input)))
        if torch.is_grad_enabled():
            generator = torch.Generator().manual_seed(1)
            sum((out * torch.randn(out.shape, generator=generator)).sum() for out in outputs).backward()
    found = {f"value output {index}": out.detach() for index, out in enumerate(outputs)}
    found |= {f"value {name}": parameter.detach() for name, parameter in net.named_parameters()}
    return found | {f"grad {name}": p.grad for name, p in net.named_parameters() if p.grad is not None}


def agree(got: Numbers, want: Numbers, prefix: str = "") -> bool:
    names = [name for name in want if name.startswith(prefix)]
    largest = max((float(want[name].abs().max()) for name in names if name.startswith("grad")), default=0.0)
    return all(
        name in got
        and got[name].shape == want[name].shape
        and (got[name] - want[name]).abs().max() <= 1e-4 * want[name].abs().max() + 1e-6 * largest
        for name in names
    )


def score(run: Callable[[], Numbers], oracle: Numbers) -> str:
    try:
        return "right" if agree(run(), oracle) else "wrong"
    except Exception:
        return "fails"


def cloning_on_pack() -> Any:
    return torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved)


def untouched(source: str, model: Architecture) -> tuple[Numbers, set[int]]:
    ran: set[int] = set()

    def note(frame: Any, event: str, arg: Any) -> Any:
        if not frame.f_code.co_filename.endswith(_FILE) or frame.f_code.co_name == "<module>":
            return None
        ran.add(frame.f_lineno)
        return note

    sys.settrace(note)
    try:
        return numbers(source, model), ran
    finally:
        sys.settrace(None)


def oracle_for(faulty: str, model: Architecture, original: Numbers) -> Numbers | None:
    """None unless PyTorch rejects the program, and something other than depinplace knows its gradients."""
    try:
        numbers(faulty, model)
        return None
    except Exception as error:
        if not _REJECTED.search(str(error)):
            return None
        raises_in_backward = "needed for gradient computation" in str(error)
    with contextlib.suppress(Exception):
        forward = numbers(faulty, model, cloning_on_pack if raises_in_backward else torch.no_grad)
        if agree(forward, original, "value"):
            return original
        return forward if raises_in_backward and all(t.isfinite().all() for t in forward.values()) else None
    return None


def faults(source: str, model: Architecture) -> Iterator[tuple[Mutation, Numbers]]:
    """Takes the kinds in turn, so that the commonest does not crowd out the others."""
    original, ran = untouched(source, model)
    by_kind = defaultdict(list)
    for mutation in dict.fromkeys(mutations(source, ran)):
        by_kind[mutation.kind].append(mutation)
    rng = random.Random(model.name)
    shuffled = [rng.sample(alike, len(alike)) for alike in rng.sample(list(by_kind.values()), len(by_kind))]
    in_turn = filter(None, itertools.chain(*itertools.zip_longest(*shuffled)))
    for mutation in itertools.islice(in_turn, _MOST_TRIES):
        if (oracle := oracle_for(mutation.applied(source), model, original)) is not None:
            yield mutation, oracle


def anomaly_names(faulty: str, model: Architecture, line: int) -> bool:
    """Whether the injected line is anywhere in what `detect_anomaly` prints."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            numbers(faulty, model, lambda: torch.autograd.detect_anomaly(check_nan=False))
        except RuntimeError:
            said = traceback.format_exc() + "".join(str(warning.message) for warning in caught)
            return f'{_FILE}", line {line},' in said
    return False


def tool(source: str, model: Architecture, servers: Servers, repair: bool) -> Report:
    Path(_FILE).write_text(source, encoding="utf-8")
    request = Request(path=_FILE, entry="build", init="", inputs=(model.input,))
    return pipeline.perform(pipeline.Job(request, repair), shared=servers)


def measure(model: Architecture, servers: Servers, limit: int, tally: dict[str, Counter[str]]) -> None:
    source = model.source()
    healthy = tool(source, model, servers, repair=False)
    tally["untouched models"][["clean", "blamed", "unchecked"][healthy.exit_code]] += 1
    if healthy.exit_code:
        print(model.name, healthy, flush=True)
        return
    for mutation, oracle in itertools.islice(faults(source, model), limit):
        faulty = mutation.applied(source)
        report = tool(faulty, model, servers, repair=True)
        repaired = Path(_FILE).read_text(encoding="utf-8")
        result = "declined" if report.exit_code else score(lambda: numbers(repaired, model), oracle)  # noqa: B023
        named = any(finding.write and finding.write.line == mutation.line for finding in report.findings)
        allowing = torch.autograd.graph.allow_mutation_on_saved_tensors
        results = {
            "depinplace": result,
            "depinplace, last-resort wrapper": str("saved_tensors_hooks" in report.diff),
            "depinplace names the injected line": str(named),
            "blanket rewrite": score(lambda: numbers(blanket_rewrite(faulty), model), oracle),  # noqa: B023
            "allow_mutation_on_saved_tensors": score(lambda: numbers(faulty, model, allowing), oracle),  # noqa: B023
            "detect_anomaly names the injected line": str(anomaly_names(faulty, model, mutation.line)),
            "kinds": mutation.kind,
            "architectures": model.name,
        }
        for name, word in results.items():
            tally[name][word] += 1
        print(f"{result:9}{model.name}:{mutation.line} runs={report.runs} {mutation.code[:110]}", flush=True)
        if result != "right" or "saved_tensors_hooks" in report.diff:
            print(report, report.diff, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-model", type=int, default=5)
    parser.add_argument("--only", default="", help="a regular expression for the architectures")
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    warnings.simplefilter("ignore")
    tally: dict[str, Counter[str]] = defaultdict(Counter)
    chosen = [model for model in ARCHITECTURES if re.search(options.only, model.name)]
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.closing(Servers(always=[f"import {model.module}" for model in chosen])) as servers,
    ):
        for model in chosen:
            measure(model, servers, options.per_model, tally)
    print(f"torch {torch.__version__}; faults in {len(tally.pop('architectures', ()))} architectures")
    for name, counts in tally.items():
        print(f"{name}: {dict(counts.most_common())}")


if __name__ == "__main__":
    main()
