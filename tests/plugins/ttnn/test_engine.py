"""A tiny model under the engine, against the float64 model. The suite's own bound is wide for bfloat16 sums."""

import functools
import importlib.util
import json
import re
import types

import numpy as np
import pytest

import tokenplane as tp
from tests.support.paths import ROOT
from tests.support.tiny_quantized import save_quantized_llama
from tokenplane import hookimpl
from tokenplane_conformance.harness.tiny_model import VOCABULARY, TinyModel, reported
from tokenplane_conformance.oracle.decoder import Noise, log_probabilities
from tokenplane_engine import LLM, SamplingParams

PROMPTS = [np.random.default_rng(length).integers(0, VOCABULARY, length).tolist() for length in (150, 31, 64, 3)]
FEWEST_SHAPES = {"max_num_seqs": 1, "max_num_batched_tokens": 64}
"""Settings for the shortest warm-up."""


def greedy(tokens, **more):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **more)


def mean_error(tiny, results):
    errors = []
    for result in results:
        found, text = reported(result), [*result.prompt_token_ids, *result.outputs[0].token_ids[:-1]]
        errors.append(np.abs(found - tiny.oracle(tiny.config, tiny.weights, text, Noise())[-len(found) :]))
    return np.concatenate(errors).mean()


def test_this_environment_has_numpy_1_and_no_torch():
    assert np.__version__.startswith("1.26.")
    assert importlib.util.find_spec("torch") is None


@pytest.mark.parametrize(
    "settings",
    [
        {"trace": "none"},
        pytest.param({"trace": "all", "block_size": 64}, marks=pytest.mark.slow),
        pytest.param({"trace": "all", "l2_policy": "activations"}, marks=pytest.mark.slow),
        {"trace": "all", "backend_options": {"activation_memory": "l1"}},
    ],
    ids=json.dumps,
)
def test_log_probabilities_are_within_a_few_roundings(open_llm, tiny, settings):
    with open_llm(**settings) as llm:
        results = llm.generate(PROMPTS, greedy(4, logprobs=VOCABULARY))
        in_l1 = llm.device.l2_state().set_aside_bytes
    # The logits are about 1, and pass through some thirty roundings of 2 ** -9 on average.
    assert mean_error(tiny, results) < 0.02
    assert bool(in_l1) == ("l2_policy" in settings)


def matrix_dtypes(llm):
    weights = llm._engine.runner.weights
    return {weights[name].handle.format.dtype for name in weights if name.endswith("_proj.weight")}


def test_a_model_that_is_quantised_already_is_widened_and_runs_with_no_fallback(open_llm, tmp_path):
    model = save_quantized_llama(tmp_path)
    with open_llm(model.folder, backend_options={"weight_dtype": "bfloat16"}, **FEWEST_SHAPES) as llm:
        results = llm.generate(PROMPTS[1:2], greedy(2, logprobs=VOCABULARY))
        assert matrix_dtypes(llm) == {"bfloat16"}
    assert mean_error(model, results) < 0.02


def test_by_default_it_is_kept_in_the_nearest_format_of_the_chip(open_llm, tmp_path, caplog):
    model = save_quantized_llama(tmp_path)
    with open_llm(model.folder, **FEWEST_SHAPES) as llm:
        results = llm.generate(PROMPTS[1:2], greedy(2, logprobs=VOCABULARY))
        assert matrix_dtypes(llm) == {"bfloat4_b", "bfloat8_b"}
    assert "1 from int4 to bfloat8_b, 1 from int4 to bfloat4_b" in caplog.text
    assert "from int8 to bfloat8_b" in caplog.text
    # With 3 bits under a shared exponent a weight is off by a tenth, and the logits are about 1.
    assert mean_error(model, results) < 0.15


