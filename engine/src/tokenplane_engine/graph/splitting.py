"""Rewrites the kernels that read a matrix which the device holds in several buffers.

`weights/split_matrix.py` gives the equations.
"""

from collections.abc import Mapping
from typing import Any

import attrs

from tokenplane import Buffer, kernels
from tokenplane_engine.graph.recording import Graph, Node, Value
from tokenplane_engine.weights.split_matrix import Matrix, Part, SplitMatrix

_MATRIX_FIELDS: dict[type[kernels.Kernel], str] = {kernels.Linear: "weight", kernels.Embedding: "table"}


def expand_split_matrices(graph: Graph, weights: Mapping[str, Matrix]) -> Graph:
    """Replace each product or look-up in a split matrix with a sum over its parts."""
    nodes: list[Node] = []
    for node in graph.nodes:
        field = _MATRIX_FIELDS.get(node.kernel)
        matrix = weights.get(node.operands[field].name) if field else None
        if isinstance(matrix, SplitMatrix):
            nodes += _sum_of_parts(node, matrix)
        else:
            nodes.append(node)
    return attrs.evolve(graph, nodes=tuple(nodes))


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
