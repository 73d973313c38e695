"""The functions, methods and layers of torch that are known, and what is known of them.

These lists say what is allowed. A name that is missing here may return its input, so a gap costs a plainer
repair and never makes a wrong one. A test holds the lists against torch itself.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The result is a new tensor with the operand's memory layout.
POINTWISE = _names("""
    abs absolute acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or
    bitwise_xor ceil celu clamp clamp_max clamp_min clip clone copysign cos cosh digamma div divide elu eq erf erfc
    erfinv exp exp2 expm1 floor floor_divide fmod frac ge gelu gt hardshrink hardsigmoid hardswish hardtanh hypot
    isfinite isinf isnan le leaky_relu lerp lgamma log log10 log1p log2 logaddexp logical_and logical_not logical_or
    logical_xor logit logsigmoid lt maximum minimum mish mul multiply nan_to_num ne neg negative pow prelu reciprocal
    relu relu6 remainder round rrelu rsqrt selu sigmoid sign silu sin sinh softplus softshrink softsign sqrt square
    sub subtract tan tanh tanhshrink threshold true_divide trunc where xlogy
""")
# The result has the dtype of the first argument, and none of its values.
LIKE = _names("""
    empty_like full_like new_empty new_full new_ones new_tensor new_zeros ones_like rand_like randn_like zeros_like
""")
# Given a tensor or an array, these show its memory.
LEGACY_CONSTRUCTORS = _names("FloatTensor LongTensor")
# The result has the default dtype, whatever the model's is.
FACTORIES = _names("""
    FloatTensor LongTensor arange empty eye full linspace logspace normal ones rand randint randn randperm tensor zeros
""")
NEW_TENSOR = (
    POINTWISE
    | LIKE
    | FACTORIES
    | _names("""
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d addbmm addmm
    addmv affine_grid all amax amin any argmax argmin argsort avg_pool1d avg_pool2d avg_pool3d baddbmm batch_norm
    bernoulli bilinear binary_cross_entropy binary_cross_entropy_with_logits bincount bmm cat cdist cholesky concat
    concatenate conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d cosine_similarity cross
    cross_entropy cumprod cumsum det diag_embed dot embedding flip fold gather glu grid_sample group_norm
    gumbel_softmax hstack huber_loss index_add index_copy index_fill index_put index_select instance_norm interpolate
    inv inverse kl_div l1_loss layer_norm linear log_softmax logsumexp masked_fill masked_scatter masked_select matmul
    max max_pool1d max_pool2d max_pool3d mean median min mm mse_loss multinomial mv nll_loss nonzero norm normalize
    one_hot outer pad pairwise_distance pixel_shuffle pixel_unshuffle prod renorm repeat repeat_interleave rms_norm
    roll scaled_dot_product_attention scatter scatter_add scatter_reduce smooth_l1_loss softmax softmin solve sort stack
    std sum take_along_dim tensordot tile topk trace tril triu var vector_norm vstack
""")
)
# These take a list of tensors.
JOINS = _names("cat concat concatenate hstack stack vstack")
# Each result shows other elements of the first argument.
PIECES = _names("chunk split split_with_sizes tensor_split unbind")
CASTS = _names("bfloat16 bool byte double float half int long to type type_as")
# The result may be the first argument's own memory.
VIEWS = (
    PIECES
    | CASTS
    | _names("""
    as_strided as_tensor broadcast_to contiguous cpu cuda detach diagonal expand expand_as flatten from_numpy movedim
    narrow numpy permute ravel reshape reshape_as select squeeze swapaxes t transpose unflatten unfold unsqueeze view
    view_as
""")
)
VIEW_ATTRIBUTES = _names("H T data imag mT real")
# These give numbers, and read no element.
METADATA = _names("device dim dtype is_cuda ndim numel requires_grad shape size")
# These give numbers, and read the elements.
NUMBERS = _names("item tolist")
# The result has the dtype bool, where the in-place form keeps the target's.
COMPARISONS = _names("eq ge gt le logical_and logical_not logical_or logical_xor lt ne")
TENSOR_METHODS = NEW_TENSOR | VIEWS | METADATA | NUMBERS
# `x.name(...)` computes what `x.name_(...)` does. `bernoulli_` takes its probability from elsewhere.
TWINS = (NEW_TENSOR | VIEWS) - FACTORIES - _names("bernoulli detach")
# Their results have the dtype of the tensor that they work on, whatever else they are given.
NEVER_PROMOTE = _names("index_copy index_fill index_put masked_fill masked_scatter scatter scatter_add")

# Views whose strides are in another order than those of their base.
TRANSPOSES = _names("T mT moveaxis movedim permute swapaxes swapdims t transpose")

# In-place methods with no twin above. Like the others, they keep none of their arguments.
ONLY_IN_PLACE = _names("""
    cauchy_ constant_ copy_ exponential_ fill_ fill_diagonal_ kaiming_normal_ kaiming_uniform_ log_normal_ orthogonal_
    random_ trunc_normal_ uniform_ xavier_normal_ xavier_uniform_ zero_ zeros_ ones_
