"""Llamas with random weights, since speed does not depend on their values and nothing need be downloaded."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from tokenplane import DTYPES
from tokenplane_engine.models.config import read_config
from tokenplane_engine.models.llama import Llama

LLAMA_1B: dict[str, Any] = {
    "model_type": "llama", "vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192,
    "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64,
    "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 500_000.0, "tie_word_embeddings": True,
}  # fmt: skip
"""The sizes of Llama-3.2-1B."""

TOY = LLAMA_1B | {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2,
}  # fmt: skip


def save_random_model(folder: Path, config: dict[str, Any]) -> None:
    (folder / "config.json").write_text(json.dumps(config))
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in Llama.tensor_shapes(read_config(folder)).items():
        if name != "lm_head.weight":
            values = np.ones(shape) if len(shape) == 1 else rng.standard_normal(shape, np.float32) * shape[1] ** -0.5
            tensors[name] = values.astype(DTYPES["bfloat16"])
    save_file(tensors, folder / "model.safetensors")
