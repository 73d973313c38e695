"""Input shapes that a docstring, a comment or an error spells out, as in `x: (batch, seq_len, d_model)`."""

import inspect
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from depinplace.runtime.inputs.guess import vocabulary
from depinplace.runtime.inputs.guess.candidate import BATCH, LENGTH, SIDE, InputSpec, Shape, TensorSpec
from depinplace.runtime.inputs.guess.survey import Survey

_SIZE = r"\w+(?: ?\* ?\w+)*"
_SHAPE = re.compile(
    rf"[(\[] *({_SIZE}(?:(?:, *| x ){_SIZE})*),? *[)\]]|\b(\w+(?: x \w+)+)|\b((?:[A-Z\d]+x)+[A-Z\d]+)\b"
)
_PROSE = re.compile(r"(\"\"\"|''')(.*?)\1|#([^\n]*)", re.DOTALL)
_NOT_A_SIZE = re.compile(r"tensor|optional|variable|^(int|float|bool|str|list|tuple|none)$", re.IGNORECASE)
_SIZES = (
    (r"^_(b|bs|bsz|mb|batch|batch_?size|n_batch|num_batch)_$", BATCH),
    (r"layer|direction", 1),
    (r"_(height|width|(img|image)_size)_", SIDE),
    (r"len|seq|time|step|node|point|token|prior|frame|^_[tlnsm]_", LENGTH),
)


def as_documented(
    model: nn.Module, inputs: tuple[InputSpec, ...], survey: Survey
) -> Iterator[tuple[InputSpec, ...]]:
    """`inputs` in the documented shapes. Axes of the same name get the same size."""
    axes = _documented_axes(model, [argument.name for argument in inputs])
    if not axes:
        return
    sizes: dict[str, int] = {}
    for name, demand in survey.direct.items():
        if len(axes.get(name, ())) > 1 and not demand.ids:
            channels = axes[name][1] if demand.channels_first else axes[name][-1]
            sizes[channels] = demand.size
    for width in dict.fromkeys([survey.widths[0], survey.state_size or survey.widths[-1]]):
        shaped = []
        for argument in inputs:
            if argument.name in axes:
                argument = _shaped(argument, _shape(axes[argument.name], sizes, width, model))
            shaped.append(argument)
        yield tuple(shaped)


def asked_shapes(message: str, width: int) -> list[Shape]:
    """The shapes that an error spells out, as in "expected Nx2x3". One of numbers alone is what arrived."""
    shapes = []
    for axes in _written_shapes(message):
        if len(axes) > 1 and not all(map(str.isdecimal, axes)):
            shapes.append(_shape(axes, {}, width, None))
    return shapes[:2]


def _documented_axes(model: nn.Module, names: list[str]) -> dict[str, list[str]]:
    """The names of the axes of each argument that has its shape written down."""
    if not names:
        return {}
    try:
        source = inspect.getsource(model.forward)
    except (OSError, TypeError):
        return {}
    prose = "\n".join(docstring or comment for _, docstring, comment in _PROSE.findall(source))
    _, *parts = re.split(rf"(?m)^\W*(?:param |Args: *|Inputs?: *)?({'|'.join(names)})\b", prose)
    found: dict[str, list[str]] = {}
    for name, description in zip(parts[::2], parts[1::2], strict=True):
        description = re.split(r"(?i)\n\W*(?:return|output)", description)[0][:240]
        if axes := next(_written_shapes(description), None):
            found.setdefault(name, axes)
    return found


def _written_shapes(text: str) -> Iterator[list[str]]:
    for bracketed, spaced, compact in _SHAPE.findall(text):
        if compact:
            axes = compact.split("x")
        else:
            axes = re.split(r", *| x ", bracketed or spaced)
        if len(axes) == 1:  # `(T*B*H)`
            axes = re.split(r" ?\* ?", re.sub(r"\* ?\w*directions?", "", axes[0]))
        if not any(map(_NOT_A_SIZE.search, axes)):
            yield axes


def _shaped(argument: InputSpec, shape: Shape) -> InputSpec:
    if argument.layout == "list" and len(shape) > 1:  # a tensor that is iterated over
        return argument.holding("tensor", TensorSpec(shape))
    return replace(argument, tensors=tuple(replace(tensor, shape=shape) for tensor in argument.tensors))


def _shape(axes: list[str], sizes: dict[str, int], width: int, model: nn.Module | None) -> Shape:
    is_image = {"h", "w"} <= set(map(str.lower, axes))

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
        return vocabulary.look_up(axis, _SIZES) or width

    return tuple(math.prod(map(size, re.split(r" ?\* ?", axis))) for axis in axes)
