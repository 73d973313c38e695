"""The constructor's parameters, and the values worth trying for each. Values are source text."""

import ast
import enum
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from inspect import Parameter
from types import CodeType
from typing import Any

import torch
from torch import nn

from depinplace.runtime.inputs.guess import vocabulary
from depinplace.runtime.inputs.guess.candidate import (
    CONFIG,
    OPEN,
    SUBMODULE,
    WIDTH,
    ArgumentPath,
    Candidate,
    callee_in,
)
from depinplace.runtime.inputs.guess.definitions import Definitions, is_config_class
from depinplace.runtime.inputs.guess.reading import functions_of, usage_of
from depinplace.runtime.inputs.guess.survey import shape_of
from depinplace.runtime.inputs.guess.usage import Usage
from depinplace.runtime.inputs.guess.vocabulary import (
    ANY_TEXT,
    FLAGS,
    FRACTIONS,
    MODULES,
    TENSORS,
    WIDTHS,
    W,
    matching,
)
from depinplace.runtime.inputs.signatures import required, signature_of
from depinplace.runtime.inputs.stand_ins import GuessedConfig

_ANYTHING = (*WIDTHS[:5], "None", "0.5", *FLAGS, f"[{W}, {W}]", SUBMODULE, "nn.Identity", ANY_TEXT, "0")
_OF_TENSORS = {"shape", "size", "unsqueeze", "view", "reshape", "clone", "detach", "t", "float", "dim"}
_LAYER_CLASS, _LAYER = r"nn\.\w+", r".*\(\)"
# A library's configuration class defaults to its full-size model.
_SHRUNK = re.compile(
    r"hidden_size|intermediate_size|layers?$|heads?$|^(d_model|n_embd|d_ff|d_kv|head_dim)$|ffn_dim"
)


