"""Qwen3.5: Gated DeltaNet layers among attention layers whose outputs are gated."""

import numpy as np

from tokenplane import Buffer, kernels
from tokenplane_engine.checkpoints.tensors import EMBEDDING, Rows, Weight
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.decoder import Decoder, Pairs, TensorShapes, attention_shapes, linear_shapes, mlp_shapes
from tokenplane_engine.models.hybrid_config import ATTENTION
from tokenplane_engine.models.ops import Ops


class Qwen35(Decoder):
    @staticmethod
    def layer_shapes(config: ModelConfig, kind: str) -> TensorShapes:
        hidden, sizes = config.hidden_size, config.recurrent
        shapes: TensorShapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        if kind == ATTENTION or sizes is None:
            return shapes | attention_shapes(config, "self_attn", gated=True) | mlp_shapes(config, "mlp")
        for name, outputs in (
            ("qkv", sizes.conv_size),
            ("z", sizes.output_size),
            ("a", sizes.heads),
            ("b", sizes.heads),
        ):
            shapes |= linear_shapes(f"linear_attn.in_proj_{name}", outputs, hidden)
        shapes |= {
            "linear_attn.conv1d.weight": (sizes.conv_size, 1, sizes.conv_taps),
            "linear_attn.A_log": (sizes.heads,),
            "linear_attn.dt_bias": (sizes.heads,),
            "linear_attn.norm.weight": (sizes.state_size,),
        }
        return shapes | linear_shapes("linear_attn.out_proj", hidden, sizes.output_size) | mlp_shapes(config, "mlp")

    @staticmethod
    def splits(config: ModelConfig) -> dict[str, dict[str, Rows]]:
        rows = np.arange(2 * config.heads * config.head_size).reshape(config.heads, 2, -1)
        return {"self_attn.q_proj": {"queries": rows[:, 0].ravel(), "gates": rows[:, 1].ravel()}}

    @staticmethod
    def adjust(name: str, tensor: Weight) -> Weight:
        if name.endswith("norm.weight") and "linear_attn" not in name:  # These are stored as their offset from 1.
            return tensor.mapped(lambda data: 1 + data.astype(np.float32), tensor.shape)
        return Decoder.adjust(name, tensor)

    def forward(self, ops: Ops, caches: Pairs) -> Buffer:
        config, pages, states = self.config, iter(caches), iter(self._states)
        hidden, update = ops.embed(self.weights[EMBEDDING]), None
        for index, kind in enumerate(config.kinds):
            ops.scope, layer = f"layers.{index}", f"model.layers.{index}"
            x = self._norm(ops, "input_norm", hidden, update, f"{layer}.input_layernorm")
            if kind == ATTENTION:
                module, output = f"{layer}.self_attn", "o_proj"
                *qkv, gates = self._project(ops, x, module, "q_proj.queries", "k_proj", "v_proj", "q_proj.gates")
                mixed = ops.gate("sigmoid", gates, self._attend(ops, qkv, module, next(pages)))
            else:
                module, output = f"{layer}.linear_attn", "out_proj"
                mixed = self._gated_delta_net(ops, x, module, *next(states))
            if index == config.layers - 1:
                hidden, mixed = ops.keep_output_rows(hidden, mixed)
            (update,) = self._project(ops, mixed, module, output)

            x = self._norm(ops, "mlp_norm", hidden, update, f"{layer}.post_attention_layernorm")
            update = self._gated_mlp(ops, x, f"{layer}.mlp")
        return self._logits(ops, hidden, update)

    def _gated_delta_net(self, ops: Ops, x: Buffer, module: str, conv_state: Buffer, state: Buffer) -> Buffer:
        weights, sizes = self._constants, self.config.recurrent
        assert sizes is not None
        qkv, z, a, b = self._project(ops, x, module, "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b")
        qkv = ops.recur(
            kernels.CausalConv,
            "conv",
            sizes.conv_size,
            x=qkv,
            weight=weights[f"{module}.conv1d.weight"],
            state=conv_state,
        )
        mixed = ops.recur(
            kernels.GatedDelta,
            "delta",
            sizes.output_size,
            x=qkv,
            a=a,
            b=b,
            a_log=weights[f"{module}.A_log"],
            dt_bias=weights[f"{module}.dt_bias"],
            key_heads=sizes.groups,
            state=state,
        )
        ops.norm_heads("delta_norm", mixed, weights[f"{module}.norm.weight"], self.config.norm_eps)
        return ops.gate("silu", z, mixed)
