"""All private torch API is used in runtime/autograd/, and is checked there before the program starts."""

import ast
import runpy

import pytest
import torch

from depinplace.protocol.errors import CannotCheck
from programs import ROOT

RUNTIME = ROOT / "src" / "depinplace" / "runtime"
AUTOGRAD = RUNTIME / "autograd"
NOT_TORCH = {"self", "cls", "sys", "os"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names_of_torch():
    leaf = torch.ones(1, requires_grad=True)
    owners = (
        *(torch, torch._C, torch._C._nn, torch.autograd, torch.cuda, torch.serialization),
        *(leaf, leaf.untyped_storage(), leaf.exp().grad_fn, torch.nn.Module(), torch.optim.SGD([leaf], 0.1)),
        *(torch.autograd.Function, torch.ops.aten.add.Tensor, iter(torch.utils.data.DataLoader([0]))),
    )
    return {name for owner in owners for name in dir(owner) if is_private(name)}


def names_reached_for(source):
    """As attributes, in strings and in imports."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=owner, attr=name) if ast.unparse(owner) not in NOT_TORCH:
                yield name
            case ast.Constant(value=str(text)):
                yield from text.split(".")
            case ast.Import() | ast.ImportFrom() if "torch" in ast.unparse(node):
                yield from ast.unparse(node).replace(".", " ").replace(",", " ").split()


@pytest.mark.parametrize(
    "source", ["x._version", "getattr(m, '_buffers')", "from torch._C import Node", "torch._C._nn"]
)
def test_the_search_sees_each_way_to_a_private_name(source):
    assert private_names_of_torch().intersection(names_reached_for(source))


def test_no_other_folder_uses_a_private_name():
    names, found = private_names_of_torch(), {}
    for path in RUNTIME.rglob("*.py"):
        used = names.intersection(names_reached_for(path.read_text()))
        if used and path.parent != AUTOGRAD:
            found[str(path.relative_to(RUNTIME))] = used
    assert found == {}


def test_the_folder_itself_goes_through_the_check():
    found = []
    for path in AUTOGRAD.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            is_direct = isinstance(node, ast.Attribute) and is_private(node.attr)
            if is_direct and ast.unparse(node.value) not in NOT_TORCH:
                found.append(f"{path.name}: {ast.unparse(node)}")
    assert found == []


@pytest.mark.parametrize(
    ("owner", "name", "user"),
    [("autograd", "_engine_run_backward", "engine.py"), ("_C", "_dispatch_keys", "tensors.py")],
)
def test_a_name_that_torch_lacks_is_named_at_the_import(monkeypatch, owner, name, user):
    monkeypatch.delattr(getattr(torch, owner), name)
    with pytest.raises(CannotCheck, match=f"lacks torch.{owner}.{name},"):
        runpy.run_path(str(AUTOGRAD / user))


def test_the_trace_function_has_one_owner():
    owners = [path.name for path in RUNTIME.rglob("*.py") if "settrace" in names_used(path.read_text())]
    assert owners == ["line_events.py"]


def names_used(source):
    return {getattr(node, "attr", getattr(node, "id", None)) for node in ast.walk(ast.parse(source))}
