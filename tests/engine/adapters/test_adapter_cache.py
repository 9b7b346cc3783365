"""The two tiers: their geometry, each field of their configuration, and adapters moving through them."""

import shutil
import threading

import attrs
import numpy as np
import pytest
import safetensors.numpy

import tokenplane as tp
from tests.support.sound_backends import Queued
from tests.support.stand_ins import Fault, Gate, Recorder
from tests.support.tiny_adapters import save_adapter
from tests.support.tiny_models import greedy, random_tokens, tokens_of
from tokenplane import InvalidInputError, LoraCacheConfig, OutOfMemoryError, Purpose, UnsupportedError, hookimpl
from tokenplane_engine.adapters.layout import PageFormat, TierPlan
from tokenplane_engine.adapters.tier import Tier

# The tiny model's seven projections have 192, 128, 128, 192, 256, 256 and 256 inputs plus outputs, in two layers.
SLOTS_AT_RANK_8 = 2 * 8 * 1408 // 128


@pytest.fixture(scope="module")
def many(tiny, tmp_path_factory):
    """200 adapters of rank 8, each a page."""
    root, rng = tmp_path_factory.mktemp("many"), np.random.default_rng(0)
    first = save_adapter(tiny, root / "first")
    tensors = safetensors.numpy.load_file(first / "adapter_model.safetensors")
    for index in range(200):
        shutil.copytree(first, root / str(index))
        own = {name: rng.normal(0, 0.1, tensor.shape).astype(np.float32) for name, tensor in tensors.items()}
        safetensors.numpy.save_file(own, root / f"{index}/adapter_model.safetensors")
    return [root / str(index) for index in range(200)]


def tiers(host, device, **shared):
    return [
        LoraCacheConfig(memory_type="host", total_num_pages=host, **shared),
        LoraCacheConfig(total_num_pages=device, **shared),
    ]


class Transfers(Recorder):
    @hookimpl
    def write(self, buffer, data):
        if buffer.spec.purpose is Purpose.LORA_PAGES:
            self.calls.append(("write", (buffer.spec.name, len(data), bool(data.any()))))

    @hookimpl
    def copy(self, count, stream):
        self.calls.append(("copy", (count, stream)))


@pytest.mark.parametrize(
    ("ranks", "pages"),
    [([64, 64], 2), ([32, 32, 64], 2), ([32, 32, 64, 24], 3), ([60, 1, 1, 1, 1], 2), ([60, 1, 1, 1, 64, 1], 4)],
)
def test_modules_are_placed_in_order_and_never_span_pages(ranks, pages):
    format = PageFormat(dtype="float32", slots_per_page=80, page_width=16)
    assert len(format.place(20 * rank for rank in ranks).used) == pages


def test_pages_come_from_blocks_and_go_back():
    config = LoraCacheConfig(total_num_pages=8, max_pages_per_block=6)
    with tp.open_device("reference") as device:
        format = PageFormat(dtype="float32", slots_per_page=4, page_width=8)
        tier = Tier(device, TierPlan(config, "device", False), format, "test")
        assert [block.shape for block in tier.blocks] == [(24, 8), (8, 8)]
        for owner, count in (("one", 1), ("seven", 7)):
            tier.pin(owner, count)
            tier.claim(owner, count)
        assert sorted(tier.pages["one"] + tier.pages["seven"]) == list(range(8))
        assert not tier.has_room("next", 1)
        released = tier.pages["one"]
        tier.unpin("one", 1)
        assert not tier.has_room("next", 2)
        assert tier.claim("next", 1) == released


def test_the_default_sizes_follow_the_model(open_llm):
    host, device = open_llm(max_lora_rank=8, max_num_seqs=5).lora_cache
    assert device == LoraCacheConfig(
        dtype="float16", total_num_pages=5, max_pages_per_block=8, slots_per_page=SLOTS_AT_RANK_8, page_width=128
    )
    assert host == attrs.evolve(device, memory_type="pinned", total_num_pages=1024, max_pages_per_block=24)
    assert all(field.name in repr(host) for field in attrs.fields(LoraCacheConfig))
    assert open_llm(max_lora_rank=512).lora_cache[1].slots_per_page == 512 * 256 // 128


