"""Keeps hundreds of attempts with made-up arguments from leaving a mark on the process or the disk."""

import builtins
import io
import logging
import os
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch

from depinplace.runtime.autograd.eager import compilation_off
from depinplace.runtime.inputs.guess.vocabulary import ANY_TEXT
from depinplace.runtime.python.patches import wrapped


class _Discard(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


@contextmanager
def isolated() -> Iterator[None]:
    """Nothing prints, warns, compiles or moves the random generators."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)  # a handler keeps the stream that it was made with
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(redirect_stdout(_Discard()))
        stack.enter_context(redirect_stderr(_Discard()))
        stack.enter_context(wrapped(builtins, "open", _refuse_made_up_path))
        stack.enter_context(wrapped(os, "mkdir", _refuse_made_up_path))
        stack.enter_context(compilation_off())
        random.seed(0)
        yield


def _is_made_up(path: str) -> bool:
    # The user's own directories may have any name.
    inside = path.removeprefix(os.getcwd() + os.sep)
    return not os.path.isabs(inside) and ANY_TEXT.strip("'") in inside and not os.path.exists(path)


def _refuse_made_up_path(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`open(2)` would close stderr, and a guessed `log_dir` would appear in the user's directory."""
    if args and (isinstance(args[0], int) or _is_made_up(str(args[0]))):
        raise PermissionError(f"{args[0]!r} is a guess, not a real path")
    return original(*args, **kwargs)
