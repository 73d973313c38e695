"""One guess in a form that the search can change, and how it is written as flag text."""

import keyword
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal

Shape = tuple[int, ...]
Path = tuple[str, ...]
"""A constructor argument, or a field inside one: `("dim",)`, `("config", "hidden_size")`."""
Kind = Literal["normal", "unit", "binary", "ids", "cycle", "mask", "lengths"]
Layout = Literal["tensor", "list", "tuple", "nested", "pairs", "dict", "records", "object", "literal"]

OPEN = "(...)"
"""Marks a call whose arguments are the paths below its value, as in `GuessedConfig(...)`."""
CONFIG = "GuessedConfig" + OPEN
SUBMODULE = "PassThrough" + OPEN

# No two are equal, so that a number in an error message tells which one it came from.
# A width of 32 divides by the usual numbers of heads, groups and squeeze ratios.
BATCH, LENGTH, SIDE, WIDTH = 3, 6, 16, 32
_MAX_ELEMENTS = 4_000_000


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    kind: Kind = "normal"
    high: int = 2
    """Ids stay below this; lengths equal it."""

    def expression(self, dtype: str) -> str:
        sizes = ", ".join(map(str, self.shape)) or "()"
        cast = f", dtype={dtype}" if dtype else ""
        match self.kind:
            case "normal":
                return f"torch.randn({sizes}{cast})"
            case "unit":
                return f"torch.rand({sizes}{cast})"
            case "binary":
                return f"torch.randint(2, {self.shape}, dtype={dtype or 'torch.float32'})"
            case "ids":
                return f"torch.randint({self.high}, {self.shape})"
            case "cycle":  # every label occurs, and equally often
                row = f"torch.arange({math.prod(self.shape)}).remainder({self.high})"
                return row if len(self.shape) == 1 else f"{row}.view({sizes})"
            case "lengths":
                return f"torch.full({self.shape}, {self.high})"
            case "mask":
                # True means "keep" in some code and "drop" in other; either way each row keeps something.
                last = self.shape[-1] if self.shape else 1
                row = f"torch.arange({last}).lt({(last + 1) // 2})"
                return row if len(self.shape) < 2 else f"{row}.expand({sizes})"


@dataclass(frozen=True)
class Argument:
    """One argument of `forward`: a tensor, a container of tensors, or literal text."""

    name: str
    tensors: tuple[Tensor, ...] = ()
    layout: Layout = "tensor"
    keys: tuple[str, ...] = ()
    literal: str = ""
    named: bool = False

    def spec(self, dtype: str) -> str:
        items = [tensor.expression(dtype) for tensor in self.tensors]
        match self.layout:
            case "literal":
                text = self.literal
            case "list":
                text = f"[{', '.join(items)}]"
            case "tuple":
                text = f"({', '.join(items)}{',' * (len(items) == 1)})"
            case "nested":  # an input with a recurrent state
                text = f"({items[0]}, ({', '.join(items[1:])}))"
            case "pairs":  # a recurrent state for each layer
                text = f"[{', '.join(f'({item}, {item})' for item in items)}]"
            case "dict" | "records":
                text = "{" + ", ".join(f"{k!r}: {v}" for k, v in zip(self.keys, items, strict=True)) + "}"
                text = text if self.layout == "dict" else f"[{text} for _ in range({BATCH})]"
            case "object":
                fields = ", ".join(f"{key}={item}" for key, item in zip(self.keys, items, strict=True))
                text = f"GuessedConfig({fields})"
            case "tensor":
                (tensor,) = self.tensors
                is_shape = tensor.kind == "normal" and len(tensor.shape) > 1
                text = "x".join(map(str, tensor.shape)) if is_shape else items[0]
        return f"{self.name}={text}" if self.named else text


@dataclass(frozen=True)
class Candidate:
    init: Mapping[Path, str]
    inputs: tuple[Argument, ...] | None = None
    """None until a model has been built to read them from."""

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for argument in self.inputs or () for tensor in argument.tensors]

    @property
    def origins(self) -> list[int]:
        """For each tensor that the inputs evaluate to, its position in `tensors`. Some layouts repeat one."""
        origins: list[int] = []
        for argument in self.inputs or ():
            own = [len(set(origins)) + offset for offset in range(len(argument.tensors))]
            origins += {"records": own * BATCH, "pairs": sorted(own * 2)}.get(argument.layout, own)
        return origins

    @property
    def is_sensible(self) -> bool:
        return all(
            min(t.shape, default=1) > 0 and math.prod(t.shape) <= _MAX_ELEMENTS and t.high > 0
            for t in self.tensors
        )

    def within_bounds(self) -> "Candidate":
        """Halves the sides of all feature maps together, where one of them has grown too large."""
        maps = {index: t.shape for index, t in enumerate(self.tensors) if len(t.shape) == 4}
        too_large = any(math.prod(shape) > _MAX_ELEMENTS for shape in maps.values())
        if not too_large or len(maps) < 2 or any(side % 2 for s in maps.values() for side in s[2:]):
            return self
        return self.with_tensors(
            maps, lambda t: replace(t, shape=(*t.shape[:2], t.shape[2] // 2, t.shape[3] // 2))
        ).within_bounds()

    def init_text(self, parent: Path = ()) -> str:
        parts = []
        for path, value in self.init.items():
            if path[:-1] != parent:
                continue
            if OPEN in value:
                value = value.replace(OPEN, f"({self.init_text(path)})")
            name = path[-1]
            if name.startswith("*"):  # an argument that can only be given by position
                parts.append(f"*{value}" if name == "*" else value)
            elif name.isidentifier() and not keyword.iskeyword(name):
                parts.append(f"{name}={value}")
            else:
                parts.append(f"**{{{name!r}: {value}}}")
        return ", ".join(parts)

    def with_init(self, changes: Mapping[Path, str]) -> "Candidate":
        """Sets values, and forgets the fields of those that they replace."""
        kept = {
            path: value
            for path, value in self.init.items()
            if not any(path[:depth] in changes for depth in range(1, len(path)))
        }
        return replace(self, init=kept | dict(changes))

    def with_argument(self, index: int, argument: Argument) -> "Candidate":
        inputs = self.inputs or ()
        return replace(self, inputs=(*inputs[:index], argument, *inputs[index + 1 :]))

    def with_tensors(self, chosen: Collection[int], change: Callable[[Tensor], Tensor]) -> "Candidate":
        """Changes the tensors at these positions of `tensors`."""
        changed = iter([change(t) if index in chosen else t for index, t in enumerate(self.tensors)])
        inputs = [replace(a, tensors=tuple(next(changed) for _ in a.tensors)) for a in self.inputs or ()]
        return Candidate(self.init, tuple(inputs))


def callee_in(value: str) -> str:
    """The name before OPEN, also inside a list."""
    return value.partition(OPEN)[0].lstrip("[(") if OPEN in value else ""


Move = tuple[float, Callable[[], Candidate]]
"""How unlikely a change is to help (1 is almost certain, 10 a long shot), and a way to make it.

Most are never tried, so the candidate is made only on demand.
"""
