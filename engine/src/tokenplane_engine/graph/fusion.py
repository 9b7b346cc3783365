"""Finds the runs of basic kernels that core has a fused kernel for."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from tokenplane import kernels
from tokenplane_engine.graph.recording import Graph, Node, Value


class Launch(NamedTuple):
    """The nodes that become one kernel."""

    nodes: Sequence[Node]
    fused: type[kernels.Kernel] | None = None


def bring_together(graph: Graph) -> Graph:
    """Reorder the nodes so that those which can fuse are neighbours, in whatever order `forward` wrote them."""
    return attrs.evolve(graph, nodes=tuple(_gates_before_products(_projections_together(graph.nodes))))


def fuse(graph: Graph, *, rotary_is_cache_position: bool) -> list[Launch]:
    """Group the nodes into launches.

    A rotation only fuses with a cache write if a row's rotary position is its position in the cache.
    """
    uses = Counter(value for node in graph.nodes for value in node.inputs)
    single_use = {value for value, count in uses.items() if count == 1} - graph.host_values.keys()
    launches: list[Launch] = []
    index = 0
    while index < len(graph.nodes):
        following = graph.nodes[index : index + 3]
        launch = _projections(graph.nodes, index) or _add_norm(following) or _gated_activation(following, single_use)
        if launch is None and rotary_is_cache_position:
            launch = _rope_and_write(following, single_use)
        launches.append(launch or Launch(following[:1]))
        index += len(launches[-1].nodes)
    return launches


def make_fused(fused: type[kernels.Kernel], parts: Sequence[Any], label: str) -> kernels.Kernel:
    """Make a launch's fused kernel from the kernels of its nodes."""
    if fused is kernels.MultiLinear:
        return kernels.MultiLinear(linears=tuple(parts), label=label)
    if fused is kernels.AddRmsNorm:
        return kernels.AddRmsNorm(add=parts[0], norm=parts[1], label=label)
    if fused is kernels.GatedActivation:
        return kernels.GatedActivation(activation=parts[0], multiply=parts[1], label=label)
    return kernels.RopeKVWrite(queries=parts[0], keys=parts[1], write=parts[2], label=label)


def _projections_together(nodes: Sequence[Node]) -> list[Node]:
    """Move each projection up to the first one that has the same input."""
    projections_of: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.kernel is kernels.Linear:
            projections_of[node.operands["x"]].append(node)
    ordered: list[Node] = []
    for node in nodes:
        if node.kernel is kernels.Linear:
            ordered += projections_of.pop(node.operands["x"], [])
        else:
            ordered.append(node)
    return ordered


def _gates_before_products(nodes: Sequence[Node]) -> list[Node]:
    """Move each activation function down to the first node that reads its result."""
    pending: dict[Value | None, Node] = {}
    ordered: list[Node] = []
    for node in nodes:
        ordered += [pending.pop(value) for value in node.inputs if value in pending]
        if node.kernel is kernels.Activation:
            pending[node.out] = node
        else:
            ordered.append(node)
    return ordered + list(pending.values())


def _starts_with(nodes: Sequence[Node], *kinds: type[kernels.Kernel]) -> bool:
    """Whether the first nodes are of these kinds, and run on the same rows."""
    first = nodes[: len(kinds)]
    return tuple(node.kernel for node in first) == kinds and first[0].trimmed == first[-1].trimmed


def _projections(nodes: Sequence[Node], start: int) -> Launch | None:
    stop = start
    while stop < len(nodes) and nodes[stop].kernel is kernels.Linear:
        if nodes[stop].operands["x"] is not nodes[start].operands["x"]:
            break
        stop += 1
    return Launch(nodes[start:stop], kernels.MultiLinear) if stop - start > 1 else None


def _add_norm(nodes: Sequence[Node]) -> Launch | None:
    if not _starts_with(nodes, kernels.Add, kernels.RmsNorm):
        return None
    add, norm = nodes[:2]
    is_whole_row = norm.operands["weight"].shape == (norm.operands["x"].width,)
    if norm.operands["x"] is not add.out or not is_whole_row:
        return None
    return Launch((add, norm), kernels.AddRmsNorm)


def _gated_activation(nodes: Sequence[Node], single_use: set[Value]) -> Launch | None:
    if not _starts_with(nodes, kernels.Activation, kernels.Multiply):
        return None
    activation, multiply = nodes[:2]
    if activation.out not in single_use or activation.out not in multiply.inputs:
        return None
    (other,) = (value for value in multiply.inputs if value is not activation.out)
    # The fused kernel has one output, which the activation writes and the product then updates.
    activation = attrs.evolve(activation, out=multiply.out)
    multiply = attrs.evolve(multiply, operands={"x": multiply.out, "y": other})
    return Launch((activation, multiply), kernels.GatedActivation)


def _rope_and_write(nodes: Sequence[Node], single_use: set[Value]) -> Launch | None:
    if not _starts_with(nodes, kernels.Rope, kernels.Rope, kernels.KVWrite):
        return None
    queries, keys, write = nodes
    if write.operands["keys"] is not keys.out or queries.operands["cos"] != keys.operands["cos"]:
        return None
    can_rotate_in_place = single_use.issuperset([*queries.inputs, *keys.inputs, queries.out, keys.out])
    return Launch(nodes, kernels.RopeKVWrite) if can_rotate_in_place else None
