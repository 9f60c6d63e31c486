"""Calls of torch's functions, by dotted name."""

from __future__ import annotations

from gradsan._model.operations.layers import DENSE_LAYERS
from gradsan._model.operations.saving import DIFFERENTIABLE
from gradsan._model.operations.values import CONSTRUCTORS, DISCRETE, FACTORIES
from gradsan._static.flow import attributes, conditions, invocation, unseen_code
from gradsan._static.flow.frames import Function
from gradsan._static.flow.guards import ALWAYS, Truth, Value, either, negated
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.values import Call, Optimizer, Partial, Seq, Special, Tensor, Unknown, contents
from gradsan._static.graph import OUTSIDE
from gradsan._static.moments import Moment
from gradsan._static.pytorch import backward, layers, tensor_methods, tensors, unseen_modules, updates
from gradsan._static.syntax import first_argument

_OPERATORS = ("torch", "torch.nn.functional", "torch.linalg", "torch.fft", "torch.special", "torch.cuda")
_GRAD_MODES = {"no_grad": False, "inference_mode": False, "enable_grad": True, "set_grad_enabled": True}
# These give their first argument back, as far as its graph is concerned.
_WRAPPERS = frozenset(["DataParallel", "DistributedDataParallel", "compile", "script", "convert_sync_batchnorm"])
_REPARAMETRIZED = frozenset(["weight_norm", "spectral_norm", "register_parametrization"])
_LIST_OPERATIONS = frozenset(["pad_sequence", "parameters_to_vector"])


def call_torch(interp: Interpreter, name: str, call: Call) -> Value:
    home, _, short = name.rpartition(".")
    at = call.at
    first = call.get(0)
    if home in _OPERATORS:
        result = _operator(interp, home, short, call)
        if result is not NotImplemented:
            return result
    if name == "torch.device" and type(first) is str:
        return first
    if name == "torch.hub.load":
        return unseen_modules.unseen_module()
    if short in _GRAD_MODES:
        return _grad_mode(interp, short, call)
    if short in ("Parameter", "Variable"):
        return _wrapped(interp, short, call)
    if short in _WRAPPERS:
        return first if call.arguments else call.keywords.get("module", Special("decorator"))
    if short in _REPARAMETRIZED:
        return _reparametrized(first)
    if home == "torch.nn" and not short[0].islower() and short != "Module":
        return layers.make_layer(interp, short, call)
    if home.startswith("torch.optim") and "lr_scheduler" in name:
        return Special("inert")
    if home.startswith("torch.optim") and "swa_utils" not in name and not short[0].islower():
        return updates.optimizer(interp, call)
    if home.startswith("torch.distributions") and short[0].isupper():
        node = tensors.build(interp, at, "part", tensors.operands(interp, call.values(), at), saves=False)
        return Special("distribution", Tensor(node))
    if name == "torch.autograd.grad":
        return backward.grad(interp, call)
    if name == "torch.autograd.backward":
        backward.backward(interp, call, first_argument(at))
        return None
    return _utility(interp, name, call)


def _utility(interp: Interpreter, name: str, call: Call) -> Value:
    """The rest of torch: helpers that call a function, hold data, or only look at their arguments."""
    home, _, short = name.rpartition(".")
    at = call.at
    first = call.get(0)
    if short == "checkpoint" and call.arguments:
        keywords = {key: value for key, value in call.keywords.items() if key != "use_reentrant"}
        return interp.call(first, Call(at, call.arguments[1:], keywords, call.open_ended))
    if short == "data_parallel" and len(call.arguments) > 1:
        return interp.call(first, Call(at, call.arguments[1:2], {}))
    if short == "functional_call":
        return tensors.apply(interp, at, "layer", call.values()[1:], saves=True)
    if short == "kl_divergence":
        return tensors.apply(interp, at, short, call.values(), saves=True)
    if short in _LIST_OPERATIONS:
        return tensors.apply(interp, at, short, call.values(), saves=False)
    if short == "TensorDataset":
        return Special(short, *call.arguments)
    if short in ("DataLoader", "Subset"):
        return Special(short, call.get(0, "dataset"), call.keywords.get("collate_fn"))
    if short == "GradScaler":
        return Special("scaler")
    if short == "autocast":
        return Special("decorator")
    if name == "torch.is_tensor":
        return conditions.is_instance(interp, first, ["torch.Tensor"], at)
    if name == "torch.is_grad_enabled":
        return _as_boolean(interp.grad)
    if home == "torch.nn.init":
        return first
    if home.startswith(("torch.autograd", "torch.func", "torch.distributed")) or short.startswith("_foreach"):
        return unseen_code.call_unseen_code(interp, call)
    if name == "torch.save":
        updates.record_restore(interp, at, call.get(0, "obj"), None)
    return interp.opaque(at, call.values())


