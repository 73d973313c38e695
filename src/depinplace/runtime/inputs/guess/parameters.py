"""The constructor's parameters, and the values worth trying for each."""

import ast
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
    Candidate,
    Path,
    callee_in,
)
from depinplace.runtime.inputs.guess.definitions import Definitions, is_config_class
from depinplace.runtime.inputs.guess.reading import functions_of, usage_of
from depinplace.runtime.inputs.guess.signatures import required, signature_of
from depinplace.runtime.inputs.guess.survey import shape_of
from depinplace.runtime.inputs.guess.usage import Usage
from depinplace.runtime.inputs.guess.vocabulary import ANY_TEXT, FLAGS, FRACTIONS, MODULES, TENSORS, WIDTHS, W
from depinplace.runtime.inputs.stand_ins import GuessedConfig

_ANYTHING = (
    *WIDTHS[:5],
    "None",
    "0.5",
    *FLAGS,
    f"[{W}, {W}]",
    SUBMODULE,
    "nn.Identity",
    ANY_TEXT,
    "0",
)
_OF_TENSORS = {"shape", "size", "unsqueeze", "view", "reshape", "clone", "detach", "t", "float", "dim"}
# A library's configuration class defaults to its full-size model.
_SHRUNK = re.compile(
    r"hidden_size|intermediate_size|layers?$|heads?$|^(d_model|n_embd|d_ff|d_kv|head_dim)$|ffn_dim"
)


