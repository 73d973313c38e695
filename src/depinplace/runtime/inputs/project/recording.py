"""Notes what a network gives to one class: the arguments of each instance, and the inputs of its first call."""

import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from depinplace.runtime.inputs.constructor_calls import by_name, method_wrapped
from depinplace.runtime.inputs.guess.trial import FarEnough
from depinplace.runtime.inputs.project.spelling import CannotSpell, Speller
from depinplace.runtime.inputs.signatures import signature_of
from depinplace.runtime.inputs.specs import scope

_LONGEST_TEXT = 1500


class PartRecorder:
    """Values are spelled before the class gets them, as it may change them. None marks what has no spelling."""

    def __init__(self, part: type, namespace: Mapping[str, Any]) -> None:
        self._part = part
        self._for_init = Speller(scope(namespace), random_tensors=False)
        self._for_inputs = Speller(scope(namespace), random_tensors=True)
        self.inits: dict[int, str | None] = {}
        """By the id of the instance."""
        self.call: tuple[str | None, tuple[str, ...] | None] | None = None
        """The `--init` and the inputs of the first instance whose `forward` has returned."""

    def recording(self) -> ExitStack:
        stack = method_wrapped(self._part, "__init__", self._init)
        stack.enter_context(method_wrapped(self._part, "forward", self._forward))
        return stack

    def _init(self, original: Any, instance: Any, /, *args: Any, **kwargs: Any) -> None:
        self.inits[id(instance)] = None
        with suppress(CannotSpell):
            self.inits[id(instance)] = _short(self._init_text(args, kwargs))
        original(instance, *args, **kwargs)

    def _init_text(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        texts: list[str] = []
        named = by_name(self._part, args, kwargs)
        if named is None:
            texts += map(self._for_init.text, args)
            named = kwargs
        parameters = signature_of(self._part)
        for name, value in named.items():
            if name not in parameters or not self._is_same(value, parameters[name].default):
                texts.append(f"{name}={self._for_init.text(value)}")
        return ", ".join(texts)

    def _is_same(self, value: Any, default: Any) -> bool:
        with suppress(CannotSpell):
            return value is default or self._for_init.text(value) == self._for_init.text(default)
        return False

    def _forward(self, original: Any, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = None
        with suppress(CannotSpell):
            named = [f"{name}={self._input_text(value)}" for name, value in kwargs.items()]
            inputs = (*map(self._input_text, args), *named)
        original(instance, *args, **kwargs)
        self.call = self.inits.get(id(instance)), inputs
        raise FarEnough  # the rest of the network adds nothing

    def _input_text(self, value: Any) -> str:
        text = _short(self._for_inputs.text(value))
        if shape := re.fullmatch(r"torch\.randn\(([\d, ]+)\)", text):
            return shape[1].replace(", ", "x")
        return text


def _short(text: str) -> str:
    if len(text) > _LONGEST_TEXT:
        raise CannotSpell
    return text
