"""Injects faults into scratch copies of torchvision, timm and transformers, and scores the repairs.

    python benchmarks/injection.py [--only timm/cait] [--keep FOLDER] [--log FILE]

It needs those three libraries. The oracle shares no code with depinplace.
"""

import contextlib
import functools
import importlib.util
import itertools
import os
import random
import re
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))

import warm
from architectures import ARCHITECTURES, Architecture
from depinplace import pipeline
from depinplace.report.public import Report
from depinplace.targets.servers import Servers
from depinplace.targets.target import Request
from mutations import Mutation, blanket_rewrite, mutations
from oracle import cloning_on_pack
from scoring import Answers, Tally, anomaly_output, argument_parser, is_wrapped

Numbers = dict[str, torch.Tensor]
Context = Callable[[], contextlib.AbstractContextManager[Any]]
_REJECTED = re.compile("modified by an inplace|modified inplace|used in an in-place|single memory location")
_FAULTS_PER_MODEL = 5
_MOST_TRIES = 30
_TIMED_ROUNDS = 5
_FILE = "scratch_model.py"


class Fault(NamedTuple):
    mutation: Mutation
    source: str
    oracle: Numbers
    keeps_meaning: bool  # the untouched source is then the repair that an expert would write


def tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return []
    found = []
    for member in value:
        found += tensors(member)
    return found


def build(source: str) -> torch.nn.Module:
    """The model, with weights that the tool never saw."""
    Path(_FILE).write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location("scratch_model", os.path.abspath(_FILE))
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(_compiled(source), vars(module))
    torch.manual_seed(123)
    net = module.build().train()
    for parameter in net.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
    return net


@functools.lru_cache(8)
def _compiled(source: str) -> CodeType:
    return compile(source, os.path.abspath(_FILE), "exec")


def step(net: torch.nn.Module, model: Architecture) -> list[torch.Tensor]:
    """The outputs get random weights, as a plain sum has no gradient through a normalisation."""
    outputs = tensors(net(eval(model.input)))
    if torch.is_grad_enabled():
        generator = torch.Generator().manual_seed(1)
        loss = sum((out * torch.randn(out.shape, generator=generator)).sum() for out in outputs)
        loss.backward()
    return outputs


def numbers(source: str, model: Architecture, context: Context = contextlib.nullcontext) -> Numbers:
    """Outputs, parameters and gradients on plain PyTorch."""
    net = build(source)
    with context():
        outputs = step(net, model)
    found = {f"value output {index}": out.detach() for index, out in enumerate(outputs)}
    for name, parameter in net.named_parameters():
        found[f"value {name}"] = parameter.detach()
        if parameter.grad is not None:
            found[f"grad {name}"] = parameter.grad
    return found


def step_ratio(repaired: str, expert: str, model: Architecture) -> float:
    """The CPU time of a step of the repaired model over that of the expert's, with the two taking turns."""

    def seconds(net: torch.nn.Module) -> float:
        start = time.process_time()
        step(net, model)
        return time.process_time() - start

    ours, theirs = build(repaired), build(expert)
    step(ours, model)  # the first step allocates the gradients
    step(theirs, model)
    return statistics.median(seconds(ours) / seconds(theirs) for _ in range(_TIMED_ROUNDS))


def agree(got: Numbers, want: Numbers, prefix: str = "") -> bool:
    """Compares those whose names have the prefix. A gradient far below the largest is rounding noise."""
    sizes = {name: float(want[name].abs().max()) for name in want if name.startswith(prefix)}
    largest_gradient = max((size for name, size in sizes.items() if name.startswith("grad")), default=0.0)
    for name, size in sizes.items():
        if name not in got or got[name].shape != want[name].shape:
            return False
        is_close = (got[name] - want[name]).abs().max() <= 1e-4 * size + 1e-6 * largest_gradient
        if not is_close:
            return False
    return True


def score(
    source: str, model: Architecture, oracle: Numbers, context: Context = contextlib.nullcontext
) -> str:
    try:
        found = numbers(source, model, context)
    except Exception:
        return "fails"
    return "right" if agree(found, oracle) else "wrong"


