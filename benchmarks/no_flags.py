"""Counts the module classes of torchvision and timm that are built and run with no flags.

A class counts only if the printed flags work on their own, outside the search.
"""

import argparse
import importlib
import inspect
import pkgutil
import re
import runpy
import statistics
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from depinplace.runtime.inputs import GuessError, build, guessing, make_inputs
from depinplace.runtime.inputs.guessing import guess
from depinplace.runtime.inputs.signatures import signature_of

LIBRARIES = ("torchvision.models", "torchvision.ops", "timm.layers", "timm.models")
LOWEST_RATE = 0.94


def namespaces(source: str) -> Iterator[dict[str, Any]]:
    if source.endswith(".py"):
        yield runpy.run_path(source, run_name="sample")
        return
    package = importlib.import_module(source)
    yield vars(package)
    for module in pkgutil.walk_packages(getattr(package, "__path__", []), f"{source}."):
        try:
            namespace = vars(importlib.import_module(module.name))
        except ImportError as error:  # a part of the package with a dependency of its own
            print(f"left out {module.name}: {error}")
            continue
        yield namespace


def classes(source: str) -> Iterator[tuple[type[nn.Module], dict[str, Any]]]:
    """Every module class that is defined there and has a `forward`, whole networks included."""
    for namespace in namespaces(source):
        for name, value in list(namespace.items()):
            is_module = inspect.isclass(value) and issubclass(value, nn.Module)
            is_own = is_module and value.__module__ == namespace["__name__"] and value.__name__ == name
            if is_own and value.forward is not nn.Module.forward:
                yield value, namespace


def is_network(entry: type[nn.Module]) -> bool:
    if re.search("Head|Embed|Stem|Aux|Predictor", entry.__name__):
        return False
    return bool({"num_classes", "in_chans"} & signature_of(entry).keys())


def attempt(entry: type[nn.Module], namespace: dict[str, Any]) -> tuple[bool, str]:
    try:
        recipe = guess(entry, namespace, None, [], training=None)
    except GuessError as error:
        return False, f"{_described(error.cause)} with {error.best.flags[:300]}"
    try:
        model = build(entry, namespace, recipe.init)
        args, kwargs = make_inputs(recipe.inputs, namespace, model)
        model(*args, **kwargs)
    except Exception as error:
        return False, f"did not run again, {_described(error)} with {recipe.flags}"
    if recipe.is_from_project:
        return True, f"{recipe.flags} ({recipe.origin})"
    return True, recipe.flags


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:120]!r}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources", nargs="*", default=LIBRARIES, metavar="PACKAGE_OR_FILE")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth class")
    parser.add_argument("--attempts", type=int, default=guessing.ATTEMPTS, help="budget of each search")
    parser.add_argument("--match", default="", metavar="REGEX", help="take only the classes of such a name")
    parser.add_argument("--only", choices=("blocks", "networks"))
    parser.add_argument("--show", action="store_true", help="print the flags of those that run, too")
    options = parser.parse_args()
    guessing.ATTEMPTS = options.attempts
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")

    results: dict[str, list[bool]] = {}
    seconds = []
    for source in options.sources:
        for entry, namespace in list(classes(source))[:: options.every]:
            group = "networks" if is_network(entry) else "blocks"
            name = f"{entry.__module__}.{entry.__name__}"
            if options.only not in (None, group) or not re.search(options.match, name):
                continue
            start = time.process_time()
            ran, detail = attempt(entry, namespace)
            seconds.append(time.process_time() - start)
            results.setdefault(f"{source} {group}", []).append(ran)
            if options.show or not ran:
                print(f"{'ok  ' if ran else 'FAIL'} {seconds[-1]:4.1f}s {name}: {detail}", flush=True)
    if not seconds:
        parser.error("found no module classes")
    total = [ran for outcomes in results.values() for ran in outcomes]
    for source, outcomes in {**results, "total": total}.items():
        print(f"{source}: {sum(outcomes)} of {len(outcomes)} ({statistics.mean(outcomes):.1%})")
    print(f"CPU seconds per class: median {statistics.median(seconds):.2f}, longest {max(seconds):.1f}")
    return 0 if statistics.mean(total) >= LOWEST_RATE else 1


if __name__ == "__main__":
    sys.exit(main())
