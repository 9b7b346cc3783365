"""Builds the kernels of the `sampling` feature set from plain arrays, with draws that a test can aim."""

from typing import Any

import numpy as np

from tokenplane import Array, Buffer, Purpose, kernels
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.oracle.drawing import GOLDEN_GAMMA, MIXING_ROUNDS

NEUTRAL_SETTINGS = {"temperature": 1, "top_p": 1, "min_p": 0, "repetition": 1, "presence": 0, "frequency": 0}
"""The columns of `Sample.settings`, in order."""
LARGEST_U = 1 - 2.0**-32


def integers(rig: Rig, data: Any, name: str) -> Buffer:
    """An int32 input with no bounds."""
    return rig.buffer(data, Purpose.INPUT, "int32", name=name)


def spread_draws(rig: Rig, rows: int) -> Array:
    """One `u` from each of `rows` equal parts of the range from 0 to 1, in a random order."""
    return np.asarray((rig.rng.permutation(rows) + rig.rng.random(rows)) / rows)


def keys_for(rig: Rig, draws: Array, counters: Array) -> Array:
    """Keys that give each row the `u` in `draws` at its counter. Each round of SplitMix64 can be undone."""
    high = (np.asarray(draws) * 2.0**32).astype(np.uint64)
    z = high << np.uint64(32) | rig.rng.integers(0, 2**32, len(high), np.uint64)
    for shift, factor in reversed(MIXING_ROUNDS):
        z = z * np.uint64(pow(factor, -1, 2**64))
        z = z ^ z >> np.uint64(shift) ^ z >> np.uint64(2 * shift)
    z = z - counters.astype(np.uint64) * np.uint64(GOLDEN_GAMMA)
    return np.stack([z, z >> np.uint64(32)], axis=1).astype(np.uint32).view(np.int32)


def packed_masks(allowed: Array) -> Array:
    """Rows of flags as words of 32 bits. The bits past the last column are set, and must be ignored."""
    flags = np.pad(allowed, [(0, 0), (0, -allowed.shape[1] % 32)], constant_values=True)
    return np.packbits(flags, axis=1, bitorder="little").view("<i4")


def settings_of(rows: int, **settings: Any) -> Array:
    """Each setting is one value, or several that the rows take in turn."""
    return np.stack([np.resize(value, rows) for value in (NEUTRAL_SETTINGS | settings).values()], axis=1)


def sample(
    rig: Rig,
    x: Array | Buffer,
    *,
    draws: Any = None,
    top_k: Any = 0,
    counts: Array | None = None,
    recent: Array | None = None,
    biases: Array | None = None,
    allowed: Array | None = None,
    live: Buffer | None = None,
    **settings: Any,
) -> kernels.Sample:
    """`counts`, `biases` and `allowed` have a row for each row of `x`. Each goes to a random row of its table."""
    logits = x if isinstance(x, Buffer) else rig.buffer(x, name="x")
    rows, width = logits.shape
    counters = rig.rng.integers(0, 2**31, rows) >> rig.rng.integers(0, 32, rows)
    draws = spread_draws(rig, rows) if draws is None else np.resize(draws, rows)
    tables: dict[str, Any] = {}
    if counts is not None:
        tables["counts"], tables["count_rows"] = _table(rig, counts, "int32", "counts")
    if biases is not None:
        tables["biases"], tables["bias_rows"] = _table(rig, biases, "float32", "biases")
    if allowed is not None:
        tables["masks"], tables["mask_rows"] = _table(rig, packed_masks(allowed), "int32", "masks")
    if recent is not None:
        tables["recent"] = rig.indices(recent, range(-1, width), "recent")
    return kernels.Sample(
        x=logits,
        settings=rig.buffer(settings_of(rows, **settings), Purpose.INPUT, "float32", name="settings"),
        top_k=rig.indices(np.resize(top_k, rows).clip(max=width), range(width + 1), "top_k"),
        keys=integers(rig, keys_for(rig, draws, counters), "keys"),
        counters=integers(rig, counters, "counters"),
        out=rig.output(rows, dtype="int32"),
        live=live,
        **tables,
    )


def random_edits(rig: Rig, rows: int, width: int) -> dict[str, Any]:
    """Arguments of `sample` that edit about half of the columns in each way, and forbid a quarter."""
    rng, shape = rig.rng, (rows, width)
    allowed = rng.random(shape) < 0.75
    allowed[:, -1] = True
    return {
        "counts": rng.integers(0, 8, shape) * (rng.random(shape) < 0.5),
        "biases": rig.normal(*shape) * (rng.random(shape) < 0.5),
        "allowed": allowed,
        "repetition": rng.uniform(0.6, 1.8, rows),
        "presence": rng.uniform(-1, 1, rows),
        "frequency": rng.uniform(-0.5, 0.5, rows),
    }


def mixed_cuts(width: int) -> dict[str, Any]:
    """Arguments of `sample` under which neighbouring rows take different paths: all cuts, none, greedy, and each."""
    return {
        "temperature": [0.8, 1, 0, 1.3, 0.7, 2],
        "top_k": [width // 2 + 1, 0, 0, 40, 0, 0],
        "top_p": [0.9, 1, 1, 1, 0.8, 1],
        "min_p": [0.001, 0, 0, 0, 0, 0.1],
    }


def log_probabilities(
    rig: Rig, x: Array | Buffer, k: int, *, tokens: Any = None, wanted: Any = None, live: Buffer | None = None
) -> kernels.LogProbabilities:
    """By default each row has a random token, and wants all `k` columns."""
    logits = x if isinstance(x, Buffer) else rig.buffer(x, name="x")
    rows, width = logits.shape
    if not isinstance(tokens, Buffer):
        tokens = rig.rng.integers(0, width, rows) if tokens is None else np.resize(tokens, rows)
        tokens = rig.buffer(tokens, dtype="int32", name="tokens")
    return kernels.LogProbabilities(
        x=logits,
        tokens=tokens,
        wanted=rig.indices(np.resize(k if wanted is None else wanted, rows), range(-1, k + 1), "wanted"),
        out=rig.output(rows, 1 + k, dtype="float32"),
        columns=rig.output(rows, 1 + k, dtype="int32", name="columns"),
        live=live,
    )


def _table(rig: Rig, data: Array, dtype: str, name: str) -> tuple[Buffer, Buffer]:
    """A table with two rows to spare, and the row of it that holds each row of `data`."""
    size = len(data) + 2
    places = rig.rng.permutation(size)[: len(data)]
    table = rig.rng.integers(1, 8, (size, data.shape[1])).astype(dtype)
    table[places] = data
    return rig.buffer(table, Purpose.INPUT, dtype, name=name), rig.indices(places, range(-1, size), f"rows of {name}")
