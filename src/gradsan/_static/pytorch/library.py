"""Calls of torch's functions, by dotted name."""

from __future__ import annotations

import ast

from gradsan._static.flow import attributes, conditions, invocation, unseen_code
from gradsan._static.flow.frames import Function
from gradsan._static.flow.guards import ALWAYS, Value, either
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Call, Optimizer, Partial, Seq, Special, Tensor, Unknown, contents
from gradsan._static.graph import OUTSIDE
from gradsan._static.moments import Moment
from gradsan._static.pytorch import backward, layers, tensor_methods, tensors, unseen_modules, updates
from gradsan._static.pytorch import operations as ops

_OPERATORS = ("torch", "torch.nn.functional", "torch.linalg", "torch.fft", "torch.special", "torch.cuda")
_GRAD_MODES = {"no_grad": False, "inference_mode": False, "enable_grad": True, "set_grad_enabled": True}
# These give their first argument back, as far as its graph is concerned.
_WRAPPERS = frozenset(["DataParallel", "DistributedDataParallel", "compile", "script", "convert_sync_batchnorm"])
_REPARAMETRIZED = frozenset(["weight_norm", "spectral_norm", "register_parametrization"])
_LIST_OPERATIONS = frozenset(["pad_sequence", "parameters_to_vector"])


def call(m: Machine, name: str, call: Call) -> Value:
    home, _, short = name.rpartition(".")
    at, first = call.at, call.get(0)
    if home in _OPERATORS and (result := _operator(m, home, short, call)) is not NotImplemented:
        return result
    if name == "torch.device" and type(first) is str:
        return first
    if name == "torch.hub.load":
        return unseen_modules.unseen_module()
    if short in _GRAD_MODES:
        return _grad_mode(m, short, call)
    if short in ("Parameter", "Variable"):
        return _wrapped(m, short, call)
    if short in _WRAPPERS:
        return first if call.arguments else call.keywords.get("module", Special("decorator"))
    if short in _REPARAMETRIZED:  # the layer now computes its weight, so it keeps a tensor of its own
        return _reparametrized(m, first, at)
    if home == "torch.nn" and not short[0].islower() and short != "Module":
        return layers.layer(m, short, call)
    if home.startswith("torch.optim") and "lr_scheduler" in name:
        return Special("inert")
    if home.startswith("torch.optim") and "swa_utils" not in name and not short[0].islower():
        return updates.optimizer(m, call)
    if home.startswith("torch.distributions") and short[0].isupper():
        return Special(
            "distribution", Tensor(tensors.build(m, at, "part", tensors.operands(m, call.values(), at), False))
        )
    if name == "torch.autograd.grad":
        return backward.grad(m, call)
    if name == "torch.autograd.backward":
        backward.backward(m, call, at.args[0] if isinstance(at, ast.Call) and at.args else None)
        return None
    if short == "checkpoint" and call.arguments:
        keywords = {key: value for key, value in call.keywords.items() if key != "use_reentrant"}
        return m.call(first, Call(at, call.arguments[1:], keywords, call.loose))
    if short == "data_parallel" and len(call.arguments) > 1:
        return m.call(first, Call(at, call.arguments[1:2], {}))
    if short == "functional_call":
        return tensors.apply(m, at, "layer", call.values()[1:], saves=True)
    if short in ("kl_divergence", *_LIST_OPERATIONS):
        return tensors.apply(m, at, short, call.values(), saves=short == "kl_divergence")
    if short in ("DataLoader", "TensorDataset", "Subset"):
        parts = [call.get(0, "dataset"), call.keywords.get("collate_fn")]
        return Special(short, *(call.arguments if short == "TensorDataset" else parts))
    if short == "GradScaler":
        return Special("scaler")
    if short == "autocast":
        return Special("decorator")
    if name == "torch.save":
        updates.restored(m, at, call.get(0, "obj"), None)
    elif name == "torch.is_tensor":
        return conditions.is_instance(m, first, ["torch.Tensor"], at)
    elif name == "torch.is_grad_enabled":
        return m.grad if isinstance(m.grad, bool) else either(m.grad, True, False)
    elif home == "torch.nn.init":
        return first
    elif home.startswith(("torch.autograd", "torch.func", "torch.distributed")) or short.startswith("_foreach"):
        return unseen_code.call_unseen_code(m, call)
    return m.opaque(at, call.values())


def _operator(m: Machine, home: str, name: str, call: Call) -> Value:
    at = call.at
    if name in ops.DIFFERENTIABLE:
        return tensor_methods.operation(m, name, call.values(), call)
    if name in ops.FACTORIES or name in ops.CONSTRUCTORS:
        node = tensors.cut(m, at, "tensor", call.arguments[:1]) if name in ops.CONSTRUCTORS else None
        if name == "from_numpy":
            node = tensors.cut(m, at, "numpy", call.arguments[:1])
        elif name.endswith("Tensor") and isinstance(call.get(0), Tensor) and call.get(0).node and call.get(0).node.live:
            return m.opaque(at, call.values())  # given a tensor, these make a view of it
        made = Tensor(node)
        made.placed = "device" in call.keywords or name.endswith("_like") or call.loose or home == "torch.cuda"
        return tensors.created(m, call, made, call.keywords.get("requires_grad"))
    if name in ops.DISCRETE:
        return Tensor(tensors.cut(m, at, name, call.arguments[:1]))
    if name == "as_tensor":
        first = call.get(0, "data")
        if type(first) is Seq:
            return Tensor(tensors.cut(m, at, "tensor", [first]))
        return first if type(first) is Tensor else Tensor(m.merged(first, at).node)
    if name == "detach" or (name in tensor_methods.METHODS and name.endswith("_")):
        return tensor_methods.method(m, m.merged(call.get(0), at), name, Call(at, call.arguments[1:], call.keywords))
    if home == "torch.nn.functional" and not name.endswith("_") and "inplace" not in call.keywords:
        saves = "loss" in name or "entropy" in name or name.endswith(("_norm", "attention", "_div", "elu", "sigmoid"))
        return tensors.apply(m, at, name, call.values(), saves=saves)
    return NotImplemented


