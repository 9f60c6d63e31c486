"""Find in the user's source the block or decorator that has turned gradients off for a call."""

from __future__ import annotations

import ast

from gradsan._findings import Place
from gradsan._model.sites import Site
from gradsan._source.files import Source
from gradsan._source.syntax import NamedFunction, last_word

INFERENCE_MODE = ("inference_mode",)
WITHOUT_GRADIENTS = ("inference_mode", "no_grad")


def switch_of(source: Source, site: Site, modes: tuple[str, ...]) -> Place | None:
    """The innermost around the site that turns one of these modes on."""
    for spot in site.spots:
        for node in [] if spot.library else reversed(source.local_chain(spot)):
            for manager in _managers(node):
                if _turns_on(manager, modes):
                    return source.place_of(manager, spot.code.co_filename)
    return None


def _managers(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.With):
        return [item.context_expr for item in node.items]
    return node.decorator_list if isinstance(node, NamedFunction) else []


def _turns_on(manager: ast.expr, modes: tuple[str, ...]) -> bool:
    if not isinstance(manager, ast.Call):
        return last_word(manager) in modes
    settings = [*manager.args, *(keyword.value for keyword in manager.keywords)]
    is_off = any(isinstance(setting, ast.Constant) and setting.value is False for setting in settings)
    return last_word(manager.func) in modes and not is_off
