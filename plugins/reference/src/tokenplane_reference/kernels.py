"""What each basic kernel computes. All arithmetic is float32, rounded once when it is stored."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tokenplane import Array, Buffer, InvalidInputError, PageTableUse, kernels
from tokenplane_reference import sampling
from tokenplane_reference.storage import array_of

_ROWS_AT_ONCE = 256
_erfc = np.vectorize(math.erfc, otypes=[np.float32])


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: 0.5 * _erfc(-x / math.sqrt(2)) * x,
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "sigmoid": _sigmoid,
}
DTYPES = {"float32", "float16", "bfloat16", "int32", "int8"}
TABLE_USES = {PageTableUse.PREFILL_WRITE, PageTableUse.PREFILL_READ, PageTableUse.DECODE}


def is_implemented(k: kernels.Kernel) -> bool:
    """Whether this file has the kernel, with its functions, its kind of page table and its dtypes."""
    if isinstance(k, kernels.Activation | kernels.Experts) and k.function not in ACTIVATIONS:
        return False
    if isinstance(k, kernels.Experts) and k.routing.scoring not in ("softmax", "sigmoid"):
        return False
    if isinstance(k, kernels.PagedKernel) and k.batch.use not in TABLE_USES:
        return False
    return type(k) in IMPLEMENTATIONS and all(buffer.dtype in DTYPES for buffer in k.buffers)


def embedding(k: kernels.Embedding) -> None:
    _store(k.out, array_of(k.table)[array_of(k.ids)[_live(k.live)]])


def gather(k: kernels.Gather) -> None:
    _store(k.out, array_of(k.x)[array_of(k.indices)[_live(k.live)]])


def rms_norm(k: kernels.RmsNorm) -> None:
    x, weight = _load(k.x, k.live), _load(k.weight)
    heads = x.reshape(-1, len(weight))
    normed = heads / np.sqrt(np.mean(heads**2, axis=-1, keepdims=True) + np.float32(k.eps)) * weight
    _store(k.out, normed.reshape(x.shape))


def layer_norm(k: kernels.LayerNorm) -> None:
    x = _load(k.x, k.live)
    centred = x - x.mean(axis=-1, keepdims=True)
    normed = centred / np.sqrt(np.mean(centred**2, axis=-1, keepdims=True) + np.float32(k.eps)) * _load(k.weight)
    _store(k.out, normed if k.bias is None else normed + _load(k.bias))


def linear(k: kernels.Linear) -> None:
    product = _load(k.x, k.live) @ k.weight.handle.weight().T
    _store(k.out, product if k.bias is None else product + _load(k.bias))


def head_linear(k: kernels.HeadLinear) -> None:
    x, inputs = _load(k.x, k.live), k.weight.shape[1]
    heads = x.reshape(len(x), k.heads, inputs).swapaxes(0, 1)
    matrices = k.weight.handle.weight().reshape(k.heads, -1, inputs)
    _store(k.out, (heads @ matrices.swapaxes(1, 2)).swapaxes(0, 1).reshape(len(x), k.out.shape[1]))


def experts(k: kernels.Experts) -> None:
    x = _load(k.x, k.live)
    chosen, weights = _route(k.routing, k.live)
    out = np.zeros_like(x)
    for index, expert in enumerate(k.held):
        rows, places = np.nonzero(chosen == expert)
        if len(rows):
            out[rows] += weights[rows, places, None] * _expert(k, index, x[rows])
    _store(k.out, out)


def activation(k: kernels.Activation) -> None:
    _store(k.out, ACTIVATIONS[k.function](_load(k.x, k.live)))


def add(k: kernels.Add) -> None:
    _store(k.out, _load(k.x, k.live) + _load(k.y, k.live))


def multiply(k: kernels.Multiply) -> None:
    _store(k.out, _load(k.x, k.live) * _load(k.y, k.live))


def rope(k: kernels.Rope) -> None:
    x = _load(k.x, k.live)
    positions = array_of(k.positions)[_live(k.live)].clip(0)
    cos, sin = (array_of(table)[positions, None].astype(np.float32) for table in (k.cos, k.sin))
    half = cos.shape[-1]
    heads = x.reshape(len(x), x.shape[1] // k.head_size, k.head_size)
    a, b, rest = np.split(heads, [half, 2 * half], axis=-1)
    _store(k.out, np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).reshape(x.shape))


def kv_write(k: kernels.KVWrite) -> None:
    _, kv_heads, block_size, head_size = k.key_cache.shape
    for sequence, rows, first in k.batch.spans(array_of(k.batch.positions), array_of(k.batch.starts)):
        positions = array_of(k.batch.positions)[rows]
        blocks = _blocks(k, sequence, first, len(positions))[positions // block_size - first // block_size]
        for new, cache in ((k.keys, k.key_cache), (k.values, k.value_cache)):
            array_of(cache)[blocks, :, positions % block_size] = array_of(new)[rows].reshape(-1, kv_heads, head_size)


def paged_attention(k: kernels.PagedAttention) -> None:
    _, kv_heads, block_size, head_size = k.key_cache.shape
    for sequence, rows, first in k.batch.spans(array_of(k.batch.positions), array_of(k.batch.starts)):
        count = rows.stop - rows.start
        oldest = max(0, first - k.window + 1) if k.window else 0
        seen = np.arange(oldest, first + count)
        blocks = _blocks(k, sequence, first, count)[seen // block_size - oldest // block_size]
        keys, values = (  # [KV heads, 1, seen, head size]
            array_of(cache)[blocks, :, seen % block_size].astype(np.float32).transpose(1, 0, 2)[:, None]
            for cache in (k.key_cache, k.value_cache)
        )
        for start in range(0, count, _ROWS_AT_ONCE):  # All the scores of a long chunk would take gigabytes.
            stop = min(count, start + _ROWS_AT_ONCE)
            part, length = slice(rows.start + start, rows.start + stop), first + stop - oldest
            queries = array_of(k.queries)[part].astype(np.float32)
            queries = queries.reshape(stop - start, kv_heads, -1, head_size).transpose(1, 2, 0, 3)
            scores = queries @ keys[:, :, :length].swapaxes(-1, -2) * np.float32(k.scale)
            weights = _attention_weights(k, scores, _visible(k, part, first, seen[:length]))
            array_of(k.out)[part] = (weights @ values[:, :, :length]).transpose(2, 0, 1, 3).reshape(stop - start, -1)


def packed_attention(k: kernels.PackedAttention) -> None:
    kv_heads = k.keys.shape[1] // k.head_size
    for rows in k.spans(array_of(k.starts)):
        count = rows.stop - rows.start
        queries, keys, values = (  # [KV heads, heads that share each, rows, head size]
            array_of(part)[rows].astype(np.float32).reshape(count, kv_heads, -1, k.head_size).transpose(1, 2, 0, 3)
            for part in (k.queries, k.keys, k.values)
        )
        out = array_of(k.out)[rows]
        for start in range(0, count, _ROWS_AT_ONCE):
            stop = min(count, start + _ROWS_AT_ONCE)
            scores = queries[:, :, start:stop] @ keys.swapaxes(-1, -2) * np.float32(k.scale)
            if k.causal:
                scores = np.where(np.arange(count) <= np.arange(start, stop)[:, None], scores, np.float32(-np.inf))
            out[start:stop] = (_softmax(scores) @ values).transpose(2, 0, 1, 3).reshape(stop - start, -1)


def kv_move(k: kernels.KVMove) -> None:
    size = k.key_cache.shape[2]
    for source, target in zip(array_of(k.sources)[_live(k.live)], array_of(k.targets), strict=False):
        for cache in (array_of(k.key_cache), array_of(k.value_cache)):
            cache[target // size, :, target % size] = cache[source // size, :, source % size]


def lora(k: kernels.Lora) -> None:
    x, out, choices = _load(k.x, k.live), _load(k.base, k.live).copy(), array_of(k.choices)[_live(k.live)]
    inputs, outputs = x.shape[1], out.shape[1]
    for adapter in np.unique(choices[choices >= 0]):
        slot, rank = (int(array_of(table)[adapter, k.module]) for table in (k.pages.slots, k.pages.ranks))
        if rank and (place := k.pages.locate(slot, rank * (inputs + outputs))):
            block, slots = place
            a, b, _ = np.split(array_of(block)[slots].astype(np.float32).ravel(), rank * np.cumsum([inputs, outputs]))
            hidden = x[choices == adapter] @ a.reshape(rank, inputs).T * array_of(k.pages.scales)[adapter, k.module]
            out[choices == adapter] += hidden @ b.reshape(rank, outputs)
    _store(k.out, out)


def causal_conv(k: kernels.CausalConv) -> None:
    weight, bias = _load(k.weight), 0 if k.bias is None else _load(k.bias)
    for state, row, x in _tokens(k):
        state[:] = np.column_stack([state[:, 1:], x])
        array_of(k.out)[row] = ACTIVATIONS["silu"]((state * weight).sum(axis=-1) + bias)


def gated_delta(k: kernels.GatedDelta) -> None:
    _, heads, key_size, _ = k.state.shape
    decays = np.exp(-np.exp(_load(k.a_log)) * _softplus(_load(k.a) + _load(k.dt_bias)))[..., None, None]
    betas = _sigmoid(_load(k.b))[..., None, None]
    for state, row, x in _tokens(k):
        pair, value = np.split(x, [2 * k.key_heads * key_size])
        pair = pair.reshape(2, k.key_heads, 1, key_size).repeat(heads // k.key_heads, axis=1)
        query, key = pair / np.sqrt((pair**2).sum(axis=-1, keepdims=True) + np.float32(1e-6))
        state *= decays[row]
        state += key.swapaxes(1, 2) * (betas[row] * (value.reshape(heads, 1, -1) - key @ state))
        array_of(k.out)[row] = (query @ state).ravel() / math.sqrt(key_size)


def selective_scan(k: kernels.SelectiveScan) -> None:
    _, heads, head_size, state_size = k.state.shape
    steps = _softplus(_load(k.dt) + _load(k.dt_bias)).clip(k.dt_min, k.dt_max).astype(np.float32)[..., None, None]
    decays = np.exp(-np.exp(_load(k.a_log))[:, None, None] * steps)
    for state, row, x in _tokens(k):
        u = x[: heads * head_size].reshape(heads, head_size, 1)
        b, c = x[heads * head_size :].reshape(2, k.groups, 1, state_size).repeat(heads // k.groups, axis=1)
        state *= decays[row]
        state += steps[row] * u * b
        array_of(k.out)[row] = (state @ c.swapaxes(1, 2) + _load(k.d)[:, None, None] * u).ravel()


def argmax(k: kernels.Argmax) -> None:
    x = _load(k.x, k.live)
    _store(k.out, np.where(np.isfinite(x).all(axis=-1), x.argmax(axis=-1), -1))


def top_k(k: kernels.TopK) -> None:
    x = _load(k.x, k.live)
    columns = np.argsort(-x, axis=-1, kind="stable")[:, : k.out.shape[1]]
    scaled = (x - x.max(axis=-1, keepdims=True)) / _load(k.temperatures, k.live)[:, None]
    _store(k.probabilities, np.take_along_axis(_softmax(scaled), columns, axis=-1))
    _store(k.out, np.where(np.isfinite(x).all(axis=-1, keepdims=True), columns, -1))


IMPLEMENTATIONS: dict[type[kernels.Kernel], Callable[[Any], None]] = {
    kernels.Embedding: embedding,
    kernels.Gather: gather,
    kernels.RmsNorm: rms_norm,
    kernels.Linear: linear,
    kernels.Activation: activation,
    kernels.Add: add,
    kernels.Multiply: multiply,
    kernels.Rope: rope,
    kernels.KVWrite: kv_write,
    kernels.PagedAttention: paged_attention,
    kernels.Argmax: argmax,
    kernels.TopK: top_k,
    kernels.KVMove: kv_move,
    kernels.Lora: lora,
    kernels.CausalConv: causal_conv,
    kernels.GatedDelta: gated_delta,
    kernels.SelectiveScan: selective_scan,
    kernels.Experts: experts,
    kernels.HeadLinear: head_linear,
    kernels.Sample: sampling.sample,
    kernels.LogProbabilities: sampling.log_probabilities,
    kernels.Scatter: sampling.scatter,
    kernels.PackedAttention: packed_attention,
    kernels.LayerNorm: layer_norm,
}


def _route(routing: kernels.Routing, live: Buffer | None) -> tuple[Array, Array]:
    """Each row's chosen experts and their weights, both [rows, top_k]."""
    logits = _load(routing.logits, live)
    scores = _softmax(logits) if routing.scoring == "softmax" else _sigmoid(logits)
    merits = scores if routing.choice_bias is None else scores + _load(routing.choice_bias)
    if routing.top_groups < routing.groups:
        grouped = merits.reshape(len(merits), routing.groups, merits.shape[1] // routing.groups).copy()
        ranks = np.sort(grouped, axis=-1)[..., -2:].sum(axis=-1)
        dropped = np.argsort(-ranks, axis=-1, kind="stable")[:, routing.top_groups :]
        np.put_along_axis(grouped, dropped[..., None], -np.inf, axis=1)
        merits = grouped.reshape(merits.shape)
    elif routing.choice_bias is None:
        merits = logits  # They are in the scores' order, and stay apart where scores round to 0 or 1.
    chosen = np.argsort(-merits, axis=-1, kind="stable")[:, : routing.top_k]
    weights = np.take_along_axis(scores, chosen, axis=-1)
    if routing.normalize:
        weights /= weights.sum(axis=-1, keepdims=True) + np.float32(1e-20)
    return chosen, weights if routing.scales is None else weights * _load(routing.scales)[chosen]


def _expert(k: kernels.Experts, index: int, x: Array) -> Array:
    """Run some rows through the MLP that is at `index` in the matrices."""

    def project(inputs: Array, matrix: Buffer, bias: Buffer | None) -> Array:
        outputs = matrix.shape[0] // len(k.held)
        own = slice(index * outputs, (index + 1) * outputs)
        product: Array = inputs @ matrix.handle.weight()[own].T
        return product if bias is None else product + _load(bias)[own]

    up = project(x, k.up, k.up_bias)
    if k.gate is None:
        hidden = ACTIVATIONS[k.function](up)
    elif k.clamp is None:
        hidden = ACTIVATIONS[k.function](project(x, k.gate, k.gate_bias)) * up
    else:
        limit, alpha = np.float32(k.clamp.limit), np.float32(k.clamp.alpha)
        gate = np.minimum(project(x, k.gate, k.gate_bias), limit)
        hidden = gate * _sigmoid(alpha * gate) * (up.clip(-limit, limit) + 1)
    return project(hidden, k.down, k.down_bias)


def _attention_weights(k: kernels.PagedAttention, scores: Array, visible: Array) -> Array:
    """The softmax of scores of [KV heads, heads of each, rows, seen], with the cap and the sinks."""
    if k.softcap is not None:
        scores = np.tanh(scores / np.float32(k.softcap)) * np.float32(k.softcap)
    scores = np.where(visible, scores, np.float32(-np.inf))
    if k.sinks is None:
        return _softmax(scores)
    sinks = np.broadcast_to(_load(k.sinks).reshape(*scores.shape[:2], 1, 1), (*scores.shape[:3], 1))
    return _softmax(np.concatenate([scores, sinks], axis=-1))[..., :-1]


def _visible(k: kernels.PagedAttention, rows: slice, first: int, seen: Array) -> Array:
    """[rows, seen]: which positions some rows of a sequence attend to. Its first row in the step is at `first`."""
    positions = seen[-(rows.stop - rows.start) :, None]
    visible: Array = positions >= seen
    if k.mask is not None:
        mask = array_of(k.mask)[rows, : seen[-1] + 1 - first] != 0
        masked = slice(first - seen[0], first - seen[0] + mask.shape[1])
        visible[:, masked] &= mask | (positions == seen[masked])
    if k.window:
        visible &= visible[:, ::-1].cumsum(axis=1)[:, ::-1] <= k.window
    return visible


def _blocks(k: kernels.KVWrite | kernels.PagedAttention, sequence: int, first: int, count: int) -> Array:
    blocks = array_of(k.batch.table)[sequence, k.columns(first, count)]
    if (blocks < 0).any():
        raise InvalidInputError(f"{k.batch.table} holds padding where sequence {sequence} needs a block")
    return blocks


def _tokens(k: kernels.StateKernel) -> Iterator[tuple[Array, int, Array]]:
    """For each live row, in order: its sequence's state, to be changed in place, its index and its input."""
    for slot, rows, first in k.batch.spans(
        array_of(k.batch.positions), array_of(k.batch.starts), array_of(k.batch.slots)
    ):
        state = array_of(k.state)[slot]
        if first == 0:
            state[:] = 0
        for row in range(rows.start, rows.stop):
            yield state, row, array_of(k.x)[row].astype(np.float32)


def _softplus(x: Array) -> Array:
    return np.asarray(np.logaddexp(x, np.float32(0)))


def _softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def _live(live: Buffer | None) -> slice:
    return slice(None if live is None else int(array_of(live)[0]))


def _load(buffer: Buffer, live: Buffer | None = None) -> Array:
    return array_of(buffer)[_live(live)].astype(np.float32, copy=False)


def _store(buffer: Buffer, rows: Array) -> None:
    array_of(buffer)[: len(rows)] = rows
