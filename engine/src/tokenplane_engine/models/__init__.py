"""All that a model family is written with, whether it is built in or a plugin. See docs/writing-a-model.md."""

from tokenplane_engine.checkpoints.tensors import Weight, take_tensor
from tokenplane_engine.graph import ops
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.recording import Value
from tokenplane_engine.layers.attention import Attention, AttentionCore, Heads
from tokenplane_engine.layers.embedding import InputEmbedding, PositionEmbedding
from tokenplane_engine.layers.experts import Experts, MixtureOfExperts, Router, RoutingRule
from tokenplane_engine.layers.linear import Linear, PackedLinear
from tokenplane_engine.layers.mlp import MLP, GatedMLP, PackedGatedMLP
from tokenplane_engine.layers.module import DecoderLayers, Module
from tokenplane_engine.layers.norms import LayerNorm, RMSNorm, ZeroCenteredRMSNorm
from tokenplane_engine.layers.rope import Rope
from tokenplane_engine.models.causal_lm import CausalLM, TensorNames
from tokenplane_engine.models.config import ModelConfig, TransformerConfig
from tokenplane_engine.models.gguf.keys import GgufKeys
from tokenplane_engine.models.gguf.layout import GgufLayout
from tokenplane_engine.models.gguf.tensors import GgufTensors
from tokenplane_engine.models.transformer import PreNormLayer, Transformer
from tokenplane_engine.models.validation import Count, Epsilon, Factor, Flag, LayerCount, Positions, Size
from tokenplane_engine.text.tokenizer_classes import AutoRule

__all__ = [
    "MLP", "Attention", "AttentionCore", "AutoRule", "CausalLM", "Count", "DecoderLayers", "Epsilon", "Experts",
    "Factor", "Flag", "GatedMLP", "GgufKeys", "GgufLayout", "GgufTensors", "Heads", "InputEmbedding", "LayerCount",
    "LayerNorm", "Linear", "MixtureOfExperts", "ModelConfig", "Module", "PackedGatedMLP", "PackedLinear", "Parameter",
    "PositionEmbedding", "Positions", "PreNormLayer", "RMSNorm", "Rope", "Router", "RoutingRule", "Size", "TensorNames",
    "Transformer", "TransformerConfig", "Value", "Weight", "ZeroCenteredRMSNorm", "ops", "take_tensor",
]  # fmt: skip
