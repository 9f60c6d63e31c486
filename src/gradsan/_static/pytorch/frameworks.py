"""Training loops that belong to a framework: Lightning's, and that of Transformers' Trainer."""

from __future__ import annotations

import ast

from gradsan._static.flow import attributes, definitions, loop_runner, subscripts
from gradsan._static.flow.frames import Class, Frame, Function
from gradsan._static.flow.guards import Value
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Call, Instance, Map, Optimizer, Seq, Unknown, contents, loop_counter, number
from gradsan._static.pytorch import backward, modules, tensors, unseen_modules, updates
from gradsan._static.syntax import first_argument

_BEFORE_FIT = ("setup", "configure_model", "on_fit_start", "on_train_start")
_BEFORE_STEP = ("on_batch_start", "on_train_batch_start")
_AFTER_STEP = ("on_after_backward", "on_before_optimizer_step", "on_before_zero_grad", "on_train_batch_end")
_AFTER_EPOCH = ("training_epoch_end", "on_train_epoch_end", "on_epoch_end")
_HARMLESS = ("log", "log_dict", "print", "save_hyperparameters", "lr_schedulers", "clip_gradients", "post_init")


def is_lightning(of: Class) -> bool:
    return any(base.endswith("LightningModule") for base in of.foreign) and _defines(of, "training_step")


def is_trainer(of: Class) -> bool:
    return any(base.endswith("Trainer") for base in of.foreign) and _defines(of, "compute_loss")


def _defines(of: Class, name: str) -> bool:
    return any(name in owner.statements for owner in of.lineage)


def fit(m: Machine, call: Call) -> Value:
    """`trainer.fit(model)`. NotImplemented if that is not what the call is."""
    module = call.get(0, "model")
    if type(module) is not Instance or module.of is None or not is_lightning(module.of):
        return NotImplemented
    run_lightning(m, module, call.at)
    return None


def inherited(m: Machine, receiver: Instance, name: str, call: Call) -> Value:
    """A method of a framework's base class, or NotImplemented."""
    assert receiver.of
    if not receiver.of.open:
        return NotImplemented
    if name in _HARMLESS:
        return Unknown(None)
    if name == "manual_backward":
        backward.backward(m, call, first_argument(call.at))
        return None
    if name == "optimizers":
        found = receiver.attributes.get("<optimizers>")
        if not found:
            return Unknown()
        return found.items[0] if len(found.items) == 1 else found
    if name in ("toggle_optimizer", "untoggle_optimizer"):
        _toggle(m, receiver, call, undo=name == "untoggle_optimizer")
        return None
    if name == "train" and is_trainer(receiver.of):
        run_trainer(m, receiver, call.at)
        return Unknown()
    return NotImplemented


def _toggle(m: Machine, module: Instance, call: Call, *, undo: bool) -> None:
    """Freeze the parameters of all other optimizers, or with `undo`, let them train again."""
    active = call.get(0, "optimizer")
    for member in modules.parameters(m, module, call.at):
        if not member.weight or not member.weight.optimizers or active in member.weight.optimizers:
            continue
        trains: Value
        if undo:
            trains = True
        elif type(active) is Optimizer:
            trains = False
        else:
            trains = number()  # It is not known which optimizer is meant.
        tensors.set_requires_grad(m, call.at, member, trains)


def _hooks(m: Machine, module: Instance, hooks: tuple[str, ...], at: ast.AST) -> None:
    for name in hooks:
        if definitions.has_method(m, module, name):
            m.call_method(module, name, Call(at, [], {}, loose=True))


def _differentiate(m: Machine, owner: Instance, name: str, result: Value, framework: str) -> None:
    """The framework's backward, placed on the last `return` of the method that gave the loss."""
    assert owner.of
    function = definitions.class_member(m, owner.of.lineage, name)
    if type(function) is not Function:
        return
    returns = [node for node in ast.walk(function.definition) if isinstance(node, ast.Return) and node.value]
    if not returns:
        return
    at = max(returns, key=lambda node: node.lineno)
    loss = result
    if type(result) is Map or type(result) is Seq:
        loss = subscripts.get_item(m, result, "loss" if type(result) is Map else 0, at)
    before = m.frame
    m.frame = Frame(function.outer.source, function.outer, m.guard, None, None)
    backward.backward(m, Call(at, [loss], {}), at.value if loss is result else None, framework)
    m.frame = before


def run_lightning(m: Machine, module: Instance, at: ast.AST) -> None:
    assert module.of
    _hooks(m, module, _BEFORE_FIT, at)
    configured = definitions.call_if_defined(m, module, "configure_optimizers", [], at)
    optimizers = [item for item in contents(configured) if type(item) is Optimizer]
    module.attributes["<optimizers>"] = Seq(optimizers, "list") if optimizers else None
    automatic = attributes.get(m, module, "automatic_optimization", at) is not False
    own_backward = definitions.has_method(m, module, "backward")
    # With several optimizers and automatic optimization, the order of Lightning's steps is not modelled.
    m.tape.complete &= len(optimizers) == 1 or (bool(optimizers) and not automatic)

    def batch() -> bool:
        _hooks(m, module, _BEFORE_STEP, at)
        index = loop_counter(0, m.turns[-1].number - 1, last=False)
        loss = m.call_method(module, "training_step", Call(at, [Unknown(), index], {}, loose=True))
        if automatic and own_backward:
            m.call_method(module, "backward", Call(at, [loss], {}, loose=True))
        elif automatic:
            _differentiate(m, module, "training_step", loss, "Lightning")
        if automatic:
            updates.step(m, optimizers[0] if len(optimizers) == 1 else None, Call(at, [], {}))
            updates.clear(m, None)
        _hooks(m, module, _AFTER_STEP, at)
        return False

    def epoch() -> bool:
        _hooks(m, module, ("on_epoch_start", "on_train_epoch_start"), at)
        loop_runner.repeat(m, at, batch)
        _hooks(m, module, _AFTER_EPOCH, at)
        return False

    loop_runner.repeat(m, at, epoch)


def run_trainer(m: Machine, trainer: Instance, at: ast.AST) -> None:
    model = unseen_modules.unseen_module()
    trainer.attributes.setdefault("model", model)

    def batch() -> bool:
        loss = m.call_method(trainer, "compute_loss", Call(at, [model, Unknown()], {}))
        _differentiate(m, trainer, "compute_loss", loss, "Trainer")
        updates.step(m, None, Call(at, [], {}))
        updates.clear(m, None)
        return False

    loop_runner.repeat(m, at, batch)
