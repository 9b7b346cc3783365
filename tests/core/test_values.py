"""The configuration values, buffers' specifications and page tables."""

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenplane as tp
from tokenplane import BufferSpec, InvalidInputError, PageTableUse, Purpose

INT8 = tp.QuantFormat(bits=8, group_size=4)


def resolve(block, length, blocks, chunk):
    return tp.PageTableLayout.resolve(
        block_size=block, model_max_sequence_length=length, physical_num_blocks=blocks, max_prefill_chunk_size=chunk
    )


@pytest.mark.parametrize(
    ("geometry", "widths"),
    [
        ((32, 4096, 100, 2048), (100, 104, 168)),
        ((32, 4096, 128, 2048), (128, 128, 192)),
        ((32, 3000, 1000, 2048), (94, 96, 160)),
        ((16, 1000, 7, 1), (7, 8, 8)),
    ],
)
def test_default_widths(geometry, widths):
    layout = resolve(*geometry)
    assert (layout.raw_capacity_width, layout.decode_width, layout.prefill_width) == widths


@given(st.integers(1, 64), st.integers(1, 5000), st.integers(1, 300), st.integers(1, 600))
def test_a_padded_last_chunk_fits_the_prefill_width(block, length, blocks, chunk):
    layout = resolve(block, length, blocks, chunk)
    last_real = min(length, blocks * block) - 1
    assert last_real // block == layout.raw_capacity_width - 1
    assert (last_real + chunk - 1) // block < layout.prefill_width
    assert layout.prefill_width % 8 == layout.decode_width % 8 == 0


@pytest.mark.parametrize(
    ("kind", "fields", "named"),
    [
        (tp.TraceConfig, {"mode": "prefill"}, "mode must be one of none, decode_only, all"),
        *((tp.WarmupConfig, {"prefill_seq_lens": bad}, "prefill_seq_lens") for bad in ((), (0,), (8, 8), (True,), 8)),
        (tp.WarmupConfig, {"prefill_batch_sizes": None}, "prefill_batch_sizes"),
        (tp.WarmupConfig, {"include_decode_top_k": 1}, "True or False"),
        *((tp.PagedKVCacheConfig, {"block_size": bad}, "block_size") for bad in (0, -1, True, 16.0, "16")),
        (tp.PagedKVCacheConfig, {"dtype": "int4"}, "dtype"),
        (tp.PagedKVCacheConfig, {"num_blocks": 9, "max_num_blocks": 8}, "9 is above max_num_blocks 8"),
        (
            tp.PageTableLayout,
            {"block_size": 1, "raw_capacity_width": 9, "prefill_width": 16, "decode_width": 8},
            "decode_width 8",
        ),
        (
            tp.PageTableLayout,
            {"block_size": 1, "raw_capacity_width": 9, "prefill_width": 12, "decode_width": 16},
            "prefill_width 12",
        ),
        *((BufferSpec, {"shape": bad}, "shape") for bad in ((), (0,), (2.0,), [2], (True,))),
        (BufferSpec, {"shape": (2,), "purpose": Purpose.WEIGHT}, "2 axes"),
        (BufferSpec, {"shape": (2,), "purpose": Purpose.INPUT, "scratch": True}, "cannot be scratch"),
        (BufferSpec, {"shape": (2,), "bounds": range(3)}, "int32"),
        (BufferSpec, {"shape": (2,), "dtype": "int32", "bounds": range(0)}, "non-empty"),
        (BufferSpec, {"shape": (2, 6), "purpose": Purpose.WEIGHT, "quantization": INT8}, "multiple of 4"),
        (tp.QuantFormat, {"bits": 7, "group_size": 4}, "bits"),
        (tp.Capabilities, {"weight_features": ("int3",)}, "weight_features"),
        (tp.Capabilities, {"chunk_alignment": 32}, "mixed_steps"),
        (tp.Capabilities, {"block_size_multiple": 32}, "default_block_size 16"),
        (tp.Capabilities, {"max_prefill_sequences": 2}, "mixed_steps"),
        (tp.Capabilities, {"whole_page_writes": True}, "chunk_alignment"),
        (tp.Capabilities, {"overlaps_steps": True}, '"pinned" memory'),
        (tp.Capabilities, {"default_sequences": 0}, "default_sequences"),
        (tp.Capabilities, {"default_rows": 0}, "default_rows"),
        (tp.Capabilities, {"kv_bits": 0}, "kv_bits"),
        (tp.Capabilities, {"kv_dtypes": ()}, "kv_dtypes"),
        (tp.Capabilities, {"ran_on": "cloud"}, "ran_on"),
    ],
)
def test_a_bad_value_is_refused_by_name(kind, fields, named):
    with pytest.raises(InvalidInputError, match=named):
        kind(**fields)


def test_trace_modes():
    modes = [tp.TraceConfig(mode="none"), tp.TraceConfig(), tp.TraceConfig(mode="all")]
    assert [(mode.prefill_enabled, mode.decode_enabled) for mode in modes] == [
        (False, False),
        (False, True),
        (True, True),
    ]


def test_a_warm_up_is_immutable_and_keeps_no_list_of_the_callers():
    lengths = [64, 128]
    config = tp.WarmupConfig(prefill_seq_lens=lengths)
    lengths.append(1)
    assert (config.prefill_seq_lens, config.prefill_batch_sizes) == ((64, 128), (1, 2, 4, 8, 16, 32))
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        config.include_decode_top_k = True


def test_a_cache_is_resolved_once_its_blocks_are_known():
    assert not tp.PagedKVCacheConfig(max_num_blocks=8).is_resolved()
    assert tp.PagedKVCacheConfig(max_num_blocks=8, num_blocks=np.int64(8)).is_resolved()


def request(use, first=(5, 0, 0), lengths=(9, 4, 0)):
    blocks = np.arange(10, 22).reshape(3, 4)
    return tp.PageTableRequest(
        use=use, layout=resolve(4, 16, 99, 1), blocks=blocks, first_positions=np.array(first), lengths=np.array(lengths)
    )


def test_tables_hold_own_blocks_and_never_stale_ones():
    assert request(PageTableUse.PREFILL_READ).table(0)[:, :4].tolist() == [[10, 11, 12, 0], [14, 0, 0, 0], [0] * 4]
    assert request(PageTableUse.PREFILL_WRITE).table(-1)[:, :3].tolist() == [[11, 12, -1], [14, -1, -1], [-1] * 3]


def test_a_request_past_its_pages_is_refused():
    with pytest.raises(InvalidInputError, match="5 to 17 do not fit"):
        request(PageTableUse.DECODE, lengths=(17, 4, 0))


def test_dequantizing_by_hand():
    format = tp.QuantFormat(bits=4, group_size=2, zero_points=True)
    values, scales, zeros = np.int8([[-8, 7, 1, 2]]), np.float16([[0.5, -2]]), np.int8([[-128, 1]])
    assert tp.QuantizedArray(format=format, values=values, scales=scales, zeros=zeros).dequantize().tolist() == [
        [60, 67.5, 0, -2]
    ]
    assert BufferSpec(shape=(1, 4), purpose=Purpose.WEIGHT, quantization=format).nbytes == 2 + 2 * (2 + 1)
    for parts, named in (
        ({"values": values * 2}, "from -8 to 7"),
        ({"zeros": None}, "zeros"),
        ({"scales": zeros}, "scales"),
    ):
        with pytest.raises(InvalidInputError, match=named):
            tp.QuantizedArray(**{"format": format, "values": values, "scales": scales, "zeros": zeros} | parts)
