"""What a weight may lose in one of a backend's own formats, of which only the bits are known."""

import math

import numpy as np

from tokenplane import Array
from tokenplane_conformance.oracle.estimate import Estimate

RULE = "a weight in an own format is kept about as exactly as its bits allow"


def kept_in(bits: float, matrix: Array) -> Estimate:
    """Allow one step of signed integers of so many whole bits, whose scale is rounded up to a power of two.

    The format's groups may lie along either axis, so the scale is that of the matrix's largest weight.
    """
    step = float(np.abs(matrix).max()) * 2.0 ** (2 - math.floor(bits))
    return Estimate(matrix.astype(np.float64), np.full(matrix.shape, step))
