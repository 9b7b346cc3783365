"""Steps that overlap, sampling on the device, and what crosses between the host and the device in a step."""

import logging
import threading

import attrs
import numpy as np
import pytest

from tests.support.fake_backends import Spy
from tests.support.overlapping import Overlapping
from tests.support.server_process import until
from tests.support.stand_ins import Rigid
from tests.support.tiny_models import EOS, VOCAB, greedy, random_tokens, save_model, tokens_of
from tokenplane import DeviceLostError, Purpose, TokenplaneError, WarmupConfig, hookimpl, kernels
from tokenplane_cpu import CpuBackend
from tokenplane_engine import SamplingParams
from tokenplane_engine.llm import Internals

ORDINARY = [
    greedy(12),
    greedy(12, temperature=0.9, top_p=0.8, top_k=40, min_p=0.01, seed=1),
    greedy(12, repetition_penalty=1.4, presence_penalty=0.3, frequency_penalty=0.2, logprobs=20),
    greedy(12, temperature=1.0, seed=2, logit_bias={70: 3.0}, prompt_logprobs=2),
    SamplingParams(temperature=0.7, seed=3, max_tokens=12, grammar="start: /[a-z]{30}/"),
    SamplingParams(temperature=0, max_tokens=12, min_tokens=9, logit_bias={EOS: 100}),
    greedy(12, n=3),
]
MODEST = {"max_num_seqs": 32, "max_num_batched_tokens": 2048}
PROMPTS = [[5 + index, *random_tokens(3 * index + 2)] for index in range(len(ORDINARY))]


class Watcher(Spy):
    contract_version = 2

    @hookimpl
    def launch(self, kernel):
        self.calls.append(("launch", kernel))


class RigidSampling(Rigid):
    """It samples, and refuses any buffer after its first capture."""

    contract_version = 2


@pytest.fixture
def open_overlapping(open_llm):
    return lambda **settings: open_llm(backend=Overlapping, threads=1, **settings)


@pytest.mark.parametrize("backend", [CpuBackend, Overlapping, RigidSampling])
def test_no_row_of_logits_is_read_in_an_ordinary_step(open_llm, backend):
    llm = open_llm(backend=backend, extensions=[watcher := Watcher()])
    llm.generate(PROMPTS, ORDINARY)
    widths = {buffer.shape[1:] for buffer, _, _ in watcher.of("read") if buffer.spec.purpose is Purpose.ACTIVATION}
    assert widths == {(), (21,)}


def test_the_device_samples_what_the_host_would(open_llm):
    on_device, on_host = (open_llm(extensions=given).generate(PROMPTS, ORDINARY) for given in ([], [Spy()]))
    for ours, theirs in zip(on_device, on_host, strict=True):
        for own, other in zip(ours.outputs, theirs.outputs, strict=True):
            assert (own.token_ids, own.text, own.finish_reason) == (other.token_ids, other.text, other.finish_reason)
        scores = [
            [*(result.prompt_logprobs or [])[1:], *(result.outputs[0].logprobs or [])] for result in (ours, theirs)
        ]
        for own, other in zip(*scores, strict=True):
            assert list(own) == list(other)
            assert own == pytest.approx(other, abs=1e-5)


def test_each_step_is_submitted_before_the_last_one_is_read(open_llm, open_overlapping):
    llm = open_overlapping()
    params = [attrs.evolve(each, prompt_logprobs=None, n=1) for each in ORDINARY]
    assert llm.generate(PROMPTS, params) == open_llm().generate(PROMPTS, params)
    assert llm.stats().steps == 12
    assert llm.device.backend.reads_ahead_of_a_step >= 11


def test_an_output_that_stops_keeps_nothing_of_the_row_that_was_run_in_vain(open_llm, open_overlapping):
    plain, llm = open_llm(block_size=4), open_overlapping(block_size=4)
    prompt = random_tokens(6)
    (whole,) = tokens_of(plain.generate([prompt], greedy(12)))
    for stop in dict.fromkeys(whole):
        params = greedy(12, stop_token_ids=[stop], logprobs=1)
        (result,) = llm.generate([prompt], params)
        assert [result] == plain.generate([prompt], params)
        follow_up = [[*prompt, *result.outputs[0].token_ids, 7, 8, 9]]
        assert llm.generate(follow_up, greedy(3, logprobs=1)) == plain.generate(follow_up, greedy(3, logprobs=1))
    assert llm.stats().free_blocks == llm.stats().total_blocks


