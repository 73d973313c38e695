"""Each kind of fault in a sentence, and the labels of its lines."""

import re

from depinplace.findings import Finding

_PUBLIC_NAMES = {"addmm": "linear", "mm": "matmul", "bmm": "matmul", "rnn_layer": "lstm"}
_BACKEND = re.compile(r"^(native|cudnn|miopen|mkldnn)_|_with_indices$|_for_cpu$")

_WRITE_LABELS = {
    "overwritten-saved-tensor": "overwrites it",
    "silent-wrong-gradient": "changes it unnoticed",
    "update-before-backward": "updates it",
    "stale-graph": "updates it",
}
_OWN_LABELS = {
    "backward-through-freed-graph": ("builds the graph", "frees it", "goes through it again"),
    "write-to-inference-tensor": ("makes it under inference_mode", "PyTorch refuses this write", "fails"),
    "inference-tensor-saved": ("PyTorch refuses to save an inference tensor", "writes it", "fails"),
}
KINDS = {
    "overwritten-saved-tensor": "An in-place write changes a tensor that a backward pass needs. PyTorch raises.",
    "silent-wrong-gradient": "A write that PyTorch does not notice changes a tensor that a backward pass needs.",
    "update-before-backward": "A parameter is updated between a forward pass and a backward pass that needs it.",
    "stale-graph": "An optimizer steps twice on gradients from one forward pass.",
    "write-to-leaf": "An in-place write goes to a leaf that requires grad, or to a view of one.",
    "parameter-write-outside-no-grad": "A parameter is written while autograd is recording.",
    "write-to-restricted-view": "An in-place write goes to a view from split, unbind, a Function or a backward hook.",
    "write-to-expanded-tensor": "An in-place write goes to a tensor whose elements share memory.",
    "backward-through-freed-graph": "A backward pass goes through a graph that an earlier pass has freed.",
    "write-to-inference-tensor": "A tensor that was made under inference_mode is written outside it.",
    "inference-tensor-saved": "An operation has to save a tensor that was made under inference_mode.",
    "untraced-fault": "Backward fails inside torch.func or a compiled graph, where the write cannot be traced.",
}


def public_name(operator: str) -> str:
    """The function that users call, for the operator that autograd names: `batch_norm` for `native_batch_norm`."""
    name = _BACKEND.sub("", operator)
    return _PUBLIC_NAMES.get(name, name)


def labels(finding: Finding) -> tuple[str, str, str]:
    """What happens at the line that saves, at the line that writes, and at the backward pass."""
    # For a fault that only a GPU has, the backend is the point.
    saver = finding.saved_by if finding.only_on_gpu else public_name(finding.saved_by)
    saver = saver or "this"
    if finding.kind in _OWN_LABELS:
        return _OWN_LABELS[finding.kind]
    if finding.kind not in _WRITE_LABELS:
        return f"{saver} makes the view", "PyTorch refuses this write", "fails"
    tensor = f"`{finding.tensor_name}`" if finding.tensor_name else "a tensor"
    saves = f"{saver} saves {tensor} ({finding.tensor}) for backward"
    if finding.only_on_gpu:
        saves += ", on a GPU only"
    return saves, _WRITE_LABELS[finding.kind], "needs the old value"
