"""Ops that take a whole row or column into account: norms, sums and orders."""

import functools

import numpy as np

from tests.plugins.ttnn.shadow.arithmetic import PASSES, Arithmetic, fast_exp
from tests.plugins.ttnn.shadow.formats import TILE
from tests.plugins.ttnn.shadow.violation import require

DEFAULT = Arithmetic(PASSES["HiFi4"], float32_sums=False, approximates=True)


def top_k(x, k, *, dim=-1, largest=True, sorted=True, stable=False, indices_tensor=None):
    """Unless the order is stable a chip may take any of equal values. The shadow then takes the last."""
    require(dim in (-1, x.ndim - 1) and sorted, "the shadow has only the sorted values of a row")
    require(not np.isnan(x).any(), "what is sorted holds no NaN")
    keys = -x if largest else x
    if stable:
        order = np.argsort(keys, axis=-1, kind="stable")[..., :k]
    else:
        order = x.shape[-1] - 1 - np.argsort(keys[..., ::-1], axis=-1, kind="stable")[..., :k]
    indices = order if indices_tensor is None else np.take_along_axis(indices_tensor, order, axis=-1)
    return np.take_along_axis(x, order, axis=-1), indices


def softmax(x, *, dim, call=None):
    exp = fast_exp if Arithmetic.of(call, DEFAULT).approximates else np.exp
    powers = exp(x - x.max(axis=dim, keepdims=True))
    return powers / powers.sum(axis=dim, keepdims=True)


def rms_norm(x, *, weight=None, bias=None, residual_input_tensor=None, epsilon=1e-12, call=None):
    """A weight or a bias is one row, or in row-major layout that row cut into rows of 32."""
    arithmetic = Arithmetic.of(call, DEFAULT)
    if residual_input_tensor is not None:
        x = arithmetic.add(x, residual_input_tensor)
    width = x.shape[-1]
    # Each core of a sharded norm sums its own columns.
    per_core = TILE * getattr(call and call.program_config, "block_w", width)
    squares = np.split(arithmetic.multiply(x, x), range(per_core, width, per_core), axis=-1)
    total = functools.reduce(arithmetic.add, map(arithmetic.row_sums, squares))
    normed = arithmetic.multiply(x, 1 / np.sqrt(total / np.float32(width) + np.float32(epsilon)))
    if weight is not None:
        normed = arithmetic.multiply(normed, weight.reshape(-1))
    return normed if bias is None else normed + bias.reshape(-1)


def layer_norm(x, *, weight=None, bias=None, epsilon=1e-12, call=None):
    """The default kernel takes two passes: it subtracts the mean, and goes on as the RMS norm does."""
    arithmetic = Arithmetic.of(call, DEFAULT)
    mean = arithmetic.row_sums(x) / np.float32(x.shape[-1])
    return rms_norm(arithmetic.add(x, -mean), weight=weight, bias=bias, epsilon=epsilon, call=call)


def check_norm(x, *, compute_kernel_config=None, **_):
    passes = Arithmetic.asked(compute_kernel_config, DEFAULT).passes
    require(passes > PASSES["LoFi"], "a norm at LoFi reads 5 bits of its input")


RULES = {"layer_norm": check_norm, "rms_norm": check_norm}
RETURNING = {
    "argmax": lambda x, *, dim, keepdim: x.argmax(axis=dim, keepdims=keepdim),
    "layer_norm": layer_norm,
    "max": lambda x, *, dim, keepdim: x.max(axis=dim, keepdims=keepdim),
    "min": lambda x, *, dim, keepdim: x.min(axis=dim, keepdims=keepdim),
    "rms_norm": rms_norm,
    "softmax": softmax,
    "sum": lambda x, *, dim, keepdim: x.sum(axis=dim, keepdims=keepdim),
    "topk": top_k,
}
