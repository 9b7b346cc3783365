"""Turns a decoder's graph into one that has no cache, and that ends before the LM head. Embedding models run so."""

import attrs

from tokenplane import UnsupportedError, kernels
from tokenplane_engine.caches.specs import KVCacheSpec
from tokenplane_engine.graph.passes import drop_prompt_inputs
from tokenplane_engine.graph.recording import Graph, Node, StepInput, Value


def without_cache(graph: Graph, output_name: str, output: Value) -> Graph:
    """Return the graph that computes `output` from whole sequences. None may be longer than a sliding window."""
    writes: dict[KVCacheSpec, Node] = {}
    nodes = []
    for node in drop_prompt_inputs(graph).nodes:
        if node.kernel is kernels.KVWrite:
            writes[node.operands["key_cache"].spec] = node
        elif node.kernel is kernels.PagedAttention:
            nodes.append(_packed(node, writes[node.operands["key_cache"].spec]))
        elif issubclass(node.kernel, kernels.StateKernel):
            raise UnsupportedError("a model with recurrent layers is not supported as an embedding model")
        else:
            nodes.append(node)
        if node.out is output:
            break
    return Graph(nodes=tuple(nodes), inputs={}, prompt_inputs={}, outputs={output_name: output}, marks={})


def _packed(attention: Node, write: Node) -> Node:
    for field in ("softcap", "sinks"):
        if attention.operands[field] is not None:
            raise UnsupportedError(f"attention with {field} is not supported in an embedding model")
    operands = {
        "queries": attention.operands["queries"],
        "keys": write.operands["keys"],
        "values": write.operands["values"],
        "starts": StepInput.SEQUENCE_STARTS,
        "head_size": attention.operands["key_cache"].spec.head_size,
        "scale": attention.operands["scale"],
        "causal": True,
    }
    return attrs.evolve(attention, kernel=kernels.PackedAttention, operands=operands)
