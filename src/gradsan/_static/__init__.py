"""`gradsan check`: abstract interpretation of a program's source, with a model of autograd in place of the real one.

    discovery, sources, project   which files there are, their text and syntax trees, and what they import
    training_code, entries        which functions can reach a backward pass, and how following each one starts
    flow/                         the interpreter, and its model of Python
    pytorch/                      what PyTorch's operations, modules and optimizers do to a graph
    moments, graph                where and when something happens, and the modelled autograd graph
    record                        what the interpreter saw happen
    rules/                        the record in, diagnoses out; `_kinds` words them
    checker, timer, tuning        all of that for many files, each within a limit on time
    indentation, flattened        the readings of a fragment that has lost its indentation, and their check
    syntax, scopes                small questions about syntax nodes, and which variable a name means

Throughout, `interp` is the interpreter, and `at` is the syntax node that a finding would point to.
Nothing here imports torch or runs the user's code.
"""
