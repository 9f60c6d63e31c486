"""Modules: torch.nn's own layers, what every nn.Module can do, and modules whose source was not seen."""

from __future__ import annotations

import ast

from gradsan._static.flow import calls, containers
from gradsan._static.flow.guards import Cond, Phi, Value, arms, either
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import (
    Call,
    Instance,
    Layer,
    Map,
    Seq,
    Special,
    Tensor,
    Unknown,
    contents,
    is_module,
    number,
)
from gradsan._static.graph import MAYBE, OP, OPAQUE, OUTSIDE, YES, Moment, Node
from gradsan._static.pytorch import operations as ops
from gradsan._static.pytorch import tensors, updates

_MOVES = frozenset(["to", "cuda", "cpu", "float", "double", "half", "bfloat16", "type", "share_memory", "compile"])
# Calling one of these shows that something is a module.
EVIDENCE = frozenset(["parameters", "named_parameters", "train", "eval"])
METHODS = _MOVES | EVIDENCE | {"zero_grad", "requires_grad_", "state_dict", "load_state_dict", "apply"}
METHODS |= {"modules", "named_modules", "children", "named_children", "register_buffer", "register_parameter"}
METHODS |= {"add_module", "register_module", "register_forward_hook", "register_forward_pre_hook"}
_MOST_LISTED = 12


def layer(m: Machine, name: str, call: Call) -> Value:
    """Make one of torch.nn's modules."""
    if name in ("ModuleList", "ParameterList"):
        made = containers.collected(m, call.get(0, "modules", Seq([], "list")), "modules", call.at)
        return made
    if name in ("ModuleDict", "ParameterDict"):
        table = containers.dictionary(m, call)
        table.modules = True
        return table
    if name == "<any>":
        return unseen_module()
    result = Layer(name, Moment(m, call.at))
    if name == "Sequential":
        first = call.get(0)
        items = list(first.entries.values()) if type(first) is Map else []
        for value in [] if items else call.arguments:
            layers = value.items if type(value) is Seq else [value]
            m.count_values(len(layers))
            items += layers
        result.children = Seq(items, "modules", not call.loose, m.guard, m.turns)
    elif name in ops.WEIGHTED_LAYERS:
        if call.keywords.get("affine", True) is True and call.keywords.get("elementwise_affine", True) is True:
            result.weight = parameter(m, call.at, Tensor(None))
    elif name in ops.INPLACE_POSITION:
        result.inplace = call.get(ops.INPLACE_POSITION[name], "inplace") is True
        result.inplace &= not name.startswith("Dropout") or call.get(0, "p") != 0
    return result


def parameter(m: Machine, at: ast.AST, tensor: Tensor) -> Tensor:
    tensor.parameter = True
    return tensors.leaf(m, at, tensor)


def call_layer(m: Machine, module: Layer, call: Call) -> Value:
    at, name, first = call.at, module.name, call.get(0, "input")
    if module.children is not None:
        m.count_values(len(module.children.items))
        for child in module.children.items:
            if type(child) is Phi:  # a layer that may not be there leaves its input as it is
                applied = calls.call(m, child, Call(at, [first], {}))
                present = containers.presence(child, at)
                first = applied if isinstance(present, bool) else m.bounded(either(present, applied, first))
            else:
                first = calls.call(m, child, Call(at, [first], {}))
        return first
    if name == "Identity":
        return first
    if name not in ops.WEIGHTED_LAYERS:
        op = ops.PLAIN_LAYERS.get(name)
        if module.inplace and type(first) is Tensor and (op != "dropout" or module.training is True):
            result = tensors.write(m, at, None, first, op or "clamp", [])
            result.storage.writes[-1].target = module.made.at
            return result
        if op in ("mse_loss", "l1_loss"):
            updates.compared(m, at, first, call.get(1))
        return tensors.apply(m, at, op or name, call.values(), None if op else name.endswith("Loss"))
    weight = module.weight
    inputs = tensors.operands(m, call.values(), at)
    fed = any(source.live == YES for source in inputs)
    if weight and weight.node:
        inputs.append(weight.node)
    node = tensors.build(m, at, "layer", inputs, True)
    if node and node.saves and weight:
        trains = weight.node is not None and weight.node.live == YES
        if name in ops.DEEP_LAYERS or (fed and not name.startswith("Embedding")):
            node.saved = (weight.storage,)
        if trains and type(first) is Tensor and name in ops.DENSE_LAYERS:
            node.saved += (first.storage,)
        elif trains and name.endswith("Cell"):
            node.saved += tuple(value.storage for value in call.arguments if type(value) is Tensor)

    def output() -> Tensor:
        return Tensor(tensors.build(m, at, "part", [node], False) if node else None)

    if name == "LSTM":
        return Seq([output(), Seq([output(), output()], "tuple")], "tuple")
    if name in ("GRU", "RNN", "LSTMCell", "MultiheadAttention"):
        return Seq([output(), output()], "tuple")
    return Tensor(node)


