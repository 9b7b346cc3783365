"""Says how a model's weights, caches and activations may be sharded over the chips of one device.

Attention is sharded by heads, an MLP by its inner columns, and a mixture by whole experts. A projection into such a
part is sharded by rows, and one out of it by columns, so a usual layer needs two sums over the chips. Any other large
matrix is sharded by rows, and its result is gathered. All of that follows from the graph, so no family declares it.

The choice only decides memory and speed: a kernel gives the same result however its rows are sharded.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

from tokenplane import InvalidInputError, kernels
from tokenplane_engine.caches.specs import KVCacheSpec
from tokenplane_engine.graph.ops import CacheOperand
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.recording import Graph, Node, Value

_ROWS, _COLUMNS = 0, 1
_FEWEST_GATHERED_COLUMNS = 32
"""For each chip. A narrower result is not worth a collective."""
_ELEMENTWISE = (kernels.Add, kernels.Multiply, kernels.Activation, kernels.Gather)


def check_heads(graph: Graph, chips: int) -> None:
    """Refuse a number of chips that cannot share every layer's heads equally. A lone KV head is kept on all of them."""
    query_heads, kv_heads = set(), set()
    for node in graph.nodes:
        if node.kernel is kernels.PagedAttention:
            cache = _cache_of(node)
            query_heads.add(node.operands["queries"].width // cache.head_size)
            kv_heads.add(cache.kv_heads)
    most = math.gcd(*query_heads, *(kv_heads - {1}))
    if most % chips:
        allowed = [count for count in range(1, most + 1) if most % count == 0]
        raise InvalidInputError(
            f"tensor_parallel_size {chips} does not divide the model's {_either(query_heads)} attention heads and "
            f"{_either(kv_heads)} KV heads: use {_either(allowed)}"
        )


def shard_graph(graph: Graph, chips: int) -> Graph:
    """Return the same graph, with the shard axes of its weights, and its sharded caches and values marked."""
    check_heads(graph, chips)
    values = {value: attrs.evolve(value, sharded=True) for value in _sharded_values(graph, chips)}
    specs = {operand.spec for operand in graph.operands(CacheOperand)}
    caches = {spec: attrs.evolve(spec, sharded=spec.kv_heads > 1) for spec in specs}

    def replaced(operand: Any) -> Any:
        if isinstance(operand, CacheOperand):
            return attrs.evolve(operand, spec=caches[operand.spec])
        return values.get(operand, operand) if isinstance(operand, Value) else operand

    nodes = []
    for node in graph.nodes:
        operands = {field: replaced(operand) for field, operand in node.operands.items()}
        nodes.append(attrs.evolve(node, operands=operands, out=replaced(node.out)))
    axes = {weight.name: axis for node in nodes for weight, axis in _weight_axes(node, chips)}
    return attrs.evolve(graph, nodes=tuple(nodes), shard_axes=axes)


def _sharded_values(graph: Graph, chips: int) -> set[Value]:
    """Return the values of each attention, and of each MLP: a part that lies between projections alone."""
    needed_whole = {*graph.host_values, *graph.marks.values()}
    computed_whole: set[Value | None] = set()
    heads: set[Value] = set()
    for node in graph.nodes:
        if node.kernel is kernels.KVWrite:
            (heads if _cache_of(node).kv_heads > 1 else needed_whole).update(node.inputs)
        elif node.kernel is kernels.PagedAttention:
            heads.update(node.inputs)
        elif node.kernel is not kernels.Linear and not _keeps_columns_apart(node, chips):
            needed_whole.update(node.inputs)
            computed_whole.add(node.out)
    sharded: set[Value] = set()
    for part in _parts(graph, chips):
        can_be_sharded = needed_whole.isdisjoint(part) and all(value.width % chips == 0 for value in part)
        is_mlp = len(part) > 1 and computed_whole.isdisjoint(part)
        if can_be_sharded and (is_mlp or heads & part):
            sharded |= part
    return sharded


def _parts(graph: Graph, chips: int) -> Iterable[set[Value]]:
    """Group the values that are computed from each other column by column, or head by head."""
    part_of = {value: {value} for node in graph.nodes for value in (*node.inputs, node.out) if value}
    for node in graph.nodes:
        if node.out is None or not _keeps_columns_apart(node, chips):
            continue
        for operand in _columns_read(node):
            smaller, larger = sorted((part_of[operand], part_of[node.out]), key=len)
            larger |= smaller
            part_of.update(dict.fromkeys(smaller, larger))
    return {id(part): part for part in part_of.values()}.values()


def _columns_read(node: Node) -> list[Value]:
    return [value for field in ("x", "y", "queries") if isinstance(value := node.operands.get(field), Value)]


def _keeps_columns_apart(node: Node, chips: int) -> bool:
    """Return whether a chip can compute its columns of a node's result from its own columns of the inputs."""
    if node.kernel in _ELEMENTWISE or node.kernel is kernels.PagedAttention:
        return True
    if node.kernel is kernels.Rope:
        head_size = node.operands["head_size"]
    elif node.kernel in (kernels.RmsNorm, kernels.HeadLinear):
        head_size = node.operands["weight"].shape[-1]
    else:
        return False
    return bool(node.operands["x"].width % (chips * head_size) == 0)


def _weight_axes(node: Node, chips: int) -> Iterator[tuple[Parameter, int]]:
    """Yield the matrices of a node that are sharded, each with its axis. The node's values are marked already."""
    operands: Mapping[str, Any] = node.operands
    if node.out is None:
        return
    if node.kernel is kernels.Embedding:
        yield operands["table"], _COLUMNS
    elif node.kernel is kernels.HeadLinear and node.out.sharded:
        yield operands["weight"], _ROWS
    elif node.kernel is kernels.Experts and operands["down"].shape[0] % (chips * node.out.width) == 0:
        yield from ((operands[field], _ROWS) for field in ("gate", "up", "down") if operands[field])
    elif node.kernel is kernels.Linear:
        weight = operands["weight"]
        if node.out.sharded:
            yield weight, _ROWS
        elif operands["x"].sharded:
            yield weight, _COLUMNS
        elif _is_worth_gathering(weight, chips):
            yield weight, _ROWS


def _is_worth_gathering(weight: Parameter, chips: int) -> bool:
    """Routers and constants, which are never quantised, are small. Every chip keeps them."""
    rows_each, left_over = divmod(weight.shape[0], chips)
    return (weight.source or weight).quantize and rows_each >= _FEWEST_GATHERED_COLUMNS and not left_over


def _cache_of(node: Node) -> KVCacheSpec:
    operand: CacheOperand = node.operands["key_cache"]
    return operand.spec


def _either(counts: Iterable[int]) -> str:
    *others, last = map(str, sorted(counts))
    return f"{', '.join(others)} or {last}" if others else last
