"""Matrix products."""

import math

import numpy as np

from tests.plugins.ttnn.shadow.formats import TILE
from tests.plugins.ttnn.shadow.ops.elementwise import activated
from tests.plugins.ttnn.shadow.violation import require


def linear(x, weight, *, bias=None, activation=None, transpose_a=False, transpose_b=False, call=None):
    if transpose_a:
        x = x.swapaxes(-1, -2)
    if transpose_b:
        weight = weight.swapaxes(-1, -2)
    if math.prod(weight.shape[:-2]) == 1:
        weight = weight.reshape(weight.shape[-2:])
    product = x @ weight
    if bias is not None:
        product = product + bias
    fused = call and getattr(call.program_config, "fused_activation", None)
    return activated(product, [function for function in (fused, activation) if function is not None])


def sparse_matmul(a, b, *, sparsity, is_input_a_sparse):
    """A matrix of `b` whose entry in `sparsity` is 0 is not read, and its product is zeros."""
    require(a.shape[:2] == (b.shape[:2] if is_input_a_sparse else (1, 1)), "the shadow multiplies one run of rows")
    require(sparsity.shape == (1, 1, 1, b.shape[1]), "the sparsity is one row")
    out = np.zeros((*b.shape[:2], a.shape[2], b.shape[3]), np.float32)
    for index in np.flatnonzero(sparsity):
        out[0, index] = a[0, index if is_input_a_sparse else 0] @ b[0, index]
    return out if is_input_a_sparse else out[None, None]


def check_sparse_matmul(a, b, *, program_config, **_):
    require(program_config.per_core_M * TILE >= a.shape[2], "each core of a sparse product takes all its rows")


RULES = {"sparse_matmul": check_sparse_matmul}
RETURNING = {"linear": linear, "matmul": linear, "sparse_matmul": sparse_matmul}
UNCHANGED = ("MathFidelity", "MatmulMultiCoreReuseMultiCast1DProgramConfig", "init_device_compute_kernel_config")
