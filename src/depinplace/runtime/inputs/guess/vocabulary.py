"""What the name of a constructor argument suggests. Only a first guess: the errors have the last word."""

import math
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import TypeVar

from depinplace.runtime.inputs.guess.candidate import CONFIG, LENGTH, SIDE, SUBMODULE, WIDTH

Value = TypeVar("Value")

W = str(WIDTH)
ANY_TEXT = "'guessed'"
FLAGS = ("False", "True")
WIDTHS = (W, "4", "3", "2", "1", "64", "8")
FRACTIONS = ("0.1", "0.5", "1.0")
ACTIVATIONS = ("nn.ReLU", "nn.ReLU()", "'relu'", "'gelu'", "None", "'ReLU'", "torch.relu")
NORMS = ("nn.BatchNorm2d", "nn.LayerNorm", "nn.BatchNorm1d", "nn.Identity", "None", "'batch'", "'BN'", "'bn'")
MODULES = (
    SUBMODULE,
    f"nn.Linear({W}, {W})",
    f"nn.Conv2d({W}, {W}, 1)",
    "nn.MSELoss()",
    f"nn.Embedding({W}, {W})",
)
FACTORIES: tuple[str, ...] = (
    "lambda *args, **kwargs: PassThrough()",
    "nn.Identity",
    "lambda i, o, k=3, *args, **kwargs: nn.Conv2d(i, o, k, padding=k // 2)",
    "nn.Conv2d",
    "nn.Linear",
    "nn.BatchNorm2d",
)
TENSORS = (f"torch.rand({W}, {W})", f"torch.rand({W})", f"torch.rand({LENGTH}, {LENGTH})", "torch.rand(3)")

DOWNLOADS = ("pretrained", "pretrained_backbone", "weights_backbone", "download")
TORCH_NAMES = ("ReLU", "relu", "LSTM", "BatchNorm2d")

COUNTS = ("2", "1", "4", "3", W)
_KIND = r"_((layer|fn|func|function|type|name|cls|module)_)?$"

