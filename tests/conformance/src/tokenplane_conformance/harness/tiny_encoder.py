"""A random BERT that is small enough for an emulator, run by the engine and judged by the float64 model."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tokenplane import Array
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.harness.tiny_model import MARGIN, VOCABULARY, TinyModel
from tokenplane_conformance.oracle.decoder import Noise
from tokenplane_conformance.oracle.encoder import hidden_states
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_engine import LLM

_HEAD_SIZE, _POSITIONS = 32, 128


class TinyBert(TinyModel):
    """Its embedding is the `mean` of its tokens' states, or with `cls` the first one's, and is not normalised."""

    def __init__(self, rig: Rig, pooling: str) -> None:
        super().__init__(rig, "bert")
        self._pooling = pooling

    def save(self, folder: Path) -> None:
        super().save(folder)
        kinds = {"": "Transformer", "pooling": "Pooling"}
        modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "pooling").mkdir()
        (folder / "pooling/config.json").write_text(json.dumps({"pooling_mode": self._pooling}))

    def embed_and_verify(self, llm: LLM, lengths: Sequence[int]) -> None:
        """Embed random texts of those lengths in one call, and compare them with float64."""
        texts = [self.tokens(length) for length in lengths]
        found = embeddings(llm, texts)
        noise = Noise.of(self._rig.precision, "float32", quantized=False)
        exact, noisy = (np.array([self._pooled(text, errors) for text in texts]) for errors in (Noise(), noise))
        slack = np.full(exact.shape, MARGIN * np.abs(exact - noisy).max())
        rule = f"a model's embeddings are those of float64, at the declared precision ({self._rig.precision})"
        Estimate(exact, slack).check(found, rule, f"the texts of {list(lengths)} tokens")

    def _pooled(self, tokens: Sequence[int], noise: Noise) -> Array:
        states = hidden_states(self.config, self.weights, tokens, noise)
        return np.asarray(states[0] if self._pooling == "cls" else states.mean(axis=0))

    def _build(self, hidden: int, size: int) -> None:
        self.config = {
            "model_type": "bert", "vocab_size": VOCABULARY, "hidden_size": hidden, "intermediate_size": 2 * hidden,
            "num_attention_heads": hidden // _HEAD_SIZE, "num_hidden_layers": 2, "hidden_act": "gelu",
            "max_position_embeddings": _POSITIONS, "type_vocab_size": 2, "layer_norm_eps": 1e-12,
        }  # fmt: skip
        for table, rows in (("word", VOCABULARY), ("token_type", 2), ("position", _POSITIONS)):
            self._matrix(f"embeddings.{table}_embeddings", rows, hidden)
        self._layer_norm("embeddings", hidden)
        for layer in (f"encoder.layer.{index}" for index in range(self.config["num_hidden_layers"])):
            for part in ("self.query", "self.key", "self.value", "output.dense"):
                self._projection(f"{layer}.attention.{part}", hidden, hidden)
            self._layer_norm(f"{layer}.attention.output", hidden)
            self._projection(f"{layer}.intermediate.dense", 2 * hidden, hidden)
            self._projection(f"{layer}.output.dense", hidden, 2 * hidden)
            self._layer_norm(f"{layer}.output", hidden)

    def _projection(self, name: str, outputs: int, inputs: int) -> None:
        self._matrix(name, outputs, inputs)
        self._vector(f"{name}.bias", outputs, 0)

    def _layer_norm(self, block: str, width: int) -> None:
        self._vector(f"{block}.LayerNorm.weight", width, 1)
        self._vector(f"{block}.LayerNorm.bias", width, 0)


def embeddings(llm: LLM, texts: Sequence[list[int]]) -> Array:
    """[texts, width]."""
    return np.array([result.outputs.embedding for result in llm.embed(texts)])
