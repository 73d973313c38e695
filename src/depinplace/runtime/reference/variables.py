"""Finds the tensors and modules that the user's variables reach, each by a path that every run spells alike.

The search is breadth-first and bounded, and runs none of the user's code. It starts from the globals of the
user's files, and from the function that holds the training loop. That function has often returned by the end
of the run, so its frame is held, which keeps its variables alive.
"""

from __future__ import annotations

import builtins
import dis
import functools
import io
import itertools
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

from depinplace.runtime.autograd import state
from depinplace.runtime.python.patches import wrapped
from depinplace.runtime.python.sites import Sites, outward
from depinplace.runtime.reference.keys import Variable

_MOST_OBJECTS = 10_000
_MOST_KEYS = 1024  # of a dict, which may have one for each parameter
_MOST_ITEMS = 64  # at each end of a sequence
_LEAVES = (str, bytes, int, float, type(None), ModuleType, FunctionType)


class Variables:
    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._globals: dict[str, dict[str, Any]] = {}
        self._frames: list[FrameType] = []  # the outermost that runs a loop, and its callers
        self._returned: dict[str, dict[str, Any]] = {}  # the variables of frames that are no longer held

    def following(self) -> ExitStack:
        stack = ExitStack()
        for owner in (builtins, io):
            stack.enter_context(wrapped(owner, "open", self._open))
        return stack

    def note_stack(self) -> None:
        """Called where the program trains."""
        frames = self._sites.frames()
        for frame in frames:
            self._globals[frame.f_code.co_filename] = frame.f_globals
        for index in reversed(range(len(frames))):
            if _is_in_loop(frames[index].f_code, frames[index].f_lasti):
                self._frames, self._returned = frames[index:], {}
                return

    def _open(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A function may leave it to its return to close a file, which the program may be about to read."""
        if self._frames and not _is_running(self._frames[0]):
            self._returned = self._locals()
            self._frames = []
        return original(*args, **kwargs)

    def _locals(self) -> dict[str, dict[str, Any]]:
        scopes = dict(self._returned)
        for frame in reversed(self._frames):
            if frame.f_locals is not frame.f_globals:
                scope = f"{frame.f_code.co_filename}:{frame.f_code.co_name}"
                scopes[scope] = _without_files(frame.f_locals)
        return scopes

    def reached(self, files: Collection[str], more: dict[str, Any]) -> list[tuple[Variable, Any]]:
        """The tensors and modules, nearest first. `more` is searched last."""
        self.note_stack()
        scopes = {**_module_globals(files), **self._globals, **self._locals()}
        search = _Walk(scopes.values())
        roots = []
        for scope, names in scopes.items():
            for name, value in list(names.items()):
                if not name.startswith("__"):
                    roots.append((Variable(scope, name), value))
        found = list(search.visit(roots))
        found += search.visit([(Variable("", name), value) for name, value in more.items()])
        return found


class _Walk:
    def __init__(self, scopes: Iterable[dict[str, Any]]) -> None:
        self._seen = {id(scope): scope for scope in scopes}  # holding each object keeps its id its own

    def visit(self, roots: Iterable[tuple[Variable, Any]]) -> Iterator[tuple[Variable, Any]]:
        pending = deque(roots)
        while pending:
            variable, value = pending.popleft()
            kind = type(value)
            if issubclass(kind, torch.Tensor):
                yield variable, value
            elif id(value) not in self._seen and len(self._seen) < _MOST_OBJECTS:
                self._seen[id(value)] = value
                if issubclass(kind, torch.nn.Module):
                    yield variable, value
                for step, member in _members(value):
                    if not issubclass(type(member), _LEAVES):
                        pending.append((variable._replace(path=variable.path + step), member))


def _members(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    members: list[tuple[str, Any]] = []
    with suppress(RuntimeError):  # another thread is changing the container
        if issubclass(kind, dict):
            members += _entries(value)
        elif issubclass(kind, list | tuple | deque):
            members += _items(value)
        for name, member in _attributes(value).items():
            members.append((f".{name}", member))
    return members


def _entries(mapping: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    for position, (key, value) in enumerate(itertools.islice(dict.items(mapping), _MOST_KEYS)):
        if type(key) is str or (type(key) is int and abs(key) < 1 << 24):
            yield f"[{key!r}]", value
        else:  # a tensor, or an `id`, which is another in each run
            yield f"[key {position}]", value


def _items(sequence: Any) -> Iterator[tuple[str, Any]]:
    base: Any = next(kind for kind in (list, tuple, deque) if issubclass(type(sequence), kind))
    length = base.__len__(sequence)
    head = range(min(length, _MOST_ITEMS))
    tail = range(max(length - _MOST_ITEMS, len(head)), length)
    for index in (*head, *tail):
        yield f"[{index}]", base.__getitem__(sequence, index)


def _attributes(value: Any) -> dict[str, Any]:
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        return state.children(value) | state.plain_attributes(value)
    # Of torch's other objects, the optimizers show in the steps, and the loaders are ahead of the loop by chance.
    if issubclass(kind, (*_LEAVES, type, torch.optim.Optimizer)) or str(kind.__module__).startswith("torch."):
        return {}
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _module_globals(files: Collection[str]) -> dict[str, dict[str, Any]]:
    found = {}
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            path = vars(module).get("__file__")
            if isinstance(path, str) and (path in files or module is sys.modules.get("__main__")):
                found[path] = vars(module)
    return found


def _without_files(names: Any) -> dict[str, Any]:
    return {name: value for name, value in names.items() if not issubclass(type(value), io.IOBase)}


def _is_running(frame: FrameType) -> bool:
    return any(frame in outward(innermost) for innermost in sys._current_frames().values())


@functools.lru_cache(maxsize=1024)
def _is_in_loop(code: CodeType, offset: int) -> bool:
    """Whether a jump leads from behind the instruction to before it."""
    for instruction in dis.get_instructions(code):
        is_jump = instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs
        if is_jump and instruction.argval <= offset <= instruction.offset:
            return True
    return False
