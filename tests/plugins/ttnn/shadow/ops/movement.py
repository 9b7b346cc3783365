"""Ops that move, pick or convert values, and compute none."""

import numpy as np

from tests.plugins.ttnn.shadow.violation import require


def embedding(indices, table, *, padding_idx=None):
    """The padding row is kept in L1, and has the same values."""
    table = table.reshape(-1, table.shape[-1])
    require(padding_idx is None or 0 <= padding_idx < len(table), "an embedding's padding row is within its table")
    require(indices.min() >= 0 and indices.max() < len(table), "an embedding's indices are within its table")
    return table[indices]


def scatter(x, dim, indices, source):
    require(indices.max() < x.shape[dim], "a scatter's indices are within its target")
    out = x.copy()
    np.put_along_axis(out, indices.astype(np.int64), source, axis=dim)
    return out


def sliced(x, starts, stops, steps=None, *, slice_dim=None, num_devices=None):
    """Bounds that are tensors give only the start: the result is one of `num_devices` equal parts of `slice_dim`."""
    if isinstance(starts, np.ndarray):
        sizes = np.array(x.shape)
        sizes[slice_dim] //= num_devices
        require((starts >= 0).all() and (starts + sizes <= x.shape).all(), "a slice lies within its tensor")
        require((stops == starts + sizes).all(), "a slice by tensors is one of the equal parts")
    return x[tuple(map(slice, starts, stops, steps or [1] * x.ndim))]


def _unchanged(x, *_):
    return x


RETURNING = {
    "concat": lambda parts, *, dim: np.concatenate(parts, axis=dim),
    "embedding": embedding,
    "fill_implicit_tile_padding": _unchanged,  # The shadow holds no values for that padding.
    "permute": np.transpose,
    "reshape": np.reshape,
    "scatter": scatter,
    "slice": sliced,
    "to_layout": _unchanged,
    "to_memory_config": _unchanged,
    "transpose": np.swapaxes,
    "typecast": _unchanged,
}
IN_PLACE = {"copy": ((1,), lambda source, target: np.copyto(target, source))}
VIEWS = ("concat", "permute", "reshape", "slice", "to_layout", "to_memory_config", "transpose", "typecast")
UNCHANGED = (
    "CoreCoord", "DRAM_MEMORY_CONFIG", "L1_MEMORY_CONFIG", "ROW_MAJOR_LAYOUT", "Shape", "ShardOrientation",
    "ShardStrategy", "TILE_LAYOUT", "Tensor", "bfloat16", "bfloat4_b", "bfloat8_b", "create_sharded_memory_config",
    "float32", "get_memory_view", "int32", "num_cores_to_corerangeset", "to_dtype", "uint16", "uint32",
)  # fmt: skip
