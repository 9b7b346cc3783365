"""The tiny models that are exported, and how an import is judged against them."""

import json

import numpy as np

from tests.support.tiny_models import edit_json, engine_logprobs, oracle, oracle_logprobs, random_tokens, save_model
from tokenplane_engine import LLM
from tokenplane_engine.checkpoints.safetensors_reader import read_checkpoint

LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 50000.0, "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip
YARN = {
    "rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 350, "beta_fast": 32.0,
    "beta_slow": 1.0, "truncate": False,
}  # fmt: skip
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
BIASED = {"attention_bias": True, "mlp_bias": True}
MODELS = {
    "llama": ("llama", BIASED | {"tie_word_embeddings": True, "rope_parameters": LLAMA3}),
    "mistral": ("mistral", {"sliding_window": 24, "hidden_act": "gelu_new"}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 300, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True, "rope_parameters": YARN}),
    "plain": ("qwen3", {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "stretched": ("qwen2", {"rope_parameters": LINEAR}),
    "linear": ("llama", {"hidden_act": "gelu", "rope_parameters": LINEAR}),
}  # fmt: skip


def save_source(folder, name):
    """Its files are spelled so that the transformers that Optimum needs reads them too."""
    family, settings = MODELS[name]
    save_model(folder, family, **settings)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    theta = rope.pop("rope_theta")
    scaling = None if rope["rope_type"] == "default" else rope
    edit_json(folder / "config.json", "rope_parameters", rope_theta=theta, rope_scaling=scaling)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    return folder


def assert_same_weights(imported, source, dtype=np.float32):
    """The source's very tensors, under their names, as the export rounded them."""
    found, wanted = read_checkpoint(imported), read_checkpoint(source)
    assert sorted(found) == sorted(wanted)
    for name, tensor in wanted.items():
        np.testing.assert_array_equal(
            found[name].load().astype(np.float32), tensor.load().astype(dtype).astype(np.float32), name
        )


def assert_same_model(imported, source, length=40):
    tokens = random_tokens(length)
    with LLM(imported, backend="cpu", threads=1, kv_cache_dtype="float32") as llm:
        np.testing.assert_allclose(engine_logprobs(llm, tokens), oracle_logprobs(oracle(source), tokens), atol=2e-3)
