"""Undoes what llama.cpp's converter does to the tensors of each kind of layer."""

import numpy as np

from tokenplane import Array, InvalidInputError
from tokenplane_engine.checkpoints.expert_layouts import joined
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.layers.attention import Attention
from tokenplane_engine.layers.experts import Experts
from tokenplane_engine.layers.latent_attention import LatentAttention
from tokenplane_engine.layers.linear import Linear, PackedLinear
from tokenplane_engine.layers.module import Module
from tokenplane_engine.layers.norms import ZeroCenteredRMSNorm
from tokenplane_engine.layers.recurrent import GatedDeltaNet, Mamba2
from tokenplane_engine.layers.rope import pairs_to_halves
from tokenplane_engine.models.gguf.packed import packed
from tokenplane_engine.models.gguf.tensors import GgufTensors


def restore(module: Module, prefix: str, tensors: GgufTensors, *, interleaved: bool) -> None:
    """Put the tensors of one module, whose names start with `prefix`, into the forms that it declares."""
    if isinstance(module, Attention):
        _restore_attention(module, prefix, tensors, interleaved=interleaved)
    elif isinstance(module, LatentAttention):
        _join_expansions(module, prefix, tensors)
    elif isinstance(module, Experts):
        _stack_experts(module, prefix, tensors)
    elif isinstance(module, PackedLinear):
        _pack_parts(module, prefix, tensors)
    elif isinstance(module, ZeroCenteredRMSNorm):
        _subtract_one(module.weight, tensors)
    elif isinstance(module, Mamba2 | GatedDeltaNet):
        _take_logarithm(module.A_log, tensors)


def _restore_attention(attention: Attention, prefix: str, tensors: GgufTensors, *, interleaved: bool) -> None:
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    weights = [linear.weight for linear in projections]
    biases = [linear.bias for linear in projections if linear.bias]
    tensors.split_rows(f"{prefix}qkv_proj.weight", [(weight.name, weight.shape) for weight in weights])
    if biases:
        tensors.split_rows(f"{prefix}qkv_proj.bias", [(bias.name, bias.shape) for bias in biases])
    _add_zero_biases(attention, tensors)
    if interleaved:
        size = attention.heads.size
        for parameter in (*weights[:2], *biases[:2]):
            weight = tensors.take(parameter.name, parameter.shape)
            rows = np.add.outer(np.arange(0, parameter.shape[0], size), pairs_to_halves(size, size))
            tensors.put(parameter.name, weight.rows(rows.ravel()))


def _add_zero_biases(attention: Attention, tensors: GgufTensors) -> None:
    """llama.cpp takes each of these biases or leaves it, where a family may have one switch for all four."""
    for linear in attention.find(Linear).values():
        if linear.bias and linear.bias.name not in tensors:
            tensors.put(linear.bias.name, Parameter.full(linear.bias.shape, 0).find({}))


def _join_expansions(attention: LatentAttention, prefix: str, tensors: GgufTensors) -> None:
    """A newer file has `kv_b_proj` in two halves. The keys' half is transposed, so its blocks cannot be kept."""
    expansion = attention.kv_b_proj.weight
    if expansion.name in tensors and f"{prefix}k_b_proj.weight" not in tensors:
        return
    heads, _, latent, unrotated, value = attention.sizes
    keys = tensors.take(f"{prefix}k_b_proj.weight", (heads * latent, unrotated)).widened()
    values = tensors.take(f"{prefix}v_b_proj.weight", (heads * value, latent)).widened()
    dtype = keys.dtype if keys.dtype == values.dtype else np.dtype(np.float32)

    def load() -> Array:
        whole = np.empty((heads, unrotated + value, latent), dtype)
        whole[:, :unrotated] = keys.load().reshape(heads, latent, unrotated).swapaxes(1, 2)
        whole[:, unrotated:] = values.load().reshape(heads, value, latent)
        return whole.reshape(expansion.shape)

    tensors.discard(expansion.name)  # Some files have it too. llama.cpp then uses the halves.
    tensors.put(expansion.name, Weight(shape=expansion.shape, dtype=dtype, load=load))


def _stack_experts(experts: Experts, prefix: str, tensors: GgufTensors) -> None:
    count = experts.count
    if experts.gate_proj and f"{prefix}gate_up_proj.weight" in tensors:  # Each expert's gate, and then its up.
        rows, columns = experts.up_proj.weight.shape
        both = tensors.take(f"{prefix}gate_up_proj.weight", (2 * rows, columns))
        halves = np.arange(2 * rows).reshape(count, 2, -1)
        tensors.put(experts.gate_proj.weight.name, both.rows(halves[:, 0].ravel()))
        tensors.put(experts.up_proj.weight.name, both.rows(halves[:, 1].ravel()))
    for name, linear in experts.find(Linear).items():
        if f"{prefix}{name}.0.weight" in tensors:
            rows, columns = linear.weight.shape
            each = [tensors.take(f"{prefix}{name}.{index}.weight", (rows // count, columns)) for index in range(count)]
            tensors.put(linear.weight.name, joined(each))


def _pack_parts(linear: PackedLinear, prefix: str, tensors: GgufTensors) -> None:
    """Join the matrices that the family has named after the parts of a packed one."""
    if any(f"{prefix}{name}.weight" in tensors for name in linear.parts):
        columns = linear.weight.shape[1]
        pieces = [tensors.take(f"{prefix}{name}.weight", (part.count, columns)) for name, part in linear.parts.items()]
        tensors.put(linear.weight.name, packed(pieces, list(linear.parts.values())))


def _subtract_one(parameter: Parameter, tensors: GgufTensors) -> None:
    """The file has `1 + weight`. In float32, adding the 1 again gives back the file's bits."""
    stored = tensors.take(parameter.name, parameter.shape).widened()
    less_one = Weight(
        shape=parameter.shape, dtype=np.dtype(np.float32), load=lambda: stored.load().astype(np.float32) - 1
    )
    tensors.put(parameter.name, less_one)


def _take_logarithm(parameter: Parameter, tensors: GgufTensors) -> None:
    """The file has `-exp(A_log)`."""
    stored = tensors.take(parameter.name, parameter.shape).widened()
    stored_name = tensors.stored_name(parameter.name)

    def load() -> Array:
        rates = -stored.load().astype(np.float64)
        if not (np.isfinite(rates) & (rates >= 0)).all():
            raise InvalidInputError(f"{stored_name} must hold finite numbers of 0 or less: the file is damaged")
        logarithms: Array = np.log(np.maximum(rates, np.finfo(np.float32).tiny)).astype(np.float32)
        return logarithms

    tensors.put(parameter.name, Weight(shape=parameter.shape, dtype=np.dtype(np.float32), load=load))
