"""How an int8 KV cache rounds, in float64. The last axis of each array is one head of one token."""

import numpy as np

from tokenplane import Array, BufferSpec
from tokenplane_conformance.oracle.estimate import Values
from tokenplane_conformance.oracle.precision import ROUNDOFF

_LARGEST_INTEGER = 127
_SMALLEST_SCALE = 2.0**-64
_SCALE_BITS = 8  # The significant bits of a bfloat16.
_QUOTIENT_ERROR = 4 * ROUNDOFF["float32"]  # A quotient may be a product with an inverse.


def as_stored(spec: BufferSpec, data: Array) -> Array:
    """`data` in the buffer's NumPy dtype, rounded so that the buffer must hold it exactly."""
    data = np.asarray(data).astype(spec.numpy_dtype, copy=False)
    if spec.dtype != "int8":
        return data
    with np.errstate(all="ignore"):
        return _rounded(data.astype(np.float64)).astype(spec.numpy_dtype)


def written(vectors: Array, slack: Array) -> Values:
    """What a cache must hold once it is given `vectors`, which are known to within `slack`.

    That is exact, unless a scale or an integer may be rounded either way. The element is then within half a step.
    """
    error = slack + _QUOTIENT_ERROR * np.abs(vectors)
    least_scale, most_scale = _scales(np.abs(vectors) - error), _scales(np.abs(vectors) + error)
    has_one_integer = np.rint((vectors - error) / least_scale) == np.rint((vectors + error) / least_scale)
    is_certain = has_one_integer & (least_scale == most_scale)
    value = np.where(is_certain, _rounded(vectors), vectors)
    allowed = np.where(is_certain, 0, error + most_scale / 2)

    is_spoiled = ~np.isfinite(vectors).all(axis=-1, keepdims=True)
    is_undefined = ~np.isfinite(slack).all(axis=-1, keepdims=True)
    allowed = np.where(is_spoiled, 0, allowed)
    return np.where(is_spoiled, np.nan, value), np.where(is_undefined, np.inf, allowed)


def _rounded(vectors: Array) -> Array:
    scales = _scales(np.abs(vectors))
    rounded: Array = np.rint(vectors / scales) * scales
    return rounded


def _scales(magnitudes: Array) -> Array:
    """[..., 1]. It is NaN for a vector that is not finite."""
    exact = np.maximum(magnitudes.max(axis=-1, keepdims=True) / _LARGEST_INTEGER, _SMALLEST_SCALE)
    fraction, exponent = np.frexp(exact)
    scales = np.ldexp(np.rint(fraction * 2**_SCALE_BITS), exponent - _SCALE_BITS)
    return np.where(np.isfinite(exact), scales, np.nan)
