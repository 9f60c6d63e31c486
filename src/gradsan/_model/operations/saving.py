"""What each function keeps for backward. The tests compare these tables with PyTorch itself.

`check` does not understand a function that is in no table: its result may or may not have a graph.
"""

from gradsan._model.operations.losses import CLASS_LOSSES
from gradsan._model.operations.spelling import name_set
from gradsan._model.operations.values import FLAT, MOVES, RESHAPES, SPLITS, VIEWS

SAVES_NOTHING = FLAT | name_set("""add sub subtract neg sum mean clone cat concat concatenate stack hstack vstack
    flip roll repeat tile triu tril trace diag diff pad copy fill zero dropout dropout2d dropout1d
    interpolate pixel_shuffle cumsum repeat_interleave adaptive_avg_pool1d adaptive_avg_pool2d diag_embed
    fft ifft irfft fft2 ifft2""")
SAVES_RESULT = name_set("relu sigmoid tanh exp softmax log_softmax sqrt rsqrt reciprocal tan expm1")
SAVES_INPUT = name_set("""log log2 log10 log1p sin cos abs square pow clamp clip clamp_min clamp_max gelu silu softplus
    leaky_relu std var erf atan acos asin sinh cosh mse_loss smooth_l1_loss norm logsumexp""")
# Each operand is kept if the other requires grad.
PRODUCTS = name_set("mul multiply matmul mm bmm mv dot linear")
# These keep something, which is not known to be a tensor of the program's.
SAVES_OTHER = name_set("""einsum where masked_select gather scatter scatter_add
    index_select index_add index_copy index_fill index_put amax amin maximum minimum prod cumprod cdist dist outer
    addmm addcmul addcdiv baddbmm lerp atan2 cross inverse det logdet cholesky solve vector_norm normalize
    cosine_similarity tensordot kron nan_to_num logaddexp max min topk sort median take_along_dim conv1d conv2d
    conv3d l1_loss rfft""")
# The second argument is kept if the first requires grad.
SAVES_SECOND = CLASS_LOSSES | name_set("""div divide true_divide mse_loss smooth_l1_loss binary_cross_entropy
    binary_cross_entropy_with_logits masked_fill""")
SAVES = SAVES_SECOND | SAVES_RESULT | SAVES_INPUT | PRODUCTS | SAVES_OTHER
DIFFERENTIABLE = VIEWS | RESHAPES | MOVES | SPLITS | SAVES_NOTHING | SAVES
