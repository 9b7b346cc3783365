"""Writes a SmolLM2, SmolLM3 or Granite MoE checkpoint as GGUF, with the dtypes that llama.cpp's own converter chooses.

That converter is not part of any installed package. The quality check shows that the result is the same model.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from tokenplane import DTYPES, Array
from tokenplane_engine.checkpoints.safetensors_reader import read_checkpoint

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "smollm3": gguf.MODEL_ARCH.SMOLLM3,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
}
_PRE_TOKENIZERS = {"llama": "smollm", "smollm3": "llama-bpe", "granitemoe": "refact"}
_DTYPES = {"F16": "float16", "BF16": "bfloat16"}


def convert(folder: Path, path: Path, format: str) -> None:
    """`format` is F16 or BF16. Norms and routers are float32 in both."""
    config = json.loads((folder / "config.json").read_text())
    architecture = _ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{format}"])
    _add_settings(writer, config)
    _add_tokenizer(writer, folder, config)
    for name, data in _tensors(folder, config):
        if data.ndim == 1 or "ffn_gate_inp" in name:
            writer.add_tensor(name, data.astype(np.float32))
        else:
            narrow = np.ascontiguousarray(data, DTYPES[_DTYPES[format]])
            writer.add_tensor(name, narrow.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType[format])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _head_size(config: dict[str, Any]) -> int:
    return int(config["hidden_size"] // config["num_attention_heads"])


def _add_settings(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary = tokenizer["model"]["vocab"] | special
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PRE_TOKENIZERS[config["model_type"]])
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def _tensors(folder: Path, config: dict[str, Any]) -> Iterator[tuple[str, Array]]:
    """Each tensor, under llama.cpp's name and in its layout."""
    names = gguf.get_tensor_name_map(_ARCHITECTURES[config["model_type"]], config["num_hidden_layers"])
    for name, stored in read_checkpoint(folder).items():
        data = stored.load()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring columns, where the checkpoint pairs a head's two halves.
            pairs = np.arange(_head_size(config)).reshape(2, -1).T.ravel()
            data = data.reshape(-1, len(pairs), config["hidden_size"])[:, pairs].reshape(stored.shape)
        if name.endswith("block_sparse_moe.input_linear.weight"):
            layer = name.split(".")[2]
            gate, up = np.split(data, 2, axis=1)
            yield f"blk.{layer}.ffn_gate_exps.weight", gate
            yield f"blk.{layer}.ffn_up_exps.weight", up
        else:
            yield names.get_name(name, try_suffixes=(".weight",)), data
