"""What is known of PyTorch's operations, by name, for `run` and `check` alike.

    values    what a function makes of its argument's values, memory and graph
    queries   the functions that only ask a tensor about itself
    saving    what a function keeps for backward
    losses    the parts that functions play on the way to a loss
    ranges    which functions can make a value that is not finite
    layers    the modules of `torch.nn`
    nodes     autograd's nodes

A function goes by its own name, such as `log_softmax`.
"""
