"""The first guess at the inputs, from the layers of a built model and the source of its `forward`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from inspect import Parameter

import torch
from torch import nn

from depinplace.runtime.inputs.guess import vocabulary
from depinplace.runtime.inputs.guess.candidate import BATCH, LENGTH, Candidate, InputSpec, TensorSpec
from depinplace.runtime.inputs.guess.survey import Demand, Survey
from depinplace.runtime.inputs.guess.usage import Usage

_IDS = r"_(ids?|idx|idxs|index|indices|indexes|labels?|tags|tokens|words?|positions|classes)_$"
_TAKES_IDS = r"\.(cross_entropy|nll_loss|gather|scatter_?|index_select)$"
_LENGTHS = r"_(lens?|lengths?)_$"
_SQUARE = r"_(adj|adjacency|laplacian|graph|support|edges?)_"
_LISTS = r"_(list|xs|feature_maps|pyramid)_$"
_STATE = r"^_((prev|last|init|cur)_)?(h|hx|hc|hid|hidden|state|states|c|cx|hidden_state)_((0|prev|t)_)?$"
_CHANNELS = ("c", "ch", "channel", "channels")
_SCALARS = {"int": "4", "float": "0.5", "bool": "False", "str": vocabulary.ANY_TEXT}
_LITERALS = (
    (r"^_(h|w|height|width)_$", "4"),
    (r"_(size|shape|hw|resolution)_$", "(4, 4)"),
    (r"^_(is|use|return|need|output)_|^_(training|train|reverse)_$", "False"),
    (r"^_(num|n)_|_(step|steps|epoch|dim|k|seq_len|iters?)_$", "2"),
    (r"_(alpha|temperature|scale|ratio|eps|tau|threshold)_$", "0.5"),
    (r"_device_$", "'cpu'"),
)


def first_inputs(survey: Survey) -> tuple[InputSpec, ...]:
    """The parameters without a default, or else the first."""
    parameters = [parameter for parameter in survey.parameters if parameter.kind is not Parameter.VAR_KEYWORD]
    arguments: list[InputSpec] = []
    for parameter in parameters:
        if parameter.default is Parameter.empty and parameter.kind is not Parameter.VAR_POSITIONAL:
            arguments.append(first_argument(parameter, survey, arguments))
    if parameters and not arguments:
        arguments.append(first_argument(parameters[0], survey, ()))
    return tuple(arguments)


def following_first(candidate: Candidate, survey: Survey) -> Candidate:
    """Guesses the further inputs again from the first, which has changed."""
    first, *rest = candidate.inputs or ()
    parameters = dict(zip(survey.names, survey.parameters, strict=True))
    arguments = [first]
    for argument in rest:
        if argument.name in parameters and argument.layout != "literal":
            anew = first_argument(parameters[argument.name], survey, arguments)
            if anew.layout == argument.layout:
                argument = anew
        arguments.append(argument)
    return replace(candidate, inputs=tuple(arguments))


def first_argument(parameter: Parameter, survey: Survey, earlier: Sequence[InputSpec]) -> InputSpec:
    name, usage = parameter.name, survey.usage(parameter.name)
    main = next(iter(Candidate({}, tuple(earlier)).tensors), None)
    skips_one = name in survey.names[len(earlier) + 1 :]
    named = parameter.kind is Parameter.KEYWORD_ONLY or skips_one or any(other.named for other in earlier)
    argument = InputSpec(name, (first_tensor(name, survey, main),), named=named)
    annotation = ""
    if parameter.annotation is not Parameter.empty:
        annotation = str(parameter.annotation)
    if text := _literal(name, annotation, usage, survey, is_first=main is None):
        return replace(argument.holding("literal"), literal=text)
    if parameter.kind is Parameter.VAR_POSITIONAL:
        return argument
    return _as_container(argument, annotation, survey, main) or argument


def _as_container(
    argument: InputSpec, annotation: str, survey: Survey, main: TensorSpec | None
) -> InputSpec | None:
    usage, words = survey.usage(argument.name), vocabulary.words(argument.name)
    (tensor,) = argument.tensors
    if usage.keys or re.match(r"(?i)(typing\.)?dict", annotation):
        keys = tuple(dict.fromkeys(usage.keys)) or ("0", "1")
        return replace(argument, keys=keys).holding("dict", *_members(keys, survey, main))
    fields = tuple(dict.fromkeys(usage.attributes_unknown_to(torch.Tensor, list, dict, str)))
    if fields and "Tensor" not in annotation:
        return replace(argument, keys=fields).holding("object", *_members(fields, survey, main))
    is_state = main and re.search(_STATE, words) and not usage.attributes
    if is_state and isinstance(survey.recurrent, nn.LSTM | nn.LSTMCell) and len(survey.parameters) == 2:
        return argument.holding("tuple", tensor, tensor)
    acts_as_tensor = usage.attributes_unknown_to(list) or usage.min_rank > 1 or argument.name == "edge_index"
    if usage.unpacked and not acts_as_tensor:
        first, *rest = _members(usage.unpacked, survey, main, leader=main)
        if usage.unpacked[1:] != [""]:
            return argument.holding("tuple", first, *rest)
        state = rest[0]  # `x, (h, c) = inputs`
        if survey.state_size:
            state = TensorSpec((BATCH, survey.state_size))
        return argument.holding("nested", first, state, state)
    is_list = re.match(r"(?i)(typing\.|collections\.abc\.)?(list|sequence|tuple)", annotation)
    looks_like_list = "sequence" in usage.traits or re.search(_LISTS, words)
    if is_list or (looks_like_list and not acts_as_tensor and not annotation and tensor.kind == "normal"):
        return argument.holding("list", *_levels(tensor, max(usage.min_length, 2), survey))
    return None


def _members(
    names: Sequence[str], survey: Survey, main: TensorSpec | None, leader: TensorSpec | None = None
) -> list[TensorSpec]:
    """The first goes with `main`, and the others with `leader` or else with the first."""
    first = first_tensor(names[0], survey, main)
    return [first, *(first_tensor(name, survey, leader or first) for name in names[1:])]


def _levels(tensor: TensorSpec, at_least: int, survey: Survey) -> list[TensorSpec]:
    """Feature maps that halve in size, one for each branch of the model; otherwise copies of `tensor`."""
    if len(tensor.shape) != 4 or len(survey.branches) < at_least:
        return [tensor] * at_least
    maps = []
    side = 4 * 2 ** len(survey.branches)
    for branch in survey.branches:
        side //= 2
        maps.append(TensorSpec((BATCH, branch.size, side, side)))
    return maps


def _literal(name: str, annotation: str, usage: Usage, survey: Survey, *, is_first: bool) -> str | None:
    if "Tensor" in annotation or name in survey.direct:
        return None
    if usage.strings:
        return usage.strings[0]
    plain = re.sub(r"<class '|'>|typing\.|Optional\[", "", annotation).lower()
    if re.match(r"(list|tuple|sequence)\[int", plain):
        return "(4, 4)"
    if scalar := re.match(r"(int|float|bool|str)\b", plain):
        return _SCALARS[scalar[1]]
    if usage.attributes or is_first:
        return None
    if "called" in usage.traits:
        return "PassThrough()"
    if usage.traits == {"tested"} and not usage.passed:
        return "False"
    if name.lower() in ("h", "w") and not {"h", "w"} <= set(map(str.lower, survey.names)):
        return None  # a hidden state or a weight
    if by_name := vocabulary.look_up(name, _LITERALS):
        return by_name
    if "counted" in usage.traits:
        return "2"
    return None


def first_tensor(name: str, survey: Survey, main: TensorSpec | None) -> TensorSpec:
    words, usage = vocabulary.words(name), survey.usage(name)
    demand = survey.direct.get(name)
    if demand and demand.ids and main and len(main.shape) == 2 and main.kind != "ids":
        return TensorSpec(main.shape[:1], "ids", min(demand.size, 100))  # a class label for each row
    if demand is None and main is not None:
        if tensor := _companion(words, usage, survey, main):
            return tensor
        if not usage.axes or len(usage.axes) == len(main.shape):
            return main
    demand = demand or _likely_demand(words, usage, survey)
    rank = len(usage.axes) or demand.rank or max(_likely_rank(demand, survey), usage.min_rank)
    if len(usage.axes) > 2 and not demand.ids:
        second, last = usage.axes[1].lower(), usage.axes[-1].lower()
        demand = replace(demand, channels_first=second in _CHANNELS or (rank > 3 and last not in _CHANNELS))
    tensor = demand.tensor(rank)
    if demand.channels_first and len(survey.image) == rank - 2 > 0 and demand.size < 5:
        return replace(tensor, shape=(2, demand.size, *survey.image))
    return tensor


def _likely_demand(words: str, usage: Usage, survey: Survey) -> Demand:
    """For an argument that goes straight into no layer."""
    for demand in survey.demands:
        if demand.ids and re.search(_IDS, words):
            return demand
    for demand in survey.demands:
        # A table that another argument goes into says nothing of this one.
        if not (demand.ids and demand in survey.direct.values()):
            return demand
    if survey.is_loss or "edge_index" in survey.usages:
        rank = 2
    elif survey.has_sequences:
        rank = 3
    else:
        rank = 4
    rank = len(usage.axes) or max(rank, usage.min_rank)
    classes = 5
    return Demand(classes if survey.is_loss else survey.widths[0], rank, rank > 3)


def _likely_rank(demand: Demand, survey: Survey) -> int:
    if demand.channels_first:
        return 4
    has_steps = survey.has_sequences or (survey.is_masked and not survey.is_loss)
    if has_steps and not demand.ids:
        return 3
    return 2


def _companion(words: str, usage: Usage, survey: Survey, main: TensorSpec) -> TensorSpec | None:
    """A further input whose name says how it relates to the first."""
    shape, batch = main.shape, main.shape[:1]
    if re.search(_LENGTHS, words):
        return TensorSpec(batch, "lengths", next(iter(shape[1:]), LENGTH))
    if "mask" in words:
        return _mask(usage, main)
    if "_rois_" in words:  # an image index and a box in each row
        return TensorSpec((4, 5), "unit")
    if "edge_index" in words:
        return TensorSpec((2, 7), "ids", shape[0])
    if re.search(_SQUARE, words) and len(shape) > 1:
        return TensorSpec((*shape[:-1], shape[-2]), "unit")
    if re.search(_STATE, words) and (state := _state(survey, main)):
        return state
    is_index = any(re.search(_TAKES_IDS, callee) and position for callee, position in usage.passed)
    if (is_index or "long" in usage.attributes or re.search(_IDS, words)) and main.kind != "ids":
        if len(shape) == 3 and survey.is_masked:  # a label for each step
            return TensorSpec(shape[:2], "ids")
        if len(shape) > 3:  # for each pixel
            return TensorSpec(batch + shape[2:], "ids")
        return TensorSpec(batch, "ids")
    if re.search(r"^_(t|time|timesteps?|sigma)_$", words) and not survey.is_loss:
        return TensorSpec(batch, "unit")
    return None


def _mask(usage: Usage, main: TensorSpec) -> TensorSpec:
    shape = main.shape[:2]
    if len(main.shape) > 3:
        shape = (main.shape[0], 1, *main.shape[2:])
    if "arithmetic" in usage.traits:
        return TensorSpec(shape, "binary")
    return TensorSpec(shape, "mask")


def _state(survey: Survey, main: TensorSpec) -> TensorSpec | None:
    rnn = survey.recurrent
    if isinstance(rnn, nn.RNNBase) and len(main.shape) > 1:
        layers = rnn.num_layers * (1 + rnn.bidirectional)
        batch = main.shape[0] if rnn.batch_first else main.shape[1]
        return TensorSpec((layers, batch, rnn.hidden_size))
    if survey.state_size and len(main.shape) == 3:
        return TensorSpec((1, main.shape[0], survey.state_size))
    if survey.state_size and len(main.shape) < 3:
        return TensorSpec((*main.shape[:1], survey.state_size))
    return None
