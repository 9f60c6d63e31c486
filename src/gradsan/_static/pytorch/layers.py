"""Making and calling torch.nn's own layers."""

from __future__ import annotations

from gradsan._static.flow import iterables, mappings, subscripts
from gradsan._static.flow.guards import Phi, Value, either
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Call, Instance, Layer, Map, Seq, Tensor
from gradsan._static.graph import YES
from gradsan._static.moments import Moment
from gradsan._static.pytorch import operations as ops
from gradsan._static.pytorch import tensors, unseen_modules, updates


def layer(m: Machine, name: str, call: Call) -> Value:
    """Make one of torch.nn's modules."""
    if name in ("ModuleList", "ParameterList"):
        made = iterables.collected(m, call.get(0, "modules", Seq([], "list")), "modules", call.at)
        return made
    if name in ("ModuleDict", "ParameterDict"):
        table = mappings.dictionary(m, call)
        table.modules = True
        return table
    if name == "<any>":
        return unseen_modules.unseen_module()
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
            result.weight = tensors.make_parameter(m, call.at, Tensor(None))
    elif name in ops.INPLACE_POSITION:
        result.inplace = call.get(ops.INPLACE_POSITION[name], "inplace") is True
        result.inplace &= not name.startswith("Dropout") or call.get(0, "p") != 0
    return result


def call_layer(m: Machine, module: Layer, call: Call) -> Value:
    at, name, first = call.at, module.name, call.get(0, "input")
    if module.children is not None:
        m.count_values(len(module.children.items))
        for child in module.children.items:
            if type(child) is Phi:  # a layer that may not be there leaves its input as it is
                applied = m.call(child, Call(at, [first], {}))
                present = subscripts.presence(child, at)
                first = applied if isinstance(present, bool) else m.bounded(either(present, applied, first))
            else:
                first = m.call(child, Call(at, [first], {}))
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
        replaced = m.call(hook, Call(call.at, [module, Seq(call.arguments, "tuple"), output], {}))
        output = (
            output
            if replaced is None
            else m.opaque(call.at, [replaced, output])
            if type(replaced) is not Tensor
            else replaced
        )
    return output