def test_each_field_reaches_the_hooks(open_llm, many):
    shared, seen = {"dtype": "bfloat16", "slots_per_page": 150, "page_width": 50}, Transfers()
    host = LoraCacheConfig(memory_type="host", total_num_pages=5, max_pages_per_block=3, **shared)
    device = LoraCacheConfig(total_num_pages=6, max_pages_per_block=4, num_copy_streams=3, init_to_zero=True)
    llm = open_llm(max_lora_rank=8, lora_cache=[device, host], extensions=[seen])
    blocks = [(s.memory, s.dtype, s.shape) for s in seen.of("allocate") if s.purpose is Purpose.LORA_PAGES]
    assert blocks == [
        (m, "bfloat16", (150 * n, 50)) for m, n in (("host", 3), ("host", 2), ("device", 4), ("device", 2))
    ]
    assert seen.of("write") == [("lora.device.0", 600, False), ("lora.device.1", 300, False)]
    llm.generate("hi", greedy(2), lora=many[0])
    # A layer's modules take 31, 21, 21, 31, 41, 41 and 41 slots.
    assert seen.of("copy") == [(145, 0), (134, 1), (134, 2), (41, 0)]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"lora_cache": LoraCacheConfig(total_num_pages=1), "max_lora_rank": 16}, InvalidInputError, "use 2 or more"),
        ({"lora_cache": LoraCacheConfig(slots_per_page=15)}, InvalidInputError, "slots_per_page is 15"),
        ({"lora_cache": LoraCacheConfig(num_copy_streams=5)}, UnsupportedError, "num_copy_streams 5"),
        ({"lora_cache": LoraCacheConfig(memory_type="pinned"), "backend": "torch"}, UnsupportedError, "memory pinned"),
        ({"lora_cache": [LoraCacheConfig(), LoraCacheConfig()]}, InvalidInputError, "twice"),
        (
            {"lora_cache": [tiers(1, 1, page_width=8)[0], LoraCacheConfig(page_width=9)]},
            InvalidInputError,
            "page_width",
        ),
        ({"lora_cache": LoraCacheConfig(), "max_lora_rank": 0}, InvalidInputError, "max_lora_rank"),
        ({"lora_cache": LoraCacheConfig(total_num_pages=2**31 - 1)}, OutOfMemoryError, "total_num_pages"),
    ],
)
def test_an_impossible_cache_is_refused_at_the_start(open_llm, settings, error, message):
    with pytest.raises(error, match=message):
        open_llm(**{"max_lora_rank": 8} | settings)


class Lagging(Queued):
    """Its copies on streams only happen when something waits."""

    declared = {"kv_dtypes": ("float32",)}  # noqa: RUF012