def test_a_cancelled_output_holds_no_pending_token(open_llm, open_overlapping):
    llm, submitted, pieces = open_overlapping(), threading.Event(), []

    def cancel_at_the_third():
        submitted.wait()
        pieces.append(None)
        if len(pieces) == 3:
            handle.cancel()

    handle = llm.submit([5, 6], greedy(50), notify=cancel_at_the_third)
    submitted.set()
    (output,) = handle.result().outputs
    assert (output.finish_reason, [output.token_ids]) == (
        "cancelled",
        tokens_of(open_llm().generate([[5, 6]], greedy(3))),
    )


class Poisoner:
    """Makes the first row's logits NaN once."""

    contract_version = 2

    def __init__(self):
        self.armed = True

    @hookimpl
    def device_opened(self, device):
        self._device = device

    @hookimpl
    def launch(self, kernel):
        if self.armed and isinstance(kernel, kernels.Sample):
            self.armed = False
            self._device.write(kernel.x, np.full((1, VOCAB), np.nan))


@pytest.mark.parametrize("length", [1, 6])
def test_logits_that_are_not_finite_fail_one_request_and_serve_no_prefix(open_llm, open_overlapping, length):
    llm = open_overlapping(block_size=4, extensions=[Poisoner()])
    prompts, params = [[5, *random_tokens(12)], [6, 7]], greedy(length, temperature=1, seed=1)
    failed, other = llm.generate(prompts, params, return_errors=True)
    assert isinstance(failed, TokenplaneError)
    assert "non-finite logits" in str(failed)
    assert [*llm.generate(prompts[:1], params), other] == open_llm(block_size=4).generate(prompts, params)
    assert llm.stats().prefix_hit_tokens == 0


def test_a_decode_step_sends_only_the_entries_of_a_page_table_that_changed(open_overlapping):
    llm = open_overlapping(block_size=4, extensions=[watcher := Watcher()])
    prompts = [random_tokens(length) for length in range(8, 16)]
    llm.generate(prompts, greedy(2))
    watcher.calls.clear()
    llm.generate(prompts, greedy(40))
    names = [buffer.spec.name for buffer, _, _ in watcher.of("write")]
    assert not [name for name in names if name.endswith("_table.0")]
    assert names.count("decode_table.0.updates") == 39
    assert names.count("tokens") == 2  # The prompts, and then the first step that the device feeds.


def test_more_penalised_outputs_than_rows_of_counts_each_get_their_own(open_llm, open_overlapping):
    params = [greedy(5 + index, frequency_penalty=1.5, logit_bias={65 + index: 4.0}) for index in range(len(PROMPTS))]
    llm = open_overlapping(max_num_seqs=2, block_size=4, num_blocks=9)
    assert llm.generate(PROMPTS, params) == open_llm().generate(PROMPTS, params)


def test_an_older_extension_is_shown_every_step_and_the_user_is_told_the_cost(open_overlapping, caplog):
    with caplog.at_level(logging.WARNING, "tokenplane"):
        llm = open_overlapping(extensions=[Spy()])
        llm.generate(PROMPTS, ORDINARY)
    assert [record.getMessage() for record in caplog.records] == [
        "the host samples, and steps do not overlap, because a plugin has no contract_version of 2 or more"
    ]
    assert llm.device.backend.reads_ahead_of_a_step == 0


