"""Rewrites the kernels that read a matrix which is too large for one of the device's buffers.

`weights/split_matrix.py` gives the equations.
"""

import math
from collections.abc import Mapping
from typing import Any

import attrs

from tokenplane import Buffer, UnsupportedError, kernels
from tokenplane_engine.graph.parameters import Parameter, RowPart
from tokenplane_engine.graph.recording import Graph, Node, Value
from tokenplane_engine.weights.split_matrix import Matrix, Part, SplitMatrix

_MATRIX_FIELDS: dict[type[kernels.Kernel], str] = {kernels.Linear: "weight", kernels.Embedding: "table"}
_STACKED_FIELDS = ("gate", "up", "down", "gate_bias", "up_bias", "down_bias")
_WIDEST_ELEMENT_BYTES = 4


def split_experts(graph: Graph, max_buffer_bytes: int) -> Graph:
    """Replace each mixture whose matrices may be too large with a sum of kernels that each hold some of its experts."""
    nodes: list[Node] = []
    for node in graph.nodes:
        nodes += _sum_of_expert_runs(node, max_buffer_bytes) if node.kernel is kernels.Experts else [node]
    return attrs.evolve(graph, nodes=tuple(nodes))


def _sum_of_expert_runs(node: Node, max_buffer_bytes: int) -> list[Node]:
    assert node.out is not None
    count = node.operands["logits"].width
    expert_bytes = math.prod(node.operands["up"].shape) // count * _WIDEST_ELEMENT_BYTES
    run = max(1, max_buffer_bytes // expert_bytes)
    if run >= count:
        return [node]
    nodes: list[Node] = []
    for first in range(0, count, run):
        operands = {**node.operands, "first_expert": first}
        for field in _STACKED_FIELDS:
            if stacked := operands[field]:
                operands[field] = _experts_rows(stacked, count, range(first, min(first + run, count)))
        total = nodes[-1].out if nodes else None
        nodes.append(attrs.evolve(node, operands=operands, out=node.out.like()))
        if total:
            added = {"x": total, "y": nodes[-1].out}
            nodes.append(attrs.evolve(node, kernel=kernels.Add, operands=added, out=node.out.like()))
    nodes[-1] = attrs.evolve(nodes[-1], out=node.out)
    return nodes


def _experts_rows(stacked: Parameter, count: int, experts: range) -> Parameter:
    each = stacked.shape[0] // count
    return stacked.rows(f"from_{experts.start}", RowPart.run(experts.start * each, len(experts) * each))


def expand_split_matrices(graph: Graph, weights: Mapping[str, Matrix]) -> Graph:
    """Replace each product or look-up in a split matrix with a sum over its parts."""
    nodes: list[Node] = []
    for node in graph.nodes:
        field = _MATRIX_FIELDS.get(node.kernel)
        matrix = weights.get(node.operands[field].name) if field else None
        if isinstance(matrix, SplitMatrix):
            nodes += _sum_of_parts(node, matrix)
        else:
            _refuse_split(node, weights)
            nodes.append(node)
    return attrs.evolve(graph, nodes=tuple(nodes))


def _refuse_split(node: Node, weights: Mapping[str, Matrix]) -> None:
    if node.kernel in (kernels.Experts, kernels.HeadLinear):
        for operand in node.operands.values():
            if isinstance(operand, Parameter) and isinstance(weights.get(operand.name), SplitMatrix):
                raise UnsupportedError(f"{operand.name} is past the device's max_buffer_bytes: use a smaller model")


def _sum_of_parts(node: Node, matrix: SplitMatrix) -> list[Node]:
    """Each part is two kernels: one that gives the part's columns, and a product that widens those to the result."""
    assert node.out is not None
    nodes: list[Node] = []
    total: Value | None = None
    for part in matrix.parts:
        columns, term = node.out.like(len(part.span)), node.out.like()
        narrowing, widening = _kernels_of(node, part)
        bias = node.operands.get("bias") if total is None else None
        widened = {"x": columns, "weight": widening, "bias": bias}
        nodes.append(attrs.evolve(node, operands=narrowing, out=columns))
        nodes.append(attrs.evolve(node, kernel=kernels.Linear, operands=widened, out=term))
        if total is None:
            total = term
        else:
            added = {"x": total, "y": term}
            total = node.out.like()
            nodes.append(attrs.evolve(node, kernel=kernels.Add, operands=added, out=total))
    nodes[-1] = attrs.evolve(nodes[-1], out=node.out)
    return nodes


def _kernels_of(node: Node, part: Part) -> tuple[dict[str, Any], Buffer | None]:
    """Return the operands of a part's first kernel, and the matrix of its second."""
    if node.kernel is kernels.Embedding:
        return {**node.operands, "table": part.weight}, part.place
    if part.pick:
        return {"x": node.operands["x"], "weight": part.pick}, part.weight
    return {"x": node.operands["x"], "weight": part.weight}, part.place
