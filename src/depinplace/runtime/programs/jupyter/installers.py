"""Keeps a notebook from installing or removing packages.

A hosted notebook starts by setting up a machine that is thrown away afterwards. Here the machine is the user's
own. An installer is taken out of its shell line, and the rest of the line runs. For one that no line shows,
inside a shell script, pip and conda are set to a dry run.
"""

from __future__ import annotations

import os
import re
import subprocess
from contextlib import ExitStack
from typing import Any

from depinplace.runtime.programs.jupyter.skips import Skips
from depinplace.runtime.python.patches import wrapped

REASON = "a run never changes the installed packages"
MAGICS = ("pip", "conda", "mamba", "micromamba", "uv")

_PROGRAMS = r"pip[\d.]*|pipx|uv|conda|mamba|micromamba|poetry|pdm|mim|setup\.py|apt|apt-get|dpkg|yum|brew"
_VERBS = r"install|uninstall|remove|purge|update|upgrade|add|sync|create|develop"
_INSTALLER = re.compile(
    rf"(?<![\w.-])(-m)?({_PROGRAMS})(\.exe)?['\"]?\s+([^\s;&|]+\s+)*?({_VERBS})\b|\beasy_install\b|\bdpkg -i\b"
)
# Up to the next `;`, `&`, `|` or line break that is not quoted or part of a redirection.
_COMMAND = re.compile(r"""(?:>&|&>|\\.|'[^']*'|"[^"]*"|[^;&|\n])+""", re.DOTALL)
_OPENING = re.compile(r"\s*((if|then|else|elif|do|[({])\s*)*")
_NOTHING = "cd ."  # succeeds in sh and in cmd.exe


class Installers:
    def __init__(self, skips: Skips) -> None:
        self._skips = skips

    def removed_from(self, script: str) -> str:
        return _COMMAND.sub(self._replace, script)

    def _replace(self, match: re.Match[str]) -> str:
        command = match[0]
        if command.lstrip().startswith("#") or not _INSTALLER.search(command.replace("\\\n", " ")):
            return command
        opening = _OPENING.match(command)
        assert opening
        rest = command[opening.end() :]
        self._skips.here(rest, REASON)
        unclosed = rest.count(")") - rest.count("(")
        return f"{opening[0]} {_NOTHING} " + ")" * unclosed

    def refused(self) -> ExitStack:
        """Also where the notebook starts the installer from Python."""
        os.environ.update(PIP_DRY_RUN="1", CONDA_DRY_RUN="1")
        stack = ExitStack()
        stack.enter_context(wrapped(os, "system", self._system))
        stack.enter_context(wrapped(subprocess.Popen, "__init__", self._popen))
        return stack

    def _system(self, original: Any, command: Any) -> Any:
        return original(self.removed_from(os.fsdecode(command)))

    def _popen(self, original: Any, process: Any, args: Any, *rest: Any, **options: Any) -> None:
        if isinstance(args, str):
            args = self.removed_from(args)
        elif isinstance(args, list | tuple):
            command = " ".join(map(os.fsdecode, args))
            if _INSTALLER.search(command):
                self._skips.here(command, REASON)
                args, options = _NOTHING, {**options, "shell": True, "executable": None}
        original(process, args, *rest, **options)
