"""Loads depinplace into a Python that may belong to another environment, or be too old.

The two packages are loaded by their location, so nothing else of the tool's own environment becomes importable.
Any Python 3 can read this file. As a script it takes `serve` and import statements, or `launch`.
"""

import importlib
import importlib.util
import os
import sys

OLDEST_PYTHON = (3, 10)
HERE = os.path.dirname(os.path.abspath(__file__))


def refusal() -> str:
    if sys.version_info[:2] >= OLDEST_PYTHON:
        return ""
    message = "{} is Python {}.{}, and depinplace needs {}.{} or newer. Name another with --python."
    return message.format(sys.executable, *(sys.version_info[:2] + OLDEST_PYTHON))


def load_packages() -> None:
    for folder in os.environ["DEPINPLACE_PACKAGES"].split(os.pathsep):
        name = os.path.basename(folder)
        spec = importlib.util.spec_from_file_location(name, os.path.join(folder, "__init__.py"))
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
        # pytest warns of a plugin's package that was imported before it started, unless it finds this word.
        sys.modules[name].__doc__ = "PYTEST_DONT_REWRITE"


def leave_path() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]


if __name__ == "__main__":
    if refusal():
        sys.exit(refusal())
    leave_path()
    load_packages()
    if sys.argv[1] == "serve":
        importlib.import_module("depinplace.runtime.server").serve(sys.argv[2:])
    else:
        importlib.import_module("depinplace.runtime.programs.launch").main()