def hooked(m: Machine, module: Layer | Instance, call: Call, output: Value) -> Value:
    m.count_values(len(module.hooks))
    for hook in module.hooks:
        replaced = calls.call(m, hook, Call(call.at, [module, Seq(call.arguments, "tuple"), output], {}))
        output = (
            output
            if replaced is None
            else m.opaque(call.at, [replaced, output])
            if type(replaced) is not Tensor
            else replaced
        )
    return output


def unseen_module() -> Unknown:
    module = Unknown()
    module.role = "module"
    return module


def builds_module(name: str) -> bool:
    """Whether a library's function, by its dotted name, is known to give a module that can be trained."""
    home, _, short = name.rpartition(".")
    if short == "from_pretrained":
        return home.startswith("transformers.") and ("Model" in home or "For" in home)
    if home.startswith("torchvision.models"):
        return "Weights" not in name and "_utils" not in name
    return name == "timm.create_model" or (home.startswith("torch_geometric.nn") and short.endswith("Conv"))


def unseen_parameters(m: Machine, module: Unknown, at: ast.AST) -> Tensor:
    if module.parameters is None:
        module.parameters = parameter(m, at, Tensor(None))
        assert module.parameters.weight
        module.parameters.weight.unseen = True
        module.parameters.weight.node.turns = ()
        module.parameters.weight.node.time = -m.time  # older than any use of it
        module.parameters.weight.node.guard = m.modules[next(iter(m.modules))].guard
    return module.parameters


def call_unseen(m: Machine, callee: Unknown, call: Call) -> Value:
    """Call something that may be a module, a loss function, or neither."""
    at = call.at
    if not callee.role and isinstance(at, ast.Call) and m.frame.source.used_as_module(at.func):
        callee.role = "module"
    inputs = tensors.operands(m, call.values(), at)
    if m.grad is False:
        return Unknown(tensors.build(m, at, "layer", inputs, True) if callee.role else OUTSIDE)
    node = Node(m, at, OPAQUE, "", inputs, MAYBE)
    if m.grad is True:
        node.callee = callee
        if callee.role:
            understand(m, node)
    return Unknown(node)


def understand(m: Machine, node: Node) -> None:
    """Take an unseen call for what its callee's role says: it keeps the graph of its arguments."""
    callee = node.callee
    assert callee
    node.kind, node.op, node.saves = OP, "unseen", True
    if callee.role == "module":
        weights = unseen_parameters(m, callee, node.at)
        owner, frozen = callee.parent, weights.node is None
        while owner and not frozen:
            frozen, owner = owner.parameters is not None and owner.parameters.node is None, owner.parent
        node.inputs = [*node.inputs, OUTSIDE if frozen or weights.node is None else weights.node]
        node.saved = (weights.storage,)
    node.live = max((source.live for source in node.inputs), default=MAYBE)


def submodules(module: Value) -> list[Value]:
    return [item for item in contents(module, objects=True) if is_module(item)]


def parameters(m: Machine, module: Value, at: ast.AST) -> list[Tensor]:
    """The parameters that a module registers: not those in plain lists, or in objects that are not modules."""
    found: list[Tensor] = []
    stack, seen = [module], set()
    while stack:
        value = stack.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        kind = type(value)
        if kind is Layer:
            stack += [value.weight] if value.weight else value.children.items[::-1] if value.children else []
        elif kind is Tensor and value.parameter:
            found.append(value)
        elif kind is Phi:
            stack += arms(value)
        elif kind is Seq and value.kind == "modules":
            stack += reversed(value.items)
        elif kind is Map and value.modules:
            stack += value.entries.values()
        elif kind is Unknown and (value is module or value.role == "module" or value.given or _made_unseen(value)):
            found.append(unseen_parameters(m, value, at))
        elif is_module(value):
            stack += reversed(value.attributes.values())
    return found


def _made_unseen(value: Unknown) -> bool:
    return value.node is not None and value.node.kind is OPAQUE and value.node is not OUTSIDE


