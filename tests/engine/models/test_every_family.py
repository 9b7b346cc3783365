"""A tiny random model of every family, under each feature of the engine, against transformers and PEFT."""

import functools

import numpy as np
import pytest
import torch

from tests.contract.version_1.plugin import Version1
from tests.support.beams import STOPS, beams, transformers_beams
from tests.support.stand_ins import limited
from tests.support.tiny_adapters import adapted, save_adapter
from tests.support.tiny_families import MULTIMODAL, RECURRENT, TINY, family_oracle, save_family
from tests.support.tiny_models import VOCAB, engine_logprobs, greedy, oracle_logprobs, random_tokens
from tokenplane import LoraCacheConfig, UnsupportedError, kernels
from tokenplane_engine import Prompt, build
from tokenplane_engine.models.description import read_description
from tokenplane_engine.models.registry import all_families
from tokenplane_engine.scheduling.tree import DraftTree
from tokenplane_engine.speculation.ngram import Ngram

EVERY = [*TINY, *MULTIMODAL]
HYBRIDS = (*RECURRENT, "qwen3_5_moe")
IDS = random_tokens(90)
EXACT = {"kv_cache_dtype": "float32", "fallback": False}
ATTENTION_PROJECTIONS = (
    "q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "c_attn", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa",
    "in_proj_qkvz",
)  # fmt: skip


def each_family(*in_every_run, but=()):
    """Run a test on every family. Only those named, which press hardest on the feature, are not marked slow."""
    names = [*in_every_run, *(name for name in EVERY if name not in (*in_every_run, *but))]
    marked = [pytest.param(name, marks=[] if name in in_every_run else [pytest.mark.slow]) for name in names]
    return pytest.mark.parametrize("name", marked)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: save_family(tmp_path_factory.mktemp("family"), name))


def all_logprobs(result):
    rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return np.array([[row[token] for token in range(VOCAB)] for row in rows])


def test_every_family_has_a_tiny_model():
    tested = {name.partition("/")[0].removesuffix("_text") for name in EVERY}
    elsewhere = {"llama", "mistral", "ministral", "qwen2", "qwen3", "qwen3_vl", "qwen3_5", "idefics3", "smolvlm"}
    assert tested | elsewhere == {name for family in all_families() for name in family.model_types}


@pytest.mark.parametrize("name", EVERY)
def test_it_matches_at_every_position_chunked_and_batched(open_llm, folder_of, name, caplog):
    model = family_oracle(folder_of(name))
    prompts = [IDS, random_tokens(3, seed=1), random_tokens(27, seed=2)]
    for backend in ("cpu", "reference"):
        llm = open_llm(folder_of(name), backend=backend, max_num_batched_tokens=23, block_size=4, **EXACT)
        for result in llm.generate(prompts, greedy(9, logprobs=VOCAB, prompt_logprobs=VOCAB)):
            expected = oracle_logprobs(model, result.prompt_token_ids + result.outputs[0].token_ids[:-1])
            np.testing.assert_allclose(all_logprobs(result), expected, atol=2e-4)
    assert not [record for record in caplog.records if record.name == "tokenplane" and record.levelname == "WARNING"]


@each_family("olmo2", "gpt2", "gemma4_text", "deepseek_v3")
def test_its_cache_is_float16_by_default(open_llm, folder_of, name):
    assert open_llm(folder_of(name)).kv_cache.dtype == "float16"


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@each_family("gpt_oss", "deepseek_v3")
def test_it_gives_the_same_bits_alone_and_in_a_crowd(open_llm, folder_of, name, quantization):
    params = greedy(8, logprobs=VOCAB, temperature=1.0, seed=1)
    fixed = {"quantization": quantization, "fallback": False}
    (alone,) = open_llm(folder_of(name), trace="none", **fixed).generate([IDS], params)
    crowded = open_llm(folder_of(name), threads=3, trace="all", block_size=8, max_num_batched_tokens=37, **fixed)
    assert crowded.generate([IDS[:5], IDS, IDS[:50], IDS[7:40]], params)[1] == alone


