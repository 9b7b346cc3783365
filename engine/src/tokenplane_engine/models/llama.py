"""The dense decoder of Llama, Mistral and the Qwens, which differ in biases, windows, head norms and deepstack."""

from tokenplane import Buffer
from tokenplane_engine.checkpoints.tensors import EMBEDDING
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.decoder import Decoder, Pairs, TensorShapes, attention_shapes, layer_input, mlp_shapes
from tokenplane_engine.models.ops import Ops


class Llama(Decoder):
    @staticmethod
    def layer_shapes(config: ModelConfig, kind: str) -> TensorShapes:
        norms: TensorShapes = {
            f"{name}_layernorm.weight": (config.hidden_size,) for name in ("input", "post_attention")
        }
        return norms | attention_shapes(config, "self_attn") | mlp_shapes(config, "mlp")

    def forward(self, ops: Ops, caches: Pairs) -> Buffer:
        config = self.config
        taps_last_output = config.layers in self._taps  # Then the last layer runs on every row.
        hidden, update = ops.embed(self.weights[EMBEDDING]), None
        for index, (cache, window) in enumerate(zip(caches, config.windows, strict=True)):
            ops.scope, layer = f"layers.{index}", f"model.layers.{index}"
            x = self._norm(ops, "input_norm", hidden, update, f"{layer}.input_layernorm")
            if index in self._taps:
                ops.expose(layer_input(index), hidden)

            qkv = self._project(ops, x, f"{layer}.self_attn", "q_proj", "k_proj", "v_proj")
            attended = self._attend(ops, qkv, f"{layer}.self_attn", cache, window)
            if index == config.layers - 1 and not taps_last_output:
                hidden, attended = ops.keep_output_rows(hidden, attended)
            (update,) = self._project(ops, attended, f"{layer}.self_attn", "o_proj")

            x = self._norm(ops, "mlp_norm", hidden, update, f"{layer}.post_attention_layernorm")
            update = self._gated_mlp(ops, x, f"{layer}.mlp")
            if index < config.deepstack:
                ops.add_deepstack(index, update)
        if taps_last_output and update:
            ops.expose(layer_input(config.layers), ops.add("last_output", hidden, update))
            hidden, update = ops.keep_output_rows(hidden, update)
        return self._logits(ops, hidden, update)
