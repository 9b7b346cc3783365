"""Sizes at which ttnn's ops run out of L1 or refuse, and real ones that are large in several dimensions at once."""

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.ttnn.test_device import indices, put
from tokenplane import BufferSpec, PageTableUse, Purpose, kernels
from tokenplane_ttnn.sdk import translated

BLOCK_SIZE = 64
VOCABULARY, CONTEXT = 262_400, 131_072


def empty(device, *shape, purpose=Purpose.ACTIVATION, dtype="bfloat16"):
    return device.allocate(BufferSpec(shape=shape, dtype=dtype, purpose=purpose))


def attention(device, *, heads, kv_heads, head_size, sequences=1, rows_each=1, context=512):
    blocks, rows = context // BLOCK_SIZE, sequences * rows_each
    batch = kernels.PagedBatch(
        positions=indices(device, np.tile(np.arange(rows_each), sequences), range(-1, context)),
        starts=indices(device, np.arange(sequences + 1) * rows_each, range(rows + 1)),
        table=indices(device, np.zeros((sequences, blocks), np.int32), range(-1, blocks)),
        use=PageTableUse.DECODE if rows_each == 1 else PageTableUse.PREFILL_READ,
    )
    keys, values = (empty(device, blocks, kv_heads, BLOCK_SIZE, head_size, purpose=Purpose.PAGED_KV) for _ in range(2))
    queries, out = (empty(device, rows, heads * head_size) for _ in range(2))
    return kernels.PagedAttention(queries=queries, key_cache=keys, value_cache=values, batch=batch, out=out, scale=0.1)


@pytest.mark.parametrize(("heads", "size"), [(43, 256), (129, 128), (2, 16_384)])
def test_heads_that_are_too_wide_to_merge_at_once_keep_their_order(device, heads, size):
    signs = np.random.default_rng(0).choice([-1, 1], (3, heads * size))
    x, out = put(device, 4 * signs), empty(device, *signs.shape)
    device.launch(kernels.RmsNorm(x=x, weight=put(device, np.ones(size), Purpose.CONSTANT), eps=1e-6, out=out))
    np.testing.assert_array_equal(device.read(out), signs)


@pytest.mark.parametrize(("heads", "rows_each", "is_supported"), [(64, 1, True), (65, 1, False), (65, 64, True)])
def test_only_decode_is_declined_past_64_query_heads(device, heads, rows_each, is_supported):
    kernel = attention(device, heads=heads, kv_heads=1, head_size=64, rows_each=rows_each)
    assert device.supports(kernel) == is_supported


@pytest.mark.parametrize(
    ("heads", "head_size", "decodes"), [(32, 512, True), (33, 512, False), (16, 576, False), (128, 576, False)]
)
def test_wide_heads_are_native_in_prefill_and_in_some_decodes(ttnn, device, heads, head_size, decodes):
    ttnn.traces.computes = False
    prefill, decode = (attention(device, heads=heads, kv_heads=1, head_size=head_size, rows_each=n) for n in (64, 1))
    assert device.supports(decode) == decodes
    for kernel in (prefill, decode) if decodes else (prefill,):
        device.launch(attrs.evolve(kernel, sinks=empty(device, heads, purpose=Purpose.CONSTANT)))
    assert sum(count for name, count in ttnn.calls.items() if "attention" in name) == 1 + decodes


@pytest.mark.parametrize("rows", [1, 64])
def test_a_column_is_summed_and_spread_by_products_with_one_output_and_one_input(device, rows):
    data = np.random.default_rng(0).integers(-3, 4, (rows, 40))
    total, spread = empty(device, rows, 1), empty(device, rows, 40)
    device.launch(kernels.Linear(x=put(device, data), weight=put(device, np.ones((1, 40)), Purpose.WEIGHT), out=total))
    device.launch(kernels.Linear(x=total, weight=put(device, np.ones((40, 1)), Purpose.WEIGHT), out=spread))
    np.testing.assert_array_equal(device.read(spread), np.tile(data.sum(axis=1, keepdims=True), 40))


@pytest.mark.parametrize("width", [1, 40, 50_257, 262_144])
def test_a_constant_row_is_gathered_into_every_row(device, width):
    row, out = np.arange(width)[None] % 251, empty(device, 3, width)
    constant = put(device, row, Purpose.CONSTANT)
    device.launch(kernels.Gather(x=constant, indices=indices(device, [0] * 3, range(1)), out=out))
    np.testing.assert_array_equal(device.read(out), np.tile(row, (3, 1)))


@pytest.mark.parametrize("kind", ["circular", "dataflow"])
def test_an_op_that_overflows_l1_is_out_of_memory(kind):
    reason = f"Statically allocated {kind} buffers grow to 1514848 B which is beyond max L1 size of 1499136 B"
    with pytest.raises(tp.OutOfMemoryError, match="beyond max L1 size"), translated("a step"):
        raise RuntimeError(f"TT_THROW @ file.cpp:1: tt::exception\ninfo:\n{reason}")


# The next tests compute no values. They show that ttnn builds the programs, within the chip's memories.


@pytest.mark.parametrize(("sequences", "rows_each"), [(1, 1), (32, 1), (1, 2048), (4, 512)])
def test_ttnn_accepts_the_widest_attention_over_a_long_context(ttnn, device, sequences, rows_each):
    ttnn.traces.computes = False
    step = {"sequences": sequences, "rows_each": rows_each, "context": CONTEXT}
    device.launch(attention(device, heads=64, kv_heads=8, head_size=256, **step))
    attention_calls = sum(count for name, count in ttnn.calls.items() if "attention" in name)
    assert attention_calls == (1 if rows_each == 1 else sequences)


@pytest.mark.parametrize("rows", [1, 2048])
def test_ttnn_accepts_the_ends_of_a_model_with_a_large_vocabulary(ttnn, device, rows):
    ttnn.traces.computes = False
    width = 5376  # Gemma 3 27B's.
    table = empty(device, VOCABULARY, width, purpose=Purpose.EMBEDDING)
    head = empty(device, VOCABULARY, width, purpose=Purpose.WEIGHT)
    hidden, logits = empty(device, rows, width), empty(device, rows, VOCABULARY)
    device.launch(kernels.Embedding(table=table, ids=indices(device, [0] * rows, range(VOCABULARY)), out=hidden))
    device.launch(kernels.Linear(x=hidden, weight=head, out=logits))
    device.launch(kernels.Argmax(x=logits, out=empty(device, rows, dtype="int32")))
    assert [ttnn.calls[name] for name in ("embedding", "linear", "argmax")] == [1, 1, 1]