@pytest.mark.parametrize("backend", ["cpu", Lagging], ids=str)
def test_200_adapters_churn_through_a_device_tier_of_4(open_llm, many, backend):
    count = 200 if backend == "cpu" else 8
    rng, settings = np.random.default_rng(0), {"backend": backend, "max_lora_rank": 8}
    order = [*range(count), *rng.integers(count, size=count // 2)]
    prompts = [random_tokens(rng.integers(1, 12), seed=index) for index in order]
    params, loras = [greedy(int(rng.integers(2, 14))) for _ in order], [many[index] for index in order]
    roomy = open_llm(**settings, lora_cache=tiers(count, count))
    expected = [roomy.generate([p], s, lora=a)[0] for p, s, a in zip(prompts, params, loras, strict=True)]
    checked = [] if backend == "cpu" else ["check"]
    llm = open_llm(**settings, lora_cache=tiers(count, 4), block_size=4, num_blocks=14, extensions=checked)
    assert tokens_of(llm.generate(prompts, params, lora=loras)) == tokens_of(expected)
    stats, cache = llm.stats(), llm._engine.adapters
    assert stats.adapter_loads == count <= stats.adapter_evictions + 4
    assert stats.preemptions > 0
    assert (stats.free_adapter_pages, stats.free_blocks, cache.host_tier.pinned_pages) == (4, 14, 0)
    assert sorted(page for pages in cache.device_tier.pages.values() for page in pages) == [0, 1, 2, 3]
    assert sum(map(len, cache.host_tier.pages.values())) == count


def test_the_least_recently_used_idle_adapter_goes(open_llm, many):
    seen = Transfers()
    llm, copied = open_llm(max_lora_rank=8, lora_cache=tiers(3, 2), extensions=[seen]), []
    for index in (0, 1, 0, 2, 0, 1, 3, 0, 2):
        before = len(seen.of("copy")), llm.stats().adapter_loads
        llm.generate("hi", greedy(1), lora=many[index])
        copied.append((len(seen.of("copy")) - before[0], llm.stats().adapter_loads - before[1]))
    assert copied == [(1, 1), (1, 1), (0, 0), (1, 1), (0, 0), (1, 0), (1, 1), (1, 0), (1, 1)]


def test_a_full_host_tier_refuses_the_request_that_does_not_fit(open_llm, many):
    llm = open_llm(max_lora_rank=8, lora_cache=tiers(2, 1))
    results = llm.generate(["hi"] * 4, greedy(3), lora=[many[0], many[1], many[2], many[0]], return_errors=True)
    assert [isinstance(result, OutOfMemoryError) for result in results] == [False, False, True, False]
    assert "cache is full" in str(results[2])
    assert llm.generate("hi", greedy(3), lora=many[2])[0].outputs[0].finish_reason == "length"


def test_requests_run_while_an_adapter_loads_and_one_that_waits_can_be_cancelled(open_llm, many, monkeypatch):
    disk, pack = threading.Event(), PageFormat.pack
    monkeypatch.setattr(PageFormat, "pack", lambda *arguments: disk.wait(60) and pack(*arguments))
    llm = open_llm(max_lora_rank=8)
    slow, dropped = (llm.submit("hi", greedy(3), lora=adapter) for adapter in many[:2])
    assert len(llm.generate("hi", greedy(20))[0].outputs[0].token_ids) == 20
    dropped.cancel()
    assert dropped.result(60).outputs[0].finish_reason == "cancelled"
    assert not slow.done()
    disk.set()
    assert len(slow.result(60).outputs[0].token_ids) == 3
    assert (llm.stats().adapter_loads, llm._engine.adapters.host_tier.pinned_pages) == (1, 0)


def test_a_stream_of_one_adapters_requests_does_not_starve_another(open_llm, many):
    gate = Gate()
    gate.opened.set()
    llm = open_llm(max_lora_rank=8, lora_cache=tiers(2, 1), extensions=[gate])
    llm.generate(["hi"] * 2, greedy(1), lora=many[:2])
    gate.opened.clear()
    first = llm.submit("hi", greedy(30), lora=many[0])
    gate.reached.wait(60)
    other, later = llm.submit("hi", greedy(2), lora=many[1]), llm.submit("hi", greedy(2), lora=many[0])
    gate.opened.set()
    later.result(60)
    assert first.done()
    assert other.done()


def test_a_failed_copy_fails_one_request_and_leaks_nothing(open_llm, many):
    llm = open_llm(max_lora_rank=8, lora_cache=tiers(2, 1), extensions=[Fault("copy", RuntimeError("no link"))])
    failed, base = llm.generate(["hi"] * 2, greedy(3), lora=[many[0], None], return_errors=True)
    assert "no link" in str(failed)
    assert len(base.outputs[0].token_ids) == 3
    assert llm.generate("hi", greedy(9), lora=many[0]) == open_llm(max_lora_rank=8).generate(
        "hi", greedy(9), lora=many[0]
    )
