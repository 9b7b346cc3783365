"""Writes a BERT checkpoint as GGUF, with the dtypes that llama.cpp's own converter chooses."""

import json
from pathlib import Path

import gguf
import numpy as np

from tokenplane_engine.checkpoints.safetensors_reader import read_checkpoint

_UNUSED = ("pooler.", "embeddings.position_ids")
_ALWAYS_FLOAT32 = ("position_embeddings", "token_type_embeddings")


def gguf_file(folder: Path, file_type: str, cache: Path) -> Path:
    """Return the model's file of the type F32 or F16. It is made once."""
    path = cache / f"{file_type}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        _convert(folder, partial, file_type)
        partial.rename(path)
    return path


def _convert(folder: Path, path: Path, file_type: str) -> None:
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.BERT])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    _add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, stored in read_checkpoint(folder).items():
        if name.startswith(_UNUSED):
            continue
        is_narrow = file_type == "F16" and len(stored.shape) == 2 and not any(part in name for part in _ALWAYS_FLOAT32)
        data = stored.load().astype(np.float16 if is_narrow else np.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("bert")
    writer.add_token_list([token if token in special else _mark_word_start(token) for token in tokens])
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_bos_token_id(special["[CLS]"])
    writer.add_sep_token_id(special["[SEP]"])
    writer.add_unk_token_id(special["[UNK]"])


def _mark_word_start(token: str) -> str:
    """WordPiece marks the pieces that continue a word, and llama.cpp those that start one."""
    return token.removeprefix("##") if token.startswith("##") else f"▁{token}"
