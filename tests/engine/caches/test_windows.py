"""Sliding windows: blocks behind them are freed, and every result stays what transformers gives."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.beams import beams
from tests.support.comparison import assert_matches
from tests.support.stand_ins import Recorder, Rigid, limited
from tests.support.tiny_models import BOS, greedy, oracle, oracle_logprobs, random_tokens, save_model, tokens_of
from tokenplane import InvalidInputError, Purpose, hookimpl, kernels
from tokenplane_reference import ReferenceBackend

WINDOW = 24
SMALL = {"block_size": 8, "max_num_batched_tokens": 16, "max_num_seqs": 4}
SPAN = (WINDOW + 16) // 8 + 1  # The blocks of a window and a chunk that do not start at an edge.


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    mixed = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1, "num_hidden_layers": 3}
    return {
        "every layer": save_model(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=WINDOW),
        "some layers": save_model(tmp_path_factory.mktemp("qwen2"), "qwen2", **mixed),
    }


@pytest.fixture(params=["every layer", "some layers"])
def windowed(request, folders):
    return folders[request.param]


def pool_sizes(recorder):
    return [spec.shape[0] for spec in recorder.of("allocate") if spec.name.startswith("keys")]


def assert_right(folder, result):
    """Each token of a greedy result is transformers' choice, at transformers' log-probability."""
    output = result.outputs[0]
    expected = oracle_logprobs(oracle(folder), result.prompt_token_ids + output.token_ids)
    expected = expected[len(result.prompt_token_ids) - 1 : -1]
    assert output.token_ids == expected.argmax(axis=1).tolist()
    np.testing.assert_allclose([next(iter(row.values())) for row in output.logprobs], expected.max(axis=1), atol=2e-4)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_context_runs_in_a_pool_that_is_far_smaller(open_llm, folders, backend):
    llm = open_llm(folders["every layer"], backend=backend, num_blocks=2 * SPAN, kv_cache_dtype="float32", **SMALL)
    (result,) = llm.generate([random_tokens(500)], greedy(150, logprobs=0))
    assert len(result.outputs[0].token_ids) == 150
    assert_right(folders["every layer"], result)
    assert llm.stats().free_blocks == llm.stats().total_blocks == 2 * SPAN
    assert llm.stats().preemptions == 0


def test_a_pool_that_cannot_hold_a_window_limits_the_context(open_llm, folders):
    llm = open_llm(folders["every layer"], num_blocks=3, **SMALL)
    assert llm.generate([random_tokens(20)], greedy(50))[0].outputs[0].finish_reason == "length"
    with pytest.raises(InvalidInputError, match="raise num_blocks"):
        llm.generate([random_tokens(25)], greedy(1))


def test_windowed_layers_get_a_pool_that_does_not_grow_with_the_context(open_llm, folders):
    sizes = []
    for length in (350, 700):
        open_llm(folders["some layers"], max_model_len=length, extensions=[recorder := Recorder()], **SMALL)
        sizes.append(pool_sizes(recorder))
    (short_full, *short_windowed), (long_full, *long_windowed) = sizes
    assert (short_full, long_full) == (4 * 44, 4 * 88)
    assert short_windowed == long_windowed
    assert max(long_windowed) == 4 * (SPAN + 4 * WINDOW // 8)


def test_kv_cache_memory_bytes_covers_every_group(open_llm, folders):
    open_llm(folders["some layers"], kv_cache_memory_bytes=300_000, extensions=[recorder := Recorder()], **SMALL)
    used = sum(spec.nbytes for spec in recorder.of("allocate") if spec.purpose is Purpose.PAGED_KV)
    assert 295_000 < used <= 300_000


@pytest.mark.parametrize("backend", [Rigid, limited(200_000)])
def test_it_matches_on_a_backend_with_limits(open_llm, windowed, backend):
    assert_matches(open_llm, windowed, backend=backend)


def test_the_next_turn_hits_the_end_of_the_last(open_llm, windowed):
    llm = open_llm(windowed, kv_cache_dtype="float32", **SMALL)
    prompt = random_tokens(300)
    prompt += llm.generate([prompt], greedy(21))[0].outputs[0].token_ids + random_tokens(9, 1)
    (result,) = llm.generate([prompt], greedy(10, logprobs=0))
    assert llm.stats().prefix_hit_tokens == 320
    assert_right(windowed, result)


def test_a_prefix_whose_window_was_not_kept_goes_on_from_the_start_that_was(open_llm, windowed):
    llm = open_llm(windowed, kv_cache_dtype="float32", **SMALL)
    long = random_tokens(600)
    llm.generate([long], greedy(1))
    (early,) = llm.generate([long[:300]], greedy(10, logprobs=0))
    assert llm.stats().prefix_hit_tokens == 4 * WINDOW
    assert_right(windowed, early)


def test_questions_about_one_long_document_hit_all_of_it(open_llm, windowed):
    llm, document = open_llm(windowed, **SMALL), random_tokens(400)
    for seed in range(1, 5):
        llm.generate([document + random_tokens(20, seed)], greedy(100))
    assert llm.stats().prefix_hit_tokens == 3 * 400


@pytest.mark.parametrize("size", [{"num_blocks": 1000}, {"kv_cache_memory_bytes": 10**7}])
def test_a_large_pool_keeps_the_history_of_many_more_chats_than_run_at_once(open_llm, windowed, size):
    llm, chats = open_llm(windowed, **SMALL, **size), [[] for _ in range(20)]
    for turn in range(3):
        for index, history in enumerate(chats):
            history += random_tokens(75, 100 * turn + index)
            history += tokens_of(llm.generate([history], greedy(6)))[0]
    assert llm.stats().prefix_hit_tokens == 20 * (80 + 160)


def test_rotary_tables_for_a_vast_context_do_not_overfill_a_small_device(open_llm, tmp_path):
    folder = save_model(tmp_path, "mistral", sliding_window=WINDOW, max_position_embeddings=131072)
    small = {"backend": limited(None, memory_bytes=6_000_000, lazy_memory=False), **SMALL}
    for size in ({}, {"num_blocks": 8}):
        llm = open_llm(folder, backend_options={"memory_bytes": 6_000_000}, **small, **size)
        assert len(tokens_of(llm.generate([random_tokens(50)], greedy(5)))[0]) == 5


@pytest.mark.parametrize(
    "settings",
    [
        {"num_blocks": 26, "max_num_seqs": 16},
        {"speculative": {"method": "ngram", "adaptive": False}},
        {"max_num_seqs": 2, "max_num_batched_tokens": 5, "block_size": 1},
    ],
    ids=str,
)
def test_each_request_has_the_bits_that_it_has_alone(open_llm, windowed, settings):
    params = [greedy(60), greedy(40, temperature=1.0, seed=1, n=3), beams(3, 30), greedy(1, prompt_logprobs=1)] * 2
    prompts = [[*(random_tokens(9) * 8)[: 10 + 8 * index], index] for index in range(8)]
    if "speculative" in settings:  # A draft changes which random numbers a draw uses.
        params[1] = params[5] = greedy(40)
    alone = open_llm(windowed, enable_prefix_caching=False)
    expected = [alone.generate([prompt], own)[0] for prompt, own in zip(prompts, params, strict=True)]
    llm = open_llm(windowed, **SMALL | settings)
    assert llm.generate(prompts, params) == expected
    assert llm.stats().free_blocks == llm.stats().total_blocks
    assert llm.stats().preemptions > 0 or "num_blocks" not in settings


class ReadsWholeBlocks(limited(None, finite_kv=True)):
    """Reads every block that a table names and masks afterwards, so a NaN anywhere in them spoils the result."""

    @hookimpl
    def launch(self, kernel):
        ReferenceBackend.launch(self, kernel)
        if isinstance(kernel, kernels.PagedAttention):
            table, starts, values, out = (
                self.read(buffer, 0, buffer.shape[0]).copy()
                for buffer in (kernel.batch.table, kernel.batch.starts, kernel.value_cache, kernel.out)
            )
            for sequence, blocks in enumerate(table):
                if not np.isfinite(values[blocks[blocks >= 0]]).all():
                    out[starts[sequence] : starts[sequence + 1]] = np.nan
            self.write(kernel.out, out, 0)


@pytest.mark.parametrize("caching", [False, True])
def test_a_request_that_gives_nan_harms_no_other_through_its_freed_blocks(open_llm, folders, tmp_path, caching):
    folder = shutil.copytree(folders["every layer"], tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][BOS] = np.nan
    save_file(tensors, folder / "model.safetensors")
    innocent, params = random_tokens(10), [greedy(60, logit_bias={BOS: -100}), greedy(1)]
    (expected,) = open_llm(folder, backend="reference").generate([innocent], params[0])
    llm = open_llm(folder, backend=ReadsWholeBlocks, num_blocks=2 * SPAN, enable_prefix_caching=caching, **SMALL)
    found, failed = llm.generate([innocent, [BOS] * 400], params, return_errors=True)
    assert "non-finite" in str(failed)
    assert found == expected
    for _ in range(3):
        assert llm.generate([innocent], params[0]) == [expected]
