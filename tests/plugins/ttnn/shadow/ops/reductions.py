"""Ops that take a whole row or column into account: norms, sums and orders."""

import numpy as np

from tests.plugins.ttnn.shadow.violation import require


def top_k(x, k, *, dim, stable):
    require(stable and dim == -1, "the shadow has only the stable order of a row")
    require(not np.isnan(x).any(), "what is sorted holds no NaN")
    indices = np.argsort(-x, axis=-1, kind="stable")[..., :k]
    return np.take_along_axis(x, indices, axis=-1), indices


def softmax(x, *, dim):
    powers = np.exp(x - x.max(axis=dim, keepdims=True))
    return powers / powers.sum(axis=dim, keepdims=True)


def rms_norm(x, *, weight, epsilon):
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon) * weight


RETURNING = {
    "argmax": lambda x, *, dim, keepdim: x.argmax(axis=dim, keepdims=keepdim),
    "max": lambda x, *, dim, keepdim: x.max(axis=dim, keepdims=keepdim),
    "min": lambda x, *, dim, keepdim: x.min(axis=dim, keepdims=keepdim),
    "rms_norm": rms_norm,
    "softmax": softmax,
    "sum": lambda x, *, dim, keepdim: x.sum(axis=dim, keepdims=keepdim),
    "topk": top_k,
}
