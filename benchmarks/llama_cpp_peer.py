"""llama.cpp through its C interface, timed as its own `llama-bench` does: no sampling and no detokenising."""

import ctypes
import json
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from tokenplane import Array
from tokenplane_engine.checkpoints.safetensors_reader import read_checkpoint
from tokenplane_engine.frontends.measure import Workload, counted_tokens
from tokenplane_engine.models.description import read_description

FORMATS = {"16-bit": "F16", "int8": "Q8_0", "int4": "Q4_0"}

_silence = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_silence, None)
llama_cpp.llama_backend_init()


def gguf_file(folder: Path, precision: str, cache: Path) -> Path:
    """The model in llama.cpp's format, quantised by llama.cpp itself. It is made once."""
    path = cache / f"{FORMATS[precision]}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if precision == "16-bit":
            _convert(folder, partial)
        else:
            params = llama_cpp.llama_model_quantize_default_params()
            params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{FORMATS[precision]}")
            source = gguf_file(folder, "16-bit", cache)
            if llama_cpp.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(params)):
                raise RuntimeError(f"llama.cpp could not quantise {source}")
        partial.rename(path)
    return path


def weight_bytes(path: Path) -> int:
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


class LlamaCpp:
    """One context. Its settings are what the benchmark tunes."""

    def __init__(self, path: Path, workload: Workload, threads: int, *, flash_attention: bool, unified: bool) -> None:
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        params = llama_cpp.llama_context_default_params()
        params.n_seq_max = workload.requests
        params.n_ctx = workload.requests * (workload.prompt_tokens + workload.output_tokens + 1)
        params.n_batch = params.n_ctx
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = int(flash_attention)
        params.kv_unified = unified
        self._context = llama_cpp.llama_init_from_model(self._model, params)
        self._batch = llama_cpp.llama_batch_init(params.n_batch, 0, 1)
        self._workload = workload
        self._cached: list[list[int]] | None = None

    def warm_up(self) -> None:
        """Reads every weight once."""
        self._decode([(0, 0, 1, True)])

    def tokens_per_second(self, prompts: list[list[int]]) -> float:
        workload, memory = self._workload, llama_cpp.llama_get_memory(self._context)
        last = workload.prompt_tokens - 1
        first = last if workload.decode_only else 0
        if prompts != self._cached:
            llama_cpp.llama_memory_clear(memory, False)
            self._decode([(s, at, prompt[at], False) for s, prompt in enumerate(prompts) for at in range(first)])
            self._cached = prompts
        llama_cpp.llama_memory_seq_rm(memory, -1, first, -1)
        seconds = self._decode(
            [(s, at, prompt[at], at == last) for s, prompt in enumerate(prompts) for at in range(first, last + 1)]
        )
        for step in range(1, workload.output_tokens):
            seconds += self._decode([(s, last + step, prompt[-1], True) for s, prompt in enumerate(prompts)])
        return counted_tokens(workload) / seconds

    def logits(self, tokens: list[int]) -> Array:
        """[positions, vocabulary]."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        self._decode([(0, at, token, True) for at, token in enumerate(tokens)])
        size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (len(tokens), size)).copy()

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    def _decode(self, rows: list[tuple[int, int, int, bool]]) -> float:
        """The seconds that llama.cpp takes over rows of (sequence, position, token, wants logits)."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (sequence, position, token, wanted) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, wanted
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
        start = time.perf_counter()
        if rows and llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        llama_cpp.llama_synchronize(self._context)
        return time.perf_counter() - start


def _convert(folder: Path, path: Path) -> None:
    """Writes a SmolLM2 checkpoint as F16. The quality check shows that the result is the same model."""
    config, writer = read_description(folder).network.config, gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_length)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.heads.queries)
    writer.add_head_count_kv(config.heads.kv)
    writer.add_rope_dimension_count(config.heads.size)
    writer.add_rope_freq_base(config.rope.theta)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(vocabulary["<|im_start|>"])
    writer.add_eos_token_id(vocabulary["<|im_end|>"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, stored in read_checkpoint(folder).items():
        data = stored.load().astype(np.float16 if len(stored.shape) == 2 else np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring columns, where the checkpoint pairs a head's two halves.
            pairs = np.arange(config.heads.size).reshape(2, -1).T.ravel()
            data = data.reshape(-1, config.heads.size, config.hidden_size)[:, pairs].reshape(stored.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
