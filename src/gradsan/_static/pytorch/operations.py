"""What each of PyTorch's operations keeps for backward. The tests compare these tables with PyTorch itself.

An operation that is in no table is not understood: its result may or may not have a graph.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The result shares its input's memory.
VIEWS = _names("""view view_as t T mT transpose permute squeeze unsqueeze expand expand_as narrow select diagonal
    movedim swapaxes unfold broadcast_to""")
# The result may be the input itself, a view of it, or a copy.
RESHAPES = _names("reshape reshape_as flatten unflatten contiguous ravel")
CASTS = _names("to cuda cpu float double half bfloat16 type type_as pin_memory")
SPLITS = _names("split chunk unbind tensor_split")
SAVES_NOTHING = _names("""add sub subtract neg sum mean clone cat concat concatenate stack hstack vstack flip roll
    repeat tile triu tril trace diag diff pad copy fill zero round floor ceil sign dropout dropout2d dropout1d
    interpolate pixel_shuffle cumsum repeat_interleave adaptive_avg_pool1d adaptive_avg_pool2d diag_embed
    fft ifft irfft fft2 ifft2""")
SAVES_RESULT = _names("relu sigmoid tanh exp softmax log_softmax sqrt rsqrt reciprocal tan expm1")
SAVES_INPUT = _names("""log log2 log10 log1p sin cos abs square pow clamp clip clamp_min clamp_max gelu silu softplus
    leaky_relu std var erf atan acos asin sinh cosh mse_loss smooth_l1_loss norm logsumexp""")
# Each operand is kept if the other requires grad.
PRODUCTS = _names("mul multiply matmul mm bmm mv dot linear")
# These keep something, which is not known to be a tensor of the program's.
SAVES_OTHER = _names("""einsum where masked_select gather scatter scatter_add
    index_select index_add index_copy index_fill index_put amax amin maximum minimum prod cumprod cdist dist outer
    addmm addcmul addcdiv baddbmm lerp atan2 cross inverse det logdet cholesky solve vector_norm normalize
    cosine_similarity tensordot kron nan_to_num logaddexp max min topk sort median take_along_dim conv1d conv2d
    conv3d l1_loss rfft""")
# The second argument is kept if the first requires grad.
SAVES_SECOND = _names("""div divide true_divide mse_loss smooth_l1_loss cross_entropy nll_loss binary_cross_entropy
    binary_cross_entropy_with_logits masked_fill""")
SAVES = SAVES_SECOND | SAVES_RESULT | SAVES_INPUT | PRODUCTS | SAVES_OTHER
DIFFERENTIABLE = VIEWS | RESHAPES | CASTS | SPLITS | SAVES_NOTHING | SAVES
FLAT = _names("round floor ceil sign")  # Their gradient is zero everywhere.
WITH_INDICES = _names("max min topk sort median")
# Only the first argument's values are used; the others give a shape or a type.
FIRST_ONLY = VIEWS | RESHAPES | CASTS | SPLITS

# The result is a tensor of whole numbers or truth values.
DISCRETE = _names("""argmax argmin argsort long int bool byte short eq ne gt ge lt le nonzero any all isnan isinf
    isfinite logical_and logical_or logical_not multinomial one_hot bucketize searchsorted bincount count_nonzero""")
INTEGER_TYPES = _names("long int int8 int16 int32 int64 uint8 bool LongTensor IntTensor ByteTensor BoolTensor")
# The result has the tensor's values, and is not a tensor.
EXPORTS = _names("item tolist numpy")
# The result describes the tensor.
METADATA = _names("""size dim numel nelement ndimension stride element_size data_ptr is_contiguous is_floating_point
    get_device shape ndim dtype device is_cuda is_leaf is_sparse grad_fn layout equal allclose""")
# The result is a new tensor.
FACTORIES = _names("""zeros ones empty full rand randn randint randperm arange linspace logspace eye zeros_like
    ones_like empty_like full_like rand_like randn_like randint_like from_numpy new_zeros new_ones new_empty new_full
    new triu_indices tril_indices""")
# These copy their argument's values, and leave its graph behind.
CONSTRUCTORS = _names("tensor Tensor FloatTensor DoubleTensor LongTensor new_tensor")
# These fill a tensor in place, with values that owe nothing to its own.
FILLS = _names("normal uniform bernoulli random exponential fill zero")

# torch.nn's modules, by the operation that they apply.
PLAIN_LAYERS = {
    "ReLU": "relu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "Softmax": "softmax",
    "LogSoftmax": "log_softmax",
    "GELU": "gelu",
    "SiLU": "silu",
    "Softplus": "softplus",
    "LeakyReLU": "leaky_relu",
    "MSELoss": "mse_loss",
    "BCELoss": "binary_cross_entropy",
    "BCEWithLogitsLoss": "binary_cross_entropy_with_logits",
    "CrossEntropyLoss": "cross_entropy",
    "NLLLoss": "nll_loss",
    "L1Loss": "l1_loss",
    "SmoothL1Loss": "smooth_l1_loss",
    "Flatten": "flatten",
    "Unflatten": "unflatten",
    "Dropout": "dropout",
    "Dropout1d": "dropout",
    "Dropout2d": "dropout",
    "Dropout3d": "dropout",
    "Upsample": "interpolate",
    "PixelShuffle": "pixel_shuffle",
}
# These have parameters. Dense layers keep their input for their weight's gradient, and the reverse.
DENSE_LAYERS = _names("Linear LazyLinear Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d")
NORM_LAYERS = _names("BatchNorm1d BatchNorm2d BatchNorm3d SyncBatchNorm LayerNorm GroupNorm RMSNorm PReLU")
RECURRENT_LAYERS = _names("RNN GRU LSTM RNNCell GRUCell LSTMCell")
DEEP_LAYERS = _names("""MultiheadAttention Transformer TransformerEncoder TransformerDecoder TransformerEncoderLayer
    TransformerDecoderLayer""")
WEIGHTED_LAYERS = (
    DENSE_LAYERS | NORM_LAYERS | RECURRENT_LAYERS | DEEP_LAYERS | {"Embedding", "EmbeddingBag", "Bilinear"}
)
# Where `inplace` stands among a layer's arguments.
INPLACE_POSITION = {"ReLU": 0, "SiLU": 0, "ReLU6": 0, "LeakyReLU": 1, "ELU": 1, "Dropout": 1, "Dropout2d": 1}
