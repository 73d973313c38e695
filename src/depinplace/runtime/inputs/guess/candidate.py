"""One guess in a form that the search can change, and how it is written as flag text."""

import keyword
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal

Shape = tuple[int, ...]
ArgumentPath = tuple[str, ...]
"""A constructor argument, or a field inside one: `("dim",)`, `("config", "hidden_size")`."""
Content = Literal["normal", "unit", "binary", "ids", "cycle", "mask", "lengths"]
Layout = Literal["tensor", "list", "tuple", "nested", "dict", "records", "object", "literal"]

OPEN = "(...)"
"""Marks a call whose arguments are the paths below its value, as in `GuessedConfig(...)`."""
CONFIG = "GuessedConfig" + OPEN
SUBMODULE = "PassThrough" + OPEN

# No two are equal, so that a number in an error message tells which one it came from.
# A width of 32 divides by the usual numbers of heads, groups and squeeze ratios.
BATCH, LENGTH, SIDE, WIDTH = 3, 6, 16, 32
_MAX_ELEMENTS = 4_000_000
_MAX_NESTING = 5


@dataclass(frozen=True)
class TensorSpec:
    shape: Shape
    kind: Content = "normal"
    high: int = 2
    """Ids stay below this; lengths equal it."""

    def expression(self, dtype: str) -> str:
        """`dtype` is empty for the default one."""
        sizes = ", ".join(map(str, self.shape)) or "()"
        cast = dtype and f", dtype={dtype}"
        match self.kind:
            case "normal":
                return f"torch.randn({sizes}{cast})"
            case "unit":
                return f"torch.rand({sizes}{cast})"
            case "binary":
                return f"torch.randint(2, {self.shape}, dtype={dtype or 'torch.float32'})"
            case "ids":
                return f"torch.randint({self.high}, {self.shape})"
            case "lengths":
                return f"torch.full({self.shape}, {self.high})"
            case "cycle":  # every label occurs, and equally often
                row = f"torch.arange({math.prod(self.shape)}).remainder({self.high})"
                return row if len(self.shape) == 1 else f"{row}.view({sizes})"
            case "mask":
                # True means "keep" in some code and "drop" in other; either way each row keeps something.
                last = math.prod(self.shape[-1:])
                row = f"torch.arange({last}).lt({(last + 1) // 2})"
                return row if len(self.shape) < 2 else f"{row}.expand({sizes})"

    def spec(self, dtype: str) -> str:
        """As the whole of an `--input`, where a shape will do for normal values."""
        if self.kind == "normal" and len(self.shape) > 1:
            return "x".join(map(str, self.shape))
        return self.expression(dtype)


@dataclass(frozen=True)
class InputSpec:
    """One argument of `forward`: a tensor, a container of tensors, or literal text."""

    name: str
    tensors: tuple[TensorSpec, ...] = ()
    layout: Layout = "tensor"
    keys: tuple[str, ...] = ()
    literal: str = ""
    named: bool = False

    def spec(self, dtype: str) -> str:
        if self.named:
            return f"{self.name}={self._value(dtype)}"
        return self._value(dtype)

    def _value(self, dtype: str) -> str:
        items = [tensor.expression(dtype) for tensor in self.tensors]
        match self.layout:
            case "literal":
                return self.literal
            case "tensor":
                return self.tensors[0].spec(dtype)
            case "list":
                return f"[{', '.join(items)}]"
            case "tuple":
                if len(items) == 1:
                    return f"({items[0]},)"
                return f"({', '.join(items)})"
            case "nested":  # an input with a recurrent state
                return f"({items[0]}, ({', '.join(items[1:])}))"
            case "dict":
                return "{" + ", ".join(map("{!r}: {}".format, self.keys, items)) + "}"
            case "records":
                return f"[{replace(self, layout='dict')._value(dtype)} for _ in range({BATCH})]"
            case "object":
                return f"GuessedConfig({', '.join(map('{}={}'.format, self.keys, items))})"

    def holding(self, layout: Layout, *tensors: TensorSpec) -> "InputSpec":
        return replace(self, layout=layout, tensors=tensors)


