"""Joins the tensors of a quantised checkpoint into matrices, and accounts for every tensor that is left beside them."""

import re

from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.checkpoints.prequantized.methods import Reader
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor
from tokenplane_engine.checkpoints.tensors import Weight

_OF_ACTIVATIONS = re.compile(
    r"(\.(input|output|q|k|v|kv|prob)_(global_scale|scale|scale_ub|zero_point)|[._](activation|input)_scale)$"
)
"""What a runtime would round activations or the KV cache with. Here they are not rounded by the file's scales."""
_OF_WEIGHTS = re.compile(r"\.(qweight|qzeros|scales|g_idx|weight_\w+)$|_proj_(scale|scale_inv|scales|blocks)$")


def claim_matrices(reader: Reader, unclaimed: dict[str, StoredTensor]) -> dict[str, Weight]:
    """Return the quantised matrices, unread, and leave only plain tensors in `unclaimed`.

    A matrix is [outputs, inputs], under the name that it would have as floats. Those of a stack of experts come below
    each other.
    """
    for name in [name for name in unclaimed if _OF_ACTIVATIONS.search(name)]:
        del unclaimed[name]
    matrices = reader(unclaimed)
    for name in unclaimed:
        module, _, part = name.rpartition(".")
        if name in matrices:
            raise InvalidInputError(f"it has {name} both as floats and quantised")
        if _OF_WEIGHTS.search(name) or (f"{module}.weight" in matrices and part != "bias"):
            raise UnsupportedError(f"{name} may change its weights, and no matrix of this quant_method takes it")
    return matrices