class Roomy(CpuBackend):
    @hookimpl
    def capabilities(self):
        return attrs.evolve(super().capabilities(), sampling_bytes_per_column=(20 << 20) // VOCAB)


def test_the_memory_that_sampling_takes_is_kept_free_or_else_the_host_samples(open_llm, caplog):
    def engine(backend, megabytes):
        return Internals.of(open_llm(backend=backend, backend_options={"memory_bytes": megabytes << 20})).engine

    extra = engine(Roomy, 90).cache.reserved_bytes - engine(CpuBackend, 90).cache.reserved_bytes
    assert extra == pytest.approx(20 << 20, abs=VOCAB)
    assert not caplog.records
    assert engine(Roomy, 30).sampler is None
    assert "the host samples, because the 21 MB that sampling takes do not fit" in caplog.text


class Large(CpuBackend):
    @hookimpl
    def capabilities(self):
        large = {"default_sequences": 512, "default_rows": 8192, "step_work": None, "traces_prefill": True}
        return attrs.evolve(super().capabilities(), **large)


def test_a_devices_default_step_shrinks_with_its_memory(open_llm):
    ample, tight, least = (open_llm(backend=Large, backend_options={"memory_bytes": mb << 20}) for mb in (2000, 90, 24))
    assert (ample.max_num_seqs, least.max_num_seqs) == (512, 32)
    assert 32 < tight.max_num_seqs < 512
    assert Internals.of(tight).engine.cache.reserved_bytes <= (90 << 20) // 4


@pytest.mark.parametrize(("trace", "replays"), [(None, 2), ("decode_only", 1)])
def test_a_device_may_ask_for_traced_prefills_and_the_user_may_refuse(open_llm, trace, replays):
    llm = open_llm(backend=Large, trace=trace)
    llm.generate([[5, 6, 7]], greedy(2))
    assert llm.stats().trace_replays == replays


def test_a_devices_defaults_leave_room_for_the_cache_that_was_asked_for(open_llm):
    memory = {"backend_options": {"memory_bytes": 2000 << 20}}
    assert open_llm(backend=Large, kv_cache_memory_bytes=1980 << 20, **memory).max_num_seqs < 512


def test_a_devices_defaults_take_nothing_from_the_main_pool_for_windows_or_adapters(open_llm, tmp_path):
    windowed = save_model(tmp_path, "gemma2", sliding_window=8)
    large, modest = (open_llm(windowed, backend=Large, max_lora_rank=2, **size) for size in ({}, MODEST))
    assert large.stats().total_adapter_pages == modest.stats().total_adapter_pages
    _, windowed_pool = Internals.of(large).engine.cache.sizing.pools(10_000)
    assert windowed_pool.blocks == 32 * (44 + 2)  # For each sequence, its context of 700 and four windows.


class WithoutPenalties(CpuBackend):
    @hookimpl
    def supports(self, kernel):
        return super().supports(kernel) and not (isinstance(kernel, kernels.Sample) and kernel.counts)


@pytest.mark.parametrize("lack", ["kernel", "memory"])
def test_the_host_samples_for_a_device_that_cannot_apply_penalties(open_llm, lack):
    settings = {"backend": WithoutPenalties}
    if lack == "memory":
        activations = Internals.of(open_llm(max_num_seqs=2048)).engine.cache.reserved_bytes
        settings = {"max_num_seqs": 2048, "backend_options": {"memory_bytes": activations + 8 * 2048 * VOCAB}}
    llm = open_llm(fallback=False, **settings)
    assert Internals.of(llm).engine.sampler is None
    assert tokens_of(llm.generate(PROMPTS, ORDINARY)) == tokens_of(open_llm().generate(PROMPTS, ORDINARY))


def test_a_device_that_is_lost_in_a_warm_up_fails_the_request_in_flight(open_overlapping):
    class Loser:
        contract_version = 2

        @hookimpl
        def replay_trace(self):
            # The warm-up is queued behind this step, whose token is the request's last.
            self.thread = threading.Thread(target=pytest.raises, args=(DeviceLostError, llm.warmup))
            self.thread.start()
            until(lambda: not llm._worker._inbox.empty())

        @hookimpl
        def read(self):
            raise DeviceLostError("the card fell off the bus")

    llm = open_overlapping(trace="all", extensions=[loser := Loser()])
    with pytest.raises(DeviceLostError):
        llm.submit([5, 6], greedy(1)).result(timeout=60)
    loser.thread.join()


def test_after_a_warm_up_no_kind_of_request_needs_another_trace(open_overlapping):
    llm = open_overlapping(trace="all", max_num_seqs=1, warmup=WarmupConfig())
    captures = llm.stats().trace_captures
    llm.generate(PROMPTS, [attrs.evolve(params, prompt_logprobs=None) for params in ORDINARY])
    assert (llm.stats().trace_captures, llm.stats().trace_misses) == (captures, 0)
