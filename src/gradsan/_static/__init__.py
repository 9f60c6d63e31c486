"""`gradsan check`: follow a program's source, with a model of autograd in place of the real one.

    discovery, sources, project   which files there are, their text, and what they import
    entries                       where to start following a file
    flow/                         Python: statements, calls, objects, and conditions that are not known
    pytorch/                      what PyTorch's operations, modules and optimizers do to a graph
    graph, tape                   the modelled graph, and the record of what happened to it
    rules/                        the record in, findings out
    checker, timer                all of that for many files, each within a limit on time

Nothing here imports torch or runs the user's code.
"""
