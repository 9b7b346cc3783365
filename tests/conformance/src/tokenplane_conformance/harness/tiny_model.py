"""Random decoders that are small enough for an emulator, run by the engine and judged by the float64 model."""

import json
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

import tokenplane as tp
from tokenplane import Array, hookimpl
from tokenplane_conformance.harness.pages import block_size_near, head_size_near
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.oracle.decoder import Noise, log_probabilities
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_conformance.oracle.step import CACHES
from tokenplane_conformance.rules import expect
from tokenplane_engine import LLM, RequestOutput

VOCABULARY = 160
MARGIN = 4
"""A model may be off by this many times the worst error that random roundings at the declared precision cause."""


class _PoisonNewMemory:
    contract_version = 2

    @hookimpl
    def buffer_allocated(self, buffer: tp.Buffer) -> None:
        spec = buffer.spec
        if spec.purpose in (*CACHES, tp.Purpose.ACTIVATION) and spec.dtype != "int32" and not spec.scratch:
            buffer.device.write(buffer, np.full(spec.shape, np.nan, np.float32))


class TinyModel:
    """Its matrices are small integers times a power of two, so that every dtype and format holds them exactly.

    Its heads and its MLPs divide among the device's chips.
    """

    oracle = staticmethod(log_probabilities)

    def __init__(
        self, rig: Rig, family: str, *, dtype: str = "bfloat16", window: int | None = None, kv_heads: int | None = None
    ) -> None:
        self._rig, self._dtype = rig, dtype
        size = head_size_near(rig.capabilities, 64)
        hidden = math.lcm(128, *(format.group_size for format in rig.capabilities.weight_formats))
        shares = math.lcm(2, rig.capabilities.tensor_parallel_size)
        kv_heads = kv_heads or shares
        self.config: dict[str, Any] = {
            "model_type": family, "vocab_size": VOCABULARY, "hidden_size": hidden, "intermediate_size": shares * hidden,
            "num_attention_heads": 2 * math.lcm(shares, kv_heads), "num_key_value_heads": kv_heads, "head_dim": size,
            "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "rope_theta": 1000.0, "sliding_window": window,
            "num_hidden_layers": 2, "tie_word_embeddings": family == "llama",
        }  # fmt: skip
        self.weights: dict[str, Array] = {}
        self._build(hidden, size)

    def tokens(self, count: int) -> list[int]:
        return [int(token) for token in self._rig.rng.integers(0, VOCABULARY, count)]

    def save(self, folder: Path) -> None:
        (folder / "config.json").write_text(json.dumps(self.config))
        tensors = {name: weight.astype(tp.DTYPES[self._dtype]) for name, weight in self.weights.items()}
        save_file(tensors, folder / "model.safetensors")

    @contextmanager
    def engine(self, **settings: Any) -> Iterator[LLM]:
        claim = self._rig.claim
        claim.close()  # A device may allow only one claim.
        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder))
            settings |= {"backend": claim.backend, "backend_options": claim.options, "extensions": [_PoisonNewMemory()]}
            with LLM(folder, tensor_parallel_size=claim.tensor_parallel_size, **settings) as llm:
                yield llm
                self._rig.fallbacks.update(llm.device.fallbacks)

    def expected(
        self, llm: LLM, results: Sequence[RequestOutput], *, quantized: bool = False
    ) -> tuple[list[Array], float]:
        """The log-probabilities after each position of each result's text, and the error that they may have."""
        noise = Noise.of(self._rig.precision, str(llm.kv_cache.dtype), quantized=quantized)
        texts = [[*result.prompt_token_ids, *result.outputs[0].token_ids[:-1]] for result in results]
        exact = [self.oracle(self.config, self.weights, text, Noise()) for text in texts]
        noisy = [self.oracle(self.config, self.weights, text, noise) for text in texts]
        return exact, MARGIN * max(np.abs(a - b).max() for a, b in zip(exact, noisy, strict=True))

    def verify(
        self, llm: LLM, results: Sequence[RequestOutput], *, quantized: bool = False, greedy: bool = True
    ) -> None:
        """Compare every log-probability that `results` report, and check that each greedy token was the likeliest."""
        exact, slack = self.expected(llm, results, quantized=quantized)
        rule = f"a model's log-probabilities are those of float64, at the declared precision ({self._rig.precision})"
        for index, (result, expected) in enumerate(zip(results, exact, strict=True)):
            found, chosen = reported(result), result.outputs[0].token_ids
            what = f"request {index}, in [position - {len(expected) - len(found)}, token],"
            Estimate(expected[-len(found) :], np.full(found.shape, slack)).check(found, rule, what)
            rows = found[-len(chosen) :]
            best = rows[np.arange(len(chosen)), chosen] == rows.max(axis=1)
            expect(
                best.all() or not greedy,
                "a greedy token is the likeliest one",
                f"request {index}, token {best.argmin()}",
            )

    def _build(self, hidden: int, size: int) -> None:
        family = self.config["model_type"]
        self._matrix("model.embed_tokens", VOCABULARY, hidden)
        self._vector("model.norm.weight", hidden, 1)
        if family != "llama":
            self._matrix("lm_head", VOCABULARY, hidden)
        queries, keys = self._attention_widths()
        for layer in (f"model.layers.{index}" for index in range(self.config["num_hidden_layers"])):
            for part, outputs in (("q", queries), ("k", keys), ("v", keys)):
                self._matrix(f"{layer}.self_attn.{part}_proj", outputs, hidden)
                if family == "qwen2":
                    self._vector(f"{layer}.self_attn.{part}_proj.bias", outputs, 0)
                if family == "qwen3" and part != "v":
                    self._vector(f"{layer}.self_attn.{part}_norm.weight", size, 1)
            self._matrix(f"{layer}.self_attn.o_proj", hidden, queries)
            self._mlp_and_norms(layer, hidden, 1)

    def _attention_widths(self) -> tuple[int, int]:
        """The columns of the queries, and those of the keys or of the values."""
        size = self.config["head_dim"]
        return self.config["num_attention_heads"] * size, self.config["num_key_value_heads"] * size

    def _mlp(self, layer: str, hidden: int) -> None:
        inner = self.config["intermediate_size"]
        self._matrix(f"{layer}.mlp.gate_proj", inner, hidden)
        self._matrix(f"{layer}.mlp.up_proj", inner, hidden)
        self._matrix(f"{layer}.mlp.down_proj", hidden, inner)

    def _mlp_and_norms(self, layer: str, hidden: int, mean: int) -> None:
        self._mlp(layer, hidden)
        self._vector(f"{layer}.input_layernorm.weight", hidden, mean)
        self._vector(f"{layer}.post_attention_layernorm.weight", hidden, mean)

    def _matrix(self, name: str, outputs: int, inputs: int) -> None:
        levels = self._rig.rng.integers(-7, 8, (outputs, inputs // 16, 16))
        # With -8 in every group, a quantiser finds the scale that the levels were made with.
        np.put_along_axis(levels, self._rig.rng.integers(0, 16, (outputs, inputs // 16, 1)), -8, axis=2)
        scale = 2.0 ** round(math.log2(0.25 / math.sqrt(inputs))) * self._rig.rng.choice([-1, 1], (outputs, 1))
        self.weights[f"{name}.weight"] = levels.reshape(outputs, inputs) * scale

    def _vector(self, name: str, size: int, mean: int) -> None:
        self.weights[name] = mean + self._rig.rng.integers(-8, 9, size) / 32


def reported(result: RequestOutput) -> Array:
    """[positions, vocabulary]: all that a request asked for, up to its last position."""
    rows = [*(result.prompt_logprobs or [])[1:], *(result.outputs[0].logprobs or [])]
    return np.array([[row[token] for token in range(VOCABULARY)] for row in rows if row])


def small_engine(rig: Rig, block_size: int = 8, chunk: int = 24, sequences: int = 4) -> tuple[dict[str, Any], int]:
    """Settings for short steps, and the unit of tokens in which prefixes can be shared."""
    capabilities = rig.capabilities
    block = block_size_near(capabilities, block_size)
    unit = math.lcm(block, capabilities.chunk_alignment)
    rows = rig.rows(max(chunk, 2 * min(capabilities.prefill_lengths or [capabilities.chunk_alignment])))
    sequences = min(
        sequences, capabilities.max_sequences or sequences, max(capabilities.decode_batch_sizes or [rows]), rows
    )
    settings: dict[str, Any] = {"block_size": block, "max_num_seqs": sequences, "max_num_batched_tokens": rows}
    settings |= {"num_blocks": 6 * unit // block, "max_model_len": 6 * unit}
    if not capabilities.capture_anytime:
        settings["warmup"] = tp.WarmupConfig(prefill_seq_lens=(rows // 2,), prefill_batch_sizes=(1, 2))
    return settings, unit
