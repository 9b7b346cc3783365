"""Adapters that are read from their pages, each row choosing its own."""

import numpy as np
import pytest

import tokenplane as tp
from tokenplane import Purpose, kernels
from tokenplane_conformance.harness.adapters import MODULES, adapter_pages, lora
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_conformance.rules import needs

pytestmark = pytest.mark.lora


@pytest.mark.essential
@pytest.mark.parametrize(("inputs", "outputs"), [(576, 192), (1536, 576)])
@pytest.mark.parametrize("choices", [[1], [2, 0, -1, 1, 1, 0, -1, 2], [0] * 21 + [-1] * 2 + [1] * 9], ids=len)
def test_the_shapes_of_a_real_model(rig, inputs, outputs, choices):
    rig.run(lora(rig, adapter_pages(rig, inputs, outputs, [16, 8, 4], width=768), inputs, outputs, choices))


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
@pytest.mark.parametrize(("inputs", "outputs", "width"), [(1, 1, 1), (7, 3, 16), (33, 70, 13), (130, 17, 147)])
def test_awkward_shapes(rig, inputs, outputs, width, dtype):
    pages = adapter_pages(rig, inputs, outputs, [5, 1, 0, 18], width=width, dtype=dtype)
    for module in range(MODULES):
        choices = [3, 3, 3, 0, -1, 2, 1, 1, 0, 0, 0, 0, 0]
        rig.run(lora(rig, pages, inputs, outputs, choices, module=module, in_place=module == 1))


def test_the_largest_rank(rig):
    rig.run(lora(rig, adapter_pages(rig, 32, 32, [kernels.MAX_LORA_RANK, 65]), 32, 32, [0, 1, 0]))


def test_rows_past_the_live_ones_may_hold_anything(rig):
    kernel = lora(rig, adapter_pages(rig, 64, 32, [8, 3]), 64, 32, [0, 1, 1, 1, 1, 0], live=rig.live(3, 6))
    rig.write(kernel.x, np.full((3, 64), np.nan), 3)
    rig.run(kernel)


def test_a_row_with_no_adapter_keeps_its_bits_whatever_its_input(rig):
    kernel = lora(rig, adapter_pages(rig, 64, 32, [8, 0]), 64, 32, [-1, 1, 0, 0])
    rig.write(kernel.x, np.full((3, 64), np.nan))
    rig.run(kernel)


def test_weights_that_would_run_past_their_block_are_not_read(rig):
    pages = adapter_pages(rig, 64, 32, [8, 8, 8])
    slots = rig.contents(pages.slots).copy()
    slots[:2, 0] += 1  # These two ended their blocks.
    rig.write(pages.slots, slots)
    rig.run(lora(rig, pages, 64, 32, [0, 1, 2]))


@pytest.mark.essential
def test_one_trace_serves_every_mix_and_adapters_that_arrive_later(rig):
    pages, device = adapter_pages(rig, 64, 96, [8, 2, 16]), rig.device
    kernel = lora(rig, pages, 64, 96, [0] * 8, module=2, in_place=False)
    memory = next(memory for memory in ("pinned", "host", "device") if memory in rig.capabilities.memories)
    arriving = [
        rig.buffer(rig.normal(*block.shape, scale=0.2), Purpose.LORA_PAGES, block.dtype, memory=memory)
        for block in pages.blocks
    ]
    rig.run(kernel)
    trace = rig.cleanup.enter_context(device.capture([kernel]))
    rig.write(kernel.choices, [2, -1, 1, 0, 0, 2, -1, 1])
    rig.replay(trace, [kernel])
    for index, (source, block) in enumerate(zip(arriving, pages.blocks, strict=True)):
        streams = rig.capabilities.copy_streams
        device.wait(device.copy(source, block, stream=index % streams if streams else None))
        rig.note(block, rig.contents(source))
    rig.replay(trace, [kernel])
    for table in (pages.slots, pages.ranks, pages.scales):
        rig.write(table, rig.contents(table)[1:2], 0)
    rig.write(pages.scales, rig.normal(1, MODULES), 2)
    rig.replay(trace, [kernel])


def test_a_row_has_the_same_bits_in_any_company(rig):
    needs(rig.capabilities.batch_invariant, "it does not declare batch_invariant")
    pages, x, base, results = adapter_pages(rig, 203, 70, [13, 4]), rig.normal(1, 203), rig.normal(1, 70), []
    for choices, place in (([0], 0), ([1, 0, -1], 1), ([0] * 7, 2), ([0] * 7, 6), ([1] * 30 + [0] * 2, 31)):
        kernel = lora(rig, pages, 203, 70, choices)
        needs(rig.device.supports(kernel), "the kernel falls back, and the fallback makes no such promise")
        rig.write(kernel.x, x, place)
        rig.write(kernel.base, base, place)
        rig.run(kernel)
        results.append(rig.contents(kernel.out)[place])
        rule = "under batch_invariant a row has the same bits whatever the other rows"
        Estimate.exactly(results[0]).check(results[-1], rule, f"row {place} of {len(choices)}")