def test_bfloat8_b_weights_and_pages_cost_little_and_double_the_pool(open_llm, tiny):
    errors, blocks = [], []
    for dtype in ("bfloat16", "bfloat8_b"):
        options = {"weight_dtype": dtype, "kv_dtype": dtype}
        with open_llm(backend_options=options, num_blocks=None, kv_cache_memory_bytes=17 << 16, **FEWEST_SHAPES) as llm:
            errors.append(mean_error(tiny, llm.generate(PROMPTS, greedy(4, logprobs=VOCABULARY))))
            blocks.append(llm.kv_cache.num_blocks)
    assert blocks == [34, 64]
    assert errors[0] < errors[1] < 4 * errors[0]


@pytest.mark.parametrize("trace", [pytest.param("decode_only", marks=pytest.mark.slow), "all"])
def test_after_the_warm_up_nothing_is_compiled_allocated_or_captured(ttnn, open_llm, trace):
    with open_llm(trace=trace) as llm:
        assert (llm.kv_cache.num_blocks, llm.page_layout.decode_width) == (100, 104)
        # Decode batches of 1 and 8, and prefills of 64, 128 and twice 64 rows; each for logits and for argmax.
        assert ttnn.calls["begin_trace_capture"] == len(ttnn.traces.live) == {"decode_only": 4, "all": 10}[trace]
        ttnn.calls.clear()
        llm.generate(PROMPTS, greedy(5))
        llm.generate(PROMPTS[:2], greedy(5))
        stats = llm.stats()
    assert ttnn.calls["execute_trace"] == stats.trace_replays >= 8
    assert stats.trace_misses == ttnn.calls["begin_trace_capture"] == ttnn.calls["allocate_tensor_on_device"] == 0
    assert ttnn.calls["from_device"] <= stats.steps
    if trace == "all":
        assert stats.trace_replays == stats.steps
        assert ttnn.calls.keys() == {"copy_host_to_device_tensor", "execute_trace", "from_device"}


def test_a_shape_outside_the_warm_up_costs_one_more_capture(ttnn, open_llm, tiny):
    with open_llm(**FEWEST_SHAPES) as llm:
        ttnn.calls.clear()
        results = llm.generate(PROMPTS[0], greedy(5, logprobs=VOCABULARY, prompt_logprobs=VOCABULARY))
    assert mean_error(tiny, results) < 0.02
    assert (ttnn.calls["begin_trace_capture"], ttnn.calls["execute_trace"]) == (1, 3)


def test_a_request_that_is_not_finite_spoils_no_other(open_llm):
    with open_llm(num_blocks=4) as llm:
        (expected,) = llm.generate([[8, 9]], greedy(5))
        table = llm._engine.runner.weights["model.embed_tokens.weight"]
        llm.device.write(table, np.full((1, table.shape[1]), np.nan))
        bad, good = llm.generate([[0] * 40, [8, 9]], greedy(5), return_errors=True)
        assert "non-finite" in str(bad)
        assert [good, *llm.generate([[8, 9]] * 4, greedy(5))] == [expected] * 5


