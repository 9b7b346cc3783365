"""GLM-4-0414 and GLM-Z1: GLM with a norm after each block too."""

from tokenplane_engine.models import GgufLayout, Module, PreNormLayer, RMSNorm, TransformerConfig, Value
from tokenplane_engine.models.families.glm import Glm


class Glm4Layer(PreNormLayer):
    def __init__(self, config: TransformerConfig, attention: Module, mlp: Module | None = None) -> None:
        super().__init__(config, attention, mlp)
        self.post_self_attn_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_mlp_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Value) -> Value:
        h = x + self.post_self_attn_layernorm(self.self_attn(self.input_layernorm(x)))
        return h + self.post_mlp_layernorm(self.mlp(self.post_attention_layernorm(h)))


class Glm4(Glm):
    model_types = ("glm4",)
    layer_class = Glm4Layer
    gguf_layout = GgufLayout(
        "glm4",
        names={
            "ffn_up": "mlp.gate_up_proj",
            "post_attention_norm": "post_self_attn_layernorm",
            "post_ffw_norm": "post_mlp_layernorm",
        },
    )
