"""Qwen3.5 and Nemotron-H in float64, over one whole sequence, with no slot or chunk."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tokenplane import Array
from tokenplane_conformance.oracle.decoder import Noise, Pass
from tokenplane_conformance.oracle.dense import FUNCTIONS

_silu, _sigmoid = FUNCTIONS["silu"], FUNCTIONS["sigmoid"]


def qwen3_5(config: Mapping[str, Any], weights: Mapping[str, Array], tokens: Sequence[int], noise: Noise) -> Array:
    """As `log_probabilities`. All its norms but the gated one are stored as their distance from 1."""
    scales = {name: 1 + w for name, w in weights.items() if name.endswith("norm.weight") and "linear_attn" not in name}
    run, rope = Pass({**weights, **scales}, noise, config["rms_norm_eps"]), config["rope_parameters"]
    size, hidden = config["head_dim"], run.look_up("model.embed_tokens", tokens)
    for index, kind in enumerate(config["layer_types"]):
        layer = f"model.layers.{index}"
        x = run.norm(hidden, f"{layer}.input_layernorm")
        if kind == "linear_attention":
            update = _delta_net(run, config, x, f"{layer}.linear_attn")
        else:
            name = f"{layer}.self_attn"
            q, gate = np.split(run.heads(x, f"{name}.q_proj", 2 * size), 2, axis=-1)
            k, v = (run.heads(x, f"{name}.{part}_proj", size) for part in "kv")
            q, k = (
                run.rotate(run.norm(heads, f"{name}.{part}_norm"), rope["rope_theta"], rope["partial_rotary_factor"])
                for heads, part in ((q, "q"), (k, "k"))
            )
            gated = run.attend(q, k, v) * noise.result(_sigmoid(gate), 4).transpose(1, 0, 2).reshape(len(x), -1)
            update = run.project(noise.result(gated), f"{name}.o_proj")
        hidden = noise.result(hidden + update)
        update = run.gated_mlp(run.norm(hidden, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
        hidden = noise.result(hidden + update)
    return run.predict(run.norm(hidden, "model.norm"), "lm_head")


def nemotron_h(config: Mapping[str, Any], weights: Mapping[str, Array], tokens: Sequence[int], noise: Noise) -> Array:
    """As `log_probabilities`. A layer has one mixer, and attention has no rotation."""
    run = Pass(weights, noise, config["layer_norm_epsilon"])
    hidden = run.look_up("backbone.embeddings", tokens)
    for index, kind in enumerate(config["hybrid_override_pattern"]):
        x, name = run.norm(hidden, f"backbone.layers.{index}.norm"), f"backbone.layers.{index}.mixer"
        if kind == "M":
            update = _mamba(run, config, x, name)
        elif kind == "*":
            q, k, v = (run.heads(x, f"{name}.{part}_proj", config["head_dim"]) for part in "qkv")
            update = run.project(run.attend(q, k, v), f"{name}.o_proj")
        else:
            squared = noise.result(FUNCTIONS["relu2"](run.project(x, f"{name}.up_proj")))
            update = run.project(squared, f"{name}.down_proj")
        hidden = noise.result(hidden + update)
    return run.predict(run.norm(hidden, "backbone.norm_f"), "lm_head")


def _delta_net(run: Pass, config: Mapping[str, Any], x: Array, name: str) -> Array:
    noise, heads, key_heads = run.noise, config["linear_num_value_heads"], config["linear_num_key_heads"]
    mixed, z, a, b = (run.project(x, f"{name}.in_proj_{part}") for part in ("qkv", "z", "a", "b"))
    q, k, v = np.split(
        _convolve(run, mixed, name), np.array([1, 2]) * key_heads * config["linear_key_head_dim"], axis=1
    )
    q, k = (part.reshape(len(x), key_heads, -1).repeat(heads // key_heads, axis=1) for part in (q, k))
    q, k = (noise.result(part / np.sqrt((part * part).sum(axis=2, keepdims=True) + 1e-6), 4) for part in (q, k))
    v, (_, decays), size = v.reshape(len(x), heads, -1), _steps_and_decays(run, a, name), q.shape[2]
    state, out = np.zeros((heads, size, v.shape[2])), np.empty(v.shape)
    for t, beta in enumerate(_sigmoid(b)):
        state = state * decays[t]
        change = beta[:, None] * (v[t] - noise.result(np.einsum("hi,hij->hj", k[t], state), size))
        state = noise.rounded(state + k[t][:, :, None] * change[:, None], noise.computed)
        out[t] = np.einsum("hi,hij->hj", q[t], state) / math.sqrt(size)
    normed = run.norm(noise.result(out, size), f"{name}.norm").reshape(z.shape)
    return run.project(noise.result(normed * _silu(z), 4), f"{name}.out_proj")


def _mamba(run: Pass, config: Mapping[str, Any], x: Array, name: str) -> Array:
    noise, heads, groups = run.noise, config["mamba_num_heads"], config["n_groups"]
    width, size = heads * config["mamba_head_dim"], config["ssm_state_size"]
    z, mixed, dt = np.split(run.project(x, f"{name}.in_proj"), [width, -heads], axis=1)
    u, b, c = np.split(_convolve(run, mixed, name), [width, width + groups * size], axis=1)
    b, c = (part.reshape(len(x), groups, 1, size).repeat(heads // groups, axis=1) for part in (b, c))
    u, (steps, decays) = u.reshape(len(x), heads, -1), _steps_and_decays(run, dt, name)
    state, out = np.zeros((*u.shape[1:], size)), u * run.weights[f"{name}.D"][:, None]
    for t in range(len(x)):
        state = noise.rounded(state * decays[t] + steps[t] * u[t][..., None] * b[t], noise.computed)
        out[t] += (state * c[t]).sum(axis=2)
    gated = noise.result(noise.result(out, size).reshape(z.shape) * _silu(z), 4).reshape(len(x), groups, -1)
    normed = noise.result(gated / np.sqrt((gated * gated).mean(axis=2, keepdims=True) + run.eps), 4).reshape(z.shape)
    return run.project(noise.result(normed * run.weights[f"{name}.norm.weight"]), f"{name}.out_proj")


def _convolve(run: Pass, x: Array, name: str) -> Array:
    weight = run.weights[f"{name}.conv1d.weight"][:, 0]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(weight.shape[1] - 1, 0), (0, 0)]), len(weight.T), 0)
    return run.noise.result(_silu((windows * weight).sum(axis=2) + run.weights.get(f"{name}.conv1d.bias", 0)), 8)


def _steps_and_decays(run: Pass, time: Array, name: str) -> tuple[Array, Array]:
    """Each [tokens, heads, 1, 1]."""
    steps = np.logaddexp(0, time + run.weights[f"{name}.dt_bias"])
    decays = run.noise.rounded(np.exp(-np.exp(run.weights[f"{name}.A_log"]) * steps), 4 * run.noise.computed)
    return steps[..., None, None], decays[..., None, None]
