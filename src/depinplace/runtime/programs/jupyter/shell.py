"""IPython without a screen, which passes over the magics that cannot or must not work here."""

from __future__ import annotations

import importlib
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.text import SList
from traitlets.config import Config

from depinplace.runtime.programs.jupyter import installers
from depinplace.runtime.programs.jupyter.failures import starts_training
from depinplace.runtime.programs.jupyter.installers import Installers
from depinplace.runtime.programs.jupyter.skips import Skips
from depinplace.runtime.python import written_cells
from depinplace.runtime.python.sites import Sites, cell_filename
from depinplace_codemods.facts.places import Unit

_SCRIPTS = ("bash", "sh", "script", "system", "sx", "!")
_BASH = shutil.which("bash") if os.name == "posix" else None
_HOSTED_FOLDERS = ("/content/", "/kaggle/working/")
_UNKNOWN = "IPython has no such magic here"


class Shell(InteractiveShell):  # type: ignore[misc]
    @classmethod
    def start(cls, folder: str, sites: Sites, skips: Skips, installers: Installers) -> Shell:
        config = Config()
        config.HistoryManager.enabled = False
        shell: Shell = cls.instance(config=config, ipython_dir=folder)
        shell._sites, shell._skips, shell._installers = sites, skips, installers
        # Dropping leading blank lines would shift the line numbers.
        del shell.input_transformer_manager.cleanup_transforms[0]
        return shell

    def turn_to(self, cell: Unit, blank_lines: int) -> None:
        """The next code is this cell's, less the blank lines that stood before its cell magic."""
        self._cell, self._blank_lines = cell, blank_lines
        self.compile.get_code_name = lambda *args: cell_filename(cell)

    def enable_gui(self, gui: Any = None) -> None:
        """There is no screen, so no event loop to join."""

    def enable_matplotlib(self, gui: Any = None) -> tuple[Any, str]:
        return None, "agg"

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        """The caller of `run_cell` decides what becomes of an error."""

    showsyntaxerror = showtraceback

    def ask_exit(self) -> None:
        """On Colab `exit()` restarts the kernel after an install, and the user goes on with the next cell."""
        self._skips.here("exit()", "there is no kernel to restart")

    def system(self, cmd: str) -> None:
        command = self.var_expand(cmd, depth=1)
        if command.rstrip().endswith("&"):
            self._skips.here(command, "it would run in the background")
            return
        # Colab's shell is bash. `Installers` takes the installers out as the process starts.
        status = subprocess.call(command, shell=True, executable=_BASH, stdin=subprocess.DEVNULL)
        self.user_ns["_exit_code"] = status
        if status and starts_training(command):  # Jupyter would go on, and leave that training unchecked
            raise subprocess.CalledProcessError(status, command)
        if status:
            self._skips.failed(command, status)

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> Any:
        if cmd.rstrip().endswith("&"):
            self._skips.here(cmd, "it would run in the background")
            return SList()
        return super().getoutput(cmd, split, depth + 1)

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        text = f"%{magic_name} {line}"
        if magic_name in installers.MAGICS:
            self._skips.here(text, installers.REASON)
        elif not self._knows("line", magic_name):
            self._skips.here(text, _UNKNOWN)
        elif magic_name == "cd" and _is_missing_folder(self.var_expand(line, depth=_stack_depth)):
            self._skips.here(text, "there is no such folder")
        else:
            try:
                return super().run_line_magic(magic_name, line, _stack_depth + 1)
            except ImportError as error:
                if magic_name not in ("load_ext", "reload_ext"):
                    raise
                self._skips.here(text, f"the extension cannot be loaded ({error})")
        return None

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> Any:
        if magic_name == "shell":  # Colab's name
            magic_name = "bash"
        if not self._knows("cell", magic_name):
            self._skips.here(f"%%{magic_name} {line}", f"{_UNKNOWN}, so none of the cell ran")
            return None
        if magic_name in ("writefile", "file"):
            return self._write_file(line, cell)
        if magic_name in _SCRIPTS:
            cell = self._installers.removed_from(cell)
        return super().run_cell_magic(magic_name, line, cell)

    def _knows(self, kind: str, name: str) -> bool:
        return self.find_magic(name, kind) is not None or name in self.magics_manager.lazy_magics

    def _write_file(self, line: str, body: str) -> None:
        line = self._in_notebook_folder(line)
        words = shlex.split(self.var_expand(line), posix=False)
        names = [word.strip("'\"") for word in words if not word.startswith("-")]
        if len(names) == 1 and names[0].endswith(".py"):
            path = Path(os.path.expanduser(names[0]))
            if len(words) > 1 and path.exists():  # --append
                path.write_text(written_cells.unmarked(path.read_text("utf-8")), "utf-8")
                sentence = f"{path} is put together from several cells, so its own lines cannot be repaired."
                self._skips.at(self._cell, self._blank_lines + 1, sentence)
            else:
                body = written_cells.marked(body, self._cell, self._blank_lines + 1)
            self._sites.units.pop(os.path.abspath(path), None)  # it may have been another cell's
        super().run_cell_magic("writefile", line, body)
        importlib.invalidate_caches()

    def _in_notebook_folder(self, line: str) -> str:
        """A hosted notebook starts in a folder that other machines lack. Its own folder stands for that."""
        for folder in _HOSTED_FOLDERS:
            if folder in line and not os.path.isdir(folder):
                local = re.sub(rf"(?<![^\s'\"]){folder}", "", line)
                if local != line:
                    sentence = f"There is no {folder} here, so the file goes into the working directory."
                    self._skips.at(self._cell, self._blank_lines + 1, sentence)
                    return local
        return line


def _is_missing_folder(argument: str) -> bool:
    """`%cd` would only print an error, and stay where it is."""
    path = argument.strip().strip("'\"").replace("\\ ", " ")
    return os.path.isabs(path) and not os.path.isdir(path)
