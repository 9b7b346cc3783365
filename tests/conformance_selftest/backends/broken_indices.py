"""Faults in which an index or an offset is kept in too few bits. Each backend is right until one overflows."""

import math

import attrs
import numpy as np

from tests.conformance_selftest.backends.broken_paged import with_batch
from tests.conformance_selftest.backends.registry import caught_by, wrong
from tests.support.low_precision import rounded
from tests.support.sound_backends import Plain, Queued, Tiled, held, holding, run
from tokenplane import PageTableUse, hookimpl, kernels


def sweep_of(case, file="kernels"):
    """The id of the test that takes one dimension across its edges. `case` is "subject-dimension"."""
    return f"envelope/test_{file}.py::test_across_each_edge[{case}]"


class TiledWithoutWarmUp(Tiled):
    """Sound. `Tiled` notes a warm-up in `compute`, which a faulty kernel replaces, so this captures without one."""

    @hookimpl
    def capture_trace(self, step):
        return [step]


def low_bits(indices, bits):
    """What is left of each index in an unsigned field of that width. Padding stays -1."""
    return np.where(indices < 0, indices, indices % 2**bits)


def through_float(indices, dtype, size):
    """Each index after a round trip through `dtype`, kept below `size`."""
    return np.minimum(rounded(indices, dtype).astype(np.float64), size - 1).astype(np.int32)


def wrapped_rows(rows, stride, bits):
    """The rows that are reached if `row * stride` keeps only `bits` bits. A signed 32-bit offset keeps 31."""
    offsets = np.asarray(rows, np.int64) * stride
    return low_bits(offsets, bits) // stride


def row_elements(buffer):
    return math.prod(buffer.shape[1:])


def row_bytes(buffer):
    return buffer.spec.nbytes // buffer.shape[0]


def is_decode(k):
    return k.batch.use is PageTableUse.DECODE


# Indices


@wrong(kernels.PagedAttention, sweep_of("PagedAttention_decode-blocks"), base=Queued)
def reads_16_bit_block_ids_in_decode(k):
    if is_decode(k):
        k = with_batch(k, table=low_bits(held(k.batch.table), 16))
    run(k)


@wrong(kernels.KVWrite, sweep_of("KVWrite_prefill-blocks"), base=TiledWithoutWarmUp)
def writes_to_8_bit_block_ids_in_prefill(k):
    if not is_decode(k):
        k = with_batch(k, table=low_bits(held(k.batch.table), 8))
    run(k)


@wrong(kernels.PagedAttention, sweep_of("PagedAttention_tree-mask_width"), "tree")
def keeps_a_row_of_the_mask_in_64_bits(k):
    columns = np.arange(k.mask.shape[1]) % 64
    run(k, mask=held(k.mask)[:, columns])


@wrong(kernels.Rope, sweep_of("Rope-context"), base=TiledWithoutWarmUp)
def passes_positions_through_bfloat16(k):
    run(k, positions=through_float(held(k.positions), "bfloat16", k.cos.shape[0]))


@wrong(kernels.RopeKVWrite, sweep_of("RopeKVWrite_decode-context"), base=Queued)
def passes_positions_through_float16_when_fused(k):
    positions = through_float(held(k.keys.positions), "float16", k.keys.cos.shape[0])
    run(k.queries, positions=positions)
    run(k.keys, positions=positions)
    run(k.write)


@wrong(kernels.Embedding, sweep_of("Embedding-vocabulary"), base=TiledWithoutWarmUp)
def looks_up_16_bit_token_ids(k):
    run(k, ids=low_bits(held(k.ids), 16))


@wrong(kernels.Lora, sweep_of("Lora-adapters"))
def takes_adapter_128_for_a_negative_byte(k):
    run(k, choices=held(k.choices).astype(np.int8))


@wrong(kernels.CausalConv, sweep_of("CausalConv_decode-context"))
def takes_position_65536_for_a_new_sequence(k):
    run(with_batch(k, positions=low_bits(held(k.batch.positions), 16)))


@wrong(kernels.KVMove, sweep_of("KVMove-moves"), base=Queued)
def counts_moves_in_8_bits(k):
    run(k, live=low_bits(held(k.live), 8))


@caught_by(sweep_of("decode-blocks", "tables"))
class BuildsItsTablesIn16Bits(Plain):
    @hookimpl
    def fill_page_table(self, request):
        return low_bits(request.table(-1), 16)


# Offsets


@wrong(kernels.PagedAttention, sweep_of("PagedAttention_prefill-offset"), base=Queued)
def reads_pages_at_unsigned_32_bit_element_offsets(k):
    table = wrapped_rows(held(k.batch.table), row_elements(k.key_cache), 32)
    run(with_batch(k, table=table))


@wrong(kernels.SelectiveScan, sweep_of("SelectiveScan_decode-offset"))
def finds_states_at_unsigned_32_bit_byte_offsets(k):
    slots = wrapped_rows(held(k.batch.slots), row_bytes(k.state), 32)
    run(with_batch(k, slots=slots))


@wrong(kernels.Lora, sweep_of("Lora-offset"))
def finds_adapters_at_signed_32_bit_byte_offsets(k):
    slots = wrapped_rows(held(k.pages.slots), row_bytes(k.pages.blocks[0]), 31)
    pages = attrs.evolve(k.pages, slots=holding(k.pages.slots, slots))
    run(attrs.evolve(k, pages=pages))


@caught_by(sweep_of("paged_kv-offset", "buffers"))
class TransfersAtUnsigned32BitByteOffsets(Plain):
    """Reads wrap as writes do, so a row that is read back at once looks right."""

    @hookimpl
    def write(self, buffer, data, start):
        super().write(buffer, data, int(wrapped_rows(start, row_bytes(buffer), 32)))

    @hookimpl
    def read(self, buffer, start, stop):
        first = int(wrapped_rows(start, row_bytes(buffer), 32))
        return super().read(buffer, first, first + stop - start)


@caught_by(sweep_of("lora_pages-offset", "buffers"))
class CopiesToSigned32BitByteOffsets(Plain):
    @hookimpl
    def copy(self, source, target, source_start, target_start, count):
        first = int(wrapped_rows(target_start, row_bytes(target), 31))
        return super().copy(source, target, source_start, first, count)
