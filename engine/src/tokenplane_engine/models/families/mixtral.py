"""Mixtral: Mistral with a mixture of experts in the place of each MLP."""

from typing import Any, ClassVar

from tokenplane_engine.models import (
    AutoRule,
    Epsilon,
    GgufLayout,
    MixtureOfExperts,
    Module,
    PreNormLayer,
    RoutingRule,
    Size,
    TensorNames,
    Transformer,
)
from tokenplane_engine.models.families.mistral import MistralConfig


class MixtralConfig(MistralConfig, frozen=True):
    rms_norm_eps: Epsilon = 1e-5
    rope_theta: Any = 1_000_000
    sliding_window: int | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    other_names: ClassVar = {"num_experts": "num_local_experts"}


class Mixtral(Transformer):
    model_types = ("mixtral",)
    config_class = MixtralConfig
    tokenizer_rule = AutoRule(imposed_class="TokenizersBackend")
    tensor_names = TensorNames(
        renames={".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."}
    )
    gguf_layout = GgufLayout(
        "llama",
        when=lambda keys: keys.count("expert_count", 0) > 0,
        settings=lambda keys: keys.windows(),
        interleaved=True,
    )
    config: MixtralConfig

    def make_layer(self, index: int) -> Module:
        config = self.config
        rule = RoutingRule(experts=config.num_local_experts, top_k=config.num_experts_per_tok)
        mlp = MixtureOfExperts(config.hidden_size, config.intermediate_size, config.activation, rule)
        return PreNormLayer(config, config.make_attention(index), mlp)
