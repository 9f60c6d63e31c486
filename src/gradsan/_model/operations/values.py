"""What each function makes of its argument's values, memory and graph."""

from gradsan._model.events import Cut
from gradsan._model.operations.spelling import name_set

# The result shares its input's memory.
VIEWS = name_set("""view view_as t T mT transpose permute squeeze unsqueeze expand expand_as narrow select diagonal
    movedim swapaxes unfold broadcast_to""")
# The result may be the input itself, a view of it, or a copy.
RESHAPES = name_set("reshape reshape_as flatten unflatten contiguous ravel")
# These ask for a device or a type.
CONVERSIONS = name_set("to cuda cpu float double half bfloat16 type type_as")
# The result is the argument itself, or a copy in other memory or of another type.
MOVES = CONVERSIONS | {"pin_memory"}
# The result has the values of the argument, and may be the argument itself.
CASTS = CONVERSIONS | {"clone"}
SPLITS = name_set("split chunk unbind tensor_split")
WITH_INDICES = name_set("max min topk sort median")
# Only the first argument's values are used; the others give a shape or a type.
FIRST_ONLY = VIEWS | RESHAPES | MOVES | SPLITS
# Those among them, and their likes, that may be given a second tensor.
LIKE_ANOTHER = name_set("expand_as view_as reshape_as type_as to resize_as resize_as_")
# Each result has the values of one argument, and owes only its shape to the others.
ONE_FOR_ONE = name_set("broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d")
SUBTRACTIONS = name_set("sub sub_ subtract __rsub__ __isub__")
PRODUCTS = name_set("mul mul_ multiply __rmul__ __imul__ dot")
LOGARITHMS = name_set("log log_softmax log_prob")
REDUCTIONS = name_set("sum mean norm dot var std cross_entropy")

# The result is a tensor of whole numbers or truth values.
DISCRETE = name_set("""argmax argmin argsort long int bool byte short eq ne gt ge lt le nonzero any all isnan isinf
    isfinite logical_and logical_or logical_not multinomial one_hot bucketize searchsorted bincount count_nonzero""")
INTEGER_TYPES = name_set("long int int8 int16 int32 int64 uint8 bool LongTensor IntTensor ByteTensor BoolTensor")
# Their gradient is zero everywhere.
FLAT = name_set("round floor ceil sign")

# The result shares the argument's memory, and not its graph.
DETACHING = name_set("detach data")
# The result has the values of the argument, be it a copy or not.
VALUE_KEEPING = DETACHING | name_set("clone cpu to")
# The result has the tensor's values, and is not a tensor.
EXPORTS = name_set("item tolist numpy")
TO_NUMPY = name_set("numpy __array__")
# These copy their argument's values, and leave its graph behind.
COPYING_FUNCTIONS = name_set("tensor new_tensor")
# These keep the graph of a tensor, and copy the numbers out of a list of tensors.
WRAPPING_FUNCTIONS = name_set("as_tensor asarray")
CONSTRUCTORS = COPYING_FUNCTIONS | name_set("Tensor FloatTensor DoubleTensor LongTensor")
# How a function leaves the graph behind.
CUTS: dict[str, Cut] = {
    **dict.fromkeys(DETACHING | {"detach_"}, "detach"),
    **dict.fromkeys(EXPORTS | TO_NUMPY | name_set("__float__ __int__ __complex__ __dlpack__"), "escape"),
    **dict.fromkeys(COPYING_FUNCTIONS | {"__deepcopy__"}, "rebuilt"),
    "set data": "assigned",
}

# The result is a new tensor.
FACTORIES = name_set("""zeros ones empty full rand randn randint randperm arange linspace logspace eye zeros_like
    ones_like empty_like full_like rand_like randn_like randint_like from_numpy new_zeros new_ones new_empty new_full
    new triu_indices tril_indices""")
# These need no tensor to make one, and its values are as finite as the numbers that they are given.
FROM_NUMBERS = name_set("tensor zeros ones empty full rand randn randint randperm arange eye")
# The result is a number that the program has written down, or is filled with one.
CONSTANTS = name_set("""tensor as_tensor scalar_tensor new_tensor zeros ones full zeros_like ones_like full_like
    new_zeros new_ones new_full""")
# These fill a tensor in place, with values that owe nothing to its own.
REFILLS = name_set("normal uniform bernoulli random exponential fill zero")
IN_PLACE_OPERATORS = name_set(
    "__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ "
    "__ifloordiv__ __imod__ __ipow__ __iand__ __ior__ __ixor__"
)
# These change an argument in place, and have no option not to.
HIDDEN_WRITERS = name_set("batch_norm embedding broadcast")
# A parameter whose values these have given it was loaded or copied, and not initialised.
LOADING = VALUE_KEEPING | name_set("copy_ _foreach_copy_ set_ __deepcopy__ __setitem__ as_tensor") | {"set data"}
RANDOM_FILLS = name_set("normal uniform trunc_normal kaiming_uniform kaiming_normal orthogonal rand randn randn_like")
# These collectives fill their first argument with the values of all ranks, and give it no graph.
GATHERING = name_set("all_gather all_gather_single all_gather_into_tensor all_to_all all_to_all_single")