def untouched(model: Architecture) -> tuple[Numbers, set[int]]:
    """The model's numbers, and the lines that ran in its functions."""
    ran: set[int] = set()

    def note(frame: Any, event: str, arg: Any) -> Any:
        if not frame.f_code.co_filename.endswith(_FILE) or frame.f_code.co_name == "<module>":
            return None
        ran.add(frame.f_lineno)
        return note

    sys.settrace(note)
    try:
        return numbers(model.source, model), ran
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
    try:
        as_written = numbers(faulty, model, cloning_on_pack if raises_in_backward else torch.no_grad)
    except Exception:
        return None
    if agree(as_written, original, "value"):
        return original
    if raises_in_backward and all(tensor.isfinite().all() for tensor in as_written.values()):
        return as_written
    return None


def faults(model: Architecture) -> Iterator[Fault]:
    """Takes the kinds in turn, so that the commonest does not crowd out the others."""
    original, ran = untouched(model)
    by_kind = defaultdict(list)
    for mutation in dict.fromkeys(mutations(model.source, ran)):
        by_kind[mutation.kind].append(mutation)
    rng = random.Random(model.name)
    shuffled = [rng.sample(alike, len(alike)) for alike in rng.sample(list(by_kind.values()), len(by_kind))]
    in_turn = filter(None, itertools.chain(*itertools.zip_longest(*shuffled)))
    for mutation in itertools.islice(in_turn, _MOST_TRIES):
        faulty = mutation.applied(model.source)
        if oracle := oracle_for(faulty, model, original):
            yield Fault(mutation, faulty, oracle, keeps_meaning=oracle is original)


def run_tool(source: str, model: Architecture, servers: Servers, repair: bool) -> Report:
    Path(_FILE).write_text(source, encoding="utf-8")
    request = Request(path=_FILE, entry="build", init="", inputs=(model.input,))
    return pipeline.perform(pipeline.Job(request, repair), shared=servers)


def answers_of_peers(model: Architecture, fault: Fault) -> Answers:
    allowing = torch.autograd.graph.allow_mutation_on_saved_tensors
    printed = anomaly_output(lambda: numbers(fault.source, model))
    return {
        "blanket rewrite": score(blanket_rewrite(fault.source), model, fault.oracle),
        "allow_mutation_on_saved_tensors": score(fault.source, model, fault.oracle, allowing),
        "detect_anomaly names the injected line": f'{_FILE}", line {fault.mutation.line},' in printed,
    }


def measure(model: Architecture, fault: Fault, servers: Servers, keep: Path | None) -> Answers:
    mutation = fault.mutation
    report = run_tool(fault.source, model, servers, repair=True)
    repaired = Path(_FILE).read_text(encoding="utf-8")
    result = "declined"
    if report.exit_code == 0:
        result = score(repaired, model, fault.oracle)
    manner = "wrapped" if is_wrapped(report) else "plain"
    writes = [finding.write.line for finding in report.findings if finding.write]

    answers = answers_of_peers(model, fault)
    answers["kinds"] = mutation.kind
    answers["depinplace"] = result
    answers["depinplace names the injected line"] = mutation.line in writes
    if result == "right":
        answers["its right repairs"] = manner
    if result == "right" and fault.keeps_meaning:
        answers["a step against the untouched model's"] = step_ratio(repaired, model.source, model)

    print(f"{result:9}{manner:8}{model.name}:{mutation.line} {mutation.code[:100]}", flush=True)
    if keep:
        folder = keep / f"{model.name.replace('/', '-')}-{mutation.line}-{mutation.kind}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _FILE).write_text(fault.source, encoding="utf-8")
        (folder / "report.txt").write_text(f"--input {model.input!r}\n{report}\n{report.diff}")
    return answers


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.simplefilter("ignore")
    tally = Tally(options.log)
    chosen = [model for model in ARCHITECTURES if re.search(options.only, model.name)]
    imports = [f"import {model.module}" for model in chosen]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), warm.servers(*imports) as servers:
        for model in chosen:
            if model.name not in tally:
                tally.add_healthy(model.name, run_tool(model.source, model, servers, repair=False))
            injected = itertools.islice(faults(model), _FAULTS_PER_MODEL)
            for number, fault in enumerate(injected, 1):
                name = f"{model.name}-{number}"
                if name not in tally:
                    tally.add(name, measure(model, fault, servers, options.keep))
    print(tally)


if __name__ == "__main__":
    main()
