"""Making and calling torch.nn's own layers."""

from __future__ import annotations

from gradsan._model.operations.layers import DEEP_LAYERS, DENSE_LAYERS, INPLACE_POSITION, PLAIN_LAYERS, WEIGHTED_LAYERS
from gradsan._static.flow import iterables, mappings, subscripts
from gradsan._static.flow.guards import Value
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.values import Call, Instance, Layer, Map, Seq, Tensor
from gradsan._static.graph import YES
from gradsan._static.moments import Moment
from gradsan._static.pytorch import tensors, unseen_modules, updates


def make_layer(interp: Interpreter, name: str, call: Call) -> Value:
    """Make one of torch.nn's modules. The name "<any>" stands for one that a setting chooses."""
    if name in ("ModuleList", "ParameterList"):
        return iterables.collect(interp, call.get(0, "modules", Seq([], "list")), "modules", call.at)
    if name in ("ModuleDict", "ParameterDict"):
        table = mappings.dictionary(interp, call)
        table.modules = True
        return table
    if name == "<any>":
        return unseen_modules.unseen_module()
    result = Layer(name, Moment(interp, call.at))
    if name == "Sequential":
        result.children = interp.new_sequence(_sequential_children(interp, call), "modules", exact=not call.open_ended)
    elif name in WEIGHTED_LAYERS:
        if call.keywords.get("affine", True) is True and call.keywords.get("elementwise_affine", True) is True:
            result.weight = tensors.make_parameter(interp, call.at, Tensor(None))
    elif name in INPLACE_POSITION:
        drops_nothing = name.startswith("Dropout") and call.get(0, "p") == 0
        result.inplace = call.get(INPLACE_POSITION[name], "inplace") is True and not drops_nothing
    return result


def _sequential_children(interp: Interpreter, call: Call) -> list[Value]:
    first = call.get(0)
    if type(first) is Map and first.entries:
        return list(first.entries.values())
    children = []
    for argument in call.arguments:
        more = argument.items if type(argument) is Seq else [argument]
        interp.count_values(len(more))
        children += more
    return children


def call_layer(interp: Interpreter, module: Layer, call: Call) -> Value:
    if module.children is not None:
        return _call_sequential(interp, module.children, call)
    if module.name == "Identity":
        return call.get(0, "input")
    if module.name in WEIGHTED_LAYERS:
        return _call_weighted(interp, module, call)
    return _call_plain(interp, module, call)


def _call_sequential(interp: Interpreter, children: Seq, call: Call) -> Value:
    interp.count_values(len(children.items))
    value = call.get(0, "input")
    for child in children.items:
        output = interp.call(child, Call(call.at, [value], {}))
        # A layer that may not be there leaves its input as it is.
        value = subscripts.if_present(interp, child, output, value, call.at)
    return value


def _call_plain(interp: Interpreter, module: Layer, call: Call) -> Tensor:
    """Call a layer that has no parameters."""
    at = call.at
    first = call.get(0, "input")
    op = PLAIN_LAYERS.get(module.name)
    if module.inplace and type(first) is Tensor and (op != "dropout" or module.training is True):
        result = tensors.write(interp, at, None, first, op or "clamp", [])
        result.storage.writes[-1].target = module.made.at
        return result
    if op is None:
        return tensors.apply(interp, at, module.name, call.values(), saves=module.name.endswith("Loss"))
    if op in ("mse_loss", "l1_loss"):
        updates.record_difference(interp, at, first, call.get(1))
    return tensors.apply(interp, at, op, call.values())


def _call_weighted(interp: Interpreter, module: Layer, call: Call) -> Value:
    at = call.at
    name = module.name
    weight = module.weight
    inputs = tensors.operands(interp, call.values(), at)
    input_requires_grad = any(source.requires_grad == YES for source in inputs)
    if weight and weight.node:
        inputs.append(weight.node)
    node = tensors.build(interp, at, "layer", inputs, saves=True)
    if node and node.saves and weight:
        # The gradient of the input needs the weight, and the gradient of the weight needs the input.
        if name in DEEP_LAYERS or (input_requires_grad and not name.startswith("Embedding")):
            node.saved = (weight.storage,)
        trains = weight.node is not None and weight.node.requires_grad == YES
        first = call.get(0, "input")
        if trains and type(first) is Tensor and name in DENSE_LAYERS:
            node.saved += (first.storage,)
        elif trains and name.endswith("Cell"):
            node.saved += tuple(value.storage for value in call.arguments if type(value) is Tensor)

    def output() -> Tensor:
        return Tensor(tensors.build(interp, at, "part", [node], saves=False) if node else None)

    if name == "LSTM":
        return Seq([output(), Seq([output(), output()], "tuple")], "tuple")
    if name in ("GRU", "RNN", "LSTMCell", "MultiheadAttention"):
        return Seq([output(), output()], "tuple")
    return Tensor(node)


def hooked(interp: Interpreter, module: Layer | Instance, call: Call, output: Value) -> Value:
    """Run the module's forward hooks, each of which may replace its output."""
    interp.count_values(len(module.hooks))
    for hook in module.hooks:
        returned = interp.call(hook, Call(call.at, [module, Seq(call.arguments, "tuple"), output], {}))
        if type(returned) is Tensor:
            output = returned
        elif returned is not None:
            output = interp.opaque(call.at, [returned, output])
    return output
