"""Rewrites a graph so that ONNX Runtime can run it on any CPU.

The result computes in float32 throughout, which also makes the probe more sensitive. Its weights are inputs, so that
ONNX Runtime opens no path that the graph names, and copies no weight.
"""

from collections.abc import Iterator, Mapping

import onnx
from onnx import TensorProto, helper, numpy_helper

from tokenplane import Array
from tokenplane_engine.building.onnx.attention import head_norms_of
from tokenplane_engine.building.onnx.constants import ELEMENT_OF, Constant
from tokenplane_engine.building.onnx.graph import OnnxGraph, node_of

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "stash_type", "softmax_precision", "dtype")
_DROPPED = ("sliding_window_cache", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")
"""Attributes to remove. The first only lays out the KV cache, and the others move to the separate head norms."""
_INLINE_SIZE = 256
_IR_VERSION = 10
"""Later versions only add types that are not read here."""


def portable_graph(
    graph: OnnxGraph, feeds: Mapping[str, Array], replaced: Mapping[str, Constant]
) -> tuple[onnx.ModelProto, dict[str, Constant]]:
    """Return the model to run, and the constants that it takes as inputs. `replaced` overrides some constants."""
    domains = {"", "ai.onnx", *(proto.domain for proto in graph.protos)}
    opsets = [opset for opset in graph.model.opset_import if opset.domain in domains]
    model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=opsets)
    body = model.graph
    body.name = "probe"
    as_inputs: dict[str, Constant] = {}
    not_yet_used = {**graph.stored, **replaced}
    for proto in _just_in_time(graph):
        for name in proto.input:
            constant = not_yet_used.pop(name, None)
            if not constant:
                continue
            if constant.size <= _INLINE_SIZE:
                body.initializer.append(numpy_helper.from_array(constant.widened(), name))
            elif ELEMENT_OF[constant.dtype] in _HALVES:
                as_inputs[f"{name} as stored"] = constant
                body.node.append(helper.make_node("Cast", [f"{name} as stored"], [name], to=TensorProto.FLOAT))
            else:
                as_inputs[name] = constant
        body.node.extend(_rewritten(graph, proto))
    dtypes = {name: array.dtype for name, array in feeds.items()}
    dtypes |= {name: constant.dtype for name, constant in as_inputs.items()}
    body.input.extend(helper.make_tensor_value_info(name, ELEMENT_OF[dtype], None) for name, dtype in dtypes.items())
    body.output.add(name=graph.logits)
    return model, as_inputs


def _just_in_time(graph: OnnxGraph) -> Iterator[onnx.NodeProto]:
    """Yield the nodes in order, with each cast or transpose of a weight put off until it is needed."""
    waiting: dict[str, onnx.NodeProto] = {}
    for proto in graph.protos:
        if proto.op_type == "Constant":
            continue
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


def _rewritten(graph: OnnxGraph, original: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return the nodes that do the work of `original` on a CPU, in float32."""
    proto = onnx.NodeProto()
    proto.CopyFrom(original)
    for entry in list(proto.attribute):
        if entry.name in _TYPE_ATTRIBUTES and entry.i in _HALVES:
            entry.i = TensorProto.FLOAT
        elif entry.name in _DROPPED:
            proto.attribute.remove(entry)
    if proto.op_type != "GroupQueryAttention":
        return [proto]
    del proto.input[14:]  # The weights of the head norms.
    return [*_head_norms(graph, original, proto), proto]


def _head_norms(graph: OnnxGraph, original: onnx.NodeProto, attention: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return nodes that normalise the query and key heads, and make `attention` read their outputs.

    Only ONNX Runtime's GPU kernels can do that inside GroupQueryAttention.
    """
    node = node_of(original)
    nodes: list[onnx.NodeProto] = []
    names, epsilons = head_norms_of(node)
    weights = [graph.constant(name) for name in names]
    if not any(weights):
        return []

    def add(op: str, *inputs: str, outputs: int = 1, **attributes: object) -> list[str]:
        """Append a node, and return the names of its outputs."""
        made = [f"{node.outputs[0]} step {len(nodes)}.{index}" for index in range(outputs)]
        nodes.append(helper.make_node(op, inputs, made, **attributes))  # type: ignore[arg-type]
        return made

    size = max(weight.size for weight in weights if weight)
    widths = [size * node.get(name, 0) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    if not node.input(1):
        attention.input[:3] = add("Split", node.input(0), *add("Constant", value_ints=widths), outputs=3, axis=-1)
    for index, weight in enumerate(weights):
        if not weight:
            continue
        heads = add("Reshape", attention.input[index], *add("Constant", value_ints=[0, 0, -1, size]))
        normed = add("SimplifiedLayerNormalization", *heads, names[index], epsilon=epsilons[index], axis=-1)
        (attention.input[index],) = add("Reshape", *normed, *add("Constant", value_ints=[0, 0, -1]))
    return nodes
