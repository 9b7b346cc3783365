"""Models that are sharded over several chips of the reference backend, against transformers and PEFT."""

import json
from collections import Counter

import numpy as np
import pytest

from tests.contract.version_1.plugin import Version1
from tests.engine.models.test_every_family import EXACT, IDS, all_logprobs, each_family
from tests.support.beams import STOPS, beams, transformers_beams
from tests.support.command import run
from tests.support.lm_heads import HEADS, predict
from tests.support.stand_ins import Recorder, limited
from tests.support.tiny_adapters import adapted, save_adapter
from tests.support.tiny_families import family_oracle, save_family
from tests.support.tiny_models import VOCAB, engine_logprobs, greedy, oracle, oracle_logprobs, save_model
from tests.support.tiny_quantized import save_quantized_llama
from tokenplane import (
    InvalidInputError,
    LoraCacheConfig,
    OutOfMemoryError,
    Purpose,
    UnsupportedError,
    hookimpl,
    kernels,
)
from tokenplane_engine import build
from tokenplane_engine.inspection.forecast import forecast
from tokenplane_reference import ReferenceBackend
from tokenplane_reference.mesh import Mesh

TWO = {"backend": "reference", "tensor_parallel_size": 2}


@pytest.fixture
def collectives(monkeypatch):
    """How often the chips have exchanged values."""
    counts = Counter()

    def counted(real, *arguments):
        counts[real.__name__] += 1
        return real(*arguments)

    for real in (Mesh.all_gather, Mesh.all_reduce):
        monkeypatch.setattr(Mesh, real.__name__, lambda mesh, parts, real=real: counted(real, mesh, parts))
    return counts


def assert_matches(llm, model):
    for result in llm.generate([IDS[:45], IDS[50:53]], greedy(4, logprobs=VOCAB, prompt_logprobs=VOCAB)):
        expected = oracle_logprobs(model, result.prompt_token_ids + result.outputs[0].token_ids[:-1])
        np.testing.assert_allclose(all_logprobs(result), expected, atol=2e-4)


@each_family("granite", "gpt_oss", "deepseek_v3", "olmo2", "gemma4_text/experts", "qwen3_next")
def test_every_family_matches_on_two_chips(open_llm, tmp_path, name):
    folder = save_family(tmp_path, name)
    llm = open_llm(folder, max_num_batched_tokens=23, block_size=4, extensions=[recorder := Recorder()], **TWO, **EXACT)
    assert_matches(llm, family_oracle(folder))
    matrices = [spec for spec in recorder.of("allocate") if spec.purpose in (Purpose.WEIGHT, Purpose.EMBEDDING)]
    assert sum(spec.nbytes for spec in matrices if spec.shard_axis is None) < 0.2 * sum(one.nbytes for one in matrices)


def test_a_llama_is_sharded_by_heads_and_by_the_mlps_columns(open_llm):
    open_llm(extensions=[recorder := Recorder()], **TWO)
    axes = {spec.name.removeprefix("model.layers.0."): spec.shard_axis for spec in recorder.of("allocate")}
    by_rows = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj", "lm_head"]
    by_columns = ["self_attn.o_proj", "mlp.down_proj", "model.embed_tokens"]
    assert {axes[f"{name}.weight"] for name in by_rows} == {0}
    assert {axes[f"{name}.weight"] for name in by_columns} == {1}
    assert (axes["keys.0"], axes["values.1"], axes["input_layernorm.weight"]) == (1, 1, None)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_layer_takes_two_sums_and_a_step_two_gathers(open_llm, tmp_path, collectives, family):
    open_llm(save_model(tmp_path, family), **TWO).generate([IDS[:9]], greedy(3))
    assert collectives == {"all_reduce": 3 * 2 * 2, "all_gather": 3 * 2}  # Three steps, of two layers.


def test_a_count_that_does_not_divide_the_heads_is_refused_with_those_that_do(open_llm, tmp_path):
    folder = save_model(tmp_path, num_attention_heads=12, num_key_value_heads=6)
    recorder = Recorder()
    with pytest.raises(InvalidInputError, match="12 attention heads and 6 KV heads: use 1, 2, 3 or 6"):
        open_llm(folder, backend="reference", tensor_parallel_size=4, extensions=[recorder])
    assert recorder.of("allocate") == []


def test_a_lone_kv_head_is_kept_on_every_chip(open_llm, tmp_path):
    folder = save_model(tmp_path, num_key_value_heads=1, vocab_size=VOCAB, intermediate_size=161)
    assert_matches(open_llm(folder, backend="reference", tensor_parallel_size=3, **EXACT), oracle(folder))


