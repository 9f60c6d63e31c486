"""Which functions can make a value that is not finite."""

from gradsan._model.operations.spelling import name_set

# These put infinities in on purpose, as masks.
FILLS = name_set("full full_like new_full masked_fill fill setitem where tensor")
SOFTMAXES = name_set("softmax log_softmax logsumexp")
NEED_POSITIVE = name_set("log log2 log10 sqrt rsqrt")
NEED_UNIT_RANGE = name_set("acos asin atanh arccos arcsin arctanh")
DIVISIONS = name_set("div truediv true_divide divide rdiv rtruediv reciprocal")
SPREADS = name_set("std var std_mean var_mean")
# These take so many tensors and nothing else that matters, so a graph can show why their result is not finite.
FEW_ARGUMENTS = {
    **dict.fromkeys(NEED_POSITIVE | name_set("acos asin atanh exp log1p reciprocal softmax log_softmax"), 1),
    **dict.fromkeys(name_set("mul div pow"), 2),
}
# Short of overflow, finite arguments give these a finite result and a finite gradient.
HARMLESS = name_set(
    """add sub rsub mul neg abs sum matmul mm bmm addmm linear bilinear einsum conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d relu leaky_relu gelu silu elu tanh sigmoid sin cos dropout embedding lstm gru lstm_cell gru_cell
    rnn_tanh rnn_tanh_cell max_pool1d max_pool2d avg_pool2d adaptive_avg_pool2d layer_norm batch_norm group_norm pad
    view view_as reshape flatten unflatten squeeze unsqueeze transpose t T mT permute expand expand_as repeat cat stack
    split chunk unbind narrow select getitem setitem gather index_select contiguous clone detach data grad to float
    double cpu cuda type_as requires_grad clamp max min zero fill copy zeros ones empty full rand randn arange linspace
    eye uniform normal kaiming_uniform new_zeros new_ones new_empty zeros_like ones_like empty_like rand_like randn_like
    masked_fill where triu tril lerp addcmul square tensor as_tensor new_full full_like empty_strided new"""
)