""")
# These may update what follows their first argument: running statistics, or rows beyond `max_norm`.
UPDATE_STATE = _names("batch_norm embedding instance_norm")
# Layers that take a PackedSequence as well as a tensor.
RECURRENT_LAYERS = _names("GRU LSTM RNN")

# Where `inplace` stands among a function's positional arguments.
FLAG_POSITION = {
    **dict.fromkeys(_names("hardsigmoid hardswish mish relu relu6 selu silu"), 1),
    **dict.fromkeys(_names("celu elu leaky_relu"), 2),
    **dict.fromkeys(_names("alpha_dropout dropout dropout1d dropout2d dropout3d feature_alpha_dropout"), 3),
    **dict.fromkeys(_names("hardtanh threshold"), 3),
    "rrelu": 4,
}
DROPOUT_LAYERS = _names("AlphaDropout Dropout Dropout1d Dropout2d Dropout3d FeatureAlphaDropout")
# The same for the constructors of torch.nn.
LAYER_FLAG_POSITION = {
    **dict.fromkeys(_names("Hardsigmoid Hardswish Mish ReLU ReLU6 SELU SiLU"), 0),
    **dict.fromkeys(_names("CELU ELU LeakyReLU") | DROPOUT_LAYERS, 1),
    **dict.fromkeys(_names("Hardtanh RReLU Threshold"), 2),
}
# With `inplace` off, these return new tensors in train and in eval mode.
NEW_TENSOR_LAYERS = (LAYER_FLAG_POSITION.keys() - DROPOUT_LAYERS) | _names("""
    AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d AdaptiveMaxPool1d AdaptiveMaxPool2d AdaptiveMaxPool3d
    AvgPool1d AvgPool2d AvgPool3d BCELoss BCEWithLogitsLoss BatchNorm1d BatchNorm2d BatchNorm3d Bilinear ConstantPad1d
    ConstantPad2d Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d CosineSimilarity
    CrossEntropyLoss Embedding EmbeddingBag GELU GLU GRU GRUCell GroupNorm HuberLoss InstanceNorm1d InstanceNorm2d
    InstanceNorm3d KLDivLoss L1Loss LSTM LSTMCell LayerNorm LazyConv2d LazyLinear Linear LocalResponseNorm LogSigmoid
    LogSoftmax MSELoss MaxPool1d MaxPool2d MaxPool3d MultiheadAttention NLLLoss PReLU PixelShuffle PixelUnshuffle
    RMSNorm RNN RNNCell ReflectionPad1d ReflectionPad2d ReplicationPad1d ReplicationPad2d Sigmoid SmoothL1Loss Softmax
    Softmax2d Softplus Softsign SyncBatchNorm Tanh Transformer TransformerDecoder TransformerDecoderLayer
    TransformerEncoder TransformerEncoderLayer Upsample UpsamplingBilinear2d UpsamplingNearest2d ZeroPad2d
""")
# These call their `activation` on the result of a Linear of their own, and use only what it returns.
CALL_ACTIVATION = _names("Transformer TransformerDecoderLayer TransformerEncoderLayer")
# Methods of a module that return the module.
RETURN_SELF = _names("apply bfloat16 cpu cuda double eval float half requires_grad_ to train")
# By their last name: what these return behaves as their first argument does.
WRAPPERS = _names("DataParallel DistributedDataParallel compile deepcopy script spectral_norm weight_norm")
# By their last name: what these return holds the items of their arguments.
COLLECTIONS = _names("""
    ModuleDict ModuleList OrderedDict ParameterList Sequential chain deque dict enumerate iter list reversed set sorted
    tuple zip
""")
# Methods by which a container takes its last argument, or else all the items of that argument.
ADD_ONE = _names("add_module append appendleft insert register_module setdefault")
ADD_MANY = _names("extend update")
# Methods by which a container hands out its items.
READ_ITEMS = _names("children copy get items modules named_children named_modules pop values")
# Those by which a module hands out its layers.
LIST_LAYERS = ("children", "named_children", "modules", "named_modules", "_modules")
# Built-in functions that neither keep nor change their arguments, and return no part of them.
INSPECTING_BUILTINS = _names("""
    abs all any bool callable float format hasattr id int isinstance issubclass len print range repr round str sum type
""")
# These draw random numbers, as do their in-place forms.
RANDOM = _names("""
    bernoulli cauchy dropout exponential geometric gumbel_softmax log_normal multinomial normal rand rand_like randint
    randn randn_like random randperm rrelu scaled_dot_product_attention uniform
""")
# All of torch's ways to run a function during a backward pass.
GRADIENT_HOOKS = _names("""
    register_backward_hook register_full_backward_hook register_full_backward_pre_hook register_hook
    register_multi_grad_hook register_post_accumulate_grad_hook
""")
# Inside these, autograd records what it would record outside.
KEEP_GRAD_MODE = _names("autocast enable_grad open record_function")
GRAD_MODES = _names("autocast enable_grad inference_mode no_grad")
# The attribute and the method that say whether a tensor needs a gradient.
GRADIENT_SWITCHES = ("requires_grad", "requires_grad_")