@lru_cache(maxsize=1024)
def literal(text: str) -> Any:
    """The value of a literal; Ellipsis for anything else."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return ...


def is_number(text: str) -> bool:
    return type(literal(text)) in (int, float)


def as_sequences(element: str, usage: Usage) -> list[str]:
    lengths = [max(usage.min_length, 2), 3, 4, 5, 1]
    if usage.unpacked:
        lengths = [len(usage.unpacked)]
    return [f"[{', '.join([element] * length)}]" for length in lengths if length >= usage.min_length]


class Parameters:
    def __init__(self, entry: Any, namespace: Mapping[str, Any]) -> None:
        self.entry = entry
        self.defined = Definitions(entry, namespace)
        self.functions = functions_of(entry)
        self._known_values: dict[object, list[str]] = {}

    def owner(self, candidate: Candidate, parent: ArgumentPath) -> Any:
        """The class or function that takes the arguments below `parent`."""
        if not parent:
            return self.entry
        return eval(callee_in(candidate.init[parent]), self.defined.scope)

    def first(self) -> Candidate:
        return self.without_downloads(self._fill(Candidate({}), ()))

    def without_downloads(self, candidate: Candidate) -> Candidate:
        """Random weights serve as well."""
        for name, parameter in signature_of(self.entry).items():
            if name not in vocabulary.DOWNLOADS:
                continue
            value = parameter.default
            if (name,) in candidate.init:
                value = literal(candidate.init[(name,)])
            if value is True:
                candidate = candidate.with_init({(name,): "False"})
            elif isinstance(value, str | enum.Enum):
                candidate = candidate.with_init({(name,): "None"})
        return candidate

    def assign(self, candidate: Candidate, path: ArgumentPath, value: str) -> Candidate:
        candidate = candidate.with_init({path: value})
        if OPEN in value:
            return self._fill(candidate, path)
        return candidate

    def _fill(self, candidate: Candidate, parent: ArgumentPath) -> Candidate:
        owner = self.owner(candidate, parent)
        names = required(owner)
        if parent and is_config_class(owner):
            for name, parameter in signature_of(owner).items():
                if type(parameter.default) is int and _SHRUNK.search(name):
                    names.append(name)
        for name in names:
            path = (*parent, name)
            values = self.values(candidate, path)
            if len(path) > 2:  # objects nest no deeper than this in a first guess
                values = [value for value in values if OPEN not in value]
            candidate = self.assign(candidate, path, values[0])
        return candidate

    def usage(self, candidate: Candidate, path: ArgumentPath, seen: Sequence[CodeType] = ()) -> Usage:
        parent, name = path[:-1], path[-1].lstrip("*")
        owner = self.owner(candidate, parent)
        functions = [*self.functions, *seen]
        if parent and owner is not GuessedConfig:
            functions = functions_of(owner) + functions
        keys = [name]
        if parent or name not in signature_of(owner):
            keys.append(f".{name}")
        return usage_of(keys, dict.fromkeys(functions))

    def values(self, candidate: Candidate, path: ArgumentPath, seen: Sequence[CodeType] = ()) -> list[str]:
        """The likeliest first. `seen` is more code that may use the argument, from a traceback."""
        name = path[-1].lstrip("*")
        owner = self.owner(candidate, path[:-1])
        key = owner, path, tuple(seen)
        if key not in self._known_values:  # every failure asks again, for every argument
            usage = self.usage(candidate, path, seen)
            values = self._values(name, signature_of(owner).get(name), usage, depth=0)
            self._known_values[key] = list(dict.fromkeys([*values, *_ANYTHING]))
        return self._known_values[key]

    def _values(self, name: str, parameter: Parameter | None, usage: Usage, depth: int) -> list[str]:
        if usage.row:
            return as_sequences(self._row(usage.row), usage)
        hints = self._hints(name, usage, depth)
        numbers = list(filter(is_number, hints)) or list(WIDTHS)
        if depth == 0 and "sequence" in usage.traits:
            item = usage_of(usage.items, self.functions)
            if not vocabulary.suggested(name) or "sequence" in item.traits:
                numbers = self._values("", None, item, 1)[:1] + numbers
        used = list(self._from_usage(name, usage, hints, numbers))
        annotated = []
        if parameter and parameter.annotation is not Parameter.empty:
            annotated = self._from_annotation(parameter, usage, hints, numbers, used)
        plural = []
        if vocabulary.is_plural(name):
            plural = as_sequences(numbers[0], usage)
        if usage.traits & {"counted", "arithmetic"}:
            hints = numbers + hints
        return [*annotated, *used, *plural[:1], *hints, *plural[1:]]

    def _hints(self, name: str, usage: Usage, depth: int) -> list[str]:
        """What its own name suggests, and the names of the parameters that it is passed to."""
        by_name = list(vocabulary.suggested(name))
        by_callee: list[str] = []
        if depth < 2:
            for callee, position in usage.passed[:4]:
                by_callee += self._from_callee(callee, position, depth)
        if not by_name and not by_callee and "divisor" in usage.traits:
            return ["2", "4"]
        if len(name) < 3:  # `nn.Conv2d(a, b, c)` says more about `c` than its name does
            return by_callee + by_name
        return by_name + by_callee

    def _row(self, parts: list[str]) -> str:
        """One item of a list that is read as `for a, b in name`."""
        texts = []
        for part in parts:
            text = next(iter(self._values(part, None, usage_of([part], self.functions), 2)), W)
            if text.endswith(OPEN):  # it has no path of its own, so its arguments are written out
                text = self.assign(Candidate({}), ("*item",), text).init_text()
            texts.append(text)
        return f"({', '.join(texts)},)"

    def _from_callee(self, source: str, position: int | str, depth: int) -> Iterator[str]:
        callee = self.defined.resolve(source)
        parameters = {}
        if callable(callee):
            parameters = signature_of(callee)
            parameters.pop("self", None)
        if isinstance(position, str):
            name = position
        elif position < len(parameters):
            name = list(parameters)[position]
        else:
            if source.endswith(("Parameter", "from_pretrained", "register_buffer")):
                yield from TENSORS
            return
        parameter = parameters.get(name)
        if (getattr(callee, "__module__", None) or "").startswith("torch."):
            yield from _for_torch(callee, name)
        else:
            yield from self._values(name, parameter, usage_of([name], functions_of(callee)), depth + 1)
        if parameter and literal(default := repr(parameter.default)) is not ...:
            yield default

    def _from_usage(self, name: str, usage: Usage, hints: list[str], numbers: list[str]) -> Iterator[str]:
        yield from usage.strings
        for table in usage.tables:
            yield from sorted(self.defined.keys(table), key=lambda key: key not in hints)[:6]
        if "factory" in usage.traits:
            yield from matching(_LAYER_CLASS, hints)
            yield from self.defined.factories(name, usage)
        if "called" in usage.traits and hints[:1] != [CONFIG]:
            yield from matching(_LAYER, hints)
            yield from MODULES
        fields = usage.attributes_unknown_to(list, str, dict, torch.Tensor)
        if any(hasattr(nn.Module, field) for field in fields):
            yield from MODULES[:3]
        if fields or usage.keys or "get" in usage.attributes:
            yield from self.defined.config_classes()
            yield CONFIG
        yield from _plain_values(usage, hints, numbers)
        if hints[:1] == [CONFIG]:
            yield from self.defined.config_classes()

    def _from_annotation(
        self, parameter: Parameter, usage: Usage, hints: list[str], numbers: list[str], used: list[str]
    ) -> list[str]:
        text = _annotation_text(parameter.annotation)
        outer = re.split(r"[\[\],| ]", text)[0]
        short = outer.rsplit(".", 1)[-1]
        match short.lower():
            case "int":
                return matching(r"\d+", [*numbers, *WIDTHS])[:1]
            case "float":
                return [number for number in numbers if number != W][:1] or ["1.0", *FRACTIONS]
            case "bool":
                return matching("True|False", hints) or list(FLAGS)
            case "str":
                return matching("'.*", used + hints) or [ANY_TEXT]
            case "literal":
                return re.findall(r"'[^']*'|\b\d+\b", text)
            case "tensor":
                return list(TENSORS)
            case "callable" | "type":
                classes = matching(_LAYER_CLASS, vocabulary.suggested(parameter.name))
                return classes + used + self.defined.factories(parameter.name, usage)
            case "module":
                return [*used, *matching(_LAYER, hints), *MODULES]
            case "dict" | "mapping":
                return [CONFIG]
            case "list" | "tuple" | "sequence" | "iterable" as container:
                return self._from_container(container, text.partition("[")[2], numbers[0], usage)
        kind = parameter.annotation
        if not inspect.isclass(kind):
            kind = self.defined.resolve(outer) or self.defined.resolve(short)
        # People write `block: BasicBlock` where they mean the class.
        if "factory" in usage.traits and inspect.isclass(kind):
            return [kind.__name__]
        return self.defined.instances(kind)

    def _from_container(self, container: str, inner: str, element: str, usage: Usage) -> list[str]:
        if re.match(r"(?i)(list|tuple|sequence)\[", inner):
            element = f"({element}, {element})"
        elif inner.startswith("str"):
            element = "'0'"
        elif re.match(r"[\w.]*Module", inner):
            element = SUBMODULE
        elif instances := self.defined.instances(self.defined.resolve(inner.rstrip("]").rsplit(".", 1)[-1])):
            element = instances[0]
        if container == "tuple" and (fixed := re.match(r"\w+(, \w+)+\]", inner)):
            return [f"({', '.join([element] * (fixed[0].count(',') + 1))})"]
        return as_sequences(element, usage)


def _for_torch(callee: Any, name: str) -> Sequence[str]:
    if name in ("data", "embeddings"):
        return TENSORS
    if name != "normalized_shape" and (known := vocabulary.suggested(name)):
        return known
    if inspect.isclass(callee):
        return [W]
    return []


def _plain_values(usage: Usage, hints: list[str], numbers: list[str]) -> Iterator[str]:
    """Tensors, lists, flags and counts, for an argument that is used as one."""
    if usage.axes or usage.min_rank > 2:
        shape = shape_of(len(usage.axes) or usage.min_rank, WIDTH, channels_first=len(usage.axes) > 3)
        yield f"torch.rand{shape}"
    if usage.min_rank > 1 or _OF_TENSORS.intersection(usage.attributes):
        yield from TENSORS
    if "sequence" in usage.traits or usage.unpacked:
        shortest = max(usage.min_length, len(usage.unpacked))
        for hint in hints:
            items = literal(hint)
            if isinstance(items, tuple) and len(items) >= shortest:
                yield hint
        yield from as_sequences(numbers[0], usage)
    if usage.passed:
        return
    if usage.traits == {"tested"}:
        yield from FLAGS
    if not hints and "arithmetic" not in usage.traits:
        yield from map(repr, usage.constants)
    if not hints and usage.traits == {"counted"}:
        yield "2"


def _annotation_text(annotation: Any) -> str:
    if type(annotation) is type:
        return annotation.__name__
    text = re.sub(r"<\w+ '(.*)'>", r"\1", str(annotation))
    text = text.replace("typing.", "").replace("collections.abc.", "")
    return re.sub(r"^((Optional|Union)\[)+", "", text)
