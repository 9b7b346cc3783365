"""Each field of the configuration values, set on `LLM`, changes the hook calls."""

import attrs
import pytest

from tests.support.stand_ins import Fault, Recorder
from tests.support.tiny_models import greedy, random_tokens
from tokenplane import (
    InvalidInputError,
    OutOfMemoryError,
    PagedKVCacheConfig,
    PageTableLayout,
    PluginError,
    Purpose,
    TokenplaneError,
    TraceConfig,
    UnsupportedError,
    WarmupConfig,
    hookimpl,
    kernels,
)
from tokenplane_engine.llm import Internals
from tokenplane_reference import ReferenceBackend

BLOCK_BYTES = 2 * 2 * 2 * 16 * 16 * 2  # Layers, K and V, heads, slots, head size, float16.


@pytest.fixture
def watch(open_llm):
    def make(**settings):
        recorder = Recorder()
        recorder.contract_version = 1  # So the host samples. test_overlap.py has the device do it.
        return open_llm(extensions=[recorder], **settings), recorder

    return make


def caches(recorder):
    return {(s.shape, s.dtype, s.memory) for s in recorder.of("allocate") if s.purpose is Purpose.PAGED_KV}


@pytest.mark.parametrize(
    ("mode", "phases"), [("none", []), ("decode_only", ["decode"]), ("all", ["prefill", "decode"])]
)
def test_the_trace_mode_picks_what_is_captured_and_replayed(watch, mode, phases):
    llm, recorder = watch(trace=TraceConfig(mode=mode))
    assert not recorder.of("capture_trace")
    llm.generate([[1, 2, 3]], greedy(5))
    assert [phase for phase, *_ in recorder.of("capture_trace")] == phases
    assert len(recorder.of("replay_trace")) == 4 * ("decode" in phases) + ("prefill" in phases)
    assert bool(recorder.of("launch")) == (mode != "all")


def test_a_trace_is_keyed_by_padded_shape_not_by_live_rows(watch):
    llm, recorder = watch()
    for count in (5, 6, 8):
        llm.generate([[1, 2]] * count, greedy(3))
    assert recorder.of("capture_trace") == [("decode", 8, 8, "argmax")]


@pytest.mark.parametrize(
    ("params", "read"),
    [
        ({}, {"best"}),
        ({"temperature": 1, "top_k": 9}, {"candidates", "probabilities"}),
        ({"logit_bias": {1: 2}}, {"logits"}),
    ],
)
def test_logits_leave_the_device_only_when_they_must(watch, params, read):
    llm, recorder = watch()
    llm.generate([[1]], greedy(5, **params))
    assert set(recorder.of("read")) == read


@pytest.mark.parametrize(
    ("config", "prefills"),
    [
        (WarmupConfig(), {(128, 1), (256, 2)}),
        (WarmupConfig(prefill_seq_lens=[10, 24]), {(10, 1), (24, 1), (20, 2), (48, 2)}),
        (WarmupConfig(prefill_batch_sizes=[2, 64]), {(256, 2)}),
        (WarmupConfig(include_decode_top_k=True), {(128, 1), (256, 2)}),
    ],
)
def test_a_warm_up_captures_the_shapes_that_it_names(watch, config, prefills):
    llm, recorder = watch(warmup=config, trace="all", max_num_seqs=2)
    paths = ["lm_head", "argmax"] + ["top_k"] * config.include_decode_top_k
    expected = {("decode", size, size, path) for size in (1, 2) for path in paths}
    expected |= {("prefill", *shape, path) for shape in prefills for path in ("lm_head", "top_k")}
    assert sorted(recorder.of("capture_trace")) == sorted(expected)
    llm.generate([random_tokens(9)], greedy(3))
    assert len(recorder.of("capture_trace")) == len(expected)


def test_a_warm_up_runs_every_shape_then_captures_decode_then_prefill(watch):
    _, recorder = watch(warmup=WarmupConfig(), trace="all", max_num_seqs=2)
    order = [
        name if name == "launch" else call[0] for name, call in recorder.calls if name in ("launch", "capture_trace")
    ]
    assert order == sorted(order, key=["launch", "decode", "prefill"].index)


