"""Ops that take a whole row or column into account: norms, sums and orders."""

import numpy as np

from tests.plugins.ttnn.shadow.violation import require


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


def softmax(x, *, dim):
    powers = np.exp(x - x.max(axis=dim, keepdims=True))
    return powers / powers.sum(axis=dim, keepdims=True)


def rms_norm(x, *, weight=None, bias=None, residual_input_tensor=None, epsilon=1e-12):
    """A weight or a bias is one row, or in row-major layout that row cut into rows of 32."""
    if residual_input_tensor is not None:
        x = x + residual_input_tensor
    normed = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon)
    if weight is not None:
        normed = normed * weight.reshape(-1)
    return normed if bias is None else normed + bias.reshape(-1)


RETURNING = {
    "argmax": lambda x, *, dim, keepdim: x.argmax(axis=dim, keepdims=keepdim),
    "max": lambda x, *, dim, keepdim: x.max(axis=dim, keepdims=keepdim),
    "min": lambda x, *, dim, keepdim: x.min(axis=dim, keepdims=keepdim),
    "rms_norm": rms_norm,
    "softmax": softmax,
    "sum": lambda x, *, dim, keepdim: x.sum(axis=dim, keepdims=keepdim),
    "topk": top_k,
}
