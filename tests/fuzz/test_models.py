"""Model folders, adapters and drafters. The ONNX fuzzer is beside that import's other tests."""

import pytest
import torch

from tests.fuzz.mutations import fuzz
from tests.support import tiny_drafters as toy
from tests.support.tiny_adapters import save_adapter
from tests.support.tiny_families import MULTIMODAL, TINY, save_family
from tests.support.tiny_models import HYBRIDS, edit_json, greedy, oracle, save_model
from tokenplane import InvalidInputError
from tokenplane_engine import LLM, SamplingParams

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "beta_fast": 32.0, "mscale": 1, "mscale_all_dim": 1}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}},
    "qwen3": {"head_dim": 16, "use_sliding_window": True, "max_window_layers": 1, "rope_parameters": YARN},
    **{family: {} for family in HYBRIDS},
}
MOST_KEYS = ["deepseek_v3", "gemma4_text"]
OTHERS = [name for name in (*TINY, *MULTIMODAL) if name not in MOST_KEYS]
MODEL_KEYS = [
    "rope_scaling", "rope_theta", "text_config", "vision_config", "quantization_config", "reduced_vocab_size",
    "num_experts", "sliding_window", "layer_types", "partial_rotary_factor", "tokenplane_engine",
]  # fmt: skip
SAMPLING_KEYS = [
    "do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "num_beams",
    "max_length", "max_new_tokens", "length_penalty",
]  # fmt: skip


def talk(folder, **settings):
    with LLM(folder, backend="cpu", threads=1, **settings) as llm:
        llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=3))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_models_configuration(family, count, tmp_path):
    folder = save_model(tmp_path, family, **FAMILIES[family])
    assert len(fuzz(folder / "config.json", lambda: talk(folder), 2 * count, more_keys=MODEL_KEYS)) == 2


@pytest.mark.parametrize("name", [*MOST_KEYS, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_another_familys_configuration(name, count, tmp_path):
    folder = save_family(tmp_path, name)

    def run():  # The prompt is ids, since Gemma's tokenizer class cannot use the tiny vocabulary.
        with LLM(folder, backend="cpu", threads=1) as llm:
            llm.generate([[5, 6, 7, 8]], SamplingParams(max_tokens=3))

    assert len(fuzz(folder / "config.json", run, count, more_keys=MODEL_KEYS)) == 2


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("generation_config.json", SAMPLING_KEYS),
        ("tokenizer.json", []),
        ("tokenizer_config.json", ["pad_token"]),
        ("model.safetensors.index.json", []),
        ("model-00001-of-00002.safetensors", []),
    ],
)
def test_a_models_other_files(name, keys, count, tmp_path):
    folder = save_model(tmp_path, shard="500KB")
    assert fuzz(folder / name, lambda: talk(folder), count, more_keys=keys).total() == count


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter(name, count, tmp_path):
    model = save_model(tmp_path / "model")
    options = {"rank_pattern": {"q_proj": 4}, "alpha_pattern": {"v_proj": 2}, "layers_to_transform": [0, 1]}
    adapter = save_adapter(model, tmp_path / "adapter", layers_pattern="layers", **options)
    with LLM(model, backend="cpu", threads=1, max_lora_rank=8) as llm:
        assert fuzz(adapter / name, lambda: llm.generate("Hi", greedy(2), lora=adapter), count)["refused"]
        assert llm.stats().free_adapter_pages == llm.stats().total_adapter_pages


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("method", ["medusa", "eagle3", "redrafter"])
def test_a_drafter(method, name, count, tmp_path):
    model = save_model(tmp_path / "model", num_hidden_layers=toy.LAYERS, **toy.SHAPE)
    torch.manual_seed(0)
    embedding = oracle(model).model.embed_tokens
    drafter = {"medusa": toy.Medusa(), "eagle3": toy.Eagle3(embedding), "redrafter": toy.ReDrafter(embedding)}[method]
    speculative = {"method": method, "model": toy.save(drafter, tmp_path, drafter.config), "adaptive": False}
    keys = ["hidden_size", "vocab_size", "max_position_embeddings", "rope_theta", "head_dim", "target_hidden_size"]
    keys += [
        "eagle_aux_hidden_state_layer_ids",
        "eagle_config",
        "transformer_layer_config",
        "logit_scale",
        "layer_types",
    ]
    trials = max(count // 2, 6)  # Most of a drafter's keys may change with no harm.
    assert fuzz(tmp_path / name, lambda: talk(model, speculative=speculative), trials, more_keys=keys)["refused"]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("config.json", {"max_position_embeddings": 2**31 - 1}, "max_position_embeddings cannot be .* <= 16777216"),
        ("config.json", {"rope_parameters": YARN | {"beta_fast": 1e308}}, "beta_fast"),
        ("config.json", {"rope_parameters": {"rope_theta": "x" * 10**6}}, r"^(?!.{1000}).*rope_theta"),
        ("tokenizer_config.json", {"eos_token": "\ud800"}, "surrogates"),
        ("tokenizer_config.json", {"chat_template": "{{" + "[" * 5000}, "not valid Jinja"),
    ],
    ids=range(5),
)
def test_rare_faults_are_refused_by_name(name, change, cause, tmp_path):
    edit_json(save_model(tmp_path) / name, **change)
    with pytest.raises(InvalidInputError, match=cause):
        talk(tmp_path)
