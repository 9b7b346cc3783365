"""Ops that work element by element."""

import math

import numpy as np

from tests.plugins.ttnn.shadow.violation import require


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x, *, variant):
    if variant.name == "Tanh":
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    require(variant.name == "Accurate", "the shadow has no table for the fast GELU")
    return x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2))


def where(predicate, chosen, other):
    require(np.isin(predicate, (0, 1)).all(), "a predicate holds only 0 and 1")
    return np.where(predicate != 0, chosen, other)


RETURNING = {
    "add": np.add,
    "clamp": lambda x, *, min=None, max=None: np.clip(x, min, max),
    "divide": np.divide,
    "gelu": gelu,
    "isfinite": np.isfinite,
    "multiply": np.multiply,
    "nez": lambda x: x != 0,
    "ones_like": np.ones_like,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "square": np.square,
    "where": where,
    "zeros_like": np.zeros_like,
}
IN_PLACE = {"fill": ((0,), lambda x, value: x.fill(value))}
UNCHANGED = ("GeluVariant",)
