"""What a family declares so that it runs from GGUF files, and the usual names of those files' tensors."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import attrs

from tokenplane_engine.checkpoints.tensors import EMBEDDING, HEAD
from tokenplane_engine.models.gguf.keys import GgufKeys

IN_A_LAYER = re.compile(r"blk\.(0|[1-9][0-9]{0,8})\.(.+)")

_USUAL_NAMES = {
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks.weight": "self_attn.sinks",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_k_b": "self_attn.k_b_proj",
    "attn_v_b": "self_attn.v_b_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_gate_exps": "mlp.experts.gate_proj",
    "ffn_up_exps": "mlp.experts.up_proj",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_norm": "mamba.norm",
    "ssm_out": "mamba.out_proj",
}
_ENDS = {"token_embd.weight": EMBEDDING, "output.weight": HEAD}
_ONE_EXPERT = re.compile(r"ffn_(gate|up|down)\.([0-9]{1,9})")
"""The first files of mixtures have a matrix for each expert."""


@attrs.frozen(init=False)
class GgufLayout:
    """How llama.cpp's files hold a family, where that differs from the usual."""

    architectures: tuple[str, ...]
    """The values of `general.architecture` that it runs."""
    when: Callable[[GgufKeys], bool] | None
    """Whether a file is this family's, where several share an architecture. The family without it takes the rest."""
    settings: Callable[[GgufKeys], Mapping[str, Any]] | None
    """It returns the keys of `config.json` that are the family's own, or that it reads in its own way."""
    names: Mapping[str, str]
    """Our names for the file's tensors, both without the layer. A name without `.weight` or `.bias` stands for both."""
    renames: Mapping[str, str]
    """Pieces of the usual names, each with this family's piece."""
    interleaved: bool
    """Whether the converter reorders the rows of each query and key head, so that neighbours rotate together."""

    def __init__(
        self,
        *architectures: str,
        when: Callable[[GgufKeys], bool] | None = None,
        settings: Callable[[GgufKeys], Mapping[str, Any]] | None = None,
        names: Mapping[str, str] | None = None,
        renames: Mapping[str, str] | None = None,
        interleaved: bool = False,
    ) -> None:
        self.__attrs_init__(architectures, when, settings, names or {}, renames or {}, interleaved)

    def ours(self, stored: str) -> str | None:
        """Return our name for a file's tensor, or None if it has none."""
        if stored in _ENDS:
            return _ENDS[stored]
        scope, name = "model.", stored
        if in_layer := IN_A_LAYER.fullmatch(stored):
            scope, name = f"model.layers.{in_layer[1]}.", in_layer[2]
        table = self._table
        module, _, role = name.rpartition(".")
        if name in table:
            return scope + table[name]
        if module in table:
            return f"{scope}{table[module]}.{role}"
        if expert := _ONE_EXPERT.fullmatch(module):
            return f"{scope}{table[f'ffn_{expert[1]}_exps']}.{expert[2]}.{role}"
        return None

    def stored(self, ours: str) -> str:
        """Return the likeliest name in a file for one of our tensors, to report it as missing."""
        layer = re.match(r"model\.layers\.([0-9]+)\.", ours)
        scope = f"blk.{layer[1]}." if layer else ""
        names = [*_ENDS, *(scope + name + role for name in self._table for role in ("", ".weight", ".bias"))]
        return " or ".join(name for name in names if self.ours(name) == ours) or ours

    @cached_property
    def _table(self) -> dict[str, str]:
        table = _USUAL_NAMES
        for usual, own in self.renames.items():
            table = {stored: name.replace(usual, own) for stored, name in table.items()}
        return table | dict(self.names)
