"""Tells the code of a model from that of torch, Python and depinplace."""

import os
import re
import sysconfig
from functools import cache
from pathlib import Path

import torch

_MACHINERY = (os.path.dirname(torch.__file__) + os.sep, str(Path(__file__).parents[2]) + os.sep)
EVALUATED_TEXT = ("<string>", "<--")  # the second is how the text of a flag is named


@cache
def is_model_code(filename: str) -> bool:
    if filename.startswith(sysconfig.get_path("stdlib")) and "-packages" not in filename:
        return False
    return not filename.startswith((*_MACHINERY, *EVALUATED_TEXT, "<frozen"))


@cache
def installed_package(filename: str) -> str:
    """Empty for a file that is not installed."""
    if match := re.search(r"-packages[/\\](\w+)|[/\\](einops)[/\\]", filename):
        return match[1] or match[2]
    return ""