class NanInOtherBlocks:
    """While attention runs, fills every block of the pool with NaN, but for those that its one sequence still owns."""

    def __init__(self, pool_blocks):
        self._pool_blocks = pool_blocks
        self.uses = set()

    @hookimpl(wrapper=True)
    def launch(self, kernel):
        if not isinstance(kernel, tp.kernels.PagedAttention):
            return (yield)
        positions, size = kernel.batch.positions.handle.array, kernel.key_cache.shape[2]
        oldest = max(0, positions[0] - (kernel.window or positions[0]))
        own = kernel.batch.table.handle.array[0, oldest // size : positions.max() // size + 1]
        others = np.setdiff1d(range(self._pool_blocks), own)
        (cache,) = kernel.value_cache.handle.tensor.shards
        saved, cache[others] = cache[others], np.nan
        result = yield
        cache[others] = saved
        self.uses.add(kernel.batch.use.value)
        return result


@pytest.mark.parametrize("window", [None, 40])
def test_attention_reaches_no_block_that_another_request_could_own(open_llm, tmp_path, window):
    """Decode reads on to the end of its chunk, and prefill reads what lies behind a window."""
    rig = types.SimpleNamespace(rng=np.random.default_rng(0), capabilities=tp.Capabilities())
    model, spoiler = TinyModel(rig, "mistral", window=window), NanInOtherBlocks(12)
    model.save(tmp_path)
    settings = {"num_blocks": 12, "max_num_seqs": 1, "max_num_batched_tokens": 64, "trace": "none"}
    with open_llm(tmp_path, extensions=[spoiler], **settings) as llm:
        results = llm.generate([model.tokens(270)], greedy(3, logprobs=VOCABULARY))
    assert spoiler.uses == {"prefill_read", "decode"}
    assert mean_error(model, results) < 0.02


def test_beams_share_and_copy_pages(open_llm, tiny):
    with open_llm(max_num_batched_tokens=64) as llm:
        params = SamplingParams(beam_width=2, max_tokens=5, ignore_eos=True, logprobs=0)
        (result,) = llm.generate(PROMPTS[1], params)
    assert len({tuple(beam.token_ids) for beam in result.outputs}) == 2
    for beam in result.outputs:
        exact = log_probabilities(tiny.config, tiny.weights, [*PROMPTS[1], *beam.token_ids[:-1]], Noise())[-5:]
        found = [row[token] for row, token in zip(beam.logprobs, beam.token_ids, strict=True)]
        assert np.abs(found - exact[range(5), beam.token_ids]).mean() < 0.03


def test_a_policy_on_the_cache_says_that_it_got_nothing(open_llm, caplog):
    open_llm(l2_policy="kv", **FEWEST_SHAPES).close()
    assert "ttnn granted nothing" in caplog.text


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"block_size": 16}, "block_size 16 is not supported by ttnn: use a multiple of 32"),
        ({"block_size": 128}, "that divides 64"),
        ({"quantization": "int8"}, "int8 is not supported by ttnn: use the backend option weight_dtype=bfloat8_b"),
        ({"quantization": "int4"}, "int4 is not supported by ttnn"),
        ({"kv_cache_dtype": "float16"}, "use one of bfloat16"),
        ({"kv_cache": tp.PagedKVCacheConfig(memory_config="l1")}, "KV cache memory l1 is not supported"),
        ({"speculative": {"method": "ngram"}}, "speculative is not supported by ttnn"),
        ({"max_num_seqs": 33}, "32 or less"),
    ],
)
def test_a_setting_past_a_limit_is_refused_before_any_weight_loads(ttnn, open_llm, settings, words):
    with pytest.raises(tp.UnsupportedError, match=words):
        open_llm(**settings)
    assert not ttnn.calls


def test_a_head_size_that_ttnn_would_rotate_wrongly_is_refused(open_llm, tmp_path):
    rig = types.SimpleNamespace(rng=np.random.default_rng(0), capabilities=tp.Capabilities(head_sizes=(96,)))
    TinyModel(rig, "llama").save(tmp_path)
    with pytest.raises(tp.UnsupportedError, match="head size 96 is not supported by ttnn: use one of 32, 64, 128"):
        open_llm(tmp_path)


def test_the_manuals_example_runs(ttnn, tiny):
    page = (ROOT / "docs/tenstorrent.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    small = functools.partial(LLM, max_num_seqs=1, max_num_batched_tokens=64, num_blocks=8)
    exec(example, names := {"LLM": small, "folder": tiny.folder})
    with names["llm"] as llm:
        assert len(llm.generate(PROMPTS[3], greedy(2))[0].outputs[0].token_ids) == 2


def test_steps_that_the_trace_region_cannot_hold_run_eagerly(ttnn, open_llm, tiny, caplog):
    with open_llm(backend_options={"trace_region_bytes": 4 << 20}) as llm:
        results = llm.generate(PROMPTS[1:], greedy(3, logprobs=VOCABULARY))
        assert ttnn.traces.live
        assert llm.stats().trace_misses
    assert mean_error(tiny, results) < 0.02
    assert re.search(r"steps will run eagerly, because their capture failed: .* trace_region_bytes", caplog.text)
