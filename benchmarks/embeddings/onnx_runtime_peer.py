"""ONNX Runtime, with the tokenizers library before it and mean pooling after it."""

from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.embeddings.work import MAX_TOKENS, Tokens, embed_in_batches
from tokenplane import Array

_EXPORT = "Xenova/all-MiniLM-L6-v2"


def graph_file(graph: str, cache: Path) -> Path:
    """Return the graph as it was "exported", or with its attention fused into the operator that `graph` names."""
    exported = Path(hf_hub_download(_EXPORT, "onnx/model.onnx"))
    if graph == "exported":
        return exported
    path = cache / f"{graph}.onnx"
    if not path.exists():
        from onnxruntime.transformers.fusion_options import FusionOptions
        from onnxruntime.transformers.optimizer import optimize_model

        options = FusionOptions("bert")
        options.use_multi_head_attention = graph == "MultiHeadAttention"
        fused = optimize_model(str(exported), "bert", optimization_options=options)
        if not fused.get_fused_operator_statistics()[graph]:
            raise RuntimeError(f"ONNX Runtime's optimiser made no {graph} of {exported}")
        partial = path.with_suffix(".partial")
        fused.save_model_to_file(str(partial))
        partial.rename(path)
    return path


class OnnxRuntime:
    """One session. With several replicas, that many threads call it at once, and so share its weights."""

    def __init__(
        self, folder: Path, cache: Path, threads: int, *, graph: str, replicas: int, batch_tokens: int
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = threads // replicas
        self._session = onnxruntime.InferenceSession(graph_file(graph, cache), options, ["CPUExecutionProvider"])
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(MAX_TOKENS)
        self._replicas = replicas
        self._batch_tokens = batch_tokens

    def embed(self, texts: list[str]) -> Array:
        tokens = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        return embed_in_batches(tokens, self._batch_tokens, [self._run] * self._replicas)

    def close(self) -> None:
        del self._session

    def _run(self, texts: list[Tokens]) -> Array:
        ids, mask, types = np.zeros((3, len(texts), max(map(len, texts))), np.int64)
        for row, text in enumerate(texts):
            ids[row, : len(text)] = text
            mask[row, : len(text)] = 1
        [states] = self._session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": types})
        return np.stack([states[row, : len(text)].mean(axis=0) for row, text in enumerate(texts)])
