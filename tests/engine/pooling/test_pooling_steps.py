"""Requests share steps, take turns, and never harm each other."""

import threading

import numpy as np
import pytest
import safetensors.numpy

from tests.support.tiny_encoders import save_decoder_embedder
from tokenplane import DeviceLostError, TokenplaneError, WarmupConfig, hookimpl, kernels
from tokenplane_engine.llm import submit_embed

INPUTS = [np.random.default_rng(length).integers(5, 70, length).tolist() for length in (1, 70, 3, 33, 17, 64, 2, 40)]


class Gate:
    """Holds the engine's first attention until it is opened, and may fail later ones."""

    contract_version = 2

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()
        self.failures = []

    @hookimpl(wrapper=True)
    def launch(self, kernel):
        if isinstance(kernel, kernels.PackedAttention):
            self.reached.set()
            assert self.opened.wait(60)
            if self.failures and (error := self.failures.pop(0)):
                raise error
        return (yield)


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def held(open_llm, bert, gate):
    """An engine with steps of 32 rows, which is stopped inside its first."""
    llm = open_llm(bert, extensions=[gate], trace="none", max_num_batched_tokens=32)
    submit_embed(llm, [[5]])
    assert gate.reached.wait(60)
    yield llm
    gate.opened.set()


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_an_input_has_the_same_bits_however_it_is_packed(open_llm, bert, tmp_path, family):
    model = bert if family == "bert" else save_decoder_embedder(tmp_path)
    llm = open_llm(model)
    alone = [llm.embed([ids])[0] for ids in INPUTS]
    assert llm.embed(INPUTS) == alone
    assert llm.stats().steps == len(INPUTS) + 1
    assert open_llm(model, threads=2, max_num_batched_tokens=32, max_num_seqs=2).embed(INPUTS) == alone


def test_inputs_of_several_requests_share_a_step(held, gate):
    handles = [submit_embed(held, [[5 + number] * 4]) for number in range(8)]
    gate.opened.set()
    vectors = [handle.result() for handle in handles]
    assert (held.stats().steps, held.stats().computed_tokens) == (2, 33)
    assert [vector.tolist() for (vector,) in vectors] == [
        held.embed([5 + n] * 4)[0].outputs.embedding for n in range(8)
    ]


def test_a_small_request_passes_a_large_one_and_a_long_input(held, gate):
    order = []
    handles = [
        submit_embed(held, inputs, notify=lambda name=name: order.append(name))
        for name, inputs in (("many", [[5] * 16] * 20), ("long", [[6] * 70]), ("small", [[7] * 8]))
    ]
    gate.opened.set()
    for handle in handles:
        handle.result()
    held.embed("a")  # The last notify has been called once another step has run.
    assert order == ["small", "long", "many"]


def test_a_cancelled_request_stops(held, gate):
    cancelled, other = submit_embed(held, [[5] * 16] * 20 + [[6] * 70]), submit_embed(held, [[7] * 8])
    cancelled.cancel()
    gate.opened.set()
    with pytest.raises(TokenplaneError, match="cancelled"):
        cancelled.result()
    other.result()
    assert (held.stats().computed_tokens, held.stats().waiting) == (9, 0)


@pytest.mark.parametrize("length", [32, 70])
def test_a_failed_step_ends_only_its_own_requests(held, gate, length):
    gate.failures = [None, None, RuntimeError("broken")]
    failing = submit_embed(held, [[5] * length] * 3)
    gate.opened.set()
    with pytest.raises(TokenplaneError, match="broken"):
        failing.result()
    assert len(held.embed([[5] * 32, [5] * 70])) == 2


def test_a_lost_device_ends_every_request(held, gate):
    gate.failures = [DeviceLostError("gone")]
    waiting = submit_embed(held, [[5] * 70])
    gate.opened.set()
    with pytest.raises(DeviceLostError):
        waiting.result()
    assert isinstance(held.failure, DeviceLostError)


def test_an_output_that_is_not_finite_fails_its_request_alone(open_llm, bert, editable_bert, gate):
    tensors = safetensors.numpy.load_file(bert / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"][9] = np.nan
    safetensors.numpy.save_file(tensors, editable_bert / "model.safetensors")
    llm = open_llm(editable_bert, extensions=[gate], trace="none")
    submit_embed(llm, [[5]])
    assert gate.reached.wait(60)
    bad, good = submit_embed(llm, [[5], [9, 5]]), submit_embed(llm, [[5, 6]])
    gate.opened.set()
    with pytest.raises(TokenplaneError, match=r"input 1: .* not finite"):
        bad.result()
    assert good.result()[0].tolist() == open_llm(bert).embed([5, 6])[0].outputs.embedding


def test_after_a_warm_up_no_step_is_captured(open_llm, reranker):
    llm = open_llm(reranker, max_num_batched_tokens=128, warmup=WarmupConfig())
    assert llm.stats().trace_captures == 3
    llm.score("a", ["b", "c " * 50, "d " * 70])
    assert (llm.stats().trace_captures, llm.stats().trace_replays) == (3, 2)
