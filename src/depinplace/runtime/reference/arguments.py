"""The arguments of a module's call, in a form that another run can call it with."""

from __future__ import annotations

import ctypes
import dataclasses
import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch

from depinplace.runtime.autograd import modes
from depinplace.runtime.reference import values

_MOST_OTHER_BYTES = 1 << 16  # of all that is no tensor
_MOST_TENSORS = 64
_SMALL_BATCH = 2
_SMALL_BYTES = 1 << 16


@dataclass(frozen=True)
class _Copy:
    data: bytes
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: str

    def tensor(self) -> torch.Tensor:
        with modes.unobserved():
            tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
            ctypes.memmove(tensor.data_ptr(), self.data, len(self.data))
            return tensor.to(self.device)

    def first_rows(self, count: int) -> _Copy:
        data = self.data[: len(self.data) // self.shape[0] * count]
        return dataclasses.replace(self, data=data, shape=(count, *self.shape[1:]))


@dataclass(frozen=True)
class Arguments:
    structure: bytes  # a pickle, in which each tensor is its position in `tensors`
    tensors: tuple[_Copy, ...]

    @staticmethod
    def copy_of(args: Any, kwargs: Any, room: int) -> Arguments | None:
        """None if they take more room, or cannot be copied."""
        file = _BoundedFile()
        pickler = _Pickler(file, room)
        try:
            with modes.unobserved():
                pickler.dump((args, kwargs))
        except Exception:  # pickling an object can raise anything
            return None
        return Arguments(file.getvalue(), tuple(pickler.copies))

    @property
    def size(self) -> int:
        return sum(len(copy.data) for copy in self.tensors)

    def smallest_first(self) -> list[Arguments]:
        """A large call is first tried on two rows, in case the first dimension is the batch."""
        if self.size <= _SMALL_BYTES or not self.tensors[0].shape or self.tensors[0].shape[0] <= _SMALL_BATCH:
            return [self]
        batch = self.tensors[0].shape[:1]
        fewer = []
        for copy in self.tensors:
            fewer.append(copy.first_rows(_SMALL_BATCH) if copy.shape[:1] == batch else copy)
        return [Arguments(self.structure, tuple(fewer)), self]

    def fresh(self, dtype: torch.dtype | None) -> tuple[Any, Any]:
        """With a dtype, the floating-point tensors have that."""
        tensors = []
        for copy in self.tensors:
            tensor = copy.tensor()
            tensors.append(tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, position: int) -> torch.Tensor:
                return tensors[position]

        args, kwargs = Unpickler(io.BytesIO(self.structure)).load()
        return args, kwargs


class _BoundedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > _MOST_OTHER_BYTES:
            raise pickle.PicklingError("too large")
        return super().write(data)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, room: int) -> None:
        super().__init__(file)
        self._room = room
        self._positions: dict[int, tuple[int, torch.Tensor]] = {}
        self.copies: list[_Copy] = []

    def persistent_id(self, value: Any) -> int | None:
        if issubclass(type(value), torch.nn.Module):
            raise pickle.PicklingError("a copy of a module would be numbered as a new one")
        if not issubclass(type(value), torch.Tensor):
            return None
        if id(value) not in self._positions:
            self._positions[id(value)] = len(self.copies), value
            self.copies.append(self._copy(value))
        return self._positions[id(value)][0]

    def _copy(self, tensor: torch.Tensor) -> _Copy:
        self._room -= tensor.nbytes
        if self._room < 0 or len(self.copies) >= _MOST_TENSORS or not values.is_plain(tensor):
            raise pickle.PicklingError("too large, or no plain tensor")
        dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        data = ctypes.string_at(dense.data_ptr(), dense.nbytes)
        return _Copy(data, tuple(tensor.shape), tensor.dtype, str(tensor.device))


def results_in(value: Any, depth: int = 4) -> list[torch.Tensor]:
    """The plain tensors in what a module takes or returns, such as a tuple, a dataclass or a distribution."""
    if isinstance(value, torch.Tensor):
        return [value] if values.is_plain(value) else []
    if not depth or callable(value):
        return []
    if isinstance(value, dict):
        members = list(dict.values(value))
    elif isinstance(value, list | tuple):
        members = list(value)
    else:
        members = list(getattr(value, "__dict__", {}).values())
    found = []
    for member in members[:_MOST_TENSORS]:
        found += results_in(member, depth - 1)
    return found[:_MOST_TENSORS]
