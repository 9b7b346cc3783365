"""The shapes that ttnn's kernels get right. It checks few of them itself, and gives wrong numbers instead."""

TILE = 32
TILE_BYTES = {"float32": 4096, "bfloat16": 2048, "bfloat8_b": 1088, "bfloat4_b": 576}
GRID_SIDE = 8
"""Shards lie within so many cores across and down, on every chip, as they do in Tenstorrent's own models."""
MAX_SHARD_TILES = 32
"""The width of one core's shard of an activation. Several of them are in L1 at once."""
SHARDED_HEAD_SIZES = (64, 128, 192, 256)
"""The rotation of a sharded head holds all of it in the eight registers."""
HEAD_SIZES = (32, 64, 128, 192, 256, 512, 576)
"""The rotation splits a head into halves of whole tiles, and has a path of its own for a single tile."""
CHUNK_ALIGNMENT = 64
"""A fill starts a page and chunked attention starts one of its chunks, so this allows pages of 32 and 64."""
DECODE_BATCH_SIZES = (1, 8, 32)
"""One tile of rows serves them all, but attention gives the sequences of a smaller batch more cores each."""
MAX_DECODE_QUERY_HEADS = 64
"""Decode attention keeps all of a row's heads in one core's L1, and refuses some counts of tiles, such as 3."""
MAX_DECODE_QUERY_WIDTH = 16384
"""The query heads times their size that fit in that L1: 64 heads of 256, or 32 of 512."""
DECODE_OUTPUT_BLOCK = 256
"""Decode attention computes a wider head in blocks of so many columns, and leaves out any that remain."""
DECODE_CHUNK = 256
"""The positions that decode attention sums at a time. It rounds after each chunk, and small chunks bias it upward."""
MAX_DECODE_CHUNK_ELEMENTS = 256 * 256
"""The positions of a chunk times the head size. Two chunks of keys and two of values lie in one core's L1."""
MAX_MERGED_WIDTH = 8192
"""The op that merges heads keeps two rows of tiles in one core's L1, which is 1 MiB at this width."""
PREFILL_LENGTHS = (64, 128, 256, 512, 1024, 2048)
MAX_PREFILL_SEQUENCES = 4
"""Chunked attention takes one start for its whole batch, so each sequence costs a call of its own."""
WINDOW_BOUNDS = 1024
"""Windowed attention reads one tile of cumulative lengths. The first is 0, and one more ends the padding."""
MAX_PACKED_HEAD_SIZE = 256
"""Windowed attention keeps chunks of queries, keys, values and results in one core's L1."""
LONG_PACKED_ROWS = 2048
"""From so many rows on, windowed attention takes large chunks."""
MAX_EXPERT_ROWS = 256
"""The rows of one sparse product. A core keeps a column of tiles for all of them in L1."""
MAX_EXPERT_RESULTS = 1 << 25
"""The elements in a sparse product's result, which has room for every expert. It allows one tile of rows at least."""
TABLE_ALIGNMENT = 8
"""A row of a page table is read in units of 32 bytes. Eight blocks are also whole chunks of decode attention."""
