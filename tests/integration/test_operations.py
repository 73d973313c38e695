"""The lists of what torch's operations and layers do, held against torch itself."""

import contextlib
import inspect
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from depinplace_codemods.source import operations

SPACES = (torch, F, torch.linalg, torch.Tensor)
SHAPES = ((2,), (2, 2), (2, 2, 2), (2, 2, 2, 2), (2, 2, 2, 2, 2))
# Sizes, factors and dimensions that leave an operation nothing to do, as then it might return its operand.
IDLE_ARGUMENTS = (
    (),
    (0,),
    (1,),
    (2,),
    (-1,),
    ((),),
    ((0, 0),),
    ((1, 1),),
    ((2, 2),),
    ((2,),),
    (0, 1),
    (1, 1),
    (2, 2),
)


def functions_named(name):
    return [getattr(space, name) for space in SPACES if hasattr(space, name)]


def shares_memory(result, tensor):
    parts = result if isinstance(result, tuple) else [result]
    storages = [part.untyped_storage().data_ptr() for part in parts if torch.is_tensor(part)]
    return tensor.untyped_storage().data_ptr() in storages


def returns_operand(function, flag_position=99):
    """For each call that goes through, whether its result shows the operand's memory."""
    for shape in SHAPES:
        x = torch.rand(shape)
        calls = [(x, *arguments) for arguments in IDLE_ARGUMENTS] + [(x, x), (x, x, x), ([x],)]
        for arguments in (each for each in calls if len(each) <= flag_position):
            with contextlib.suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield shares_memory(function(*arguments), x)


def test_every_name_is_one_of_torchs():
    names = operations.TENSOR_METHODS | operations.NEVER_PROMOTE | operations.FLAG_POSITION.keys()
    assert [name for name in names if not functions_named(name)] == []
    assert [name for name in operations.NEW_TENSOR_LAYERS if not hasattr(nn, name)] == []


def test_no_operation_that_counts_as_new_returns_its_operand():
    called, sharing = set(), set()
    for name in operations.NEW_TENSOR - operations.LEGACY_CONSTRUCTORS:
        flag = operations.FLAG_POSITION.get(name, 99)
        results = [shares for function in functions_named(name) for shares in returns_operand(function, flag)]
        called.update([name] if results else [])
        sharing.update([name] if any(results) else [])
    assert sharing == set()
    assert len(called) > 0.8 * len(operations.NEW_TENSOR)
    assert any(returns_operand(torch.Tensor.contiguous))


def test_no_layer_that_counts_as_new_returns_its_input():
    called, sharing = set(), set()
    sizes = ((), (0,), (1,), (2,), (1, 2), (2, 2), (2, 2, 1))
    for name, arguments, training in itertools.product(operations.NEW_TENSOR_LAYERS, sizes, (True, False)):
        if name.startswith("Transformer") or (name in operations.LAYER_FLAG_POSITION and arguments):
            continue  # the first are large, and an argument of the second may be the flag
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            layer = getattr(nn, name)(*arguments).train(training)
            for x in map(torch.rand, SHAPES):
                with contextlib.suppress(Exception):
                    sharing.update([name] if shares_memory(layer(x), x) else [])
                    called.add(name)
    assert sharing == set()
    assert len(called) > 0.6 * len(operations.NEW_TENSOR_LAYERS)


@pytest.mark.parametrize(
    ("space", "positions"),
    [(F, operations.FLAG_POSITION), (nn, operations.LAYER_FLAG_POSITION)],
    ids=["F", "nn"],
)
def test_the_position_of_the_flag(space, positions):
    found = {
        name: list(inspect.signature(getattr(space, name)).parameters).index("inplace") for name in positions
    }
    assert found == positions
