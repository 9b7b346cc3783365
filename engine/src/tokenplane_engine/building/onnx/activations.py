"""Tells an MLP's activation by its values, since exporters spell each one in many ways."""

import math
from collections.abc import Callable

import numpy as np

from tokenplane import Array
from tokenplane_engine.building.onnx.blocks import Linear, read_linear
from tokenplane_engine.building.onnx.constants import rounding
from tokenplane_engine.building.onnx.graph import Graph, Node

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


def read_activation(graph: Graph, value: str) -> tuple[Linear, tuple[str, ...]]:
    """The projection of which `value` is a function, and the activations that fit that function, best first."""
    gates: dict[str, Linear] = {}
    known: dict[str, Array] = {}
    visited: list[str] = []

    def evaluate(name: str) -> Array:
        name = graph.source(name)
        if name not in known:
            visited.append(name)
            if (number := graph.scalar(name)) is not None:
                known[name] = np.full_like(_POINTS, number)
            elif not gates and (linear := read_linear(graph, name)):
                gates[name], known[name] = linear, _POINTS
            elif (node := graph.maker(name)) and len(visited) <= _MAX_NODES and (function := _function(node)):
                known[name] = function(*map(evaluate, filter(None, node.inputs)))
            else:
                raise graph.unexpected(name, "the MLP's activation")
        return known[name]

    values = evaluate(value)
    if not gates:
        raise graph.unexpected(value, "the MLP's activation")
    (gate,) = gates.values()
    errors = {
        name: np.max(abs(values - function(_POINTS)) / (1 + abs(values))) for name, function in ACTIVATIONS.items()
    }
    fitting = [name for name, error in errors.items() if error <= max(1e-6, rounding(graph.precision) / 2)]
    return gate, tuple(sorted(fitting, key=errors.__getitem__))


def _function(node: Node) -> Callable[..., Array] | None:
    count = sum(map(bool, node.inputs))
    if count != 1:
        return _BINARY.get(node.op) if count == 2 else None
    if node.op in ("QuickGelu", "Swish"):
        alpha = node.get("alpha", 1.702 if node.op == "QuickGelu" else 1.0)
        return lambda x: x * _sigmoid(alpha * x)
    return _UNARY.get("FastGelu" if node.op == "Gelu" and node.get("approximate", b"") == b"tanh" else node.op)