@lru_cache(maxsize=1024)
def literal(text: str) -> Any:
    """The value of a literal; Ellipsis for anything else."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return ...


def as_sequences(element: str, usage: Usage) -> list[str]:
    lengths = [len(usage.unpacked)] if usage.unpacked else [max(usage.min_length, 2), 3, 4, 5, 1]
    return [f"[{', '.join([element] * length)}]" for length in lengths if length >= usage.min_length]


class Parameters:
    def __init__(self, entry: Any, namespace: Mapping[str, Any]) -> None:
        self.entry = entry
        self.defined = Definitions(entry, namespace)
        self.functions = functions_of(type(entry) if isinstance(entry, nn.Module) else entry)

    def owner(self, candidate: Candidate, parent: Path) -> Any:
        """The class or function that takes the arguments below `parent`."""
        return eval(callee_in(candidate.init[parent]), self.defined.scope) if parent else self.entry

    def first(self) -> Candidate:
        candidate = self._fill(Candidate({}), ())
        # Random weights serve as well, and need no download.
        pretrained = signature_of(self.entry).get("pretrained")
        if pretrained and pretrained.default:
            return candidate.with_init(
                {("pretrained",): "None" if isinstance(pretrained.default, str) else "False"}
            )
        return candidate

    def assign(self, candidate: Candidate, path: Path, value: str) -> Candidate:
        candidate = candidate.with_init({path: value})
        return self._fill(candidate, path) if OPEN in value else candidate

    def _fill(self, candidate: Candidate, parent: Path) -> Candidate:
        owner = self.owner(candidate, parent)
        names = required(owner)
        if parent and is_config_class(owner):
            parameters = signature_of(owner).values()
            names += [p.name for p in parameters if type(p.default) is int and _SHRUNK.search(p.name)]
        for name in names:
            path = (*parent, name)
            values = [v for v in self.values(candidate, path) if len(path) < 3 or OPEN not in v]
            candidate = self.assign(candidate, path, values[0])
        return candidate

    def usage(self, candidate: Candidate, path: Path, seen: Sequence[CodeType] = ()) -> Usage:
        owner = self.owner(candidate, path[:-1])
        own = functions_of(owner) if path[:-1] and owner is not GuessedConfig else []
        name = path[-1].lstrip("*")
        is_field = path[:-1] or name not in signature_of(owner)
        return usage_of(
            [name, f".{name}"] if is_field else [name], dict.fromkeys([*own, *self.functions, *seen])
        )

    def values(self, candidate: Candidate, path: Path, seen: Sequence[CodeType] = ()) -> list[str]:
        """The likeliest first. `seen` is more code that may use the argument, from a traceback."""
        name = path[-1].lstrip("*")
        parameter = signature_of(self.owner(candidate, path[:-1])).get(name)
        values = self._values(name, parameter, self.usage(candidate, path, seen), depth=0)
        return list(dict.fromkeys([*values, *WIDTHS[:1], *_ANYTHING]))

    def _values(self, name: str, parameter: Parameter | None, usage: Usage, depth: int) -> list[str]:
        by_name = list(vocabulary.suggested(name))
        by_callee = list(self._from_callees(usage, depth)) if depth < 2 else []
        # `nn.Conv2d(a, b, c)` says more about `c` than its name does.
        hints = by_callee + by_name if len(name) < 3 else by_name + by_callee
        if "divisor" in usage.traits and not hints:
            hints = ["2", "4"]
        numbers = [hint for hint in hints if type(literal(hint)) in (int, float)] or list(WIDTHS)
        if usage.row:
            rows = [self._values(part, None, usage_of([part], self.functions), 2) for part in usage.row]
            return as_sequences(f"({', '.join(self._closed(next(iter(row), W)) for row in rows)},)", usage)
        if depth == 0 and "sequence" in usage.traits:
            item = usage_of(usage.items, self.functions)
            if items := self._values("", None, item, 1) if not by_name or "sequence" in item.traits else []:
                numbers = [items[0], *numbers]
        annotated = self._from_annotation(parameter, name, hints, numbers, usage) if parameter else []
        used = list(self._from_usage(name, usage, hints, numbers))
        plural = as_sequences(numbers[0], usage) if vocabulary.is_plural(name) else []
        if usage.traits & {"counted", "arithmetic"}:
            hints = numbers + hints
        return [*annotated, *used, *plural[:1], *hints, *plural[1:]]

    def _from_callees(self, usage: Usage, depth: int) -> Iterator[str]:
        for source, position in usage.passed[:4]:
            callee = self.defined.resolve(source)
            parameters = signature_of(callee) if callable(callee) else {}
            names = [name for name in parameters if name != "self"]
            name = position if isinstance(position, str) else next(iter(names[position:]), None)
            if name is None:
                if source.endswith(("Parameter", "from_pretrained", "register_buffer")):
                    yield from TENSORS
                continue
            parameter = parameters.get(name)
            if getattr(callee, "__module__", "").startswith("torch."):
                known = TENSORS if name in ("data", "embeddings") else vocabulary.suggested(name)
                known = () if name == "normalized_shape" else known
                yield from known or (WIDTHS[:1] if inspect.isclass(callee) else ())
            else:
                yield from self._values(name, parameter, usage_of([name], functions_of(callee)), depth + 1)
            if (
                parameter
                and parameter.default is not Parameter.empty
                and literal(repr(parameter.default)) != ...
            ):
                yield repr(parameter.default)

    def _from_usage(self, name: str, usage: Usage, hints: list[str], numbers: list[str]) -> Iterator[str]:
        yield from (repr(constant) for constant in usage.constants if isinstance(constant, str))
        for table in usage.tables:
            yield from _preferring(hints, self.defined.keys(table))
        if "factory" in usage.traits:
            yield from (hint for hint in hints if re.fullmatch(r"nn\.\w+", hint))
            yield from self.defined.factories(name, usage)
        if "called" in usage.traits and hints[:1] != [CONFIG]:
            yield from (hint for hint in hints if hint.endswith("()"))
            yield from MODULES
        foreign = [
            a for a in usage.attributes if not any(hasattr(t, a) for t in (list, str, dict, torch.Tensor))
        ]
        if any(hasattr(nn.Module, attribute) for attribute in foreign):
            yield from MODULES[:3]
        if foreign or usage.keys or "get" in usage.attributes:
            yield from self.defined.config_classes()
            yield CONFIG
        if usage.axes or usage.min_rank > 2:
            shape = shape_of(len(usage.axes) or usage.min_rank, WIDTH, channels_first=len(usage.axes) > 3)
            yield f"torch.rand{shape}"
        if usage.min_rank > 1 or _OF_TENSORS & set(usage.attributes):
            yield from TENSORS
        if "sequence" in usage.traits or usage.unpacked:
            shapes = [hint for hint in hints if hint.startswith("(")]
            yield from (s for s in shapes if len(literal(s)) >= max(usage.min_length, len(usage.unpacked)))
            yield from as_sequences(numbers[0], usage)
        if usage.traits == {"tested"} and not usage.passed:
            yield from FLAGS
        if usage.constants and not hints and not usage.passed and "arithmetic" not in usage.traits:
            yield from map(repr, usage.constants)
        if usage.traits == {"counted"} and not usage.passed and not hints:
            yield "2"
        if CONFIG in hints[:1]:
            yield from self.defined.config_classes()

    def _from_annotation(
        self, parameter: Parameter, name: str, hints: list[str], numbers: list[str], usage: Usage
    ) -> list[str]:
        annotation = parameter.annotation
        if annotation is Parameter.empty:
            return []
        text = annotation.__name__ if type(annotation) is type else str(annotation)
        text = re.sub(r"<\w+ '(.*)'>", r"\1", text).replace("typing.", "").replace("collections.abc.", "")
        text = re.sub(r"^((Optional|Union)\[)+", "", text)
        outer = re.split(r"[\[\],| ]", text)[0]
        used = list(self._from_usage(name, usage, hints, numbers))
        match outer.rsplit(".", 1)[-1].lower():
            case "int":
                return [number for number in [*numbers, *WIDTHS] if number.isdigit()][:1]
            case "float":
                return [number for number in numbers if number != W][:1] or ["1.0", *FRACTIONS]
            case "bool":
                return [hint for hint in hints if hint in FLAGS] or list(FLAGS)
            case "str":
                return [value for value in used + hints if value.startswith("'")] or [ANY_TEXT]
            case "literal":
                return re.findall(r"'[^']*'|\b\d+\b", text)
            case "tensor":
                return list(TENSORS)
            case "callable" | "type":
                return (
                    [h for h in vocabulary.suggested(name) if re.fullmatch(r"nn\.\w+", h)]
                    + used
                    + self.defined.factories(name, usage)
                )
            case "module":
                return used + [hint for hint in hints if hint.endswith("()")] + list(MODULES)
            case "dict" | "mapping":
                return [CONFIG]
            case "list" | "tuple" | "sequence" | "iterable" as container:
                return self._from_container(container, text, numbers[0], usage)
        kind = (
            annotation
            if inspect.isclass(annotation)
            else self.defined.resolve(outer) or self.defined.resolve(outer.rsplit(".", 1)[-1])
        )
        # People write `block: BasicBlock` for the class, too.
        return (
            [kind.__name__]
            if "factory" in usage.traits and inspect.isclass(kind)
            else self.defined.instances(kind)
        )

    def _from_container(self, container: str, text: str, element: str, usage: Usage) -> list[str]:
        inner = text.partition("[")[2]
        if re.match(r"(list|tuple|sequence)\[", inner, re.IGNORECASE):
            element = f"({element}, {element})"
        elif inner.startswith("str"):
            element = "'0'"
        elif re.match(r"[\w.]*Module", inner):
            element = SUBMODULE
        elif (item := self.defined.resolve(inner.rstrip("]").rsplit(".", 1)[-1])) and inspect.isclass(item):
            element = next(iter(self.defined.instances(item)), element)
        if container == "tuple" and (fixed := re.match(r"\w+(, \w+)+\]", inner)):
            return [f"({', '.join([element] * (fixed[0].count(',') + 1))})"]
        return as_sequences(element, usage)

    def _closed(self, value: str) -> str:
        """`Block(...)` with its arguments written out, for a place that has no path of its own."""
        return self.assign(Candidate({}), ("*item",), value).init_text() if value.endswith(OPEN) else value


def _preferring(hints: Sequence[str], values: Iterable[str]) -> list[str]:
    return sorted(values, key=lambda value: value not in hints)[:6]
