"""Faults in the kernel over adapter pages."""

import attrs
import numpy as np

from tests.conformance_selftest.backends.registry import caught_by, wrong
from tests.support.low_precision import rounded
from tests.support.sound_backends import Plain, held, holding, run
from tokenplane import hookimpl, kernels

LORA = "kernels/test_lora.py"


def with_pages(k, **contents):
    changed = {name: holding(getattr(k.pages, name), data) for name, data in contents.items()}
    return attrs.evolve(k, pages=attrs.evolve(k.pages, **changed))


@wrong(kernels.Lora, LORA)
def gives_each_pair_of_rows_one_adapter(k):
    run(k, choices=held(k.choices)[::2].repeat(2)[: k.x.shape[0]])


@wrong(kernels.Lora, LORA)
def takes_no_adapter_for_the_first(k):
    run(k, choices=held(k.choices).clip(0))


@wrong(kernels.Lora, LORA)
def scales_every_module_as_the_first(k):
    run(with_pages(k, scales=held(k.pages.scales)[:, :1].repeat(k.pages.scales.shape[1], axis=1)))


@wrong(kernels.Lora, LORA)
def stops_at_rank_64(k):
    run(with_pages(k, ranks=held(k.pages.ranks).clip(0, 64)))


@wrong(kernels.Lora, LORA)
def rounds_its_input_to_float16(k):
    run(k, x=rounded(held(k.x), "float16"))


@wrong(kernels.Lora, f"{LORA}::test_a_row_with_no_adapter_keeps_its_bits_whatever_its_input")
def multiplies_by_zero_where_there_is_no_adapter(k):
    run(k)
    held(k.out)[:] += 0 * held(k.x).sum(axis=1, keepdims=True)


@wrong(kernels.Lora, f"{LORA}::test_weights_that_would_run_past_their_block_are_not_read")
def reads_on_into_the_next_block(k):
    joined = np.concatenate([held(block) for block in k.pages.blocks])
    block = holding(k.pages.blocks[0], joined)
    block.spec = attrs.evolve(block.spec, shape=joined.shape)
    run(attrs.evolve(k, pages=attrs.evolve(k.pages, blocks=(block,))))


@caught_by(f"{LORA}::test_one_trace_serves_every_mix_and_adapters_that_arrive_later")
class FreezesTheAdapterTablesInATrace(Plain):
    @hookimpl
    def capture_trace(self, step):
        return [with_pages(k, ranks=held(k.pages.ranks).copy()) for k in step.kernels]
