"""Objects that a recipe can name where a constructor wants a configuration or another module."""

from typing import Any

import torch
from torch import nn


class MissingField(AttributeError, KeyError):
    """Both kinds of error, so that `getattr` with a default and `except KeyError` work alike."""

    def __init__(self, field: object, present: frozenset[str]) -> None:
        super().__init__(f"the configuration has no field {field!r}")
        self.field = field
        self.present = present


class GuessedConfig(dict[str, Any]):
    """Stands in for an `opt`, `args` or `cfg` object: its fields are read by attribute or by key."""

    def __init__(self, /, **fields: Any) -> None:
        super().__init__(fields)
        self.__dict__ = self  # `vars(args)` works, and a field may be called `values` or `items`

    def __missing__(self, field: object) -> Any:
        raise MissingField(field, frozenset(self))

    def __getattr__(self, field: str) -> Any:
        raise MissingField(field, frozenset(self))

    def __bool__(self) -> bool:
        return True


class PassThrough(nn.Module):
    """Stands in for a submodule: takes any arguments and returns the first, or `outputs` copies of it."""

    def __init__(self, /, outputs: int = 0, **attributes: Any) -> None:
        super().__init__()
        self._outputs = outputs
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not (args or kwargs):
            raise TypeError("PassThrough is called with nothing, so a class is wanted, not a Module")
        first, *_ = *args, *kwargs.values()
        if isinstance(first, int):
            raise TypeError("PassThrough is called with a size, so a class is wanted, not a Module")
        if self._outputs:
            return tuple(map(_copied, [first] * self._outputs))
        return _copied(first)


def _copied(value: Any) -> Any:
    """A real layer returns a new tensor. The input itself would let a harmless write reach it."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value
