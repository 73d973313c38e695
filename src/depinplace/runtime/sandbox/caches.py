"""The folders of downloaded weights and compiled kernels, which stay writable at every level."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path


def open_caches(roots: Sequence[str]) -> list[str]:
    """Only the libraries' own subfolders: TORCH_HOME and HF_HOME often hold checkpoints as well."""
    caches = []
    for candidate in _candidates():
        cache = Path(os.path.realpath(os.path.expanduser(candidate)))
        in_project = any(cache.is_relative_to(root) or Path(root).is_relative_to(cache) for root in roots)
        if os.path.isdir(cache) and not in_project:
            caches.append(str(cache))
    return caches


def _candidates() -> list[str]:
    general = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    torch_home = os.environ.get("TORCH_HOME") or os.path.join(general, "torch")
    hugging_face = os.environ.get("HF_HOME") or os.path.join(general, "huggingface")
    candidates = [
        os.path.join(torch_home, "hub"),
        os.path.join(hugging_face, "hub"),
        os.path.join(hugging_face, "xet"),
        os.path.join(general, "torch_extensions"),
        "~/.triton/cache",
        "~/.nv/ComputeCache",
    ]
    # The variables can name any folder, so they count only where the library's own layout shows.
    for variable, sign in (("HF_HUB_CACHE", ".locks"), ("TORCHINDUCTOR_CACHE_DIR", "fxgraph")):
        folder = os.environ.get(variable)
        if folder and os.path.isdir(os.path.join(folder, sign)):
            candidates.append(folder)
    return candidates