@pytest.mark.parametrize("backend", ["cpu", Version1])
def test_a_backend_of_one_chip_refuses_more_and_takes_one(open_llm, backend):
    with pytest.raises(UnsupportedError, match=r"tensor_parallel_size 2 is not supported by .*, which opens one chip"):
        open_llm(backend=backend, tensor_parallel_size=2)
    open_llm(backend=backend, tensor_parallel_size=1, extensions=[recorder := Recorder()]).generate([IDS], greedy(2))
    assert {spec.shard_axis for spec in recorder.of("allocate")} == {None}


def test_two_chips_hold_a_model_that_one_cannot(open_llm, tmp_path):
    folder = save_model(tmp_path, num_hidden_layers=8)
    one = forecast(folder, backend="reference")
    two = forecast(folder, **TWO)
    assert two["kv_bytes_per_token"] == one["kv_bytes_per_token"] / 2
    assert two["memory_bytes"]["weights"] == pytest.approx(one["memory_bytes"]["weights"] / 2, rel=0.01)

    small = {"backend_options": {"memory_bytes": one["memory_bytes"]["weights"] - 1}, "max_num_batched_tokens": 4}
    with pytest.raises(OutOfMemoryError, match="the weights need"):
        open_llm(folder, backend="reference", **small)
    assert_matches(open_llm(folder, max_num_seqs=2, **small, **TWO, **EXACT), oracle(folder))


def test_an_adapter_matches_pefts(open_llm, tiny, tmp_path):
    save_adapter(tiny, tmp_path, target_modules="all-linear")
    expected = oracle_logprobs(adapted(tiny, tmp_path), IDS)
    llm = open_llm(max_lora_rank=8, lora_cache=LoraCacheConfig(memory_type="device", dtype="float32"), **TWO, **EXACT)
    np.testing.assert_allclose(engine_logprobs(llm, IDS, lora=tmp_path), expected, atol=3e-4)


def test_beams_match(open_llm, tiny):
    (result,) = open_llm(block_size=8, **TWO, **EXACT).generate([IDS[:20]], beams(3, 8, stop_token_ids=STOPS))
    assert [output.token_ids for output in result.outputs] == transformers_beams(oracle(tiny), IDS[:20], 3, 8, STOPS)[0]


def test_a_draft_model_runs_whole_beside_the_sharded_one(open_llm, tiny):
    llm = open_llm(speculative={"method": "draft", "model": tiny, "adaptive": False}, **TWO, **EXACT)
    assert_matches(llm, oracle(tiny))
    llm.generate([IDS[:25]], greedy(20))
    assert llm.stats().accepted_tokens > 10


def test_a_bound_lm_head_is_sharded_too(open_llm, tiny):
    llm = open_llm(max_lm_heads=1, **TWO, **EXACT)
    llm.bind_lm_head(0, HEADS[0])
    (result,) = llm.generate([IDS[:9]], greedy(3, lm_head=0))
    assert result.outputs[0].token_ids == predict(oracle(tiny), IDS[:9], [HEADS[0]] * 3)[0]


def test_quantised_formats_keep_their_groups_and_orders(open_llm, tmp_path):
    model = save_quantized_llama(tmp_path)
    tokens = [token % 50 for token in IDS[:12]]
    params = greedy(3, prompt_logprobs=1)
    one, two = (open_llm(model.folder, **settings, **EXACT) for settings in ({"backend": "reference"}, TWO))
    (expected,), (found,) = one.generate([tokens], params), two.generate([tokens], params)
    assert found.prompt_logprobs[1:] == [pytest.approx(row, abs=1e-4) for row in expected.prompt_logprobs[1:]]


def test_an_engine_folder_opens_on_any_number_of_chips(open_llm, tiny, tmp_path):
    build(tiny, tmp_path / "engine")
    assert_matches(open_llm(tmp_path / "engine", **TWO, **EXACT), oracle(tiny))


def test_a_shard_that_is_past_the_largest_buffer_is_kept_in_parts(open_llm, tiny):
    llm = open_llm(backend=limited(30_000), tensor_parallel_size=2, max_model_len=100, **EXACT)
    assert_matches(llm, oracle(tiny))


def test_a_declined_kernel_falls_back_over_whole_buffers(open_llm, tiny):
    class Declining(ReferenceBackend):
        @hookimpl
        def supports(self, kernel):
            return super().supports(kernel) and not isinstance(kernel, kernels.PagedKernel | kernels.Linear)

    llm = open_llm(backend=Declining, tensor_parallel_size=2, kv_cache_dtype="float32")
    assert_matches(llm, oracle(tiny))
    assert set(llm.device.fallbacks) == {"Linear", "KVWrite", "PagedAttention"}


def test_the_commands_take_the_option(tiny):
    status, output, _ = run("inspect", tiny, "--backend", "reference", "--tensor-parallel-size", 2, "--json")
    assert (status, json.loads(output)["tensor_parallel_size"]) == (0, 2)
    status, _, errors = run("generate", tiny, "Hi", "--backend", "reference", "--tensor-parallel-size", 4)
    assert status != 0
    assert "use 1 or 2" in errors
