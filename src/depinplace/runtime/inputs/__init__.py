"""Constructor arguments and forward inputs for a module, as text that can be pasted as flags."""

from depinplace.runtime.inputs.recipe import GuessError, Recipe, SpecError
from depinplace.runtime.inputs.specs import build, make_inputs

__all__ = ["GuessError", "Recipe", "SpecError", "build", "make_inputs"]
