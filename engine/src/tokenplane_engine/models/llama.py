"""The dense decoder of Llama, Mistral, Qwen2 and Qwen3, which differ in biases, windows and head norms."""

from collections.abc import Mapping, Sequence

from tokenplane import Buffer
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.ops import Ops, Projection

FINAL_HIDDEN = "final_hidden"


def layer_input(layer: int) -> str:
    """The name under which a layer's input is exposed."""
    return f"layer_input.{layer}"


def tensor_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The tensors that a checkpoint must hold."""
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
    }
    for name, outputs, inputs, has_bias in (
        ("self_attn.q_proj", queries, hidden, config.qkv_bias),
        ("self_attn.k_proj", keys, hidden, config.qkv_bias),
        ("self_attn.v_proj", keys, hidden, config.qkv_bias),
        ("self_attn.o_proj", hidden, queries, config.output_bias),
        ("mlp.gate_proj", inner, hidden, config.mlp_bias),
        ("mlp.up_proj", inner, hidden, config.mlp_bias),
        ("mlp.down_proj", hidden, inner, config.mlp_bias),
    ):
        layer[f"{name}.weight"] = (outputs, inputs)
        if has_bias:
            layer[f"{name}.bias"] = (outputs,)
    if config.qk_norm:
        layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (config.head_size,)
    return {
        "model.embed_tokens.weight": (config.vocab_size, hidden),
        **{f"model.layers.{index}.{name}": shape for index in range(config.layers) for name, shape in layer.items()},
        "model.norm.weight": (hidden,),
        "lm_head.weight": (config.vocab_size, hidden),
    }


def projections(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each attention and MLP projection, by its module's name."""
    shapes = tensor_shapes(config).items()
    return {name.removesuffix(".weight"): (s[1], s[0]) for name, s in shapes if name.endswith("_proj.weight")}


class Llama:
    def __init__(
        self,
        config: ModelConfig,
        weights: Mapping[str, Buffer],
        rotary: tuple[Buffer, Buffer],
        taps: Sequence[int] = (),
    ) -> None:
        """It exposes the input of each layer in `taps`. The number of layers stands for the final hidden state."""
        self.config = config
        self.weights = weights
        self._rotary = rotary
        self._taps = taps

    def forward(self, ops: Ops, caches: Sequence[tuple[Buffer, Buffer]]) -> Buffer:
        """Emit one step, and return its logits."""
        config, weights, eps = self.config, self.weights, self.config.norm_eps
        hidden = ops.embed(weights["model.embed_tokens.weight"])
        update = None
        for index, (cache, window) in enumerate(zip(caches, config.windows, strict=True)):
            ops.scope, layer = f"layers.{index}", f"model.layers.{index}"
            scale = weights[f"{layer}.input_layernorm.weight"]
            if update is None:
                x = ops.norm("input_norm", hidden, scale, eps)
            else:
                x = ops.add_norm("input_norm", hidden, update, scale, eps)
            if index in self._taps:
                ops.expose(layer_input(index), hidden)

            qkv = ops.project(x, *self._projections(f"{layer}.self_attn", "q_proj", "k_proj", "v_proj"))
            if config.qk_norm:
                ops.norm_heads("q_norm", qkv[0], weights[f"{layer}.self_attn.q_norm.weight"], eps)
                ops.norm_heads("k_norm", qkv[1], weights[f"{layer}.self_attn.k_norm.weight"], eps)
            attended = ops.attend(qkv, self._rotary, cache, window)
            if index == config.layers - 1:
                hidden, attended = ops.keep_output_rows(hidden, attended)
            (update,) = ops.project(attended, *self._projections(f"{layer}.self_attn", "o_proj"))

            x = ops.add_norm("mlp_norm", hidden, update, weights[f"{layer}.post_attention_layernorm.weight"], eps)
            gate, up = ops.project(x, *self._projections(f"{layer}.mlp", "gate_proj", "up_proj"))
            (update,) = ops.project(
                ops.gate(config.activation, gate, up), *self._projections(f"{layer}.mlp", "down_proj")
            )

        assert update is not None
        ops.scope = ""
        x = ops.add_norm("final_norm", hidden, update, weights["model.norm.weight"], eps)
        if config.layers in self._taps:
            ops.expose(FINAL_HIDDEN, x)
        (logits,) = ops.project(x, Projection("logits", weights["lm_head.weight"]))
        return logits

    def _projections(self, module: str, *names: str) -> list[Projection]:
        weights = self.weights
        return [Projection(n, weights[f"{module}.{n}.weight"], weights.get(f"{module}.{n}.bias")) for n in names]
