"""What is known of the modules of `torch.nn`."""

from gradsan._model.operations.spelling import name_set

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
DENSE_LAYERS = name_set("Linear LazyLinear Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d")
NORM_LAYERS = name_set("BatchNorm1d BatchNorm2d BatchNorm3d SyncBatchNorm LayerNorm GroupNorm RMSNorm PReLU")
RECURRENT_LAYERS = name_set("RNN GRU LSTM RNNCell GRUCell LSTMCell")
# The functions behind those layers have names that start with one of these.
RECURRENT_PREFIXES = ("lstm", "gru", "rnn")
DEEP_LAYERS = name_set("""MultiheadAttention Transformer TransformerEncoder TransformerDecoder TransformerEncoderLayer
    TransformerDecoderLayer""")
WEIGHTED_LAYERS = (
    DENSE_LAYERS | NORM_LAYERS | RECURRENT_LAYERS | DEEP_LAYERS | {"Embedding", "EmbeddingBag", "Bilinear"}
)
# Where `inplace` stands among a layer's arguments.
INPLACE_POSITION = {"ReLU": 0, "SiLU": 0, "ReLU6": 0, "LeakyReLU": 1, "ELU": 1, "Dropout": 1, "Dropout2d": 1}
