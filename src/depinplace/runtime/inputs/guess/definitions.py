"""What the entry's file defines that could serve as an argument: classes, factories, keys of tables."""

import enum
import inspect
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import GenericAlias
from typing import Any

from torch import nn

from depinplace.runtime.inputs.guess import vocabulary
from depinplace.runtime.inputs.guess.candidate import CONFIG, OPEN, SUBMODULE
from depinplace.runtime.inputs.guess.usage import Usage
from depinplace.runtime.inputs.guess.vocabulary import FACTORIES
from depinplace.runtime.inputs.signatures import is_module_class
from depinplace.runtime.inputs.specs import scope
from depinplace.runtime.inputs.stand_ins import GuessedConfig


def is_config_class(value: Any) -> bool:
    if not inspect.isclass(value) or is_module_class(value) or value is GuessedConfig:
        return False
    return value.__name__.endswith(("Config", "Cfg", "Args"))


class Definitions:
    def __init__(self, entry: Any, namespace: Mapping[str, Any]) -> None:
        self.entry = entry
        self.scope = scope(namespace)

    def resolve(self, source: str) -> Any:
        """What a dotted name stands for. Never calls anything."""
        with suppress(Exception):
            if re.fullmatch(r"super\(.*\)\.__init__", source):
                return self.entry.__mro__[1]
            first, *rest = source.split(".")
            value = self.entry if first == "self" else self.scope[first]
            for name in rest:
                value = getattr(value, name)
            return value
        return None

    def instances(self, kind: Any) -> list[str]:
        if isinstance(kind, GenericAlias) or not inspect.isclass(kind) or kind is self.entry:
            return []
        if kind.__module__ in ("builtins", "typing") or kind.__module__.startswith("torch."):
            return []
        source = kind.__name__
        if not self._is_in_scope(kind):
            source = f"import_module({kind.__module__!r}).{kind.__qualname__}"
        if "<locals>" in source:
            return []
        if issubclass(kind, enum.Enum):
            return [f"{source}.{member.name}" for member in kind]
        if issubclass(kind, nn.Module):
            heirs = [heir.__name__ + OPEN for heir in kind.__subclasses__() if self._is_other_in_scope(heir)]
            return [source + OPEN, SUBMODULE, source, *heirs[:3]]
        if kind.__name__ in ("Namespace", "DictConfig"):
            return [CONFIG]
        return [source + OPEN, CONFIG]

    def _is_in_scope(self, thing: Any) -> bool:
        return self.scope.get(thing.__name__) is thing

    def _is_other_in_scope(self, thing: Any) -> bool:
        return thing is not self.entry and self._is_in_scope(thing)

    def config_classes(self) -> list[str]:
        classes = filter(is_config_class, self.scope.values())
        return [name + OPEN for name in self._by_likeness(classes, getattr(self.entry, "__name__", ""))[:3]]

    def _by_likeness(self, things: Iterable[Any], name: str) -> list[str]:
        """Their names, first those that share most words with `name`."""
        wanted = set(vocabulary.words(name).split("_"))
        names = [thing.__name__ for thing in things if self._is_other_in_scope(thing)]
        return sorted(names, key=lambda other: -len(wanted.intersection(vocabulary.words(other).split("_"))))

    def factories(self, name: str, usage: Usage) -> list[str]:
        """The file's own classes and functions that might be meant, around some of torch's."""
        own = []
        for value in self.scope.values():
            if not (inspect.isfunction(value) or is_module_class(value)):
                continue
            has_attributes = all(hasattr(value, attribute) for attribute in usage.attributes)
            if has_attributes and value.__module__ == self.scope.get("__name__"):
                own.append(value)
        names = self._by_likeness(own, name)
        stem = re.escape(name.split("_")[0])
        if "block" in name.lower():
            stem = "block|basic|bottle|unit"
        alike = names
        if not usage.attributes:
            alike = vocabulary.matching(f"(?i).*({stem}).*", names)
        standard = FACTORIES
        if "conv" in name.lower():
            standard = FACTORIES[1:]
        classes = vocabulary.matching(".*[A-Z].*", names[:12])
        return list(dict.fromkeys([*alike[:4], *standard, *classes]))

    def keys(self, table: str) -> list[str]:
        if table.startswith("dir("):
            owner = self.resolve(table[4:-1])
            return [repr(name) for name in vocabulary.TORCH_NAMES if hasattr(owner, name)]
        value = self.resolve(table.removesuffix(".keys()"))
        if value is None or isinstance(value, str | enum.Enum):
            return self._constants_in(table)
        if not isinstance(value, Mapping | list | tuple | set):
            return []
        keys = [repr(key) for key in value if isinstance(key, str | int)]
        if isinstance(value, set):  # whose order differs from process to process
            keys.sort()
        return keys

    def _constants_in(self, source: str) -> list[str]:
        """As in `in (BINARY, MULTICLASS)` or `== Mode.FAST`."""
        members, strings = [], []
        for name in dict.fromkeys(re.findall(r"[\w.]+", source)):
            if name.startswith("self."):
                continue
            value = self.resolve(name)
            if isinstance(value, enum.Enum):
                members.append(name)
            elif isinstance(value, str):
                strings.append(repr(value))
        return members or strings
