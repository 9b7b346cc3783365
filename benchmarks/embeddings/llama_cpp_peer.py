"""llama.cpp through its C interface, with its own tokenizer and its own pooling."""

from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from benchmarks.embeddings.bert_gguf import gguf_file
from benchmarks.embeddings.work import MAX_TOKENS, Tokens, embed_in_batches
from benchmarks.llama_cpp_peer import load_model
from tokenplane import Array

_MOST_SEQUENCES = 256


class LlamaCpp:
    """One model, and a context for each replica. A batch's texts are packed, so it has no padding."""

    def __init__(
        self,
        folder: Path,
        cache: Path,
        threads: int,
        *,
        file_type: str,
        flash_attention: bool,
        replicas: int,
        batch_tokens: int,
    ) -> None:
        self._model = load_model(gguf_file(folder, file_type, cache))
        self._vocabulary = llama_cpp.llama_model_get_vocab(self._model)
        self._width = llama_cpp.llama_model_n_embd(self._model)
        self._batch_tokens = batch_tokens
        params = llama_cpp.llama_context_default_params()
        params.embeddings = params.kv_unified = True
        params.n_ctx = params.n_batch = params.n_ubatch = max(batch_tokens, MAX_TOKENS)
        params.n_seq_max = _MOST_SEQUENCES
        params.n_threads = params.n_threads_batch = threads // replicas
        params.flash_attn_type = int(flash_attention)
        self._contexts = [llama_cpp.llama_init_from_model(self._model, params) for _ in range(replicas)]
        self._batches = [llama_cpp.llama_batch_init(params.n_batch, 0, 1) for _ in range(replicas)]

    def embed(self, texts: list[str]) -> Array:
        replicas = [partial(self._run, *pair) for pair in zip(self._contexts, self._batches, strict=True)]
        return embed_in_batches([self._tokenize(text) for text in texts], self._batch_tokens, replicas)

    def close(self) -> None:
        for context, batch in zip(self._contexts, self._batches, strict=True):
            llama_cpp.llama_batch_free(batch)
            llama_cpp.llama_free(context)
        llama_cpp.llama_model_free(self._model)

    def _tokenize(self, text: str) -> Tokens:
        data = text.encode()
        room = (llama_cpp.llama_token * (len(data) + 2))()
        *tokens, end = room[: llama_cpp.llama_tokenize(self._vocabulary, data, len(data), room, len(room), True, False)]
        return [*tokens[: MAX_TOKENS - 1], end]

    def _run(self, context: Any, batch: Any, texts: list[Tokens]) -> Array:
        rows = [(sequence, at, token) for sequence, text in enumerate(texts) for at, token in enumerate(text)]
        batch.n_tokens = len(rows)
        for row, (sequence, position, token) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, True
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
        if llama_cpp.llama_encode(context, batch):
            raise RuntimeError("llama_encode failed")
        means = (llama_cpp.llama_get_embeddings_seq(context, sequence) for sequence in range(len(texts)))
        return np.stack([np.ctypeslib.as_array(mean, (self._width,)) for mean in means])
