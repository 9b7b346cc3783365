"""Undoes the order that llama.cpp's converter gives to the value heads of a Gated DeltaNet."""

import numpy as np

from tokenplane import Array
from tokenplane_engine.layers.recurrent import GatedDeltaNet
from tokenplane_engine.models.gguf.tensors import GgufTensors


def group_value_heads(net: GatedDeltaNet, prefix: str, tensors: GgufTensors) -> None:
    """Bring the value heads of each key head together. A file has the first of each, then the second, and so on."""
    for merged, linears in (("qkv_z", (net.in_proj_qkv, net.in_proj_z)), ("ba", (net.in_proj_b, net.in_proj_a))):
        parts = [(linear.weight.name, linear.weight.shape) for linear in linears]
        tensors.split_rows(f"{prefix}in_proj_{merged}.weight", parts)
    sizes = net.sizes
    if sizes.value_heads == sizes.key_heads:
        return

    out = tensors.take(net.out_proj.weight.name, net.out_proj.weight.shape)
    heads = np.arange(sizes.value_heads).reshape(-1, sizes.key_heads).T.ravel()
    values: Array = np.add.outer(heads * sizes.value_size, np.arange(sizes.value_size)).ravel()
    tensors.put(net.out_proj.weight.name, out.columns(values))

    for parameter, order in (
        (net.in_proj_qkv.weight, values),
        (net.conv1d.weight, values),
        (net.in_proj_z.weight, values),
        (net.in_proj_a.weight, heads),
        (net.in_proj_b.weight, heads),
        (net.A_log, heads),
        (net.dt_bias, heads),
    ):
        weight = tensors.take(parameter.name, parameter.shape)
        start = parameter.shape[0] - len(order)  # Any queries and keys come first, and stay in place.
        tensors.put(parameter.name, weight.rows(np.concatenate([np.arange(start), start + order])))