def method(m: Machine, module: Value, name: str, call: Call) -> Value:
    """One of METHODS, called on a module of any sort."""
    at = call.at
    if type(module) is Unknown and name in EVIDENCE:
        module.role, module.node = "module", OUTSIDE
    if name in _MOVES:
        return module
    if name in ("train", "eval"):
        mode = call.get(0, "mode", True) if name == "train" else False
        for item in submodules(module):
            if item.training is not mode:
                item.training = m.written(
                    item.guard if type(item) is Instance else item.made.guard, mode, item.training
                )
        return module
    if name in ("register_buffer", "register_parameter", "add_module", "register_module"):
        return _register(m, module, call)
    if name.endswith(("modules", "children")):
        return _listed(m, module, name, at)
    if name == "register_forward_hook" and type(module) in (Layer, Instance) and not (call.keywords or m.guard.chain):
        module.hooks += (call.get(0),)
        return Special("hook", module)
    if name.startswith("register_forward") or name == "apply":
        m.tape.complete &= name == "apply"  # a hook may keep or change what it likes
        calls.forget(m, [module], at)
        return module if name == "apply" else Unknown()
    members = parameters(m, module, at)
    if name == "zero_grad":
        weights = [member.weight for member in members if member.weight]
        updates.clear(m, None if any(weight.unseen for weight in weights) else weights)
    elif name == "requires_grad_":
        for member in members:
            tensors.set_requires_grad(m, at, member, call.get(0, "requires_grad", True))
        return module
    elif name == "load_state_dict":
        updates.restored(m, at, call.get(0, "state_dict"), module)
    elif name == "state_dict":
        if not members or call.keywords:
            return Unknown()
        state = Map({number(): tensors.detached(m, at, "state_dict", tensors.group(m, at, members))}, False, m.guard)
        state.snapshot = Moment(m, at), module
        return state
    else:
        frozen = [member for member in members if member.node is None]  # apart, so that a filter can tell
        groups = [member for member in members if member.node is not None], frozen
        each: list[Value] = [tensors.group(m, at, group) for group in groups if group] or [Unknown()]
        items = each if name == "parameters" else [Seq([number(), item], "tuple") for item in each]
        return Seq(items, "list", False, m.guard, m.turns)
    return Unknown(None)


def _register(m: Machine, module: Value, call: Call) -> None:
    name, value = call.get(0, "name"), call.get(1, "tensor")
    if type(module) is Layer and module.children is not None:
        containers.append(m, module.children, value, call.at, None)
    elif type(module) is Seq:
        containers.append(m, module, value, call.at, None)
    elif type(module) is Map:
        containers.put(m, module, name, value, call.at)
    elif type(module) is Instance:
        key = name if type(name) is str else f"<{m.time}>"
        module.attributes[key] = m.written(module.guard, value, module.attributes.get(key))
        if isinstance(call.at, ast.Call) and call.at.args and isinstance(value, Tensor) and value.node:
            tensors.note_binding(m, call.at, call.at.args[0], "attribute", [value.node] * (value.node is not OUTSIDE))


def _listed(m: Machine, module: Value, name: str, at: ast.AST) -> Value:
    if type(module) is Unknown:
        return Unknown()
    if name.endswith("modules"):
        found = submodules(module)
        if len(found) > _MOST_LISTED:
            found = [item for item in found if type(item) is Instance]
    elif type(module) is Instance:
        found = [
            item for item in module.attributes.values() if is_module(item) or getattr(item, "kind", "") == "modules"
        ]
    else:
        inner = module.children if type(module) is Layer else module
        found = [item for item in contents(inner) if is_module(item)]
    if len(found) > _MOST_LISTED:
        calls.forget(m, [module], at)
        return Unknown()
    return Seq([Seq([number(), item], "tuple") for item in found] if "named" in name else found, "list", False)


def copied(m: Machine, value: Value, at: ast.AST, copies: dict[int, Value]) -> Value:
    """What copy.deepcopy gives."""
    m.count_values(1)
    if id(value) in copies:
        return copies[id(value)]
    kind, result = type(value), value
    if kind is Instance:
        copies[id(value)] = result = Instance(value.of, m.guard)
        result.training = value.training
        result.attributes = {name: copied(m, item, at, copies) for name, item in value.attributes.items()}
    elif kind is Layer:
        copies[id(value)] = result = Layer(value.name, value.made)
        result.inplace, result.training = value.inplace, value.training
        result.weight, result.children = copied(m, value.weight, at, copies), copied(m, value.children, at, copies)
    elif kind is Seq:
        copies[id(value)] = result = Seq([], value.kind, value.exact, m.guard, m.turns)
        result.fields, result.items = value.fields, [copied(m, item, at, copies) for item in value.items]
    elif kind is Map:
        copies[id(value)] = result = Map({}, value.exact, m.guard)
        result.modules = value.modules
        result.entries = {key: copied(m, item, at, copies) for key, item in value.entries.items()}
    elif kind is Phi:
        result = Phi(value.cond, copied(m, value.yes, at, copies), copied(m, value.no, at, copies))
    elif kind is Tensor:
        copies[id(value)] = result = Tensor(OUTSIDE if value.node and value.node.live else None)
        if value.weight:
            tensors.leaf(m, at, result).parameter = value.parameter
            if value.node is not value.weight.node:
                result.node = value.node and m.choice(Cond(at), result.node, None, at)
    elif kind is Unknown and not value.number:
        copies[id(value)] = result = Unknown()
        result.given = value.given
    return result
