"""llama.cpp through its C interface, timed as its own `llama-bench` does: no sampling and no detokenising."""

import ctypes
import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

from benchmarks.gguf_conversion import convert
from tokenplane import Array
from tokenplane_engine.frontends.measure import Workload, counted_tokens

_USUAL_TYPES = {"16-bit": "F16", "int8": "Q8_0", "int4": "Q4_0"}

_silence = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_silence, None)
llama_cpp.llama_backend_init()


def gguf_file(folder: Path, precision: str, cache: Path, format: str | None = None) -> Path:
    """Return the model's file for a precision, of the type `format` or else of the usual one."""
    return file_of_type(folder, format or _USUAL_TYPES[precision], cache)


def file_of_type(folder: Path, file_type: str, cache: Path) -> Path:
    """Return the model in llama.cpp's format, quantised by llama.cpp itself. It is made once."""
    path = cache / f"{file_type}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if file_type in ("F16", "BF16"):
            convert(folder, partial, file_type)
        else:
            params = llama_cpp.llama_model_quantize_default_params()
            params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}")
            source = file_of_type(folder, "F16", cache)
            if llama_cpp.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(params)):
                raise RuntimeError(f"llama.cpp could not quantise {source}")
        partial.rename(path)
    return path


def weight_bytes(path: Path) -> int:
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def load_model(path: Path) -> Any:
    loading = llama_cpp.llama_model_default_params()
    # Locking keeps every expert in memory, however seldom it is chosen. If the system refuses, it only maps them.
    loading.load_mode = llama_cpp.LLAMA_LOAD_MODE_MMAP_MLOCK
    model = llama_cpp.llama_model_load_from_file(bytes(path), loading)
    if not model:
        raise RuntimeError(f"llama.cpp could not load {path}")
    return model


class LlamaCpp:
    """A model and one context. Its settings are what the benchmark tunes."""

    def __init__(self, path: Path, workload: Workload, threads: int, *, flash_attention: bool, unified: bool) -> None:
        self._model = load_model(path)
        self._new_context(workload, threads, flash_attention, unified)

    def configure(self, workload: Workload, threads: int, *, flash_attention: bool, unified: bool) -> None:
        """Replace the context, and keep the model."""
        self._free_context()
        self._new_context(workload, threads, flash_attention, unified)

    def _new_context(self, workload: Workload, threads: int, flash_attention: bool, unified: bool) -> None:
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
        self._free_context()
        llama_cpp.llama_model_free(self._model)

    def _free_context(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)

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
