"""A tiny Mixtral whose routers never come near a tie, since one that fell the other way would change all that follows.

The first columns of the hidden state hold each token's ranking of the experts. No layer writes to them, and each
router reads nothing else.
"""

import math

import numpy as np

from tokenplane_conformance.harness.tiny_model import VOCABULARY, TinyModel

_FEWEST_EXPERTS, _TOP_K, _INNER = 4, 2, 64
_STEP = 1 / 16  # Between two ranks. It is about the size of the embedding's other columns.


class TinyMixtral(TinyModel):
    def _build(self, hidden: int, size: int) -> None:
        chips = self._rig.capabilities.tensor_parallel_size
        experts = chips * math.ceil(_FEWEST_EXPERTS / chips)
        self.config |= {"num_local_experts": experts, "num_experts_per_tok": _TOP_K, "intermediate_size": _INNER}
        super()._build(hidden, size)
        rankings = self._rig.rng.permuted(np.tile(np.arange(experts), (VOCABULARY, 1)), axis=1)
        self.weights["model.embed_tokens.weight"][:, :experts] = (rankings - 1) * _STEP
        for name, weight in self.weights.items():
            if name.endswith(("o_proj.weight", "w2.weight")):
                weight[:experts] = 0
            elif name.endswith("post_attention_layernorm.weight"):
                weight[:experts] = 1

    def _mlp(self, layer: str, hidden: int) -> None:
        name, experts = f"{layer}.block_sparse_moe", self.config["num_local_experts"]
        self.weights[f"{name}.gate.weight"] = 8 * np.eye(experts, hidden)[self._rig.rng.permutation(experts)]
        for expert in range(experts):
            self._matrix(f"{name}.experts.{expert}.w1", _INNER, hidden)
            self._matrix(f"{name}.experts.{expert}.w3", _INNER, hidden)
            self._matrix(f"{name}.experts.{expert}.w2", hidden, _INNER)
