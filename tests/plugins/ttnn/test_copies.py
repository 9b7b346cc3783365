"""Blocks and weights move on the chip, with programs that were compiled before the captures."""

import types

import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.ttnn.test_device import put
from tests.plugins.ttnn.test_engine import PROMPTS, greedy, mean_error
from tests.plugins.ttnn.test_fast_forms import WIDTH
from tokenplane import Purpose
from tokenplane_conformance.harness.tiny_model import VOCABULARY
from tokenplane_engine import SamplingParams

rng = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["bfloat16", "bfloat8_b"])
def test_once_a_cache_is_zeroed_any_block_is_written_copied_and_read_with_no_new_program(ttnn, dtype):
    with tp.open_device("ttnn", options={"kv_dtype": dtype}, fallback=False) as device:
        expected = np.zeros((9, 2, 32, 64))
        cache = put(device, expected, Purpose.PAGED_KV)
        programs = ttnn.device.num_program_cache_entries()
        for source, target in ((3, 8), (7, 0)):
            expected[source] = expected[target] = rng.integers(-7, 8, expected.shape[1:])
            device.write(cache, expected[source][None], start=source)
            ttnn.calls.clear()
            device.copy(cache, cache, source_start=source, target_start=target, count=1)
            assert ttnn.calls["from_device"] == 0
        np.testing.assert_array_equal(device.read(cache, start=2, stop=8), expected[2:8])
        np.testing.assert_array_equal(device.read(cache), expected)
        assert ttnn.device.num_program_cache_entries() == programs


def test_a_long_run_of_blocks_is_copied_and_read(device):
    expected = rng.integers(-7, 8, (262, 1, 32, 32))
    cache = put(device, expected, Purpose.PAGED_KV)
    device.copy(cache, cache, source_start=1, target_start=132, count=130)
    np.testing.assert_array_equal(device.read(cache, start=132), expected[1:131])


@pytest.mark.parametrize("outputs", [40, WIDTH], ids=["interleaved", "banked"])
def test_a_whole_weight_is_copied_on_the_chip_and_a_part_of_one_through_the_host(ttnn, device, outputs):
    data = rng.integers(-7, 8, (outputs, WIDTH))
    source, target = put(device, data, Purpose.WEIGHT), put(device, -data, Purpose.WEIGHT)
    device.copy(source, target, count=8)
    np.testing.assert_array_equal(device.read(target), np.vstack([data[:8], -data[8:]]))
    ttnn.calls.clear()
    device.copy(source, target)
    assert ttnn.calls == {"copy": 1}
    np.testing.assert_array_equal(device.read(target), data)


@pytest.mark.slow
def test_forks_and_bound_heads_leave_the_traces_as_they_are(ttnn, open_llm, tiny):
    negated = {"lm_head.weight": -tiny.weights["lm_head.weight"]}
    with open_llm(max_num_batched_tokens=64, max_lm_heads=1) as llm:
        llm.bind_lm_head(0, negated["lm_head.weight"])
        programs = ttnn.device.num_program_cache_entries()
        ttnn.calls.clear()
        llm.generate(PROMPTS[1], SamplingParams(beam_width=3, max_tokens=4, ignore_eos=True))
        llm.generate(PROMPTS[3], SamplingParams(n=3, seed=0, max_tokens=3, ignore_eos=True, logit_bias={5: 1.0}))
        own, bound = llm.generate(PROMPTS[1::2], [greedy(3, logprobs=VOCABULARY, lm_head=head) for head in (None, 0)])
        assert (ttnn.device.num_program_cache_entries(), ttnn.calls["begin_trace_capture"]) == (programs, 0)
    with_head = types.SimpleNamespace(config=tiny.config, weights=tiny.weights | negated, oracle=tiny.oracle)
    assert max(mean_error(tiny, [own]), mean_error(with_head, [bound])) < 0.02
