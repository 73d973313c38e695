"""Injects faults into scratch copies of torchvision, timm and transformers, and scores the repairs.

    python benchmarks/injection.py [--per-model 5] [--only timm/cait] [--keep FOLDER]

It needs those three libraries. The oracle shares no code with depinplace.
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
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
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
from scoring import Tally, anomaly_output

Numbers = dict[str, torch.Tensor]
Context = Callable[[], contextlib.AbstractContextManager[Any]]
_REJECTED = re.compile("modified by an inplace|modified inplace|used in an in-place|single memory location")
_MOST_TRIES = 30
_FILE = "scratch_model.py"


class Fault(NamedTuple):
    mutation: Mutation
    source: str
    oracle: Numbers


def tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return []
    return [tensor for member in value for tensor in tensors(member)]


def numbers(source: str, model: Architecture, context: Context = contextlib.nullcontext) -> Numbers:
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


def faults(source: str, model: Architecture) -> Iterator[Fault]:
    """Takes the kinds in turn, so that the commonest does not crowd out the others."""
    original, ran = untouched(source, model)
    by_kind = defaultdict(list)
    for mutation in dict.fromkeys(mutations(source, ran)):
        by_kind[mutation.kind].append(mutation)
    rng = random.Random(model.name)
    shuffled = [rng.sample(alike, len(alike)) for alike in rng.sample(list(by_kind.values()), len(by_kind))]
    in_turn = filter(None, itertools.chain(*itertools.zip_longest(*shuffled)))
    for mutation in itertools.islice(in_turn, _MOST_TRIES):
        faulty = mutation.applied(source)
        if oracle := oracle_for(faulty, model, original):
            yield Fault(mutation, faulty, oracle)


def tool(source: str, model: Architecture, servers: Servers, repair: bool) -> Report:
    Path(_FILE).write_text(source, encoding="utf-8")
    request = Request(path=_FILE, entry="build", init="", inputs=(model.input,))
    return pipeline.perform(pipeline.Job(request, repair), shared=servers)


def measure(model: Architecture, fault: Fault, servers: Servers, tally: Tally, keep: Path | None) -> None:
    mutation, faulty, oracle = fault
    report = tool(faulty, model, servers, repair=True)
    result = "declined"
    if report.exit_code == 0:
        result = score(Path(_FILE).read_text(encoding="utf-8"), model, oracle)
    manner = "wrapped" if "saved_tensors_hooks" in report.diff else "plain"
    writes = [finding.write.line for finding in report.findings if finding.write]
    printed = anomaly_output(lambda: numbers(faulty, model))

    allowing = torch.autograd.graph.allow_mutation_on_saved_tensors
    tally.add("depinplace", result)
    if result == "right":
        tally.add("its right repairs", manner)
    tally.add("blanket rewrite", score(blanket_rewrite(faulty), model, oracle))
    tally.add("allow_mutation_on_saved_tensors", score(faulty, model, oracle, allowing))
    tally.add("depinplace names the injected line", mutation.line in writes)
    tally.add("detect_anomaly names the injected line", f'{_FILE}", line {mutation.line},' in printed)
    tally.add("kinds", mutation.kind)

    print(f"{result:9}{manner:8}{model.name}:{mutation.line} {mutation.code[:100]}", flush=True)
    if keep and (result, manner) != ("right", "plain"):
        folder = keep / f"{model.name.replace('/', '-')}-{mutation.line}-{mutation.kind}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _FILE).write_text(faulty, encoding="utf-8")
        (folder / "report.txt").write_text(f"--input {model.input!r}\n{report}\n{report.diff}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--per-model", type=int, default=5)
    parser.add_argument("--only", default="", help="a regular expression for the architectures")
    parser.add_argument(
        "--keep", type=os.path.abspath, help="a folder for the faults that are not plainly repaired"
    )
    options = parser.parse_args()
    keep = options.keep and Path(options.keep)
    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.simplefilter("ignore")
    tally = Tally()
    chosen = [model for model in ARCHITECTURES if re.search(options.only, model.name)]
    imports = [f"import {model.module}" for model in chosen]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), warm.servers(*imports) as servers:
        for model in chosen:
            source = model.source()
            report = tool(source, model, servers, repair=False)
            tally.add_healthy("untouched models", model.name, report)
            injected = list(itertools.islice(faults(source, model), options.per_model))
            tally.add("architectures with a fault", bool(injected))
            for fault in injected:
                measure(model, fault, servers, tally, keep)
    print(tally)


if __name__ == "__main__":
    main()
