"""A mixture of experts, on ttnn's sparse product.

That op skips whole experts, and not single rows. So a run of rows goes through every expert that any of them
chose, and each row then keeps the results of its own choices.
"""

import math
from typing import Any

from tokenplane import Buffer, kernels
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.limits import MAX_EXPERT_RESULTS, MAX_EXPERT_ROWS, TILE
from tokenplane_ttnn.routing import route
from tokenplane_ttnn.rowwise import activate
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import Form

_ROW_PER_EXPERT = Form("bfloat16", True, lambda bias, experts: bias.reshape(1, experts, 1, -1))


def experts(chip: Chip, k: kernels.Experts) -> None:
    x, weights = k.x.handle.rows(), route(chip, k)
    rows, width = k.x.shape
    results_per_row = len(k.held) * max(width, k.down.shape[1])
    run = max(TILE, min(MAX_EXPERT_ROWS, MAX_EXPERT_RESULTS // results_per_row) // TILE * TILE)
    parts = [_mix(chip, k, _cut(x, start, run), _cut(weights, start, run)) for start in range(0, rows, run)]
    k.out.handle.store(parts[0] if len(parts) == 1 else ttnn.concat(parts, dim=2))


def _cut(tensor: Tensor, start: int, count: int) -> Tensor:
    """At most `count` rows, from `start` on."""
    _, _, rows, width = tensor.shape
    if rows <= count:
        return tensor
    return ttnn.slice(tensor, [0, 0, start, 0], [1, 1, min(start + count, rows), width])


def _mix(chip: Chip, k: kernels.Experts, x: Tensor, weights: Tensor) -> Tensor:
    """The output for one run of rows."""
    held, rows = len(k.held), x.shape[2]
    needed = ttnn.to_layout(ttnn.max(ttnn.nez(weights), dim=2, keepdim=True), ttnn.ROW_MAJOR_LAYOUT)

    def project(inputs: Tensor, matrix: Buffer, bias: Buffer | None) -> Tensor:
        stack = matrix.handle.stacked(held)
        # `nnz` is left out: the op hangs if that is not the exact count of the experts that are needed.
        product = ttnn.sparse_matmul(
            inputs,
            stack,
            sparsity=needed,
            is_input_a_sparse=inputs is not x,  # Each expert has hidden rows of its own, and all share `x`.
            program_config=_split_over_cores(chip, rows, stack),
            dtype=ttnn.bfloat16,
            memory_config=chip.dram,
            compute_kernel_config=chip.product_arithmetic(stack),
        )
        product = ttnn.reshape(product, (1, held, rows, stack.shape[3]))
        return product if bias is None else ttnn.add(product, bias.handle.form(_ROW_PER_EXPERT, held))

    hidden = project(x, k.up, k.up_bias)
    if k.gate is None:
        hidden = activate(k.function, hidden, chip.dram)
    elif k.clamp is None:
        hidden = ttnn.multiply(activate(k.function, project(x, k.gate, k.gate_bias), chip.dram), hidden)
    else:
        hidden = _clamped_gate(k.clamp, project(x, k.gate, k.gate_bias), hidden)

    factors = ttnn.permute(weights, (0, 3, 2, 1))  # [1, held, rows, 1]
    weighted = ttnn.multiply(project(hidden, k.down, k.down_bias), factors)
    # A factor of 0 does not remove the NaN or infinity that another row's expert may give.
    weighted = ttnn.where(ttnn.nez(factors), weighted, 0.0)
    return ttnn.sum(weighted, dim=1, keepdim=True, compute_kernel_config=chip.float32_sums)


def _clamped_gate(clamp: kernels.ClampedGate, gate: Tensor, up: Tensor) -> Tensor:
    limit = float(clamp.limit)
    gate = ttnn.clamp(gate, max=limit)
    gated = ttnn.multiply(gate, ttnn.sigmoid(ttnn.multiply(gate, float(clamp.alpha))))
    return ttnn.multiply(gated, ttnn.add(ttnn.clamp(up, min=-limit, max=limit), 1.0))


def _split_over_cores(chip: Chip, rows: int, stack: Tensor) -> Any:
    """The sparse product has no default settings. Each core computes some columns of tiles, for all rows."""
    row_tiles, input_tiles, output_tiles = (math.ceil(size / TILE) for size in (rows, stack.shape[2], stack.shape[3]))
    # The cores that have work must fill a rectangle.
    rectangles = {x * y: (x, y) for x in range(1, chip.grid.x + 1) for y in range(1, chip.grid.y + 1)}
    per_core = 1
    while (cores := math.ceil(output_tiles / per_core)) not in rectangles:
        per_core += 1
    return ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(
        compute_with_storage_grid_size=ttnn.CoreCoord(*rectangles[cores]),
        in0_block_w=math.gcd(input_tiles, 4),
        out_subblock_h=1,
        out_subblock_w=1,
        out_block_h=row_tiles,
        out_block_w=1,
        per_core_M=row_tiles,
        per_core_N=per_core,
        fuse_batch=False,
        mcast_in0=True,
    )
