"""Connects the interpreter's base class to the modules that model each construct."""

from __future__ import annotations

from gradsan._static.flow import calls, expressions, names, statements
from gradsan._static.flow.interpreter import Interpreter


class WiredInterpreter(Interpreter):
    expression_handlers = expressions.HANDLERS
    statement_handlers = statements.HANDLERS
    call = calls.call_value
    call_method = calls.call_method
    library_name = names.library_name