# The first row that matches wins. A name is matched in snake case with an underscore at each end.
_ROWS: tuple[tuple[str, tuple[str, ...]], ...] = (
    (r"_(configs?|cfgs?|conf|opts?|options|args|hparams|hps?|settings|params|flags)_$", (CONFIG,)),
    (r"^_(use|is|has|with|no|do|add|apply|enable|return|learn|share|tie|freeze)_.", FLAGS),
    (r"_(bias|affine|batch_first|trainable|learnable|requires_grad)_$", ("True", "False")),
    (r"_(pretrained|cuda|gpu|inplace|bidirectional|causal|verbose|debug|train(ing)?|residual|bn)_$", FLAGS),
    (r"^_output_(attentions|hidden_states)_$", FLAGS),
    (r"_device_$", ("'cpu'",)),
    (r"_dtype_$", ("torch.float32",)),
    (r"_gpu_ids_$", ("[]",)),
    (r"_(path|dir|file|folder|root)_$", ("None", ANY_TEXT)),
    (r"_(rgb|pixel|img|image)_(mean|std)_$", ("(0.4, 0.5, 0.6)",)),
    (r"_(eps|epsilon|tol)_", ("1e-5",)),
    (r"drop|_(p|prob|dp|dpr|smoothing)_$", ("0.1", "0.0", *FLAGS)),
    (r"_(act|acti|activ|activation|actv|nonlin|nonlinearity|non_linearity)" + _KIND, ACTIVATIONS),
    (r"_(norm|normalization|normalizer|batchnorm)" + _KIND, NORMS),
    (r"^(?!_(d|n|num|dim)_).*_(fn|model|module|net|network|backbone|encoder|decoder|criterion)_$",
     (SUBMODULE,)),
    (r"_(pad|padding)_(mode|type)_$", ("'zeros'", "'reflect'", "'zero'", "'constant'")),
    (r"_(rnn|cell)_type_$|^_cell_$", ("'LSTM'", "'lstm'", "'GRU'", "'gru'")),
    (r"_(mode|type|name|method|style|kind|variant|fmt|format|version|arch|str)_$",
     (ANY_TEXT, "'nearest'", "'mean'", "'avg'", "None")),
    (r"_(idx|index|id|local_rank|axis|offset|seed|start|unk|bos|sos|eos|blank)_$", ("0", "1", "None")),
    (r"_head_(dim|size|width|channels|chs?)_|_(dim|size)_(per_)?head_|^_d_(k|v|q|kv|head)_$", ("16", "8", W)),
    (r"heads?_|^_n_?h_$", ("2", "4", "1", "8")),
    (r"kernel|_(k|ks|ksize|k_size|kw|kh|filter_sizes?|filter_length|fsize)_$", ("3", "1", "5", "2")),
    (r"stride|^_s_$", ("1", "2")),
    (r"dilat|atrous|^_rates?_$", ("1", "2")),
    (r"_(output|out)_pad", ("0", "1")),
    (r"_pad(ding)?s?_", ("1", "0", "2")),
    (r"group|cardinality|^_g_$", ("1", "2", "4")),
    (r"_(patch|window|win|pool|chunk|grid|bin|partition|split)_?(sizes?|len|length)?_$",
     ("4", "2", "1", "8")),
    (r"_(img|image|im|spatial|f?map|crop)_(size|shape|dim|hw|h|w|height|width)_|resolution|_(res|height)_$"
     r"|^_feat_size_$",
     (str(SIDE), "32", "64", "8", "224")),
    (r"_shape_$", (f"({W},)", f"(3, {SIDE}, {SIDE})", f"({SIDE}, {SIDE})", W, "(4, 84, 84)")),
    (r"_max_.*(len|length|pos|positions?|seq|steps)|_(n_ctx|n_positions|maxlen|block_size)_",
     ("64", str(LENGTH))),
    (r"_(seq|sequence|time)_?(len|length|size)_|_(length|timesteps|steps|t|nodes|patches|frames)_$",
     (str(LENGTH), W, "4")),
    (r"_batch(_size|size)?_$|^_bs_$", ("3",)),
    (r"(layers?|blocks?|depths?|stages|levels?|repeats?|stacks?|iters?|iterations?|hops|experts|convs)_$",
     COUNTS),
    (r"^_(n|num|nb|nl|order|top_?k)_$|_(layer|block|stage|level)s?_(num|count|n)_$", COUNTS),
    (r"_reduction_$", ("4", "'mean'", "1")),
    (r"scale|factor|_(r|ratios?|mult|multiplier|expansion|expand|upsample|downsample|radius|radix)_",
     ("2", "1", "4", "0.5")),
    (r"_(momentum|alpha|beta|gamma|lambda|lambd|lam|tau|temp|temperature|sigma|std|mean|margin|weight|thresh"
     r"|threshold|decay|lr|slope|rate|coef|coeff|smooth|gain|range|init|value|min|low)_$",
     ("0.5", "1", "2", W)),
)  # fmt: skip

_PLURAL = re.compile(
    r"_(list|dims|sizes|widths|depths|strides|dilations|rates|scales|ratios|kernels|hiddens|shapes|indices)_$"
    r"|^_(layers|blocks|levels)_$"
)


@lru_cache(maxsize=4096)
def words(name: str) -> str:
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[a-zA-Z])(?=\d)|\W", "_", name).lower()
    return f"_{snake_case.strip('_')}_"


def look_up(name: str, rows: Iterable[tuple[str, Value]]) -> Value | None:
    """The value of the first row whose pattern is found in the words of the name."""
    padded = words(name)
    for pattern, value in rows:
        if re.search(pattern, padded):
            return value
    return None


def matching(pattern: str, values: Iterable[str]) -> list[str]:
    return [value for value in values if re.fullmatch(pattern, value)]


@lru_cache(maxsize=4096)
def suggested(name: str) -> tuple[str, ...]:
    """Values for this name, the likeliest first. Empty where the name says nothing: a width, most often."""
    without_numbers = re.sub(r"(_\d+)+_$", "_", words(name))
    return look_up(without_numbers, _ROWS) or ()


def largest(name: str) -> float:
    """An image's side is never meant as a stride, and one such attempt can take as long as a thousand others."""
    if re.search(r"_(kernel_size|stride|padding|dilation)_$", words(name)):
        return 16
    return math.inf


def is_plural(name: str) -> bool:
    return bool(_PLURAL.search(words(name)))
