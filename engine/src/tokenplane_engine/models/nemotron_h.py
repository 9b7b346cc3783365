"""Nemotron-H: each layer is one of Mamba-2, attention without positions, and an MLP."""

from collections.abc import Mapping

import numpy as np

from tokenplane import Buffer, kernels
from tokenplane_engine.checkpoints.tensors import EMBEDDING, Rows, Weight
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.decoder import Decoder, Pairs, TensorShapes, attention_shapes, linear_shapes, mlp_shapes
from tokenplane_engine.models.hybrid_config import ATTENTION, MLP
from tokenplane_engine.models.ops import Ops

_ONES = "group_norm.weight"


class NemotronH(Decoder):
    @staticmethod
    def layer_shapes(config: ModelConfig, kind: str) -> TensorShapes:
        hidden, sizes = config.hidden_size, config.recurrent
        norm: TensorShapes = {"norm.weight": (hidden,)}
        if kind == MLP:
            return norm | mlp_shapes(config, "mixer", gated=False)
        if kind == ATTENTION or sizes is None:
            return norm | attention_shapes(config, "mixer")
        return {
            **norm,
            **linear_shapes("mixer.in_proj", sizes.output_size + sizes.conv_size + sizes.heads, hidden, sizes.bias),
            "mixer.conv1d.weight": (sizes.conv_size, 1, sizes.conv_taps),
            **({"mixer.conv1d.bias": (sizes.conv_size,)} if sizes.conv_bias else {}),
            **{f"mixer.{name}": (sizes.heads,) for name in ("A_log", "dt_bias", "D")},
            "mixer.norm.weight": (sizes.output_size,),
            **linear_shapes("mixer.out_proj", hidden, sizes.output_size, sizes.bias),
        }

    @staticmethod
    def splits(config: ModelConfig) -> dict[str, dict[str, Rows]]:
        if (sizes := config.recurrent) is None:
            return {}
        first, second = sizes.output_size, sizes.output_size + sizes.conv_size
        return {"mixer.in_proj": {"z": slice(first), "xbc": slice(first, second), "dt": slice(second, None)}}

    @staticmethod
    def adjust(name: str, tensor: Weight) -> Weight:
        if name.endswith("mixer.norm.weight"):
            return tensor.mapped(lambda data: data[None], (1, *tensor.shape))
        return Decoder.adjust(name, tensor)

    @classmethod
    def arrange(cls, config: ModelConfig, tensors: Mapping[str, Weight]) -> dict[str, Weight]:
        sizes = config.recurrent
        ones = {_ONES: Weight.of(np.ones(sizes.output_size // sizes.groups, np.float32))} if sizes else {}
        return super().arrange(config, tensors) | ones

    def forward(self, ops: Ops, caches: Pairs) -> Buffer:
        config, pages, states = self.config, iter(caches), iter(self._states)
        last_mixer = max(index for index, kind in enumerate(config.kinds) if kind != MLP)
        hidden, update = ops.embed(self.weights[EMBEDDING]), None
        for index, kind in enumerate(config.kinds):
            ops.scope, module = f"layers.{index}", f"model.layers.{index}.mixer"
            x = self._norm(ops, "input_norm", hidden, update, f"model.layers.{index}.norm")
            if kind == MLP:
                mixed, output = ops.activate(config.activation, *self._project(ops, x, module, "up_proj")), "down_proj"
            elif kind == ATTENTION:
                qkv = self._project(ops, x, module, "q_proj", "k_proj", "v_proj")
                mixed, output = self._attend(ops, qkv, module, next(pages)), "o_proj"
            else:
                mixed, output = self._mamba(ops, x, module, *next(states)), "out_proj"
            if index == last_mixer:
                hidden, mixed = ops.keep_output_rows(hidden, mixed)
            (update,) = self._project(ops, mixed, module, output)
        return self._logits(ops, hidden, update)

    def _mamba(self, ops: Ops, x: Buffer, module: str, conv_state: Buffer, state: Buffer) -> Buffer:
        weights, sizes = self._constants, self.config.recurrent
        assert sizes is not None
        z, xbc, dt = self._project(ops, x, module, "in_proj.z", "in_proj.xbc", "in_proj.dt")
        taps, bias = weights[f"{module}.conv1d.weight"], weights.get(f"{module}.conv1d.bias")
        xbc = ops.recur(kernels.CausalConv, "conv", sizes.conv_size, x=xbc, weight=taps, bias=bias, state=conv_state)
        scanned = ops.recur(
            kernels.SelectiveScan,
            "scan",
            sizes.output_size,
            x=xbc,
            dt=dt,
            a_log=weights[f"{module}.A_log"],
            dt_bias=weights[f"{module}.dt_bias"],
            d=weights[f"{module}.D"],
            groups=sizes.groups,
            dt_min=sizes.step_limits[0],
            dt_max=sizes.step_limits[1],
            state=state,
        )
        # Each group has scales of its own, which a norm cannot apply.
        mixed = ops.gate("silu", z, scanned)
        ops.norm_heads("scan_norm", mixed, weights[_ONES], self.config.norm_eps)
        return ops.scale("scan_scale", mixed, weights[f"{module}.norm.weight"])
