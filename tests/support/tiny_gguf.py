"""GGUF files from the gguf package's writer, and the tiny chat model as one."""

import contextlib

import gguf
import numpy as np
import safetensors.numpy

from tests.support import tiny_chat_model as chat
from tests.support.gguf_text import ALPHABET, CONTROL, NORMAL, UNUSED, USER_DEFINED

Type = gguf.GGMLQuantizationType
MIXED = (Type.Q8_0, Type.Q4_0, Type.Q5_1, Type.F16, Type.Q4_1, Type.MXFP4, Type.Q5_0, Type.BF16)
"""The types that the package can also encode, and whose blocks fit the tiny model's rows."""
_HEADS = 2
_ADDED = dict.fromkeys(chat.SPECIAL, CONTROL) | dict.fromkeys(chat.ADDED, USER_DEFINED)
_TOKENS = dict.fromkeys(ALPHABET, NORMAL) | _ADDED | {f"[PAD{id}]": UNUSED for id in range(266, 271)} | {"ÿÿ": NORMAL}
METADATA = {
    "llama.block_count": chat.LAYERS,
    "llama.context_length": chat.CONTEXT,
    "llama.embedding_length": chat.HIDDEN,
    "llama.feed_forward_length": chat.INNER,
    "llama.attention.head_count": _HEADS,
    "llama.attention.head_count_kv": _HEADS,
    "llama.attention.layer_norm_rms_epsilon": 1e-6,
    "llama.rope.freq_base": 10000.0,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": list(_TOKENS),
    "tokenizer.ggml.token_type": list(_TOKENS.values()),
    "tokenizer.ggml.merges": ["ÿ ÿ"],  # A file must have a merge. No text has these bytes.
    "tokenizer.ggml.bos_token_id": chat.BOS,
    "tokenizer.ggml.eos_token_id": chat.EOS,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.chat_template": chat.TEMPLATE,
}


def write_gguf(path, metadata, tensors, *, architecture="llama", alignment=None, **options):
    """Write `tensors`, each a pair of its encoded rows and its type, and return the path of the first file.

    A key whose value is None is left out. `options` are the writer's, such as `split_max_tensors`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (rows, tensor_type) in tensors.items():
        writer.add_tensor(name, rows, raw_dtype=tensor_type)
    first = writer.format_shard_names(path)[0]
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return first


def random_blocks(tensor_type, shape, seed=0):
    """The rows of a tensor of random bytes, so that every bit of the type is used. Its weights are finite."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    count = np.prod(shape) // block_size
    blocks = np.random.default_rng(seed).integers(256, size=(2 * count + 8, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        weights = gguf.dequantize(blocks.reshape(-1), tensor_type).reshape(len(blocks), -1)
    return blocks[np.isfinite(weights).all(axis=1)][:count].reshape(*shape[:-1], -1)


def save_gguf(path, twin, types=MIXED, metadata=(), **options):
    """Write the tiny chat model with its matrices in `types` by turns, and return the path of the first file.

    `twin` becomes a safetensors checkpoint of the weights as the package decodes them. It is the file's oracle.
    """
    weights = safetensors.numpy.load_file(chat.save_model(twin) / "model.safetensors")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, chat.LAYERS)
    tensors = {}
    for index, name in enumerate(sorted(weights, key=lambda name: (weights[name].ndim, name))):
        tensor_type = types[index % len(types)] if weights[name].ndim == 2 else Type.F32
        rows = gguf.quantize(weights[name], tensor_type)
        weights[name] = gguf.dequantize(rows, tensor_type)
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers a head's halves.
            rows = rows.reshape(_HEADS, 2, -1, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
        tensors[names.get_name(name, try_suffixes=[".weight"])] = rows, tensor_type
    safetensors.numpy.save_file(weights, twin / "model.safetensors", {"format": "pt"})
    return write_gguf(path, METADATA | dict(metadata), tensors, **options)