@dataclass(frozen=True)
class Candidate:
    init: Mapping[ArgumentPath, str]
    inputs: tuple[InputSpec, ...] | None = None
    """None until a model has been built to read them from."""

    @property
    def tensors(self) -> list[TensorSpec]:
        tensors: list[TensorSpec] = []
        for argument in self.inputs or ():
            tensors += argument.tensors
        return tensors

    @property
    def origins(self) -> list[int]:
        """For each tensor that the inputs evaluate to, its position in `tensors`. Records repeat theirs."""
        origins: list[int] = []
        start = 0
        for argument in self.inputs or ():
            own = list(range(start, start + len(argument.tensors)))
            start += len(own)
            if argument.layout == "records":
                own *= BATCH
            origins += own
        return origins

    @property
    def is_sensible(self) -> bool:
        # A class that takes an instance of itself could be nested without end.
        if any(len(path) > _MAX_NESTING for path in self.init):
            return False
        for tensor in self.tensors:
            if min(tensor.high, *tensor.shape, 1) <= 0 or math.prod(tensor.shape) > _MAX_ELEMENTS:
                return False
        return True

    def positions(self, condition: Callable[[TensorSpec], bool]) -> tuple[int, ...]:
        """In `tensors`, of those that meet the condition."""
        return tuple(index for index, tensor in enumerate(self.tensors) if condition(tensor))

    def paths_of(self, *values: str) -> list[ArgumentPath]:
        """Of the constructor arguments whose text holds one of these."""
        return [path for path, text in self.init.items() if any(map(text.__contains__, values))]

    def within_bounds(self) -> "Candidate":
        """Halves the sides of all feature maps together, where one of them has grown too large."""
        maps = self.positions(lambda tensor: len(tensor.shape) == 4)
        shapes = [self.tensors[index].shape for index in maps]
        if len(maps) < 2 or max(map(math.prod, shapes)) <= _MAX_ELEMENTS:
            return self
        if any(height % 2 or width % 2 for _, _, height, width in shapes):
            return self
        return self.with_tensors(maps, _halved).within_bounds()

    def init_text(self, parent: ArgumentPath = ()) -> str:
        parts = []
        for path, value in self.init.items():
            if path[:-1] != parent:
                continue
            if OPEN in value:
                value = value.replace(OPEN, f"({self.init_text(path)})")
            name = path[-1]
            if name == "*":
                parts.append(f"*{value}")
            elif name.startswith("*"):  # an argument that can only be given by position
                parts.append(value)
            elif name.isidentifier() and not keyword.iskeyword(name):
                parts.append(f"{name}={value}")
            else:
                parts.append(f"**{{{name!r}: {value}}}")
        return ", ".join(parts)

    def with_init(self, changes: Mapping[ArgumentPath, str]) -> "Candidate":
        """Sets values, and forgets the fields of those that they replace."""
        kept = {}
        for path, value in self.init.items():
            if not any(path[:depth] in changes for depth in range(1, len(path))):
                kept[path] = value
        return replace(self, init=kept | dict(changes))

    def with_argument(self, index: int, argument: InputSpec) -> "Candidate":
        inputs = self.inputs or ()
        return replace(self, inputs=(*inputs[:index], argument, *inputs[index + 1 :]))

    def with_tensors(
        self, chosen: Collection[int], change: Callable[[TensorSpec], TensorSpec]
    ) -> "Candidate":
        """Changes the tensors at these positions of `tensors`."""
        tensors = self.tensors
        for index, tensor in enumerate(tensors):
            if index in chosen:
                tensors[index] = change(tensor)
        inputs = []
        for argument in self.inputs or ():
            count = len(argument.tensors)
            inputs.append(replace(argument, tensors=tuple(tensors[:count])))
            del tensors[:count]
        return Candidate(self.init, tuple(inputs))


def _halved(feature_map: TensorSpec) -> TensorSpec:
    batch, channels, height, width = feature_map.shape
    return replace(feature_map, shape=(batch, channels, height // 2, width // 2))


def callee_in(value: str) -> str:
    """The name before OPEN, also inside a list."""
    if OPEN not in value:
        return ""
    return value.partition(OPEN)[0].lstrip("[(")


Move = tuple[float, Callable[[], Candidate]]
"""How unlikely a change is to help (1 is almost certain, 10 a long shot), and a way to make it.

Most are never tried, so the candidate is made only on demand.
"""