def _as_boolean(truth: Truth) -> Value:
    return truth if isinstance(truth, bool) else either(truth, True, False)


def _operator(interp: Interpreter, home: str, name: str, call: Call) -> Value:
    """A function that works on tensors or makes one, or NotImplemented if it is not modelled."""
    at = call.at
    if name in DIFFERENTIABLE:
        return tensor_methods.operation(interp, name, call.values(), call)
    if name in FACTORIES or name in CONSTRUCTORS:
        return _new_tensor(interp, home, name, call)
    if name in DISCRETE:
        return Tensor(tensors.cut(interp, at, name, call.arguments[:1]))
    if name == "as_tensor":
        first = call.get(0, "data")
        if type(first) is Seq:
            return Tensor(tensors.cut(interp, at, "tensor", [first]))
        return first if type(first) is Tensor else Tensor(interp.merged(first, at).node)
    if name == "detach" or (name in tensor_methods.METHODS and name.endswith("_")):
        return tensor_methods.method(
            interp, interp.merged(call.get(0), at), name, Call(at, call.arguments[1:], call.keywords)
        )
    if home == "torch.nn.functional" and not name.endswith("_") and "inplace" not in call.keywords:
        saves = "loss" in name or "entropy" in name or name.endswith(("_norm", "attention", "_div", "elu", "sigmoid"))
        return tensors.apply(interp, at, name, call.values(), saves=saves)
    return NotImplemented


def _new_tensor(interp: Interpreter, home: str, name: str, call: Call) -> Tensor:
    node = None
    if name in CONSTRUCTORS:
        node = tensors.cut(interp, call.at, "tensor", call.arguments[:1])
    elif name == "from_numpy":
        node = tensors.cut(interp, call.at, "numpy", call.arguments[:1])
    first = call.get(0)
    if name.endswith("Tensor") and isinstance(first, Tensor) and first.node and first.node.requires_grad:
        return interp.opaque(
            call.at, call.values()
        )  # Given a tensor, the constructors of this style make a view of it.
    made = Tensor(node)
    made.placement_unknown = (
        "device" in call.keywords or name.endswith("_like") or call.open_ended or home == "torch.cuda"
    )
    return tensors.created(interp, call, made, call.keywords.get("requires_grad"))


def _grad_mode(interp: Interpreter, name: str, call: Call) -> Value:
    first = call.get(0, "mode", True)
    if name in ("no_grad", "enable_grad") and call.arguments:  # It is used as a decorator without brackets.
        return invocation.with_grad_mode(first, _GRAD_MODES[name])
    mode = conditions.truth(interp, first, call.at)
    if not _GRAD_MODES[name]:
        mode = negated(mode)
    acts_at_once = name == "set_grad_enabled"
    return Special("grad-mode", mode, Moment(interp, call.at), acts_at_once)


def switch_grad(interp: Interpreter, mode: Special) -> None:
    """`set_grad_enabled` as a statement of its own, which lasts."""
    new, cause, _ = mode.parts
    enabled = interp.after_write(ALWAYS, _as_boolean(new), _as_boolean(interp.grad))
    interp.grad = conditions.truth(interp, enabled, cause.at)
    interp.grad_cause = cause


