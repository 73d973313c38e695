"""The first guess at the inputs, from the layers of a built model and the source of its `forward`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from inspect import Parameter

import torch
from torch import nn

from depinplace.runtime.inputs.guess import vocabulary
from depinplace.runtime.inputs.guess.candidate import BATCH, LENGTH, Argument, Candidate, Kind, Tensor
from depinplace.runtime.inputs.guess.survey import Demand, Survey
from depinplace.runtime.inputs.guess.usage import Usage

_IDS = r"_(ids?|idx|idxs|index|indices|indexes|labels?|tags|tokens|words?|positions|classes)_$"
_TAKES_IDS = r"\.(cross_entropy|nll_loss|gather|scatter_?|index_select)$"
_LENGTHS = r"_(lens?|lengths?)_$"
_SQUARE = r"_(adj|adjacency|laplacian|graph|support|edges?)_"
_LISTS = r"_(list|xs|feature_maps|pyramid)_$"
_STATE = r"^_((prev|last|init|cur)_)?(h|hx|hc|hid|hidden|state|states|c|cx|hidden_state)_((0|prev|t)_)?$"
_LITERALS = (
    (r"^_(h|w|height|width)_$", "4"),
    (r"_(size|shape|hw|resolution)_$", "(4, 4)"),
    (r"^_(is|use|return|need|output)_|^_(training|train|reverse)_$", "False"),
    (r"^_(num|n)_|_(step|steps|epoch|dim|k|seq_len|iters?)_$", "2"),
    (r"_(alpha|temperature|scale|ratio|eps|tau|threshold)_$", "0.5"),
    (r"_device_$", "'cpu'"),
)


def first_inputs(survey: Survey) -> tuple[Argument, ...]:
    parameters = [p for p in survey.parameters if p.kind is not Parameter.VAR_KEYWORD]
    needed = [
        p for p in parameters if p.default is Parameter.empty and p.kind is not Parameter.VAR_POSITIONAL
    ]
    arguments: tuple[Argument, ...] = ()
    for parameter in needed or parameters[:1]:
        arguments += (first_argument(parameter, survey, arguments),)
    return arguments


def following_first(candidate: Candidate, survey: Survey) -> Candidate:
    """Guesses the further inputs again from the first, which has changed."""
    first, *rest = candidate.inputs or ()
    parameters = {parameter.name: parameter for parameter in survey.parameters}
    arguments = [first]
    for old in rest:
        new = first_argument(parameters[old.name], survey, arguments) if old.name in parameters else old
        arguments.append(new if new.layout == old.layout != "literal" else old)
    return replace(candidate, inputs=tuple(arguments))


def first_argument(parameter: Parameter, survey: Survey, earlier: Sequence[Argument]) -> Argument:
    name, usage = parameter.name, survey.usages.get(parameter.name, Usage())
    main = next((tensor for argument in earlier for tensor in argument.tensors), None)
    positions = [p.name for p in survey.parameters]
    skips = name in positions[len(earlier) + 1 :] or any(argument.named for argument in earlier)
    named = parameter.kind is Parameter.KEYWORD_ONLY or skips
    tensor = first_tensor(name, survey, main)
    argument = Argument(name, (tensor,), named=named)
    annotation = "" if parameter.annotation is Parameter.empty else str(parameter.annotation)
    if (text := _literal(name, annotation, usage, survey, is_first=main is None)) is not None:
        return replace(argument, tensors=(), layout="literal", literal=text)
    if parameter.kind is Parameter.VAR_POSITIONAL:
        return argument
    if usage.keys or re.match(r"(typing\.)?dict", annotation, re.IGNORECASE):
        keys = tuple(dict.fromkeys(usage.keys)) or ("0", "1")
        tensors = [first_tensor(keys[0], survey, main)]
        tensors += [first_tensor(key, survey, tensors[0]) for key in keys[1:]]
        return replace(argument, tensors=tuple(tensors), layout="dict", keys=keys)
    fields = tuple(dict.fromkeys(a for a in usage.attributes if not _is_standard(a)))
    if fields and "Tensor" not in annotation:
        tensors = [first_tensor(fields[0], survey, main)]
        tensors += [first_tensor(field, survey, tensors[0]) for field in fields[1:]]
        return replace(argument, tensors=tuple(tensors), layout="object", keys=fields)
    is_state = main and re.search(_STATE, vocabulary.words(name)) and not usage.attributes
    if is_state and isinstance(survey.recurrent, nn.LSTM | nn.LSTMCell) and len(survey.parameters) == 2:
        return replace(argument, tensors=(tensor, tensor), layout="tuple")
    acts_as_tensor = any(not hasattr(list, attribute) for attribute in usage.attributes) or usage.min_rank > 1
    acts_as_tensor = acts_as_tensor or name == "edge_index"
    if usage.unpacked and not acts_as_tensor:
        tensors = [first_tensor(usage.unpacked[0], survey, main)]
        tensors += [first_tensor(part, survey, main or tensors[0]) for part in usage.unpacked[1:]]
        if usage.unpacked[1:] == [""]:  # `x, (h, c) = inputs`
            state = Tensor((BATCH, survey.state_size)) if survey.state_size else tensors[1]
            return replace(argument, tensors=(tensors[0], state, state), layout="nested")
        return replace(argument, tensors=tuple(tensors), layout="tuple")
    is_list = re.match(r"(typing\.|collections\.abc\.)?(list|sequence|tuple)", annotation, re.IGNORECASE)
    looks_like_list = "sequence" in usage.traits or re.search(_LISTS, vocabulary.words(name))
    if is_list or (looks_like_list and not acts_as_tensor and not annotation and tensor.kind == "normal"):
        return replace(argument, tensors=_levels(tensor, usage.min_length, survey), layout="list")
    return argument


def _levels(tensor: Tensor, at_least: int, survey: Survey) -> tuple[Tensor, ...]:
    """Feature maps that halve in size, one for each branch of the model; otherwise copies of `tensor`."""
    if len(tensor.shape) != 4 or len(survey.branches) < max(at_least, 2):
        return (tensor,) * max(at_least, 2)
    top = 4 * 2 ** (len(survey.branches) - 1)
    return tuple(
        Tensor((BATCH, d.size, top >> level, top >> level)) for level, d in enumerate(survey.branches)
    )


def _is_standard(attribute: str) -> bool:
    return any(hasattr(kind, attribute) for kind in (torch.Tensor, list, dict, str))


def _literal(name: str, annotation: str, usage: Usage, survey: Survey, *, is_first: bool) -> str | None:
    if "Tensor" in annotation or name in survey.direct:
        return None
    if strings := [constant for constant in usage.constants if isinstance(constant, str)]:
        return repr(strings[0])
    by_name = next((text for pattern, text in _LITERALS if re.search(pattern, vocabulary.words(name))), None)
    plain = re.sub(r"<class '|'>|typing\.|Optional\[", "", annotation).lower()
    if re.match(r"(list|tuple|sequence)\[int", plain):
        return "(4, 4)"
    if scalar := re.match(r"(int|float|bool|str)\b", plain):
        return {"int": "4", "float": "0.5", "bool": "False", "str": vocabulary.ANY_TEXT}[scalar[1]]
    if usage.attributes or is_first:
        return None
    if "called" in usage.traits:
        return "PassThrough()"
    if usage.traits == {"tested"} and not usage.passed:
        return "False"
    if name.lower() in ("h", "w") and not {"h", "w"} <= {p.name.lower() for p in survey.parameters}:
        return None
    return by_name or ("2" if "counted" in usage.traits else None)


def first_tensor(name: str, survey: Survey, main: Tensor | None) -> Tensor:
    words, usage = vocabulary.words(name), survey.usages.get(name, Usage())
    tables = [demand for demand in survey.demands if demand.ids]
    demand = survey.direct.get(name)
    if demand and demand.ids and main and len(main.shape) == 2 and main.kind != "ids":
        return Tensor(main.shape[:1], "ids", min(demand.size, 100))  # a class label for each row
    if demand is None and main is not None:
        if tensor := _companion(words, usage, survey, main):
            return tensor
        if not usage.axes or len(usage.axes) == len(main.shape):
            return main
    if demand is None and tables and re.search(_IDS, words):
        demand = tables[0]
    # A table that another argument goes into says nothing of this one.
    demand = demand or next((d for d in survey.demands if not (d.ids and d in survey.direct.values())), None)
    if demand is None:
        is_flat = survey.is_loss or "edge_index" in survey.usages
        rank = len(usage.axes) or (2 if is_flat else 3 if survey.has_sequences else 4)
        rank = max(rank, usage.min_rank) if not usage.axes else rank
        demand = Demand(5 if survey.is_loss else survey.widths[0], rank, rank > 3)
    has_steps = survey.has_sequences or (survey.is_masked and not survey.is_loss)
    likely = 4 if demand.channels_first else 3 if has_steps and not demand.ids else 2
    rank = len(usage.axes) or demand.rank or max(likely, usage.min_rank)
    if len(usage.axes) > 2 and not demand.ids:
        channels = [axis.lower() in ("c", "ch", "channel", "channels") for axis in usage.axes]
        demand = replace(demand, channels_first=channels[1] or (rank > 3 and not channels[-1]))
    tensor = demand.tensor(rank)
    if demand.channels_first and len(survey.image) == rank - 2 > 0 and demand.size < 5:
        return replace(tensor, shape=(2, demand.size, *survey.image))
    return tensor


def _companion(words: str, usage: Usage, survey: Survey, main: Tensor) -> Tensor | None:
    """A further input whose name says how it relates to the first."""
    batch = main.shape[:1]
    if re.search(_LENGTHS, words):
        return Tensor(batch, "lengths", main.shape[1] if len(main.shape) > 1 else LENGTH)
    if "mask" in words:
        kind: Kind = "mask" if "arithmetic" not in usage.traits else "binary"
        shape = main.shape[:2] if len(main.shape) < 4 else (*batch, 1, *main.shape[2:])
        return Tensor(shape, kind)
    if "_rois_" in words:  # an image index and a box in each row
        return Tensor((4, 5), "unit")
    if "edge_index" in words:
        return Tensor((2, 7), "ids", main.shape[0])
    if re.search(_SQUARE, words) and len(main.shape) > 1:
        return Tensor((*main.shape[:-1], main.shape[-2]), "unit")
    if re.search(_STATE, words) and isinstance(rnn := survey.recurrent, nn.RNNBase) and len(main.shape) > 1:
        layers = rnn.num_layers * (1 + rnn.bidirectional)
        return Tensor((layers, main.shape[0 if rnn.batch_first else 1], rnn.hidden_size))
    if re.search(_STATE, words) and survey.state_size and len(main.shape) < 4:
        return Tensor((1,) * (len(main.shape) == 3) + (*batch, survey.state_size))
    indexes = "long" in usage.attributes or any(
        re.search(_TAKES_IDS, callee) and at for callee, at in usage.passed
    )
    if (indexes or re.search(_IDS, words)) and main.kind != "ids":
        if len(main.shape) == 3 and survey.is_masked:  # a label for each step
            return Tensor(main.shape[:2], "ids", 2)
        return Tensor(batch + main.shape[2:] * (len(main.shape) > 3), "ids", 2)
    if re.search(r"^_(t|time|timesteps?|sigma)_$", words) and not survey.is_loss:
        return Tensor(batch, "unit")
    return None