@each_family("granitemoehybrid", "gemma4_text", "deepseek_v3")
def test_its_beams_match(open_llm, folder_of, name):
    (result,) = open_llm(folder_of(name), **EXACT).generate([IDS[:20]], beams(3, 8, stop_token_ids=STOPS))
    tokens, scores = transformers_beams(family_oracle(folder_of(name)), IDS[:20], 3, 8, STOPS)
    assert [output.token_ids for output in result.outputs] == tokens
    assert [output.score for output in result.outputs] == pytest.approx(scores, abs=1e-3)


@each_family("gpt_oss", "gpt2", "phi3/longrope", "gemma4_text", but=HYBRIDS)
def test_speculation_changes_no_bit(open_llm, folder_of, name):
    params = greedy(30, logprobs=5)
    (plain,) = open_llm(folder_of(name)).generate([IDS[:25]], params)
    llm = open_llm(folder_of(name), speculative={"method": "draft", "model": folder_of(name), "adaptive": False})
    assert llm.generate([IDS[:25]], params) == [plain]
    assert llm.stats().accepted_tokens > 15


@pytest.mark.parametrize("name", HYBRIDS)
def test_speculation_changes_no_bit_of_a_hybrid(open_llm, folder_of, name):
    """A hybrid cannot draft for itself, so another model does."""
    params = greedy(20, logprobs=5)
    llm = open_llm(folder_of(name), speculative={"method": "draft", "model": folder_of("olmo2"), "adaptive": False})
    assert llm.generate([IDS[:25]], params) == open_llm(folder_of(name)).generate([IDS[:25]], params)
    assert llm.stats().drafted_tokens > 20


@each_family("gemma2", "gpt2", "phi3/longrope", "deepseek_v3", but=HYBRIDS)
def test_it_verifies_a_tree_of_drafts(open_llm, folder_of, name, monkeypatch):
    """The right draft is each tree's second branch, so its positions are not its rows, and its keys must move."""
    params = greedy(30, logprobs=0)
    (plain,) = open_llm(folder_of(name), **EXACT).generate([IDS[:25]], params)[0].outputs

    def propose(_, budgets):
        (budget,) = budgets
        right = plain.token_ids[len(budget.sequence.tokens) - 25 :][: budget.depth]
        return [DraftTree([[(token + 1) % VOCAB for token in right], right], budget.nodes)]

    monkeypatch.setattr(Ngram, "branches", True)
    monkeypatch.setattr(Ngram, "propose", propose)
    llm = open_llm(folder_of(name), speculative={"method": "ngram", "adaptive": False}, **EXACT)
    (drafted,) = llm.generate([IDS[:25]], params)[0].outputs
    assert drafted.token_ids == plain.token_ids
    assert drafted.logprobs == [pytest.approx(row, abs=1e-4) for row in plain.logprobs]
    assert llm.stats().accepted_tokens > 15


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@each_family("gpt2", "glm", "deepseek_v3", "gemma3", "qwen3_next", "phi3")
def test_an_attention_adapter_matches_pefts(open_llm, folder_of, tmp_path, name):
    base = folder_of(name)
    targets = [*ATTENTION_PROJECTIONS, "shared_expert_gate", "shared_mlp.input_linear"]
    if name == "gemma4":  # PEFT cannot adapt its vision tower.
        targets = rf".*language_model.*\.({'|'.join(targets)})"
    save_adapter(base, tmp_path, load=family_oracle, target_modules=targets, copies=False)
    expected = oracle_logprobs(adapted(base, tmp_path, family_oracle), IDS)
    assert np.abs(expected - oracle_logprobs(family_oracle(base), IDS)).max() > 0.02
    llm = open_llm(base, max_lora_rank=8, lora_cache=[LoraCacheConfig(memory_type="device", dtype="float32")], **EXACT)
    np.testing.assert_allclose(engine_logprobs(llm, IDS, lora=tmp_path), expected, atol=3e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("deepseek_v3", {"target_modules": ["o_proj", "kv_b_proj"]}),
        ("qwen3_moe", {"target_modules": ["o_proj"], "target_parameters": ["mlp.experts.down_proj"]}),
    ],
)
def test_an_adapter_of_experts_or_of_the_latents_expansion_is_refused(open_llm, folder_of, tmp_path, name, options):
    save_adapter(folder_of(name), tmp_path, load=family_oracle, **options)
    with pytest.raises(UnsupportedError, match="cannot change routed experts, routers or kv_b_proj"):
        open_llm(folder_of(name), max_lora_rank=8).generate([IDS], greedy(1), lora=tmp_path)


