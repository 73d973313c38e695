"""What the entry's file defines that could serve as an argument: classes, factories, keys of tables."""

import enum
import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from depinplace.runtime.inputs.guess import vocabulary
from depinplace.runtime.inputs.guess.candidate import CONFIG, OPEN, SUBMODULE
from depinplace.runtime.inputs.guess.usage import Usage
from depinplace.runtime.inputs.guess.vocabulary import FACTORIES
from depinplace.runtime.inputs.specs import scope
from depinplace.runtime.inputs.stand_ins import GuessedConfig


def is_config_class(value: Any) -> bool:
    if not inspect.isclass(value) or issubclass(value, nn.Module) or value is GuessedConfig:
        return False
    return value.__name__.endswith(("Config", "Cfg", "Args"))


class Definitions:
    def __init__(self, entry: Any, namespace: Mapping[str, Any]) -> None:
        self.entry = entry
        self.scope = scope(namespace)

    def resolve(self, source: str) -> Any:
        """What a dotted name stands for. Never calls anything."""
        with suppress(Exception):
            first, *rest = source.split(".")
            if first.startswith("super("):
                return self.entry.__mro__[1] if rest == ["__init__"] else None
            value = self.entry if first == "self" else self.scope[first]
            for name in rest:
                value = getattr(value, name)
            return value
        return None

    def instances(self, kind: Any) -> list[str]:
        if not inspect.isclass(kind) or kind.__module__ in ("builtins", "typing") or kind is self.entry:
            return []
        source = kind.__name__
        if self.scope.get(source) is not kind:
            source = f"import_module({kind.__module__!r}).{kind.__qualname__}"
        if "<locals>" in source or kind.__module__.startswith("torch."):
            return []
        if issubclass(kind, enum.Enum):
            return [f"{source}.{member.name}" for member in kind]
        if issubclass(kind, nn.Module):
            heirs: list[type] = kind.__subclasses__()
            names = [h.__name__ for h in heirs if self.scope.get(h.__name__) is h and h is not self.entry]
            return [source + OPEN, SUBMODULE, source, *(name + OPEN for name in names[:3])]
        return [CONFIG] if kind.__name__ in ("Namespace", "DictConfig") else [source + OPEN, CONFIG]

    def config_classes(self) -> list[str]:
        classes = [value for value in self.scope.values() if is_config_class(value)]
        return [
            f"{c.__name__}{OPEN}" for c in self._by_likeness(classes, getattr(self.entry, "__name__", ""))[:3]
        ]

    def _by_likeness(self, things: list[Any], name: str) -> list[Any]:
        wanted = set(vocabulary.words(name).split("_"))
        named = [thing for thing in things if self.scope.get(thing.__name__) is thing]
        return sorted(named, key=lambda t: -len(wanted & set(vocabulary.words(t.__name__).split("_"))))

    def factories(self, name: str, usage: Usage) -> list[str]:
        """The file's own classes and functions that might be meant, around some of torch's."""
        own = [
            value
            for value in self.scope.values()
            if (inspect.isfunction(value) or (inspect.isclass(value) and issubclass(value, nn.Module)))
            and value is not self.entry
            and value.__module__ == self.scope.get("__name__")
            and all(hasattr(value, attribute) for attribute in usage.attributes)
        ]
        names = [thing.__name__ for thing in self._by_likeness(own, name)]
        stem = "block|basic|bottle|unit" if "block" in name.lower() else re.escape(name.split("_")[0])
        alike = [n for n in names if usage.attributes or re.search(stem, n, re.IGNORECASE)]
        standard = FACTORIES[1:] if "conv" in name.lower() else FACTORIES
        return list(dict.fromkeys([*alike[:4], *standard, *(n for n in names[:12] if not n.islower())]))

    def keys(self, table: str) -> list[str]:
        if table.startswith("dir("):
            owner = self.resolve(table[4:-1])
            return [repr(name) for name in vocabulary.TORCH_NAMES if hasattr(owner, name)]
        value = self.resolve(table.removesuffix(".keys()"))
        if value is None or isinstance(value, str | enum.Enum):  # `in (BINARY, MULTICLASS)`, `== Mode.FAST`
            named = {
                name: self.resolve(name)
                for name in re.findall(r"[\w.]+", table)
                if not name.startswith("self.")
            }
            members = [name for name, item in named.items() if isinstance(item, enum.Enum)]
            return members or [repr(item) for item in named.values() if isinstance(item, str)]
        if not isinstance(value, Mapping | list | tuple | set):
            return []
        keys = [repr(key) for key in value if isinstance(key, str | int)]
        return sorted(keys) if isinstance(value, set) else keys
