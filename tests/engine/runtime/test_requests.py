"""A request's life: checks, concurrency, cancellation, failures and shutdown."""

import gc
import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.support.stand_ins import Fault, Gate, Recorder, Rigid
from tests.support.tiny_models import VOCAB, greedy, random_tokens, tokens_of
from tokenplane import DeviceLostError, InvalidInputError, TokenplaneError
from tokenplane_engine import LLM


def assert_idle(llm):
    stats = llm.stats()
    assert (stats.running, stats.waiting, stats.free_blocks) == (0, 0, stats.total_blocks)


@pytest.mark.parametrize(
    ("prompt", "params", "named"),
    [
        ([], {}, "empty"),
        ([1, VOCAB], {}, "vocabulary"),
        ([1, -1], {}, "vocabulary"),
        ([1, 2.0], {}, "2.0"),
        ([1, True], {}, "True"),
        (None, {}, "a prompt is"),
        (b"bytes", {}, "a prompt is"),
        ("\ud800", {}, "Unicode"),
        ([1] * 700, {}, "too long: 700 tokens"),
        ("x" * 10**6, {}, "too long: 1,000,000 characters"),
        ("hi", {"logit_bias": {VOCAB: 1}}, "logit_bias"),
        ("hi", {"stop_token_ids": [VOCAB]}, "stop_token_ids"),
        ("hi", {"logprobs": VOCAB + 1}, "logprobs"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_prompt_is_named_before_any_work_or_takes_its_place(open_llm, prompt, params, named):
    llm, each = open_llm(), [greedy(2), greedy(2, **params)]
    with pytest.raises(InvalidInputError, match=f"prompt 1: .*{named}"):
        llm.generate(["good", prompt], each)
    assert llm.stats().steps == 0
    good, bad = llm.generate(["good", prompt], each, return_errors=True)
    assert good == llm.generate("good", greedy(2))[0]
    assert isinstance(bad, InvalidInputError)


def test_prompts_come_in_every_usual_form(open_llm):
    llm = open_llm()
    (expected,) = llm.generate([[4, 5]], greedy(3))
    for prompts in ([4, 5], (4, 5), np.array([4, 5]), np.array([[4, 5]]), [np.array([4, 5])]):
        assert llm.generate(prompts, greedy(3)) == [expected]
    assert llm.generate([]) == []


@pytest.mark.parametrize("backend", ["cpu", "reference", Rigid])
@pytest.mark.parametrize("params", [{}, {"temperature": 1}, {"logit_bias": {1: 1}}, {"prompt_logprobs": 1}], ids=str)
def test_non_finite_logits_fail_that_request_alone(open_llm, editable, backend, params):
    tensors = load_file(editable / "model.safetensors")
    tensors["model.embed_tokens.weight"][0] = float("nan")
    save_file(tensors, editable / "model.safetensors")
    llm, healthy = open_llm(editable, backend=backend, num_blocks=4), open_llm(backend=backend)
    bad, good = llm.generate([[0] * 30, [8, 9]], [greedy(5, **params), greedy(5)], return_errors=True)
    assert "non-finite logits" in str(bad)
    assert tokens_of([good]) == tokens_of(healthy.generate([[8, 9]], greedy(5)))
    # These take over the pages that were left holding NaN.
    assert tokens_of(llm.generate([[8, 9]] * 4, greedy(5))) == tokens_of([good]) * 4
    assert_idle(llm)


def test_requests_from_many_threads_give_what_they_give_alone(open_llm):
    llm, prompts = open_llm(num_blocks=12), [random_tokens(5 + 3 * seed, seed) for seed in range(24)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda prompt: llm.submit(prompt, greedy(25)).result(), prompts))
    assert results == [llm.generate([prompt], greedy(25))[0] for prompt in prompts]
    assert_idle(llm)


def test_a_cancelled_request_keeps_its_output_so_far_and_frees_its_pages(open_llm):
    gate = Gate()
    llm = open_llm(extensions=[gate], max_num_seqs=1)
    running, waiting = llm.submit("hi", greedy(500)), llm.submit("ho", greedy(500))
    gate.reached.wait()
    with pytest.raises(TimeoutError):
        running.result(timeout=0.01)
    running.cancel()
    waiting.cancel()
    gate.opened.set()
    outputs = [handle.result().outputs[0] for handle in (running, waiting)]
    assert [(len(output.token_ids), output.finish_reason) for output in outputs] == [(2, "cancelled"), (0, "cancelled")]
    assert_idle(llm)


def test_closing_a_stream_cancels_it(open_llm):
    gate = Gate()
    llm = open_llm(extensions=[gate])
    with llm.stream("hi", greedy(690)) as stream:
        next(stream)
        threading.Timer(0.2, gate.opened.set).start()
    assert llm.stats().generated_tokens < 690
    assert_idle(llm)


@pytest.mark.parametrize("wakes_the_waiter", [True, False])
def test_ctrl_c_returns_in_the_middle_of_a_step_and_leaves_the_engine_usable(open_llm, wakes_the_waiter):
    gate = Gate()
    llm = open_llm(extensions=[gate])
    main = threading.get_ident()

    def interrupt():
        gate.reached.wait()
        signal.pthread_kill(main if wakes_the_waiter else threading.get_ident(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["hi", "ho"], greedy(600))
    gate.opened.set()
    assert llm.generate("hi", greedy(5)) == open_llm().generate("hi", greedy(5))
    assert llm.stats().generated_tokens == 2 * 2 + 5
    assert_idle(llm)


def test_a_failed_step_fails_its_requests_and_the_next_ones_run(open_llm):
    llm = open_llm(extensions=[Fault("replay_trace", RuntimeError("glitch"))], max_num_seqs=1)
    first, second = llm.generate(["hi", "hi"], greedy(5), return_errors=True)
    assert "RuntimeError: glitch" in str(first)
    assert second == open_llm().generate("hi", greedy(5))[0]
    assert_idle(llm)


def test_a_lost_device_fails_everything_and_nothing_hangs(open_llm):
    llm = open_llm(extensions=[Fault("replay_trace", DeviceLostError("unplugged"))], max_num_seqs=1)
    assert [type(e) for e in llm.generate(["hi", "ho"], greedy(5), return_errors=True)] == [DeviceLostError] * 2
    with pytest.raises(DeviceLostError, match="unplugged"):
        llm.generate("hi")


def test_closing_fails_what_is_in_flight_and_refuses_more(open_llm):
    gate = Gate()
    llm = open_llm(extensions=[gate])
    handle = llm.submit("hi", greedy(690, n=50))
    threading.Timer(0.2, gate.opened.set).start()
    llm.close()
    for use in (handle.result, lambda: list(handle), lambda: llm.generate("hi"), llm.warmup):
        with pytest.raises(TokenplaneError, match="closed"):
            use()


def test_an_engine_lives_while_a_handle_does_and_closes_when_dropped(tiny):
    recorder = Recorder()
    handle = LLM(tiny, backend="cpu", extensions=[recorder]).submit("hi", greedy(50))
    gc.collect()
    assert len(handle.result().outputs[0].token_ids) == 50
    del handle
    gc.collect()
    assert all(buffer.freed for buffer in recorder.of("launch")[0].buffers)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_that_it_cannot_wait_for_the_engine(open_llm):
    gate = Gate()
    llm = open_llm(extensions=[gate])
    handle = llm.submit("hi", greedy(5))
    gate.reached.wait()

    def child():
        for use in (handle.result, lambda: list(handle), lambda: llm.generate("hi"), llm.warmup):
            with pytest.raises(TokenplaneError, match="does not survive a fork"):
                use()
        assert handle.done()
        llm.close()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    gate.opened.set()
    assert process.exitcode == 0
    assert len(handle.result().outputs[0].token_ids) == 5


@pytest.mark.parametrize(
    "wait",
    [
        lambda llm: llm.generate("ho", greedy(1)),
        lambda llm: llm.submit("ho", greedy(1)).result(),
        lambda llm: list(llm.stream("ho", greedy(1))),
        lambda llm: llm.warmup(),
    ],
    ids=["generate", "result", "stream", "warmup"],
)
def test_waiting_for_the_engine_inside_notify_is_refused_and_the_request_goes_on(open_llm, caplog, wait):
    llm = open_llm()
    result = llm.submit("hi", greedy(2), notify=lambda: wait(llm)).result(60)
    assert result == llm.generate("hi", greedy(2))[0]
    assert "notify runs on the engine's thread" in caplog.text
