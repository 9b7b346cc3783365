"""The RMS norm, alone or after a sum, and the layer norm."""

from tokenplane import kernels
from tokenplane_ttnn import cores
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.limits import TILE
from tokenplane_ttnn.rowwise import add
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import ROW, Rows

_SUBBLOCK_TILES = (4, 3, 2, 1)  # The registers hold four tiles of float32.


def rms_norm(chip: Chip, k: kernels.RmsNorm) -> None:
    x: Rows = k.x.handle
    (size,), memory = k.weight.shape, chip.memories[k.out.handle.memory]
    if x.has_row_heads(size):  # The op takes no height-sharded operand.
        heads = cores.interleaved(chip, x.row_heads(size), "l1")
        k.out.handle.store_row_heads(_norm(chip, k, heads, memory_config=memory))
    elif rectangle := _sharing_cores(chip, k):
        k.out.handle.store(_sharded_norm(chip, k, *rectangle))
    else:
        k.out.handle.store(_norm(chip, k, x.heads(size), memory_config=memory))


def add_rms_norm(chip: Chip, k: kernels.AddRmsNorm) -> None:
    """Two programs, since ttnn's norm of a sum does not return the sum. The first leaves it where the second reads."""
    if rectangle := _sharing_cores(chip, k.norm):
        shards = cores.width_shards(chip, k.norm.x.shape[1], rectangle[0] * rectangle[1])
        k.add.out.handle.store(ttnn.add(k.add.x.handle.any_rows(), k.add.y.handle.any_rows(), memory_config=shards))
    else:
        add(chip, k.add)
    rms_norm(chip, k.norm)


def layer_norm(chip: Chip, k: kernels.LayerNorm) -> None:
    x = k.x.handle.rows()
    if k.x.shape[1] % TILE:  # The op multiplies the rest of the last tile by 0, so that must be finite.
        x = ttnn.fill_implicit_tile_padding(x, 0.0)
    normed = ttnn.layer_norm(
        x,
        weight=k.weight.handle.form(ROW),
        bias=None if k.bias is None else k.bias.handle.form(ROW),
        epsilon=float(k.eps),
        compute_kernel_config=chip.float32_sums,
        memory_config=chip.memories[k.out.handle.memory],
    )
    k.out.handle.store(normed)


def _sharing_cores(chip: Chip, k: kernels.RmsNorm) -> tuple[int, int] | None:
    """The rectangle of cores that share a norm of whole rows. Unsharded, one core would take a tile of rows alone."""
    rows, width = k.x.shape
    if rows > TILE or k.weight.shape != (width,):
        return None
    count = cores.cores_for_width(chip, width)
    return cores.rectangle_of(chip, count) if count else None


def _sharded_norm(chip: Chip, k: kernels.RmsNorm, across: int, down: int) -> Tensor:
    shards = cores.width_shards(chip, k.x.shape[1], across * down)
    x = k.x.handle.shards(shards)
    tiles = cores.shard_width(x) // TILE
    settings = ttnn.LayerNormShardedMultiCoreProgramConfig(
        compute_with_storage_grid_size=ttnn.CoreCoord(across, down),
        subblock_w=next(count for count in _SUBBLOCK_TILES if tiles % count == 0),
        block_h=1,
        block_w=tiles,
        inplace=False,
    )
    return _norm(chip, k, x, memory_config=shards, program_config=settings)


def _norm(chip: Chip, k: kernels.RmsNorm, x: Tensor, **settings: object) -> Tensor:
    weight = k.weight.handle.form(ROW)
    return ttnn.rms_norm(x, weight=weight, epsilon=float(k.eps), compute_kernel_config=chip.float32_sums, **settings)
