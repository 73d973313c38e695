"""Reads `[tool.depinplace]` from the nearest pyproject.toml."""

from __future__ import annotations

import difflib
import os
import shlex
import sys
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from depinplace.protocol.errors import CannotCheck
from depinplace.sources.documents import display
from depinplace.targets import variants
from depinplace.targets.target import Request

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class _Type(NamedTuple):
    description: str
    alone: tuple[type, ...] = ()
    in_list: type | None = None

    def accepts(self, value: Any) -> bool:
        if isinstance(value, list):
            return self.in_list is not None and all(type(item) is self.in_list for item in value)
        return type(value) in self.alone


_SWITCH = _Type("true or false", (bool,))
_TEXT = _Type("a string", (str,))
_TEXTS = _Type("a string or a list of strings", (str,), str)
_INTEGER = _Type("an integer", (int,))
_KEYS_FOR_ALL_TARGETS = {"python": _TEXT, "no-sandbox": _SWITCH}
_TOP_KEYS = {
    "exclude": _Type("a list of strings", in_list=str),
    "targets": _Type("a list of tables", in_list=dict),
    "unsafe-fixes": _SWITCH,
    **_KEYS_FOR_ALL_TARGETS,
}
_TARGET_KEYS = {
    "path": _TEXT,
    "command": _TEXTS,
    "entry": _TEXT,
    "init": _TEXT,
    "input": _TEXTS,
    "reference": _TEXT,
    "also": _TEXTS,
    "steps": _Type('an integer or "all"', (int, str)),
    "seed": _INTEGER,
    "device": _TEXT,
    "eval": _SWITCH,
    "no-input-grad": _SWITCH,
    "timeout": _Type("a number", (int, float)),
    **_KEYS_FOR_ALL_TARGETS,
}


@dataclass(frozen=True)
class Settings:
    folder: str
    targets: tuple[Request, ...] = ()
    exclude: tuple[str, ...] = ()
    unsafe_fixes: bool = False
    defaults: Request = field(default_factory=Request)  # also for a target on the command line

    def excludes(self, path: str) -> bool:
        relative = Path(os.path.relpath(path, self.folder))
        for pattern in self.exclude:
            pattern = Path(pattern).as_posix()
            for candidate in (relative, *relative.parents):
                name = candidate.as_posix()
                if fnmatchcase(name, pattern) or fnmatchcase(name, pattern.removeprefix("**/")):
                    return True
        return False

    def requests(self, flags: Request) -> list[tuple[Request, str]]:
        """What to run, each with its working directory. Flags win over the settings."""
        flags = _anchored(flags, os.getcwd())
        targets, folder = self.targets, self.folder
        if flags.path or flags.command:
            targets, folder = (Request(),), os.getcwd()
        if not targets:
            raise CannotCheck(
                "Nothing to run. Give a file (`model.py --entry Model`, `train.py`), a command "
                "(`-- python train.py`), or list [[tool.depinplace.targets]] in pyproject.toml."
            )
        requests = []
        for target in targets:
            merged = _overridden(_overridden(self.defaults, target), flags)
            requests += [(variant, folder) for variant in variants.expand(merged)]
        return requests


def _overridden(request: Request, by: Request) -> Request:
    given = {name: value for name, value in vars(by).items() if value is not None}
    return replace(request, **given)


def _anchored(request: Request, folder: str) -> Request:
    """A path to a Python counts from where it was written down. A bare name is left to the PATH."""
    if request.python and os.path.exists(path := os.path.join(folder, request.python)):
        return replace(request, python=path)
    return request


def load(start: str) -> Settings:
    here = Path(start).resolve()
    for folder in (here, *here.parents):
        file = folder / "pyproject.toml"
        if file.is_file() and (table := _table(file)) is not None:
            return _settings(table, file)
        if (folder / ".git").exists():
            break
    return Settings(str(here))


def _settings(table: Any, file: Path) -> Settings:
    name, folder = display(str(file)), str(file.parent)
    _validate(table, _TOP_KEYS, f"[tool.depinplace] of {name}")
    targets = []
    for number, target in enumerate(table.get("targets", ()), 1):
        targets.append(_target(target, f"target {number} of {name}"))
    for_all = {key: table[key] for key in _KEYS_FOR_ALL_TARGETS if key in table}
    return Settings(
        folder,
        tuple(targets),
        tuple(table.get("exclude", ())),
        table.get("unsafe-fixes", False),
        _anchored(_request(for_all), folder),
    )


def _table(file: Path) -> Any:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool", {}).get("depinplace")
    except (OSError, ValueError) as error:
        raise CannotCheck(f"Cannot read {display(str(file))}: {error}") from None


def _validate(table: Any, keys: dict[str, _Type], where: str) -> None:
    if not isinstance(table, dict):
        raise CannotCheck(f"{where} must be a table.")
    for key, value in table.items():
        if key not in keys:
            close = difflib.get_close_matches(key, keys, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The keys are: {', '.join(keys)}."
            raise CannotCheck(f"Unknown key {key!r} in {where}. {hint}")
        if not keys[key].accepts(value):
            raise CannotCheck(f"{key!r} in {where} must be {keys[key].description}.")


def _target(table: dict[str, Any], where: str) -> Request:
    _validate(table, _TARGET_KEYS, where)
    if bool(table.get("path")) == bool(table.get("command")):
        raise CannotCheck(f"Give either 'path' or 'command' in {where}.")
    if isinstance(table.get("command"), str):
        try:
            table = {**table, "command": shlex.split(table["command"])}
        except ValueError as error:
            raise CannotCheck(f"'command' in {where}: {error}.") from None
    return _request(table)


def _request(table: dict[str, Any]) -> Request:
    options = dict(table)
    for key, name in (("command", "command"), ("input", "inputs"), ("also", "also")):
        if key in options:
            options[name] = _strings(options.pop(key))
    for key, name in (("no-input-grad", "input_grad"), ("no-sandbox", "sandbox")):
        if key in options:
            options[name] = not options.pop(key)
    return Request(**options)


def _strings(value: str | list[str]) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)
    return tuple(value)
