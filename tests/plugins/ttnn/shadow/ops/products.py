"""Matrix products."""

import math

import numpy as np

from tests.plugins.ttnn.shadow.arithmetic import PASSES, Arithmetic, spilled_product
from tests.plugins.ttnn.shadow.formats import BLOCK_FLOAT_BITS, TILE
from tests.plugins.ttnn.shadow.ops.elementwise import activated
from tests.plugins.ttnn.shadow.tensors import dtype_name
from tests.plugins.ttnn.shadow.violation import require

DEFAULT_BLOCK_TILES = 2
"""An assumption about the inputs that ttnn sums in registers when it picks the program. Float32 sums ignore it."""


def linear(x, weight, *, bias=None, activation=None, transpose_a=False, transpose_b=False, call=None):
    if transpose_a:
        x = x.swapaxes(-1, -2)
    if transpose_b:
        weight = weight.swapaxes(-1, -2)
    if math.prod(weight.shape[:-2]) == 1:
        weight = weight.reshape(weight.shape[-2:])
    product = _product(x, weight, call)
    if bias is not None:
        product = product + bias
    fused = call and getattr(call.program_config, "fused_activation", None)
    return activated(product, [function for function in (fused, activation) if function is not None])


def sparse_matmul(a, b, *, sparsity, is_input_a_sparse, call=None):
    """A matrix of `b` whose entry in `sparsity` is 0 is not read, and its product is zeros."""
    require(a.shape[:2] == (b.shape[:2] if is_input_a_sparse else (1, 1)), "the shadow multiplies one run of rows")
    require(sparsity.shape == (1, 1, 1, b.shape[1]), "the sparsity is one row")
    out = np.zeros((*b.shape[:2], a.shape[2], b.shape[3]), np.float32)
    for index in np.flatnonzero(sparsity):
        out[0, index] = _product(a[0, index if is_input_a_sparse else 0], b[0, index], call)
    return out if is_input_a_sparse else out[None, None]


def _product(left, right, call):
    if call is None:
        return left @ right
    dtype = call.results[0].dtype
    arithmetic = Arithmetic.of(call, _default(call.program_config, dtype))
    block = TILE * getattr(call.program_config, "in0_block_w", DEFAULT_BLOCK_TILES)
    return spilled_product(arithmetic, left, right, block, dtype)


def _default(placement, dtype):
    """With no compute kernel config, ttnn drops to LoFi as soon as it is given a program config or a grid."""
    if dtype == "float32":
        return Arithmetic(PASSES["HiFi3"], float32_sums=True)
    is_lowered = placement is not None or dtype in BLOCK_FLOAT_BITS
    return Arithmetic(PASSES["LoFi" if is_lowered else "HiFi2"], float32_sums=False, sums_in_l1=True)


def check_product(a, b, *, compute_kernel_config=None, program_config=None, core_grid=None, device, **_):
    default = _default(program_config or core_grid, dtype_name(a))
    Arithmetic.asked(compute_kernel_config, default).check(device, b.dtype)


def check_sparse_matmul(a, b, *, program_config, device, **options):
    check_product(a, b, program_config=program_config, device=device, **options)
    require(program_config.per_core_M * TILE >= a.shape[2], "each core of a sparse product takes all its rows")


RULES = {"linear": check_product, "matmul": check_product, "sparse_matmul": check_sparse_matmul}
RETURNING = {"linear": linear, "matmul": linear, "sparse_matmul": sparse_matmul}
UNCHANGED = ("MathFidelity", "MatmulMultiCoreReuseMultiCast1DProgramConfig", "init_device_compute_kernel_config")
