"""The comparisons, bit operations and lookups from which sampling is composed."""

import numpy as np

from tests.plugins.ttnn.shadow.ops.elementwise import binary
from tests.plugins.ttnn.shadow.tensors import dtype_name
from tests.plugins.ttnn.shadow.violation import require

SMALLEST_NORMAL = np.finfo(np.float32).tiny
BITCASTS = ({"float32", "uint32"}, {"int32", "uint32"})


def flushed(x):
    """The chip's vector unit takes a subnormal float for 0."""
    x = np.asarray(x)
    return np.where(np.abs(x) < SMALLEST_NORMAL, x.dtype.type(0), x) if x.dtype.kind == "f" else x


def comparison(function):
    return lambda a, b: function(flushed(a), flushed(b))


def check_comparison(a, b, **_):
    if hasattr(b, "dtype") and "float32" in (dtype_name(a), dtype_name(b)):
        require(a.dtype == b.dtype, "float32 is compared with float32, as a mixed pair may pass through TF32")


def bitcast(x, dtype):
    return x.view(dtype.name.lower())


def check_bitcast(x, dtype, **_):
    require({dtype_name(x), dtype.name.lower()} in BITCASTS, "a bitcast is to or from uint32")


def shift_right(x, bits):
    require(np.min(bits) >= 0 and np.max(bits) < 32, "a shift is by 0 to 31 bits")
    return x >> bits


def gather(x, dim, indices):
    require(indices.max() < x.shape[dim], "a gather's indices are within its source")
    return np.take_along_axis(x, indices.astype(np.int64), axis=dim)


def check_gather(x, dim, indices, **_):
    require(dtype_name(indices) in ("uint16", "uint32"), "a gather's indices are unsigned")
    require(dtype_name(indices) == "uint32" or x.shape[dim] <= 1 << 16, "a gather's indices can name every place")


def pad(x, padding, value):
    return np.pad(x, padding, constant_values=value)


RETURNING = {
    "bitcast": bitcast,
    "bitwise_and": np.bitwise_and,
    "bitwise_right_shift": shift_right,
    "cumsum": lambda x, *, dim: np.cumsum(x, axis=dim, dtype=np.float64),  # Its sums are compensated.
    "eq": comparison(np.equal),
    "exp": lambda x: flushed(np.exp(x)),
    "gather": gather,
    "ge": comparison(np.greater_equal),
    "gt": comparison(np.greater),
    "gtz": lambda x: flushed(x) > 0,
    "le": comparison(np.less_equal),
    "log": np.log,
    "lt": comparison(np.less),
    "ltz": lambda x: flushed(x) < 0,
    "neg": np.negative,
    "pad": pad,
    "subtract": binary(np.subtract),
}
RULES = {
    "bitcast": check_bitcast,
    "gather": check_gather,
    **dict.fromkeys(("eq", "ge", "gt", "le", "lt"), check_comparison),
}
VIEWS = ("pad",)
