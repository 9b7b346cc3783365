"""The shadow's decode ops, and its rules for sharded operands.

ttnn has no golden function for these ops. So they are compared with their prefill twins, and with the definition of
a page table. Each call that a rule refuses here is one that the mock device accepts.
"""

import numpy as np
import pytest

from tests.plugins.ttnn.shadow.ops import heads, sharded
from tests.plugins.ttnn.shadow.violation import Violation

rng = np.random.default_rng(0)


def test_the_decode_split_is_the_prefill_split_with_rows_first():
    x, counts = rng.standard_normal((1, 1, 5, 10 * 64)), {"num_heads": 6, "num_kv_heads": 2}
    twins = heads.split_heads(x, transpose_k_heads=False, **counts)
    for found, twin in zip(sharded.split_row_heads(x, **counts), twins, strict=True):
        np.testing.assert_array_equal(found, twin.swapaxes(1, 2))


def test_the_decode_merge_is_the_prefill_merge_and_leaves_its_other_rows_unwritten():
    x = rng.standard_normal((1, 5, 6, 64), np.float32)
    merged = sharded.merge_row_heads(x, num_heads=6)
    np.testing.assert_array_equal(merged[:, :, :5], heads.merge_heads(x.swapaxes(1, 2)))
    assert np.isnan(merged[:, :, 5:]).all()


def test_the_fused_update_writes_one_slot_of_each_cache_for_each_live_row():
    caches, new = np.zeros((2, 4, 2, 32, 64)), rng.standard_normal((2, 1, 2, 2, 64))
    places = {"update_idxs_tensor": np.array([-1, 37]), "page_table": np.array([[0, 1], [2, 3]])}
    sharded.update_both_caches(caches[0], new[0], caches[1], new[1], **places)
    expected = np.zeros_like(caches)
    expected[:, 3, :, 5] = new[:, 0, 1]
    np.testing.assert_array_equal(caches, expected)


class Tensors:
    def __init__(self, ttnn):
        self._ttnn = ttnn

    def plain(self, *shape, dtype="bfloat16"):
        ttnn = self._ttnn
        layout = ttnn.TILE_LAYOUT if dtype == "bfloat16" else ttnn.ROW_MAJOR_LAYOUT
        return self._new(shape, dtype, layout, ttnn.DRAM_MEMORY_CONFIG)

    def sharded(self, shape, kind, shard, cores, *, first_row=0, memory="L1"):
        """`cores` are in one row of the grid."""
        ttnn = self._ttnn
        row = ttnn.CoreRange(ttnn.CoreCoord(0, first_row), ttnn.CoreCoord(cores - 1, first_row))
        spec = ttnn.ShardSpec(ttnn.CoreRangeSet({row}), shard, ttnn.ShardOrientation.ROW_MAJOR)
        config = ttnn.MemoryConfig(getattr(ttnn.TensorMemoryLayout, kind), getattr(ttnn.BufferType, memory), spec)
        return self._new(shape, "bfloat16", ttnn.TILE_LAYOUT, config)

    def row_heads(self, heads, first_row):
        return self.sharded((1, 8, heads, 64), "HEIGHT_SHARDED", (32, 64), 8, first_row=first_row)

    def banked(self, tiles_in_a_bank):
        banks, width = self._ttnn.device.dram_grid_size().x, 32 * tiles_in_a_bank
        return self.sharded((1, 1, 64, banks * width), "WIDTH_SHARDED", (64, width), banks, memory="DRAM")

    def _new(self, shape, dtype, layout, config):
        ttnn = self._ttnn
        return ttnn.allocate_tensor_on_device(ttnn.Shape(shape), getattr(ttnn, dtype), layout, ttnn.device, config)


@pytest.fixture
def tensors(ttnn, device):
    return Tensors(ttnn)


def test_angles_on_other_cores_than_their_heads_are_refused(ttnn, tensors):
    angles = tensors.row_heads(1, first_row=0)
    with pytest.raises(Violation, match="on the core of its heads"):
        ttnn.experimental.rotary_embedding_hf(tensors.row_heads(4, first_row=1), angles, angles, is_decode_mode=True)


def test_queries_on_other_cores_than_attentions_first_are_refused(ttnn, tensors):
    cache, grid = tensors.plain(8, 2, 32, 64), ttnn.CoreCoord(8, 4)
    with pytest.raises(Violation, match="first cores of attention's grid"):
        ttnn.transformer.paged_scaled_dot_product_attention_decode(
            tensors.row_heads(4, first_row=1),
            cache,
            cache,
            page_table_tensor=tensors.plain(8, 8, dtype="int32"),
            cur_pos_tensor=tensors.plain(8, dtype="int32"),
            program_config=ttnn.SDPAProgramConfig(
                compute_with_storage_grid_size=grid, q_chunk_size=256, k_chunk_size=256, exp_approx_mode=False
            ),
            compute_kernel_config=ttnn.init_device_compute_kernel_config(
                ttnn.device.arch(), math_fidelity=ttnn.MathFidelity.HiFi4, math_approx_mode=False
            ),
            memory_config=ttnn.DRAM_MEMORY_CONFIG,
        )


@pytest.mark.parametrize(
    ("block_tiles", "has_bias", "words"), [(2, False, "one block across"), (4, True, "bias of a sharded weight")]
)
def test_a_prefill_product_that_would_misread_a_banked_weight_is_refused(ttnn, tensors, block_tiles, has_bias, words):
    weight = tensors.banked(tiles_in_a_bank=2)
    settings = ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(
        compute_with_storage_grid_size=ttnn.CoreCoord(8, 2),
        in0_block_w=1,
        out_subblock_h=1,
        out_subblock_w=1,
        out_block_h=1,
        out_block_w=block_tiles,
        per_core_M=1,
        per_core_N=4,
        transpose_mcast=False,
        fused_activation=None,
    )
    bias = tensors.plain(1, 1, 1, weight.shape[3]) if has_bias else None
    arithmetic = ttnn.init_device_compute_kernel_config(
        ttnn.device.arch(), math_fidelity=ttnn.MathFidelity.HiFi3, fp32_dest_acc_en=True, packer_l1_acc=True
    )
    with pytest.raises(Violation, match=words):
        ttnn.linear(
            tensors.plain(1, 1, 64, 64), weight, bias=bias, program_config=settings, compute_kernel_config=arithmetic
        )