def _wrapped(interp: Interpreter, name: str, call: Call) -> Value:
    """`Parameter(data)` or `Variable(data)`."""
    data = call.get(0, "data")
    made = Tensor(tensors.cut(interp, call.at, name, [data]))
    if type(data) is Tensor:
        made.placement_unknown = data.placement_unknown
    if name == "Variable":
        return tensors.created(interp, call, made, call.get(1, "requires_grad"))
    tensors.make_parameter(interp, call.at, made)
    wanted = call.get(1, "requires_grad", True)
    if wanted is not True:
        tensors.set_requires_grad(interp, call.at, made, wanted)
    return made


def _reparametrized(module: Value) -> Value:
    """The layer now computes its weight, so what it keeps for backward is a tensor of its own."""
    if getattr(module, "name", "") in DENSE_LAYERS:
        module.name = "Embedding"  # That is a layer with parameters, of which nothing is known to be kept.
    return module


def special_method(interp: Interpreter, value: Special, name: str, call: Call) -> Value:
    if value.kind == "scaler":
        return _scaler_method(interp, name, call)
    if value.kind == "distribution":
        if name == "sample":
            return Tensor(tensors.cut(interp, call.at, "sample", [value]))
        if name in ("log_prob", "rsample", "entropy", "cdf", "icdf"):
            return tensors.apply(interp, call.at, name, [*value.parts, *call.values()], saves=True)
    if value.kind == "hook":  # The only method of a hook's handle is `remove`.
        value.parts[0].hooks = ()
    if value.kind == "context" and name == "save_for_backward":
        value.parts[0].items += call.arguments
    if value.kind == "grad-mode" and name == "__enter__":
        switch_grad(interp, value)
    return interp.opaque(call.at, [*value.parts, *call.values()])


def apply_function(interp: Interpreter, owner: Value, call: Call) -> Value:
    """`apply` of a custom autograd.Function. Its forward is followed only to learn what it saves."""
    at = call.at
    context = Special("context", Seq([], "list"))
    before = interp.grad
    interp.grad = False
    result = interp.call(attributes.get(interp, owner, "forward", at), Call(at, [context, *call.arguments], {}))
    interp.grad = before
    saved = [item for item in contents(context) if type(item) is Tensor]
    node = tensors.build(interp, at, "function", tensors.operands(interp, call.arguments, at), bool(saved))
    if type(result) is not Tensor:
        return interp.opaque(at, [Tensor(node)])
    if node and node is not OUTSIDE and node.saves:
        node.saved = tuple(item.storage for item in saved)
    output = Tensor(node)
    return output if any(result is argument for argument in call.arguments) else output.sharing(result)


def unseen_method(interp: Interpreter, receiver: Unknown, name: str, call: Call) -> Value:
    """Methods that mean the same on the objects of every training library. NotImplemented for any other."""
    at = call.at
    first = call.get(0)
    if name == "step" and (not call.arguments or type(first) in (Optimizer, Function, Partial)):
        if type(first) is Optimizer:  # The receiver is a GradScaler.
            return updates.step(interp, first, Call(at, [], {}))
        return updates.step(interp, receiver, call)
    if name == "zero_grad":
        updates.clear(interp, None)
        return None
    if name == "scale" and len(call.arguments) == 1:
        return _scaler_method(interp, name, call)
    if (
        name in ("backward", "manual_backward")
        and call.arguments
        and (receiver.node is None or _is_library_object(receiver))
    ):
        backward.backward(interp, Call(at, [first], call.keywords, call.open_ended), first_argument(at))
        return None
    if name in ("prepare", "setup") and call.arguments and _is_library_object(receiver):
        for value in call.arguments:  # The library may skip steps, or clear gradients, in its own way.
            if type(value) is Optimizer:
                value.possible = value.possible + value.weights
                value.weights = []
        return first if len(call.arguments) == 1 else Seq(list(call.arguments), "tuple")
    return NotImplemented


def _is_library_object(value: Unknown) -> bool:
    """Whether it is an object that a library made, such as an Accelerator, and not the result of a model."""
    return value.node is not None and value.node.callee is None and not value.node.inputs


def _scaler_method(interp: Interpreter, name: str, call: Call) -> Value:
    if name == "scale":
        return tensors.apply(interp, call.at, "scale", call.arguments[:1], saves=False)
    if name == "step":
        return updates.step(interp, call.get(0, "optimizer"), Call(call.at, [], {}))
    return Unknown(None)