def test_a_warm_up_can_be_retried_and_then_does_nothing(open_llm):
    recorder = Recorder()
    llm = open_llm(extensions=[recorder, Fault("capture_trace", OutOfMemoryError("full"))], max_num_seqs=1)
    with pytest.raises(OutOfMemoryError):
        llm.warmup()
    llm.warmup()
    assert len(recorder.of("capture_trace")) == 3  # With and without argmax, and what advances a repeated step.
    recorder.calls.clear()
    llm.warmup()
    assert recorder.calls == []


def test_a_warm_up_leaves_no_mark_on_cached_pages(open_llm):
    llm, prompt = open_llm(num_blocks=3, trace="all"), random_tokens(47)
    first = llm.generate([prompt], greedy(1, logprobs=5))
    llm.warmup()
    assert llm.generate([prompt], greedy(1, logprobs=5)) == first
    assert llm.stats().prefix_hit_tokens == 32


def test_a_failed_capture_runs_eagerly_and_is_counted(open_llm):
    llm = open_llm(extensions=[Fault("capture_trace", OutOfMemoryError("full"))])
    assert llm.generate([[1, 2]], greedy(5)) == open_llm().generate([[1, 2]], greedy(5))
    assert (llm.stats().trace_misses, llm.stats().trace_replays) == (4, 0)


@pytest.mark.parametrize(
    ("settings", "cache"),
    [
        ({}, ((32 * 44, 2, 16, 16), "float16", "device")),
        ({"kv_cache": PagedKVCacheConfig(block_size=7)}, ((32 * 100, 2, 7, 16), "float16", "device")),
        ({"kv_cache": PagedKVCacheConfig(max_num_blocks=9)}, ((9, 2, 16, 16), "float16", "device")),
        ({"kv_cache": PagedKVCacheConfig(num_blocks=5, max_num_blocks=9)}, ((5, 2, 16, 16), "float16", "device")),
        ({"kv_cache": PagedKVCacheConfig(dtype="bfloat16"), "num_blocks": 5}, ((5, 2, 16, 16), "bfloat16", "device")),
        ({"kv_cache": PagedKVCacheConfig(memory_config="pinned", num_blocks=5)}, ((5, 2, 16, 16), "float16", "pinned")),
        ({"kv_cache_memory_bytes": 6 * BLOCK_BYTES + 1}, ((6, 2, 16, 16), "float16", "device")),
        ({"block_size": 4, "num_blocks": 5, "kv_cache_dtype": "float32"}, ((5, 2, 4, 16), "float32", "device")),
    ],
)
def test_the_cache_configuration_shapes_its_allocation(watch, settings, cache):
    llm, recorder = watch(**settings)
    assert caches(recorder) == {cache}
    assert llm.kv_cache.is_resolved()
    assert llm.kv_cache.num_blocks == cache[0][0]


def test_the_pool_is_sized_from_free_memory(open_llm):
    small, large = (open_llm(backend_options={"memory_bytes": size << 20}).kv_cache.num_blocks for size in (10, 12))
    assert large - small == (2 << 20) // 2 // BLOCK_BYTES


@pytest.mark.parametrize(
    ("length", "blocks", "chunk", "widths"),
    [(700, 10, 64, (10, 16, 16)), (300, 100, 512, (10, 32, 16)), (700, 100, 8, (22, 24, 24))],
)
def test_the_limits_set_the_page_tables_widths(watch, length, blocks, chunk, widths):
    llm, recorder = watch(block_size=32, max_model_len=length, num_blocks=blocks, max_num_batched_tokens=chunk)
    llm.generate([[1, 2, 3]], greedy(2))
    raw, prefill, decode = widths
    layout = PageTableLayout(block_size=32, raw_capacity_width=raw, prefill_width=prefill, decode_width=decode)
    assert {request.layout for request in recorder.of("fill_page_table")} == {layout} == {llm.page_layout}
    tables = {spec.name: spec.shape[1] for spec in recorder.of("allocate") if "_table" in spec.name}
    assert tables == {"prefill_write_table.0": prefill, "prefill_read_table.0": prefill, "decode_table.0": decode}


@pytest.mark.parametrize(
    ("policy", "purposes"), [("none", set()), ("kv", {"paged_kv"}), ("activations", {"activation"})]
)
def test_an_l2_policy_is_applied_and_changes_no_result(watch, policy, purposes):
    llm, recorder = watch(backend="reference", l2_policy=policy)
    assert {applied.buffer.spec.purpose.value for applied in recorder.of("apply_l2_policy")} == purposes
    plain, _ = watch(backend="reference")
    assert llm.generate("hi", greedy(4, logprobs=2)) == plain.generate("hi", greedy(4, logprobs=2))


