"""An abstract interpreter for Python. Both arms of an unknown condition run, and a loop runs about twice.

A module imports only those of its own row or of earlier rows, and never in a circle. To evaluate an expression,
run a block or make a call, it goes through the `Interpreter` base class.

    limits, guards, frames, values                   abstract values, and the conditions that they depend on
    interpreter, conditions, naming                  the state, tests and branches, and the names for findings
    unseen_code, definitions, names, invocation      code that is not followed, and the program's own definitions
    subscripts, loop_runner, iterables               reading items, and going through them
    sequences, mappings, attributes, copying         changing objects
    assignment, arithmetic, loops                    the constructs that are built on those
    builtin_calls, standard, calls                   choosing the model for a call
    expressions, statements, wiring                  a handler for each type of syntax node
"""
