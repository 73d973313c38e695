"""The environment variables that make every Python process of a run join it."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

import depinplace_codemods
from depinplace.protocol.folder import PLAN_VARIABLE
from depinplace.protocol.programs import Command
from depinplace.protocol.run import Plan

_PACKAGE = Path(__file__).resolve().parent.parent
_BOOT = _PACKAGE / "runtime" / "boot"
BOOT_SCRIPT = str(_BOOT / "depinplace_boot.py")
# Equal hashes and cuBLAS workspaces make runs repeat, and TF32 would turn a difference in the last bit into
# one of 1e-3. The rest keeps runs off the screen and the network.
_DEFAULTS = {
    "PYTHONHASHSEED": "0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NVIDIA_TF32_OVERRIDE": "0",
    "MPLBACKEND": "agg",
    "WANDB_MODE": "disabled",
}
_SHIMMED = ("python", "python3", "torchrun", "pytest", "accelerate")


def for_server(programs: str | None = None) -> dict[str, str]:
    """`programs` is the folder of another environment's python, which then comes first on the PATH."""
    variables = {**_DEFAULTS, **os.environ, "PYTHONUNBUFFERED": "1"}
    variables.pop(PLAN_VARIABLE, None)
    variables.pop("PYTEST_CURRENT_TEST", None)
    codemods = Path(depinplace_codemods.__file__).parent
    variables["DEPINPLACE_PACKAGES"] = os.pathsep.join([str(codemods), str(_PACKAGE)])
    if programs:
        _prepend(variables, "PATH", programs)
    return variables


def for_run(plan: Plan, programs: str | None) -> dict[str, str]:
    folder = Path(plan.folder)
    variables = for_server(programs)
    variables[PLAN_VARIABLE] = str(folder / "plan")
    _prepend(variables, "PYTHONPATH", str(_BOOT))
    if plan.sandbox.needs_python_view:  # native code has to be able to write its temporary files
        variables.update(dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(folder / "tmp")))
    if plan.device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    if isinstance(plan.program, Command) and os.name == "posix":
        variables.setdefault("PATH", os.defpath)
        _prepend(variables, "PATH", _write_shims(folder))
    return variables


def _prepend(variables: dict[str, str], name: str, entry: str) -> None:
    variables[name] = os.pathsep.join(filter(None, [entry, variables.get(name)]))


def _write_shims(folder: Path) -> str:
    """A shell script that sets PYTHONPATH would lose ours. These put it back on the way to Python."""
    shims = folder / "bin"
    shims.mkdir()
    for name in _SHIMMED:
        (shims / name).write_text(
            "#!/bin/sh\n"
            f'PYTHONPATH={shlex.quote(str(_BOOT))}"${{PYTHONPATH:+:$PYTHONPATH}}"; export PYTHONPATH\n'
            f'rest=; IFS=:; for entry in $PATH; do [ "$entry" = {shlex.quote(str(shims))} ] || '
            'rest="$rest${rest:+:}$entry"; done\n'
            f'PATH=$rest exec {name} "$@"\n'
        )
        (shims / name).chmod(0o755)
    return str(shims)
