"""The shape that most families have: an embedding, a stack of layers, a norm and an LM head."""

from tokenplane_engine.graph.recording import Value
from tokenplane_engine.layers.embedding import InputEmbedding
from tokenplane_engine.layers.linear import Linear
from tokenplane_engine.layers.mlp import GatedMLP
from tokenplane_engine.layers.module import DecoderLayers, Module
from tokenplane_engine.layers.norms import RMSNorm
from tokenplane_engine.models.causal_lm import CausalLM
from tokenplane_engine.models.config import TransformerConfig


class PreNormLayer(Module):
    """Attention and then an MLP, each after an RMS norm. By default the MLP is the gated one of `config`."""

    def __init__(self, config: TransformerConfig, attention: Module, mlp: Module | None = None) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.mlp = mlp or GatedMLP(config.hidden_size, config.intermediate_size, config.activation)

    def forward(self, x: Value) -> Value:
        h = x + self.self_attn(self.input_layernorm(x))
        return h + self.mlp(self.post_attention_layernorm(h))


class Transformer(CausalLM):
    """A subclass gives `make_layer`, and may replace the other parts."""

    config: TransformerConfig

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        config.check_windows()
        self.embed_tokens = InputEmbedding(config.vocab_size, config.hidden_size)
        self.layers = DecoderLayers(self.make_layer(index) for index in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = Linear(config.hidden_size, config.logits_size)

    def make_layer(self, index: int) -> Module:
        """Make the layer of that number."""
        raise NotImplementedError

    def forward(self, tokens: Value) -> Value:
        h = self.layers(self.embed_tokens(tokens))
        return self.lm_head(self.norm(h))
