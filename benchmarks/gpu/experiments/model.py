"""Models with random weights, since speed does not depend on their values and nothing need be downloaded."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from tokenplane import DTYPES
from tokenplane_engine.models.description import read_description

LLAMA_1B: dict[str, Any] = {
    "model_type": "llama", "vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192,
    "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64,
    "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 500_000.0, "tie_word_embeddings": True,
}  # fmt: skip
"""The sizes of Llama-3.2-1B."""

LLAMA_8B = LLAMA_1B | {
    "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "head_dim": 128,
    "tie_word_embeddings": False,
}  # fmt: skip
"""The sizes of Llama-3.1-8B."""

TOY = LLAMA_1B | {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2,
}  # fmt: skip

QWEN3_MOE = LLAMA_1B | {
    "model_type": "qwen3_moe", "vocab_size": 151_936, "num_hidden_layers": 2, "num_key_value_heads": 4, "head_dim": 128,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True,
}  # fmt: skip
"""Two layers of the sizes of Qwen3-30B-A3B's."""

TOY_MOE = QWEN3_MOE | TOY | {
    "model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
}  # fmt: skip

_POOL_SIZE = 1_000_003  # A prime above any count of rows, so that no two rows of a matrix start at one place.


def kv_bytes_per_token(config: dict[str, Any]) -> int:
    """Keys and values in bfloat16, over all layers."""
    return int(2 * 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"])


def random_prompts(config: dict[str, Any], lengths: Sequence[int]) -> list[list[int]]:
    """The same lengths give the same prompts, and other lengths give unrelated ones."""
    rng = np.random.default_rng([len(lengths), *lengths])
    return [rng.integers(config["vocab_size"], size=length).tolist() for length in lengths]


@contextmanager
def random_model(config: dict[str, Any]) -> Iterator[Path]:
    """A temporary folder that holds such a model."""
    with tempfile.TemporaryDirectory() as name:
        save_random_model(Path(name), config)
        yield Path(name)


def save_random_model(folder: Path, config: dict[str, Any]) -> None:
    """Each matrix repeats a pool of random numbers from a place of its own. Drawing billions would take minutes."""
    (folder / "config.json").write_text(json.dumps(config))
    rng = np.random.default_rng(0)
    pool = rng.standard_normal(_POOL_SIZE, np.float32)
    tensors = {}
    for name, shape in read_description(folder).tensor_shapes.items():
        if len(shape) == 1:
            tensors[name] = np.ones(shape, DTYPES["bfloat16"])
        elif name != "lm_head.weight" or not config["tie_word_embeddings"]:
            values = np.roll(pool, rng.integers(_POOL_SIZE)) * shape[-1] ** -0.5
            tensors[name] = np.resize(values.astype(DTYPES["bfloat16"]), shape)
    save_file(tensors, folder / "model.safetensors")