@pytest.mark.parametrize("quantization", [None, "int4"])
@each_family("gpt_oss", "deepseek_v3", "gemma4", "gpt2")
def test_a_built_engine_gives_the_checkpoints_bits(open_llm, folder_of, tmp_path, name, quantization):
    build(folder_of(name), tmp_path / "engine", quantization=quantization)
    expected = engine_logprobs(open_llm(folder_of(name), quantization=quantization), IDS)
    np.testing.assert_array_equal(engine_logprobs(open_llm(tmp_path / "engine", fallback=False), IDS), expected)


@each_family("gpt2", "gemma2", "gemma4_text", "gpt_oss", "deepseek_v3")
def test_a_plugin_of_version_1_runs_it_and_reports_each_fallback(open_llm, folder_of, name, caplog):
    llm = open_llm(folder_of(name), backend=Version1, kv_cache_dtype="float32")
    expected = oracle_logprobs(family_oracle(folder_of(name)), IDS)
    np.testing.assert_allclose(engine_logprobs(llm, IDS), expected, atol=2e-4)

    nodes = read_description(folder_of(name)).graph.nodes
    newer = {
        node.kernel.__name__
        for node in nodes
        if node.kernel.__name__ in ("Experts", "HeadLinear")
        or node.operands.get("softcap")
        or node.operands.get("sinks")
    }
    declined = {"TopK", "CausalConv", "GatedDelta", "SelectiveScan"}  # The plugin lacks them, old as they are.
    if any(node.kernel is kernels.Activation and node.operands["function"] != "silu" for node in nodes):
        declined.add("Activation")
    assert set(llm.device.fallbacks) - declined == newer
    assert all(f"this {kernel} kernel" in caplog.text for kernel in newer)


@each_family("gemma3_text", "granite", "gpt2", but=("gemma4_text", "gemma4"))
def test_a_prompt_of_embeddings_is_transformers_inputs_embeds(open_llm, folder_of, name):
    rows = np.random.default_rng(0).normal(size=(30, 96)).astype(np.float32)
    with torch.no_grad():
        logits = family_oracle(folder_of(name))(inputs_embeds=torch.tensor(rows)[None]).logits[0, -1]
    (result,) = open_llm(folder_of(name), **EXACT).generate(Prompt(embeddings=rows), greedy(1, logprobs=VOCAB))
    found = [result.outputs[0].logprobs[0][token] for token in range(VOCAB)]
    np.testing.assert_allclose(found, logits.log_softmax(-1), atol=2e-4)


@pytest.mark.parametrize("name", ["gpt_oss", "nemotron_h/experts"])
def test_experts_are_divided_among_buffers_that_a_device_can_hold(open_llm, folder_of, name):
    llm = open_llm(folder_of(name), backend=limited(60_000), max_model_len=100, **EXACT)
    expected = oracle_logprobs(family_oracle(folder_of(name)), IDS)
    np.testing.assert_allclose(engine_logprobs(llm, IDS), expected, atol=2e-4)
