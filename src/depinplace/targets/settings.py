"""Reads `[tool.depinplace]` from the nearest pyproject.toml."""

from __future__ import annotations

import difflib
import fnmatch
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from depinplace.protocol.errors import CannotCheck
from depinplace.sources.documents import display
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
_TOP_KEYS = {
    "exclude": _Type("a list of strings", in_list=str),
    "targets": _Type("a list of tables", in_list=dict),
    "unsafe-fixes": _SWITCH,
}
_TARGET_KEYS = {
    **dict.fromkeys(("path", "entry", "init", "reference", "device"), _Type("a string", (str,))),
    **dict.fromkeys(("command", "input", "also"), _Type("a string or a list of strings", (str,), str)),
    **dict.fromkeys(("steps", "seed"), _Type("an integer", (int,))),
    **dict.fromkeys(("eval", "no-input-grad"), _SWITCH),
    "timeout": _Type("a number", (int, float)),
}


@dataclass(frozen=True)
class Settings:
    folder: str
    targets: tuple[Request, ...] = ()
    exclude: tuple[str, ...] = ()
    unsafe_fixes: bool = False

    def excludes(self, path: str) -> bool:
        relative = Path(os.path.relpath(path, self.folder))
        names = [candidate.as_posix() for candidate in (relative, *relative.parents)]
        patterns = [Path(pattern).as_posix() for pattern in self.exclude]
        patterns += [pattern.removeprefix("**/") for pattern in patterns]
        return any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in patterns)


def load(start: str) -> Settings:
    here = Path(start).resolve()
    for folder in (here, *here.parents):
        file = folder / "pyproject.toml"
        if file.is_file() and (table := _table(file)) is not None:
            _validate(table, _TOP_KEYS, f"[tool.depinplace] of {display(str(file))}")
            targets = enumerate(table.get("targets", ()), 1)
            requests = tuple(_request(target, f"target {n} of {display(str(file))}") for n, target in targets)
            return Settings(
                str(folder), requests, tuple(table.get("exclude", ())), table.get("unsafe-fixes", False)
            )
        if (folder / ".git").exists():
            break
    return Settings(str(here))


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


def _request(table: dict[str, Any], where: str) -> Request:
    _validate(table, _TARGET_KEYS, where)
    if bool(table.get("path")) == bool(table.get("command")):
        raise CannotCheck(f"Give either 'path' or 'command' in {where}.")
    options = dict(table)
    if (command := options.get("command")) is not None:
        try:
            options["command"] = tuple(shlex.split(command) if isinstance(command, str) else command)
        except ValueError as error:
            raise CannotCheck(f"'command' in {where}: {error}.") from None
    if (inputs := options.pop("input", None)) is not None:
        options["inputs"] = _strings(inputs)
    if (also := options.get("also")) is not None:
        options["also"] = _strings(also)
    if "no-input-grad" in options:
        options["input_grad"] = not options.pop("no-input-grad")
    return Request(**options)


def _strings(value: str | list[str]) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)
    return tuple(value)
