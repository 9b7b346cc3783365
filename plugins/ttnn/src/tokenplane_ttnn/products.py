"""The kernels that multiply by a weight."""

import math
from collections.abc import Sequence

from tokenplane import kernels
from tokenplane_ttnn import cores, product_plans
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.limits import MAX_SHARD_TILES, TILE
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import ROW, JointResult, Matrix, Rows, join


def linear(chip: Chip, k: kernels.Linear) -> None:
    weight: Matrix = k.weight.handle
    bias = None if k.bias is None else k.bias.handle.form(ROW)
    if weight.joint is None:
        product = _multiply(chip, k.x.handle, weight, bias, k.out.handle.memory, [weight.spec.shape[0]])
    else:  # Its columns lie among those of other weights, which are computed in vain.
        whole = _multiply(chip, k.x.handle, weight.joint, None, "device", weight.joint.widths)
        first, stop = weight.columns.start, weight.columns.stop
        product = ttnn.slice(cores.interleaved(chip, whole), [0, 0, 0, first], [1, 1, whole.shape[2], stop])
        if bias is not None:
            product = ttnn.add(product, bias)
    k.out.handle.store(product)


def multi_linear(chip: Chip, k: kernels.MultiLinear) -> None:
    """Queries, keys and values are one product. Others stay apart, since a split would cost more than it saves."""
    joint = join(chip, [part.weight.handle for part in k.linears]) if _could_be_attention(k) else None
    if joint is None:
        for part in k.linears:
            linear(chip, part)
        return
    biases = [part.bias.handle.form(ROW) for part in k.linears if part.bias is not None]
    bias = ttnn.concat(biases, dim=3, memory_config=chip.dram) if biases else None
    first = k.linears[0]
    product = _multiply(chip, first.x.handle, joint, bias, first.out.handle.memory, joint.widths)
    result = JointResult(chip, product, joint.widths)
    for index, part in enumerate(k.linears):
        part.out.handle.store_part(result, index)


def head_linear(chip: Chip, k: kernels.HeadLinear) -> None:
    weight = k.weight.handle.stacked(k.heads)
    product = ttnn.matmul(
        k.x.handle.heads(k.weight.shape[1]),
        weight,
        dtype=ttnn.bfloat16,
        memory_config=chip.memories[k.out.handle.memory],
        compute_kernel_config=chip.product_arithmetic(weight),
    )
    k.out.handle.store(product)


def _could_be_attention(k: kernels.MultiLinear) -> bool:
    """Whether the outputs have the shapes of queries, keys and values. The results are right whatever they are."""
    if len(k.linears) != 3 or len({part.bias is None for part in k.linears}) != 1:
        return False
    queries, keys, values = (part.out.shape[1] for part in k.linears)
    return keys == values and keys % TILE == 0 and queries % keys == 0


def _multiply(chip: Chip, x: Rows, weight: Matrix, bias: Tensor | None, memory: str, widths: Sequence[int]) -> Tensor:
    """The product, sharded or else in `memory`. `widths` are those of the outputs that it holds side by side."""
    tensor, rows = weight.single(), x.spec.shape[0]
    common = {"dtype": ttnn.bfloat16, "compute_kernel_config": chip.product_arithmetic(tensor)}
    if not weight.is_banked:
        return ttnn.linear(x.rows(), tensor, bias=bias, memory_config=chip.memories[memory], **common)
    if rows > TILE:
        settings = product_plans.prefill_settings(chip, weight.format, rows)
        product = ttnn.linear(x.rows(), tensor, program_config=settings, memory_config=chip.memories[memory], **common)
    else:
        inputs, shard_width = x.shards(), _output_shard_width(chip, widths)
        settings = product_plans.decode_settings(chip, weight.format, cores.shard_width(inputs), shard_width)
        sharded = ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG
        product = ttnn.linear(inputs, tensor, program_config=settings, memory_config=sharded, **common)
        if sum(widths) % shard_width:  # Other ops need equal shards.
            product = cores.interleaved(chip, product, memory)
    if bias is None:
        return product
    # Inside the op a bias would be read as if it were banked too.
    return ttnn.add(product, bias, memory_config=product.memory_config())


def _output_shard_width(chip: Chip, widths: Sequence[int]) -> int:
    if len(widths) == 1 and (count := cores.cores_for_width(chip, widths[0])):
        return widths[0] // count
    # The narrowest shard that holds columns of only one output, since it may have to hold a part of only one head.
    narrowest: int = math.ceil(sum(widths) / (TILE * chip.grid.x * chip.grid.y))
    for tiles in range(narrowest, MAX_SHARD_TILES + 1):
        if math.gcd(*widths) % (tiles * TILE) == 0:
            return tiles * TILE
    return narrowest * TILE
