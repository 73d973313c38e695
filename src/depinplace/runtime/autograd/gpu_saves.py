"""Makes the CPU save for backward what a GPU's operator saves.

cuDNN's RNNs, the fused LSTM cell and fused attention save their results, and the CPU's versions may not. So
`out += x` after one of them trains on a laptop and raises on a GPU. Here each gets one more node behind it,
which saves the tensors that derivatives.yaml lists for the GPU's operator, asks for them in backward, and passes
the gradients on unchanged. The tracer finds the fault as it finds any other, and without the tracer PyTorch raises.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from depinplace.runtime.autograd import devices, graph, modes, private
from depinplace.runtime.autograd.tensors import is_wrapper, tensors_in

_COMPOSITE = private.fetch("_C.DispatchKey.CompositeImplicitAutograd")
_destroy = private.fetch("library.Library._destroy")
_caller_by_key = private.getter("ops.aten.lstm_cell.default._op_dk")
_schema_of = private.getter("ops.aten.lstm_cell.default._schema")
_GPU_OPERATOR = "depinplace.gpu_operator"  # in the metadata of a node


@dataclass(frozen=True)
class Twin:
    """What a GPU runs for an operator."""

    name: str
    saved_result: int  # its position
    saved_arguments: tuple[str, ...]
    is_chosen: Callable[[dict[str, Any]], bool]  # by the arguments


def _uses_cudnn(arguments: dict[str, Any]) -> bool:
    return bool(torch.backends.cudnn.enabled)


def _uses_fused_attention(arguments: dict[str, Any]) -> bool:
    query = arguments["query"]
    backends = torch.backends.cuda
    is_allowed = backends.flash_sdp_enabled() or backends.mem_efficient_sdp_enabled()
    return bool(is_allowed) and query.dim() == 4 and query.dtype != torch.float64


_RNN = Twin("_cudnn_rnn", 0, ("input", "data", "hx", "params"), _uses_cudnn)
TWINS = {
    "lstm_cell": Twin("_thnn_fused_lstm_cell", 1, ("hx",), lambda arguments: True),
    "scaled_dot_product_attention": Twin(
        "_scaled_dot_product_efficient_attention",
        0,
        ("query", "key", "value", "attn_mask"),
        _uses_fused_attention,
    ),
}
for _layer in ("rnn_relu", "rnn_tanh", "gru", "lstm"):
    TWINS[f"{_layer}.input"] = TWINS[f"{_layer}.data"] = _RNN


def operator_of(node: graph.Node | None) -> str:
    """The GPU's operator that a node saves for. Empty for any other node."""
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        return ""
    return str(node.metadata.get(_GPU_OPERATOR, ""))


class _SavedOnGpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, twin: Twin, operands: Sequence[torch.Tensor], *results: torch.Tensor) -> Any:
        # A detached tensor shares its storage and version, so what the CPU has saved of it is still watched.
        aliases = tuple(result.detach() for result in results)
        ctx.save_for_backward(aliases[twin.saved_result], *operands)
        ctx.set_materialize_grads(False)
        return aliases

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        ctx.saved_tensors  # noqa: B018 - asking for them checks their versions
        return None, None, *gradients


@contextmanager
def installed(before_saving: Callable[[], None]) -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    try:
        for name, twin in TWINS.items():
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, functools.partial(_kernel, operator, twin, before_saving), "AutogradCPU")
        yield
    finally:
        _destroy(library)


def _kernel(
    operator: Any, twin: Twin, before_saving: Callable[[], None], /, *args: Any, **kwargs: Any
) -> Any:
    with modes.no_torch_function():
        result = _caller_by_key(operator)(_COMPOSITE, *args, **kwargs)
        results = result if isinstance(result, tuple) else (result,)
        names = [argument.name for argument in _schema_of(operator).arguments]
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if not all(map(_is_in_plain_graph, results)) or not twin.is_chosen(arguments):
            return result
        before_saving()
        aliases = _SavedOnGpu.apply(twin, _saved_operands(twin, arguments), *results)
        aliases[0].grad_fn.metadata[_GPU_OPERATOR] = twin.name.lstrip("_")
        return aliases if isinstance(result, tuple) else aliases[0]


def _is_in_plain_graph(result: torch.Tensor) -> bool:
    if not result.requires_grad or type(result) is not torch.Tensor or is_wrapper(result):
        return False
    return forward_ad.unpack_dual(result).tangent is None


def _saved_operands(twin: Twin, arguments: dict[str, Any]) -> list[torch.Tensor]:
    """The GPU saves a converted copy of a boolean mask, and of what autocast lowers."""
    lowered = devices.cpu_autocast_dtype()
    saved = []
    for tensor in tensors_in([arguments.get(name) for name in twin.saved_arguments]):
        if tensor.is_floating_point() and lowered in (None, tensor.dtype) and not tensor.is_inference():
            saved.append(tensor)
    return saved
