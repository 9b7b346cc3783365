"""EAGLE-3's network: a mixer of the target's features, and one decoder layer over a token and a feature."""

from functools import partial

from tokenplane_engine.graph.recording import LOGITS, Graph, Recorder, Value
from tokenplane_engine.layers.attention import Attention
from tokenplane_engine.layers.embedding import Embedding
from tokenplane_engine.layers.linear import Linear
from tokenplane_engine.layers.mlp import GatedMLP
from tokenplane_engine.layers.module import Module, ModuleList
from tokenplane_engine.layers.norms import RMSNorm
from tokenplane_engine.speculation.eagle_config import EagleConfig


class JoinedAttention(Attention):
    """Attention whose input is two values side by side."""

    def forward(self, *inputs: Value) -> Value:
        queries, keys, values = (linear.of_joined(*inputs) for linear in (self.q_proj, self.k_proj, self.v_proj))
        return self.o_proj(self.attend(queries, keys, values))


class EagleLayer(Module):
    def __init__(self, eagle: EagleConfig) -> None:
        config, width = eagle.layer, eagle.layer.hidden_size
        norm = partial(RMSNorm, eps=config.rms_norm_eps)
        self.norm_before_residual = eagle.options.norm_before_residual
        self.input_layernorm = norm(width)
        self.hidden_norm = norm(width)
        self.post_attention_layernorm = norm(width)
        self.self_attn = JoinedAttention(
            width,
            config.heads,
            config.rope,
            window=config.layer_window,
            qkv_bias=bool(config.attention_bias),
            output_bias=bool(config.attention_bias),
            head_norm=norm if eagle.qk_norm else None,
            input_width=2 * width,
        )
        self.mlp = GatedMLP(width, config.intermediate_size, config.activation, bias=bool(config.mlp_bias))

    def forward(self, token: Value, feature: Value) -> Value:
        normed_token, normed_feature = self.input_layernorm(token), self.hidden_norm(feature)
        residual = normed_feature if self.norm_before_residual else feature
        h = residual + self.self_attn(normed_token, normed_feature)
        return h + self.mlp(self.post_attention_layernorm(h))


class EagleNetwork(Module):
    def __init__(self, eagle: EagleConfig, target_width: int) -> None:
        width, eps, taps = eagle.layer.hidden_size, eagle.layer.rms_norm_eps, len(eagle.taps)
        self._eagle = eagle
        self._target_width = target_width
        self.midlayer = EagleLayer(eagle)
        self.norm = RMSNorm(width, eps)
        self.lm_head = Linear(width, eagle.vocab_size)
        self.fc = Linear(taps * target_width, width)
        self.input_norm = RMSNorm(taps * target_width, eps) if eagle.options.norm_before_fc else None
        self.fc_norm = ModuleList(RMSNorm(target_width, eps) for _ in range(taps)) if eagle.options.fc_norm else None

    def record_mixer(self) -> Graph:
        """Record the projection of the target's features to the one "feature" that the layer takes.

        Its inputs are those features side by side, cut into equal parts.
        """
        recorder = Recorder()
        if self.fc_norm:
            norms = enumerate(self.fc_norm.modules)
            feature = self.fc.of_joined(*(norm(recorder.input(f"part_{i}", self._target_width)) for i, norm in norms))
        else:
            joined = recorder.input("part_0", len(self._eagle.taps) * self._target_width)
            feature = self.fc(self.input_norm(joined) if self.input_norm else joined)
        return recorder.finish({"feature": feature})

    def record_decoder(self, embedding: Embedding) -> Graph:
        """Record the layer. It takes rows of "feature", and gives logits and the next level's feature, "output"."""
        recorder = Recorder()
        recorder.scope = "eagle"
        h = self.midlayer(embedding(recorder.tokens()), recorder.input("feature", self._eagle.layer.hidden_size))
        normed = self.norm(h)
        output = normed if self._eagle.options.norm_output else h
        return recorder.finish({LOGITS: self.lm_head(normed), "output": output})
