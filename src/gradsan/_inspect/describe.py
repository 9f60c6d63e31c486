"""`gradsan.describe`: what a tensor's history is, and what backward would do with it."""

from __future__ import annotations

from torch import Tensor

from gradsan._inspect import history as histories
from gradsan._inspect.description import Description, Part
from gradsan._inspect.history import History, Obstacle
from gradsan._inspect.names import Names
from gradsan._torch import private
from gradsan._watch import tensors
from gradsan._words import counted


def describe(tensor: Tensor) -> Description:
    """Say whether `tensor` is a leaf, what history it holds, and whether a backward through it would work.

    Nothing is run or changed. The result is plain data, which holds neither the tensor nor its graph.
    """
    if not tensors.is_tensor(tensor):
        raise TypeError(f"gradsan.describe takes one tensor, not {type(tensor).__name__}")
    with private.unobserved():
        return _describe(tensor, Names())


def _describe(tensor: Tensor, names: Names) -> Description:
    source = histories.stand_in(tensor)
    trainable = histories.is_trainable(tensor)
    refusal = None
    try:
        root = histories.edge_of(source)[0]
    except RuntimeError:
        root = None
        refusal = "it is a view whose base has been changed in place, and PyTorch cannot rebuild its history"
    history = History(root, names)
    graph = history.graph
    obstacles = {node: obstacle for node in history.order if (obstacle := history.obstacle(node))}
    is_leaf = histories.is_leaf(tensor)
    operations = [node for node in history.order if node not in graph.leaves]
    can_backward, reason = _verdict(history, operations, obstacles)
    if refusal or not trainable:
        can_backward = False
        reason = refusal or _untracked(tensor)
    leaves = [node for node in reversed(history.order) if node in graph.leaves and graph.tensors[node].requires_grad]
    position = {node: index for index, node in enumerate(history.order)}
    parts = tuple(
        Part(
            operation=history.operation(node),
            name=history.name(node),
            shape=history.shape(node),
            saved_bytes=history.saved_bytes[node],
            obstacle=obstacles[node].kind if node in obstacles else None,
            inputs=tuple(position[child] for child in graph.children[node]),
        )
        for node in history.order
    )
    return Description(
        name=names.of(tensor),
        shape=None if tensor.is_nested else tuple(tensor.shape),
        dtype=str(tensor.dtype).removeprefix("torch."),
        requires_grad=tensor.requires_grad,
        is_leaf=is_leaf,
        fills_grad=trainable and (is_leaf or tensor.retains_grad),
        operations=len(operations),
        saved_bytes=sum(history.saved_bytes.values()),
        leaves=tuple(history.name(node) or f"<unnamed {list(history.shape(node) or ())}>" for node in leaves),
        freed=any(obstacle.kind == "freed" for obstacle in obstacles.values()),
        can_backward=can_backward,
        reason=reason,
        notes=tuple(_notes(tensor, source, history, operations, can_backward)),
        _parts=parts,
    )


def _untracked(tensor: Tensor) -> str:
    if tensor.is_inference():
        return "it was made under `torch.inference_mode()`, which records nothing"
    if tensor.requires_grad:
        return "it is a view taken under `torch.no_grad()`, so no gradient passes from it to its base"
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return "only floating-point and complex tensors have gradients"
    return "it does not require a gradient: it is plain data, was detached, or was made under `torch.no_grad()`"


def _verdict(history: History, operations: list[int], obstacles: dict[int, Obstacle]) -> tuple[bool | None, str]:
    certain = [node for node, obstacle in obstacles.items() if obstacle.kind != "hidden"]
    if certain:
        return False, _obstacle_text(history, obstacles, certain[0])
    if obstacles:
        return None, f"nothing is known to stop it, but {_obstacle_text(history, obstacles, next(iter(obstacles)))}"
    if not operations:
        return True, "it is a leaf, so there is no history to free"
    outside = history.graph.below(history.graph.roots[:1], stop=history.kept) - history.graph.leaves
    kept = "`gradsan.keep` preserves its part of the history; " if history.kept else ""
    if any(map(history.saved, outside)):
        return True, f"{kept}it frees the saved values, so a second one fails unless the first has retain_graph=True"
    if history.kept:
        return True, f"{kept}nothing else saves values, so it can be walked again"
    return True, "these operations save no values, so backward has nothing to free, and can walk them again and again"


def _obstacle_text(history: History, obstacles: dict[int, Obstacle], node: int) -> str:
    text = f"{history.title(node)} {obstacles[node].words}"
    others = list(obstacles.values()).count(obstacles[node]) - 1
    if others:
        text += f" ({others:,} more like it)"
    return text


def _notes(tensor: Tensor, source: Tensor, history: History, operations: list[int], works: bool | None) -> list[str]:
    notes = []
    if works is not False and (tensor.is_nested or tensor.numel() != 1 or tensor.is_complex()):
        notes.append("backward starts from one real number, such as a loss computed from this tensor")
    if source is not tensor:
        notes.append("it is a view of memory that has been written in place; the history shown is that of its base")
    packed = len([node for node in operations if history.is_packed(node)])
    if packed:
        notes.append(
            f"a checkpoint or a hook keeps the values of {counted(packed, 'operation')}; their bytes are not counted"
        )
    if any(map(history.runs_backward_inside, operations)):
        notes.append(
            "a part runs a backward of its own, as a checkpoint with use_reentrant=True does, and hides its leaves"
        )
    return notes