def _grad_mode(m: Machine, name: str, call: Call) -> Value:
    first = call.get(0, "mode", True)
    if name in ("no_grad", "enable_grad") and call.arguments:  # a decorator without brackets
        return invocation.with_grad_mode(first, _GRAD_MODES[name])
    mode = conditions.truth(m, first, call.at)
    if not _GRAD_MODES[name]:
        mode = not mode if isinstance(mode, bool) else (mode[0], not mode[1])
    return Special("grad-mode", mode, Moment(m, call.at), name == "set_grad_enabled")


def switch_grad(m: Machine, mode: Special) -> None:
    """`set_grad_enabled` as a statement of its own, which lasts."""
    new, cause, _ = mode.parts
    before, after = (truth if isinstance(truth, bool) else either(truth, True, False) for truth in (m.grad, new))
    m.grad, m.grad_cause = conditions.truth(m, m.written(ALWAYS, after, before), cause.at), cause


def _wrapped(m: Machine, name: str, call: Call) -> Value:
    data = call.get(0, "data")
    made = Tensor(tensors.cut(m, call.at, name, [data]))
    if type(data) is Tensor:
        made.placed = data.placed
    if name == "Variable":
        return tensors.created(m, call, made, call.get(1, "requires_grad"))
    tensors.make_parameter(m, call.at, made)
    if (wanted := call.get(1, "requires_grad", True)) is not True:
        tensors.set_requires_grad(m, call.at, made, wanted)
    return made


def _reparametrized(m: Machine, module: Value, at: ast.AST) -> Value:
    if getattr(module, "name", "") in ops.DENSE_LAYERS:
        module.name = "Embedding"  # a layer with parameters, of which nothing is known to be kept
    return module


def special_method(m: Machine, value: Special, name: str, call: Call) -> Value:
    if value.kind == "scaler":
        return scaler_method(m, value, name, call)
    if value.kind == "distribution":
        if name == "sample":
            return Tensor(tensors.cut(m, call.at, "sample", [value]))
        if name in ("log_prob", "rsample", "entropy", "cdf", "icdf"):
            return tensors.apply(m, call.at, name, [*value.parts, *call.values()], saves=True)
    if value.kind == "hook":  # its handle's `remove`
        value.parts[0].hooks = ()
    if value.kind == "context" and name == "save_for_backward":
        value.parts[0].items += call.arguments
    if value.kind == "grad-mode" and name == "__enter__":
        switch_grad(m, value)
    return m.opaque(call.at, [*value.parts, *call.values()])


def apply_function(m: Machine, owner: Value, call: Call) -> Value:
    """`apply` of a custom autograd.Function. Its forward is followed only to learn what it saves."""
    at, context = call.at, Special("context", Seq([], "list"))
    before, m.grad = m.grad, False
    result = m.call(attributes.get(m, owner, "forward", at), Call(at, [context, *call.arguments], {}))
    m.grad = before
    saved = [item for item in contents(context) if type(item) is Tensor]
    node = tensors.build(m, at, "function", tensors.operands(m, call.arguments, at), bool(saved))
    if type(result) is not Tensor:
        return m.opaque(at, [Tensor(node)])
    if node and node is not OUTSIDE and node.saves:
        node.saved = tuple(item.storage for item in saved)
    output = Tensor(node)
    return output if any(result is argument for argument in call.arguments) else output.sharing(result)


def unseen_method(m: Machine, receiver: Unknown, name: str, call: Call) -> Value:
    """Methods that mean the same on the objects of every training library. NotImplemented for any other."""
    at, first = call.at, call.get(0)
    if name == "step" and (not call.arguments or type(first) in (Optimizer, Function, Partial)):
        if type(first) is Optimizer:  # a GradScaler
            return updates.step(m, first, Call(at, [], {}))
        return updates.step(m, receiver, call)
    if name == "zero_grad":
        updates.clear(m, None)
        return None
    if name == "scale" and len(call.arguments) == 1:
        return scaler_method(m, Special("scaler"), name, call)
    if (
        name in ("backward", "manual_backward")
        and call.arguments
        and (receiver.node in (None, OUTSIDE) or _is_tool(receiver))
    ):
        subject = at.args[0] if isinstance(at, ast.Call) and at.args else None
        backward.backward(m, Call(at, [first], call.keywords, call.loose), subject)
        return None
    if name in ("prepare", "setup") and call.arguments and _is_tool(receiver):
        for value in call.arguments:  # the library may skip steps, or clear gradients, in its own way
            if type(value) is Optimizer:
                value.possible, value.weights = value.possible + value.weights, []
        return first if len(call.arguments) == 1 else Seq(list(call.arguments), "tuple")
    return NotImplemented


def _is_tool(value: Unknown) -> bool:
    """Whether it is an object that a library made, such as an Accelerator, and not the result of a model."""
    return value.node is not None and value.node.callee is None and not value.node.inputs


def scaler_method(m: Machine, scaler: Special, name: str, call: Call) -> Value:
    if name == "scale":
        return tensors.apply(m, call.at, "scale", call.arguments[:1], saves=False)
    if name == "step":
        return updates.step(m, call.get(0, "optimizer"), Call(call.at, [], {}))
    return Unknown(None)
