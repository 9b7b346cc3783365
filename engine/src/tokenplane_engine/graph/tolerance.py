"""Finds the matrices that lose least from being rounded a second time: the gate and up projections of the MLPs."""

from tokenplane import kernels
from tokenplane_engine.graph.recording import Graph


def tolerant_matrices(graph: Graph) -> frozenset[str]:
    """Return their names. They are about half of a dense model's weights, and two thirds of the experts'."""
    activations = [node for node in graph.nodes if node.kernel is kernels.Activation]
    activations = [node for node in activations if node.operands["function"] != "sigmoid"]  # That one is no MLP's.
    activated = {node.out for node in activations}
    products = [node for node in graph.nodes if node.kernel is kernels.Multiply and activated.intersection(node.inputs)]
    inner_values = {value for node in activations + products for value in node.inputs}
    names = set()
    for node in graph.nodes:
        if node.kernel is kernels.Linear and node.out in inner_values:
            names.add(node.operands["weight"].name)
        elif node.kernel is kernels.Experts:
            names.update(node.operands[field].name for field in ("gate", "up") if node.operands[field])
    return frozenset(names)
