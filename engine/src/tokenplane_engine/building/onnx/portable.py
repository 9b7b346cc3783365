"""Restates a graph so that ONNX Runtime can run it on any CPU.

It computes in float32 throughout, which is also sharper than half precision. Its weights are inputs, so that ONNX
Runtime opens no path of the graph's and copies no weight.
"""

from collections.abc import Iterator, Mapping

import onnx
from onnx import TensorProto, helper, numpy_helper

from tokenplane import Array
from tokenplane_engine.building.onnx.attention import head_norms_of
from tokenplane_engine.building.onnx.constants import ELEMENT_OF, Constant
from tokenplane_engine.building.onnx.graph import Graph, node_of

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "stash_type", "softmax_precision", "dtype")
_DROPPED = ("sliding_window_cache", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")
"""The first only lays out the cache. The others go with the head norms."""
_INLINE_SIZE = 256
_IR_VERSION = 10
"""Later ones only add types that are not read here."""


def portable_graph(
    graph: Graph, feeds: Mapping[str, Array], replaced: Mapping[str, Constant]
) -> tuple[onnx.ModelProto, dict[str, Constant]]:
    """The graph to run, with other values for the constants in `replaced`; and those that it takes as inputs."""
    domains = {"", "ai.onnx", *(proto.domain for proto in graph.protos)}
    opsets = [opset for opset in graph.model.opset_import if opset.domain in domains]
    model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=opsets)
    body, mapped, unplaced = model.graph, dict[str, Constant](), {**graph.stored, **replaced}
    body.name = "probe"
    for proto in _just_in_time(graph):
        for name in proto.input:
            if not (constant := unplaced.pop(name, None)):
                continue
            if constant.size <= _INLINE_SIZE:
                body.initializer.append(numpy_helper.from_array(constant.widened(), name))
            elif ELEMENT_OF[constant.dtype] in _HALVES:
                mapped[f"{name} as stored"] = constant
                body.node.append(helper.make_node("Cast", [f"{name} as stored"], [name], to=TensorProto.FLOAT))
            else:
                mapped[name] = constant
        body.node.extend(_restated(graph, proto))
    dtypes = {name: value.dtype for values in (feeds, mapped) for name, value in values.items()}
    body.input.extend(helper.make_tensor_value_info(name, ELEMENT_OF[dtype], None) for name, dtype in dtypes.items())
    body.output.add(name=graph.logits)
    return model, mapped


def _just_in_time(graph: Graph) -> Iterator[onnx.NodeProto]:
    """The nodes in order, with each cast or transpose of a weight put off until it is needed."""
    waiting: dict[str, onnx.NodeProto] = {}
    for proto in (proto for proto in graph.protos if proto.op_type != "Constant"):
        if len(proto.input) == 1 and graph.constant(proto.output[0]):
            waiting[proto.output[0]] = proto
            continue
        for name in proto.input:
            chain = []
            while name in waiting:
                chain.append(waiting.pop(name))
                name = chain[-1].input[0]
            yield from reversed(chain)
        yield proto


def _restated(graph: Graph, original: onnx.NodeProto) -> list[onnx.NodeProto]:
    proto = onnx.NodeProto()
    proto.CopyFrom(original)
    for entry in list(proto.attribute):
        if entry.name in _TYPE_ATTRIBUTES and entry.i in _HALVES:
            entry.i = TensorProto.FLOAT
        elif entry.name in _DROPPED:
            proto.attribute.remove(entry)
    if proto.op_type != "GroupQueryAttention":
        return [proto]
    del proto.input[14:]
    return [*_head_norms(graph, original, proto), proto]


def _head_norms(graph: Graph, original: onnx.NodeProto, attention: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Only the GPU kernels norm the heads inside attention, so it is done before, and `attention` is rewired."""
    node, nodes = node_of(original), list[onnx.NodeProto]()
    names, epsilons = head_norms_of(node)
    weights = [graph.constant(name) for name in names]
    if not any(weights):
        return []

    def add(op: str, *inputs: str, outputs: int = 1, **attributes: object) -> list[str]:
        made = [f"{node.outputs[0]} step {len(nodes)}.{index}" for index in range(outputs)]
        nodes.append(helper.make_node(op, inputs, made, **attributes))  # type: ignore[arg-type]
        return made

    size = max(weight.size for weight in weights if weight)
    widths = [size * node.get(name, 0) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    if not node.input(1):
        attention.input[:3] = add("Split", node.input(0), *add("Constant", value_ints=widths), outputs=3, axis=-1)
    for index in (index for index, weight in enumerate(weights) if weight):
        heads = add("Reshape", attention.input[index], *add("Constant", value_ints=[0, 0, -1, size]))
        normed = add("SimplifiedLayerNormalization", *heads, names[index], epsilon=epsilons[index], axis=-1)
        (attention.input[index],) = add("Reshape", *normed, *add("Constant", value_ints=[0, 0, -1]))
    return nodes