class NoRope(ReferenceBackend):
    contract_version = 1

    @hookimpl
    def supports(self, kernel):
        return super().supports(kernel) and not isinstance(kernel, kernels.Rope | kernels.Argmax | kernels.TopK)


def test_a_fallback_is_counted_or_refused_and_the_host_samples_for_a_device_that_cannot(open_llm):
    llm = open_llm(backend=NoRope)
    assert llm.generate("hi", greedy(5)) == open_llm(backend="reference").generate("hi", greedy(5))
    assert llm.stats().fallbacks == 5 * 2 * 2  # Steps, layers, queries and keys.
    with pytest.raises(UnsupportedError, match="Rope"):
        open_llm(backend=NoRope, fallback=False)


@pytest.mark.parametrize(
    ("settings", "kind", "named"),
    [
        ({"block_size": 0}, InvalidInputError, "block_size"),
        ({"num_blocks": True}, InvalidInputError, "num_blocks"),
        ({"num_blocks": 10**12}, OutOfMemoryError, "num_blocks"),
        ({"num_blocks": 5, "kv_cache_memory_bytes": 10**6}, InvalidInputError, "give one"),
        ({"kv_cache_memory_bytes": 10}, InvalidInputError, "less than one block"),
        ({"block_size": 8, "kv_cache": PagedKVCacheConfig(block_size=16)}, InvalidInputError, "given twice"),
        ({"num_blocks": 8, "kv_cache": PagedKVCacheConfig(max_num_blocks=4)}, InvalidInputError, "max_num_blocks"),
        ({"kv_cache": PagedKVCacheConfig(memory_config="l1")}, UnsupportedError, "l1"),
        ({"kv_cache_dtype": "fp8"}, InvalidInputError, "kv_cache_dtype"),
        ({"max_model_len": 701}, InvalidInputError, "limit of 700"),
        ({"max_num_seqs": 16, "max_num_batched_tokens": 8}, InvalidInputError, "max_num_seqs"),
        ({"trace": "prefill"}, InvalidInputError, "prefill"),
        ({"quantization": "awq"}, InvalidInputError, "quantization"),
        ({"l2_policy": "weights"}, InvalidInputError, "l2_policy"),
        ({"warmup": True}, InvalidInputError, "WarmupConfig"),
        ({"threads": 0}, InvalidInputError, "threads"),
        ({"threads": 1, "backend_options": {"threads": 2}}, InvalidInputError, "given twice"),
        ({"backend_options": {"colour": 1}}, InvalidInputError, "colour"),
        ({"backend": "abacus"}, PluginError, "abacus"),
        ({"backend": "cpu:1"}, PluginError, "cpu:1"),
    ],
    ids=str,
)
def test_an_impossible_setting_is_refused_by_name(open_llm, settings, kind, named):
    with pytest.raises(TokenplaneError, match=named) as caught:
        open_llm(**settings)
    assert type(caught.value) is kind


def packing(**declared):
    class Packing(ReferenceBackend):
        @hookimpl
        def capabilities(self):
            return attrs.evolve(super().capabilities(), **declared)

    return Packing


def test_a_cache_is_sized_by_the_bits_that_the_backend_stores(open_llm):
    settings = {"kv_cache_dtype": "float16", "kv_cache_memory_bytes": 17 * BLOCK_BYTES}
    assert open_llm(backend=packing(kv_bits=8.5), **settings).kv_cache.num_blocks == 32


def test_weights_are_budgeted_by_the_bits_that_the_backend_stores(open_llm):
    # The tiny model's matrices, but for the embedding, have 166,080 elements, and the rest takes 0.1 MB.
    backend = packing(weight_bits=8, quantization_remedy="its own packing")
    with pytest.raises(OutOfMemoryError, match=r"need 0\.3 MB .* or its own packing"):
        open_llm(backend=backend, backend_options={"memory_bytes": 1000})


@pytest.mark.parametrize(("quantization", "rows"), [(None, 64), ("int8", 128), ("int4", 256)])
def test_narrower_weights_allow_a_longer_default_step(open_llm, quantization, rows):
    with open_llm() as probe:
        step_work = 100 * Internals.of(probe).model.layer_parameters
    llm = open_llm(backend=packing(step_work=step_work), quantization=quantization)
    assert Internals.of(llm).engine.runner.limits.max_rows == rows
