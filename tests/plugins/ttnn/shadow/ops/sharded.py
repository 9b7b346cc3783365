"""The ops of a decode step whose activations are sharded in L1, and the rules for sharded operands.

These kernels work out for themselves on which core or bank a tile lies. Where the shards are elsewhere, the mock
device accepts the call, and a chip reads whatever is there.
"""

import math

import numpy as np

from tests.plugins.ttnn.shadow.formats import TILE
from tests.plugins.ttnn.shadow.ops.paged_cache import update_cache
from tests.plugins.ttnn.shadow.tensors import dtype_name
from tests.plugins.ttnn.shadow.violation import require


def split_row_heads(x, *, num_heads, num_kv_heads, overlap_qk_coregrid=True):
    """A row is the query heads, then the key heads, then the value heads. Each result is [1, rows, heads, size]."""
    heads = x.reshape(1, x.shape[2], num_heads + 2 * num_kv_heads, -1)
    return tuple(np.split(heads, [num_heads, num_heads + num_kv_heads], axis=2))


def merge_row_heads(x, *, num_heads):
    """The result has a whole tile of rows, and the op does not write those past the last of `x`."""
    _, rows, _, size = x.shape
    merged = np.full((1, 1, TILE, num_heads * size), np.nan, np.float32)
    merged[0, 0, :rows] = x[0, :, :num_heads].reshape(rows, -1)
    return merged


def update_both_caches(key_cache, keys, value_cache, values, **places):
    update_cache(key_cache, keys, **places)
    update_cache(value_cache, values, **places)


def cores_of(tensor):
    """The (row, column) of each core or bank that holds a shard, in the order of the shards."""
    ranges = tensor.memory_config().shard_spec.grid.ranges()
    return sorted(
        (y, x)
        for part in ranges
        for y in range(part.start.y, part.end.y + 1)
        for x in range(part.start.x, part.end.x + 1)
    )


def shard_shape(tensor):
    return tuple(tensor.memory_config().shard_spec.shape)


def is_rectangle(cores):
    rows, columns = (set(axis) for axis in zip(*cores, strict=True))
    return len(cores) == (max(rows) - min(rows) + 1) * (max(columns) - min(columns) + 1)


def require_equal_column_shards(x):
    require(x.is_sharded() and shard_shape(x)[0] == TILE, "a width-sharded operand is one tile of rows")
    require(shard_shape(x)[1] * len(cores_of(x)) == x.shape[3], "each core of a width-sharded operand has a full shard")


def require_a_core_for_each_row(x):
    _, rows, heads, size = x.shape
    require(x.is_sharded() and len(cores_of(x)) == rows, "sharded heads have one core for each row")
    require(shard_shape(x) == (math.ceil(heads / TILE) * TILE, size), "a core holds all the heads of its row")


def check_split(x, *, num_heads, num_kv_heads, overlap_qk_coregrid=True, **_):
    require(dtype_name(x) == "bfloat16" and x.shape[2] <= TILE, "the decode split takes one tile of bfloat16 rows")
    require(num_heads <= TILE, "the decode split places the heads within one tile of rows")
    require(x.shape[3] % ((num_heads + 2 * num_kv_heads) * TILE) == 0, "a head is whole tiles")
    require_equal_column_shards(x)
    if not overlap_qk_coregrid:
        size, shard_width = x.shape[3] // (num_heads + 2 * num_kv_heads), shard_shape(x)[1]
        starts_shards = (num_heads * size) % shard_width == (num_kv_heads * size) % shard_width == 0
        require(starts_shards, "keys and values start a shard if the keys go to other cores")


def check_merge(x, *, num_heads, **_):
    require_a_core_for_each_row(x)
    require(num_heads <= x.shape[2] <= TILE, "the decode merge reads the heads from one tile of rows")
    require(is_rectangle(cores_of(x)) and cores_of(x)[0] == (0, 0), "the decode merge reads the first rectangle")


def check_both_updates(key_cache, keys, value_cache, values, **_):
    for cache, new in ((key_cache, keys), (value_cache, values)):
        require_a_core_for_each_row(new)
        require(new.shape[2] == cache.shape[1], "an update has the heads of its cache")
    require(not set(cores_of(keys)) & set(cores_of(values)), "keys and values are on different cores")


def check_rotation(x, cos, sin, *, is_decode_mode=False, **_):
    if not is_decode_mode:
        return
    require_a_core_for_each_row(x)
    require(is_rectangle(cores_of(x)), "the decode rotation runs on every core of the rectangle around its operand")
    require(x.shape[3] <= 8 * TILE, "the decode rotation holds a head in eight registers")
    for table in (cos, sin):
        require(table.is_sharded() and cores_of(table) == cores_of(x), "a row's angles are on the core of its heads")
        require(tuple(table.shape) == (1, x.shape[1], 1, x.shape[3]), "there is one row of angles for each row")


def check_decode_attention(queries, *_, program_config, **__):
    if queries.is_sharded():
        require_a_core_for_each_row(queries)
        across = program_config.compute_with_storage_grid_size.x
        first_cores = [divmod(row, across) for row in range(queries.shape[1])]
        require(cores_of(queries) == first_cores, "sharded queries are on the first cores of attention's grid")


def check_norm(x, *, program_config=None, **_):
    if not x.is_sharded():
        return
    require_equal_column_shards(x)
    grid = program_config.compute_with_storage_grid_size
    whole_grid = [(row, column) for row in range(grid.y) for column in range(grid.x)]
    require(cores_of(x) == whole_grid, "a sharded norm's operand fills its grid")


def check_product(x, weight, *, bias=None, program_config=None, device, **_):
    if not weight.is_sharded():
        return
    banks = device.dram_grid_size().x
    bank_tiles = math.ceil(weight.shape[3] / (TILE * banks))
    require(shard_shape(weight) == (weight.shape[2], bank_tiles * TILE), "a sharded weight is spread over all banks")
    require(bias is None or bias.is_sharded(), "the bias of a sharded weight is read from the banks in the same way")
    kind = type(program_config).__name__
    if kind == "MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig":
        require_equal_column_shards(x)
        require(shard_shape(x)[1] % (program_config.in0_block_w * TILE) == 0, "a shard of inputs is whole blocks")
    else:
        require(kind == "MatmulMultiCoreReuseMultiCastProgramConfig", "only two kinds of product read sharded weights")
        require(program_config.per_core_N >= bank_tiles, "a core takes at least the columns that one bank holds")
        require(program_config.out_block_w == program_config.per_core_N, "a sharded weight is one block across")


RETURNING = {
    "experimental.nlp_concat_heads_decode": merge_row_heads,
    "experimental.nlp_create_qkv_heads_decode": split_row_heads,
}
IN_PLACE = {"experimental.paged_fused_update_cache": ((0, 2), update_both_caches)}
RULES = {
    "experimental.nlp_concat_heads_decode": check_merge,
    "experimental.nlp_create_qkv_heads_decode": check_split,
    "experimental.paged_fused_update_cache": check_both_updates,
    "experimental.rotary_embedding_hf": check_rotation,
    "linear": check_product,
    "matmul": check_product,
    "rms_norm": check_norm,
    "transformer.paged_scaled_dot_product_attention_decode": check_decode_attention,
}
UNCHANGED = (
    "BufferType", "CoreRange", "CoreRangeSet", "L1_WIDTH_SHARDED_MEMORY_CONFIG",
    "LayerNormShardedMultiCoreProgramConfig", "MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig",
    "MatmulMultiCoreReuseMultiCastProgramConfig", "MemoryConfig", "ShardSpec", "TensorMemoryLayout",
)  # fmt: skip
