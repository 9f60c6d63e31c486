"""Training loops that belong to a framework: Lightning's, and that of Transformers' Trainer."""

from __future__ import annotations

import ast

from gradsan._static.flow import attributes, definitions, loop_runner, subscripts
from gradsan._static.flow.frames import Class, Frame, Function
from gradsan._static.flow.guards import Value
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.values import Call, Instance, Map, Optimizer, Seq, Unknown, contents, loop_counter, number
from gradsan._static.pytorch import backward, bases, modules, tensors, unseen_modules, updates
from gradsan._static.syntax import first_argument

_BEFORE_FIT = ("setup", "configure_model", "on_fit_start", "on_train_start")
_BEFORE_STEP = ("on_batch_start", "on_train_batch_start")
_AFTER_STEP = ("on_after_backward", "on_before_optimizer_step", "on_before_zero_grad", "on_train_batch_end")
_AFTER_EPOCH = ("training_epoch_end", "on_train_epoch_end", "on_epoch_end")
_HARMLESS = ("log", "log_dict", "print", "save_hyperparameters", "lr_schedulers", "clip_gradients", "post_init")


def is_lightning(cls: Class) -> bool:
    return any(map(bases.is_lightning, cls.unseen_bases)) and _defines(cls, "training_step")


def is_trainer(cls: Class) -> bool:
    return any(map(bases.is_trainer, cls.unseen_bases)) and _defines(cls, "compute_loss")


def _defines(cls: Class, name: str) -> bool:
    return any(name in owner.statements for owner in cls.mro)


def fit(interp: Interpreter, call: Call) -> Value:
    """`trainer.fit(model)`. NotImplemented if that is not what the call is."""
    module = call.get(0, "model")
    if type(module) is not Instance or module.cls is None or not is_lightning(module.cls):
        return NotImplemented
    run_lightning(interp, module, call.at)
    return None


def inherited(interp: Interpreter, receiver: Instance, name: str, call: Call) -> Value:
    """A method of a framework's base class, or NotImplemented."""
    assert receiver.cls
    if not receiver.cls.has_unseen_members:
        return NotImplemented
    if name in _HARMLESS:
        return Unknown(None)
    if name == "manual_backward":
        backward.backward(interp, call, first_argument(call.at))
        return None
    if name == "optimizers":
        found = receiver.attributes.get("<optimizers>")
        if not found:
            return Unknown()
        return found.items[0] if len(found.items) == 1 else found
    if name in ("toggle_optimizer", "untoggle_optimizer"):
        _toggle(interp, receiver, call, undo=name == "untoggle_optimizer")
        return None
    if name == "train" and is_trainer(receiver.cls):
        run_trainer(interp, receiver, call.at)
        return Unknown()
    return NotImplemented


def _toggle(interp: Interpreter, module: Instance, call: Call, *, undo: bool) -> None:
    """Freeze the parameters of all other optimizers, or with `undo`, let them train again."""
    active = call.get(0, "optimizer")
    for member in modules.parameters(interp, module, call.at):
        if not member.weight or not member.weight.optimizers or active in member.weight.optimizers:
            continue
        trains: Value
        if undo:
            trains = True
        elif type(active) is Optimizer:
            trains = False
        else:
            trains = number()  # It is not known which optimizer is meant.
        tensors.set_requires_grad(interp, call.at, member, trains)


def _hooks(interp: Interpreter, module: Instance, hooks: tuple[str, ...], at: ast.AST) -> None:
    for name in hooks:
        if definitions.has_method(interp, module, name):
            interp.call_method(module, name, Call(at, [], {}, open_ended=True))


def _differentiate(interp: Interpreter, owner: Instance, name: str, result: Value, framework: str) -> None:
    """The framework's backward, placed on the last `return` of the method that gave the loss."""
    assert owner.cls
    function = definitions.class_member(interp, owner.cls.mro, name)
    if type(function) is not Function:
        return
    returns = [node for node in ast.walk(function.definition) if isinstance(node, ast.Return) and node.value]
    if not returns:
        return
    at = max(returns, key=lambda node: node.lineno)
    loss = result
    if type(result) is Map or type(result) is Seq:
        loss = subscripts.get_item(interp, result, "loss" if type(result) is Map else 0, at)
    before = interp.frame
    interp.frame = Frame(function.outer.source, function.outer, interp.guard, None, None)
    backward.backward(interp, Call(at, [loss], {}), at.value if loss is result else None, framework)
    interp.frame = before


def run_lightning(interp: Interpreter, module: Instance, at: ast.AST) -> None:
    assert module.cls
    _hooks(interp, module, _BEFORE_FIT, at)
    configured = definitions.call_if_defined(interp, module, "configure_optimizers", [], at)
    optimizers = [item for item in contents(configured) if type(item) is Optimizer]
    module.attributes["<optimizers>"] = Seq(optimizers, "list") if optimizers else None
    automatic = attributes.get(interp, module, "automatic_optimization", at) is not False
    own_backward = definitions.has_method(interp, module, "backward")
    # With several optimizers and automatic optimization, the order of Lightning's steps is not modelled.
    interp.record.complete &= len(optimizers) == 1 or (bool(optimizers) and not automatic)

    def batch() -> bool:
        _hooks(interp, module, _BEFORE_STEP, at)
        index = loop_counter(0, interp.iterations[-1].number - 1, last=False)
        loss = interp.call_method(module, "training_step", Call(at, [Unknown(), index], {}, open_ended=True))
        if automatic and own_backward:
            interp.call_method(module, "backward", Call(at, [loss], {}, open_ended=True))
        elif automatic:
            _differentiate(interp, module, "training_step", loss, "Lightning")
        if automatic:
            updates.step(interp, optimizers[0] if len(optimizers) == 1 else None, Call(at, [], {}))
            updates.clear(interp, None)
        _hooks(interp, module, _AFTER_STEP, at)
        return False

    def epoch() -> bool:
        _hooks(interp, module, ("on_epoch_start", "on_train_epoch_start"), at)
        loop_runner.repeat(interp, at, batch)
        _hooks(interp, module, _AFTER_EPOCH, at)
        return False

    loop_runner.repeat(interp, at, epoch)


def run_trainer(interp: Interpreter, trainer: Instance, at: ast.AST) -> None:
    model = unseen_modules.unseen_module()
    trainer.attributes.setdefault("model", model)

    def batch() -> bool:
        loss = interp.call_method(trainer, "compute_loss", Call(at, [model, Unknown()], {}))
        _differentiate(interp, trainer, "compute_loss", loss, "Trainer")
        updates.step(interp, None, Call(at, [], {}))
        updates.clear(interp, None)
        return False

    loop_runner.repeat(interp, at, batch)
