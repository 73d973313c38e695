"""Joins a Python process to a depinplace run. Only a run's PYTHONPATH leads here.

Any Python 3 can read this file.
"""

import importlib.machinery
import importlib.util
import os
import sys

import depinplace_boot as boot  # type: ignore[import-not-found]


def _run_hidden_sitecustomize() -> None:
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec and spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


def _join(plan: str) -> None:
    if boot.refusal():
        with open(os.path.join(os.path.dirname(plan), "not-started"), "w") as file:
            file.write(boot.refusal())
        return
    boot.load_packages()
    importlib.import_module("depinplace.runtime.session").join(plan)


def _start() -> None:
    boot.leave_path()
    _run_hidden_sitecustomize()
    plan = os.environ.get("DEPINPLACE_PLAN")
    script = getattr(sys, "argv", [""])[0]
    if plan and os.path.dirname(script) != boot.HERE:  # our own script joins by itself
        _join(plan)


_start()
