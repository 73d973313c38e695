"""Input shapes that a docstring, a comment or an error spells out, as in `x: (batch, seq_len, d_model)`."""

import inspect
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from depinplace.runtime.inputs.guess import vocabulary
from depinplace.runtime.inputs.guess.candidate import BATCH, LENGTH, SIDE, Argument, Shape, Tensor
from depinplace.runtime.inputs.guess.survey import Survey

_SIZE = r"\w+(?: ?\* ?\w+)*"
_SHAPE = re.compile(
    rf"[(\[] *({_SIZE}(?:(?:, *| x ){_SIZE})*),? *[)\]]|\b(\w+(?: x \w+)+)|\b((?:[A-Z\d]+x)+[A-Z\d]+)\b"
)
_NOT_A_SIZE = re.compile(r"tensor|optional|variable|^(int|float|bool|str|list|tuple|none)$", re.IGNORECASE)
_SIZES = (
    (r"^_(b|bs|bsz|mb|batch|batch_?size|n_batch|num_batch)_$", BATCH),
    (r"layer|direction", 1),
    (r"_(height|width|(img|image)_size)_", SIDE),
    (r"len|seq|time|step|node|point|token|prior|frame|^_[tlnsm]_", LENGTH),
)


def _documented_axes(model: nn.Module, names: list[str]) -> dict[str, list[str]]:
    """The names of the axes of each argument that has its shape written down."""
    try:
        source = inspect.getsource(model.forward)
    except (OSError, TypeError):
        return {}
    prose = "\n".join(a or b for _, a, b in re.findall(r"(\"\"\"|''')(.*?)\1|#([^\n]*)", source, re.DOTALL))
    starts = list(re.finditer(rf"(?m)^\W*(?:param |Args: *|Inputs?: *)?({'|'.join(names)})\b", prose))
    found: dict[str, list[str]] = {}
    for start, end in zip(starts, [*(later.start() for later in starts[1:]), len(prose)], strict=False):
        entry = re.split(r"(?i)\n\W*(?:return|output)", prose[start.end() : end])[0][:240]
        if axes := next(_written_shapes(entry), None):
            found.setdefault(start[1], axes)
    return found


def asked_shapes(message: str, width: int) -> list[Shape]:
    """The shapes that an error spells out, as in "expected Nx2x3". One of numbers alone is what arrived."""
    asked = [axes for axes in _written_shapes(message) if len(axes) > 1 and not all(map(str.isdecimal, axes))]
    return [_shape(axes, {}, width, None) for axes in asked[:2]]


def _written_shapes(text: str) -> Iterator[list[str]]:
    for match in _SHAPE.finditer(text):
        axes = match[3].split("x") if match[3] else re.split(r", *| x ", match[1] or match[2])
        if len(axes) == 1:  # `(T*B*H)`
            axes = re.split(r" ?\* ?", re.sub(r"\* ?\w*directions?", "", axes[0]))
        if not any(_NOT_A_SIZE.search(axis) for axis in axes):
            yield axes


def as_documented(
    model: nn.Module, inputs: tuple[Argument, ...], survey: Survey
) -> Iterator[tuple[Argument, ...]]:
    """`inputs` in the documented shapes. Axes of the same name get the same size."""
    axes = _documented_axes(model, [argument.name for argument in inputs]) if inputs else {}
    if not axes:
        return
    sizes: dict[str, int] = {}
    for name, demand in survey.direct.items():
        if len(axes.get(name, ())) > 1 and not demand.ids:
            sizes[axes[name][1 if demand.channels_first else -1]] = demand.size
    for width in dict.fromkeys([survey.widths[0], survey.state_size or survey.widths[-1]]):
        yield tuple(
            _shaped(argument, _shape(axes[argument.name], sizes, width, model))
            if argument.name in axes
            else argument
            for argument in inputs
        )


def _shaped(argument: Argument, shape: Shape) -> Argument:
    if argument.layout == "literal":
        return argument
    if argument.layout == "list" and len(shape) > 1:  # a tensor that is iterated over
        return replace(argument, tensors=(Tensor(shape),), layout="tensor")
    return replace(argument, tensors=tuple(replace(tensor, shape=shape) for tensor in argument.tensors))


def _shape(axes: list[str], sizes: dict[str, int], width: int, model: nn.Module | None) -> Shape:
    is_image = {"h", "w"} <= {axis.lower() for axis in axes}

    def size(axis: str) -> int:
        if axis.isdecimal():
            return int(axis)
        if axis in sizes:
            return sizes[axis]
        if type(own := getattr(model, axis, None)) is int:
            return own
        if axis in ("N", "n") and axes[0] == axis:
            return BATCH
        if is_image and axis.lower() in ("h", "w"):
            return SIDE
        return next((n for pattern, n in _SIZES if re.search(pattern, vocabulary.words(axis))), width)

    return tuple(math.prod(map(size, re.split(r" ?\* ?", axis))) for axis in axes)
