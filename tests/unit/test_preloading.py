"""Which imports run ahead of a file's runs."""

import ast

import pytest

from depinplace.targets.preloading import preloadable


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('"Doc."\nimport os\nimport timm\nfrom torch import nn', ("import timm", "from torch import nn")),
        ("from torch.utils.cpp_extension import load", ()),
        ("from torch.utils import cpp_extension", ()),
        ("import os\nos.environ['A'] = '1'\nimport timm", ()),
        ("import settings\nimport timm", ()),
        ("optimizer.step()", ("import torch._dynamo",)),
    ],
)
def test_only_the_opening_imports_of_known_libraries(tmp_path, source, expected):
    (tmp_path / "settings.py").touch()
    assert preloadable(ast.parse(source), [str(tmp_path)], is_script=True) == expected
