"""Cuts a model's graph into stages, each of which starts with the matrices that are to be rounded next."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tokenplane import kernels
from tokenplane_engine.graph.fusion import bring_together
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.passes import drop_prompt_inputs
from tokenplane_engine.graph.recording import Graph, Node, Value
from tokenplane_engine.models.description import expert_matrices


class Stage(NamedTuple):
    """A run of nodes that needs nothing from the earlier ones but their values."""

    nodes: Sequence[Node]
    matrices: Sequence[str]
    """The tensors to round before it runs. They are its first node's experts, or multiply that node's input."""
    live: Collection[Value]
    """The values that later stages read, and the graph's outputs."""


def cut_into_stages(graph: Graph, rounded: Collection[str]) -> list[Stage]:
    """Start a stage at each input of the tensors that are named in `rounded`."""
    nodes = list(_with_own_caches(bring_together(drop_prompt_inputs(graph)).nodes))
    matrices_from: dict[int, list[str]] = {0: []}  # By the index of a stage's first node.
    start = 0
    waiting = set(rounded)
    for index, node in enumerate(nodes):
        if names := [name for name in matrices_of(node) if name in waiting]:
            first = nodes[start]
            if not (first.kernel is node.kernel is kernels.Linear and first.operands["x"] is node.operands["x"]):
                start = index
            matrices_from.setdefault(start, []).extend(names)
            waiting.difference_update(names)

    stages = []
    stop = len(nodes)
    live = set(graph.outputs.values())
    for start, names in reversed(matrices_from.items()):
        own = nodes[start:stop]
        stages.append(Stage(own, names, frozenset(live)))
        live.update(value for node in own for value in node.inputs)
        live.difference_update(node.out for node in own)
        stop = start
    return stages[::-1]


def matrices_of(node: Node) -> list[str]:
    """Name the checkpoint's tensors whose rows a node multiplies its input by."""
    if node.kernel is kernels.Experts:
        return [matrix.name for matrix in expert_matrices(node)]
    if node.kernel is not kernels.Linear:
        return []
    weight: Parameter = node.operands["weight"]
    while weight.source and weight.part:
        weight = weight.source
    return [weight.name]


def residual_of(stage: Stage) -> Value | None:
    """Return the earlier value to which the stage adds its first result, if it does that with it."""
    computed = {node.out for node in stage.nodes}
    result = stage.nodes[0].out
    for node in stage.nodes:
        if node.kernel is kernels.Add and result in node.inputs:
            return next((value for value in node.inputs if value not in computed), None)
    return None


def _with_own_caches(nodes: Sequence[Node]) -> Iterator[Node]:
    """Write a cache just before each node that reads it. Layers may share one, and a stage keeps none."""
    writes = {node.operands["key_cache"]: node for node in nodes if node.kernel is kernels.KVWrite}
    for node in nodes:
        if node.kernel is kernels.PagedAttention:
            yield writes[node.operands["key_cache"]]
        if node.kernel is not kernels.KVWrite:
            yield node
