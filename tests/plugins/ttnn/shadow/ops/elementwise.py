"""Ops that work element by element."""

import math

import numpy as np

from tests.plugins.ttnn.shadow.violation import require


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def relu(x):
    return np.maximum(x, 0)


def exact_gelu(x):
    return x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2))


def tanh_gelu(x):
    return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


def gelu(x, *, variant):
    require(variant.name != "FastLut", "the shadow has no table for the fast GELU")
    return tanh_gelu(x) if variant.name == "Tanh" else exact_gelu(x)


ACTIVATIONS = {
    "gelu": exact_gelu, "gelu_tanh": tanh_gelu, "relu": relu, "sigmoid": sigmoid, "silu": silu, "square": np.square,
}  # fmt: skip


def activated(x, activations):
    """Applies what is fused into another op: each is a name, a `UnaryOpType` or a `UnaryWithParam`."""
    for activation in activations or ():
        kind = getattr(activation, "op_type", activation)
        name = getattr(kind, "name", kind).lower()
        require(name in ACTIVATIONS, f"the shadow has no fused {name}")
        parameters = list(getattr(activation, "params", ()))
        # The sigmoid's first parameter says which faces of a tile to compute.
        is_approximate = any(parameters[1:] if name == "sigmoid" else parameters)
        require(not is_approximate, f"the shadow has no table for the fast {name}")
        x = ACTIVATIONS[name](x)
    return x


def binary(function):
    def meaning(a, b, *, activations=None, input_tensor_a_activations=None, input_tensor_b_activations=None):
        result = function(activated(a, input_tensor_a_activations), activated(b, input_tensor_b_activations))
        return activated(result, activations)

    return meaning


def where(predicate, chosen, other):
    require(np.isin(predicate, (0, 1)).all(), "a predicate holds only 0 and 1")
    return np.where(predicate != 0, chosen, other)


RETURNING = {
    "add": binary(np.add),
    "clamp": lambda x, *, min=None, max=None: np.clip(x, min, max),
    "divide": binary(np.divide),
    "gelu": gelu,
    "isfinite": np.isfinite,
    "multiply": binary(np.multiply),
    "nez": lambda x: x != 0,
    "ones_like": np.ones_like,
    "relu": relu,
    "sigmoid": sigmoid,
    "silu": silu,
    "square": np.square,
    "where": where,
    "zeros_like": np.zeros_like,
}
IN_PLACE = {"fill": ((0,), lambda x, value: x.fill(value))}
UNCHANGED = ("GeluVariant", "UnaryOpType", "UnaryWithParam")
