"""Identifies an MLP's activation by evaluating it, since exporters write each one in many ways."""

import math
from collections.abc import Callable

import numpy as np

from tokenplane import Array
from tokenplane_engine.building.onnx.constants import rounding_error
from tokenplane_engine.building.onnx.graph import OnnxGraph, OnnxNode
from tokenplane_engine.building.onnx.patterns import FoundLinear, read_linear

_POINTS = np.concatenate([np.linspace(-8, 8, 65), [-300, -30, 30, 300]])
_MAX_NODES = 32
_erf = np.vectorize(math.erf, otypes=[float])


def _sigmoid(x: Array) -> Array:
    return np.asarray((1 + np.tanh(x / 2)) / 2)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "sigmoid": _sigmoid,
}
_UNARY: dict[str, Callable[[Array], Array]] = {
    "Sigmoid": _sigmoid, "Tanh": np.tanh, "Erf": _erf, "Relu": ACTIVATIONS["relu"], "Neg": np.negative, "Exp": np.exp,
    "FastGelu": ACTIVATIONS["gelu_tanh"], "Gelu": ACTIVATIONS["gelu"],
}  # fmt: skip
_BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Pow": np.power}


def read_activation(graph: OnnxGraph, value: str) -> tuple[FoundLinear, tuple[str, ...]]:
    """Return the gate projection that `value` is computed from, and the activations that match, the closest first."""
    gates: list[FoundLinear] = []
    evaluated: dict[str, Array] = {}
    visited: list[str] = []

    def evaluate(name: str) -> Array:
        """Return a value of the graph, given that the gate projection outputs `_POINTS`."""
        name = graph.source(name)
        if name not in evaluated:
            visited.append(name)
            evaluated[name] = compute(name)
        return evaluated[name]

    def compute(name: str) -> Array:
        number = graph.scalar(name)
        if number is not None:
            return np.full_like(_POINTS, number)
        if not gates and (linear := read_linear(graph, name)):
            gates.append(linear)
            return _POINTS
        node = graph.producer(name)
        if node and len(visited) <= _MAX_NODES:
            function = _numpy_function(node)
            if function:
                return function(*(evaluate(operand) for operand in node.inputs if operand))
        raise graph.unexpected(name, "the MLP's activation")

    outputs = evaluate(value)
    if not gates:
        raise graph.unexpected(value, "the MLP's activation")
    errors = {
        name: np.max(abs(outputs - function(_POINTS)) / (1 + abs(outputs))) for name, function in ACTIVATIONS.items()
    }
    tolerance = max(1e-6, rounding_error(graph.precision) / 2)
    matching = [name for name, error in errors.items() if error <= tolerance]
    return gates[0], tuple(sorted(matching, key=lambda name: errors[name]))


def _numpy_function(node: OnnxNode) -> Callable[..., Array] | None:
    """Return the NumPy equivalent of an elementwise node, or None if there is none."""
    input_count = sum(1 for name in node.inputs if name)
    if input_count == 2:
        return _BINARY.get(node.op)
    if input_count != 1:
        return None
    if node.op in ("QuickGelu", "Swish"):
        alpha = node.get("alpha", 1.702 if node.op == "QuickGelu" else 1.0)
        return lambda x: x * _sigmoid(alpha * x)
    if node.op == "Gelu" and node.get("approximate", b"") == b"tanh":
        return ACTIVATIONS["gelu_tanh"]
    return _UNARY.get(node.op)
