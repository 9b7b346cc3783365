"""Rounds each expert of a mixture with the tokens that choose it.

The `Experts` kernel shows neither its choices nor its hidden rows. Run with other matrices, it gives them as outputs.
"""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from tokenplane import Array, QuantFormat, QuantizedArray
from tokenplane_engine.building.calibration.rounding import Rounder
from tokenplane_engine.building.calibration.stage_runner import Rows, StageRunner
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.recording import Node

_OTHER_TOKENS = 32
"""Every expert also counts so many tokens from all over the text, so that one which is never chosen has some."""
_UNUSED_INNER = 32
_FIRST_PRODUCTS = ("gate", "up", "gate_bias", "up_bias")
_SINGLE_EXPERT = {"top_k": 1, "scoring": "softmax", "choice_bias": None, "groups": 1, "top_groups": 1, "scales": None}


def round_experts(
    runner: StageRunner,
    node: Node,
    tensors: Mapping[str, Weight],
    formats: Mapping[str, QuantFormat],
    exact: Rows,
    rounded: Rows,
) -> dict[str, QuantizedArray]:
    """Round those of a node's stacked matrices that have one of `formats`, and return them by name."""
    operands, count = node.operands, node.operands["logits"].width
    stacked = {field: operands[field].find(tensors).load() for field in (*_FIRST_PRODUCTS, "down") if operands[field]}
    own_formats = {field: formats[operands[field].name] for field in stacked if operands[field].name in formats}
    shares = _routing_weights(runner, node, tensors, rounded[operands["logits"]])
    usual_share = np.abs(shares).sum() / (len(shares) * operands["top_k"])
    others = np.linspace(0, len(shares) - 1, _OTHER_TOKENS).astype(np.intp)

    results: dict[str, list[QuantizedArray]] = {field: [] for field in own_formats}
    for expert in range(count):
        tokens = np.flatnonzero(shares[:, expert])
        share = np.concatenate([shares[tokens, expert], np.full(len(others), usual_share)], dtype=np.float32)[:, None]
        tokens = np.concatenate([tokens, others])
        x, exact_x = rounded[operands["x"]][tokens], exact[operands["x"]][tokens]
        before = {field: np.split(array, count)[expert] for field, array in stacked.items()}
        after = dict(before)
        rounder = Rounder(x * share, exact_x * share)
        for field in own_formats.keys() - {"down"}:
            results[field].append(rounder.round(before[field], own_formats[field]))
            after[field] = results[field][-1].dequantize()
        if "down" in own_formats:
            hidden, exact_hidden = _hidden(runner, node, after, x), _hidden(runner, node, before, exact_x)
            rounder = Rounder(hidden * share, exact_hidden * share)
            results["down"].append(rounder.round(before["down"], own_formats["down"]))
    return {operands[field].name: _stack(parts) for field, parts in results.items()}


def _routing_weights(runner: StageRunner, node: Node, tensors: Mapping[str, Weight], logits: Array) -> Array:
    """Return [tokens, experts]: what each expert's output is multiplied by, or 0 where it is not chosen.

    That is the kernel's output if each expert gives nothing but a 1 in a column of its own.
    """
    count = logits.shape[1]
    arrays = {
        "up": np.zeros((count * _UNUSED_INNER, count), np.float32),
        "down": np.zeros((count * count, _UNUSED_INNER), np.float32),
        "down_bias": np.eye(count, dtype=np.float32).ravel(),
    }
    return _run_with(runner, node, tensors, arrays, np.zeros_like(logits), logits, clamp=None)


def _hidden(runner: StageRunner, node: Node, expert: Mapping[str, Array], x: Array) -> Array:
    """Return the input of one expert's last matrix. That is the kernel's output if this matrix is the identity."""
    inner = len(expert["up"])
    padding = ((0, 0), (0, max(0, inner - x.shape[1])))  # The output is as wide as the input.
    arrays = {field: expert[field] for field in _FIRST_PRODUCTS if field in expert}
    arrays |= {field: np.pad(array, padding) for field, array in arrays.items() if array.ndim == 2}
    x = np.pad(x, padding)
    arrays["down"] = np.eye(x.shape[1], inner, dtype=np.float32)
    logits = np.zeros((len(x), 1), np.float32)
    return _run_with(runner, node, {}, arrays, x, logits, **_SINGLE_EXPERT)[:, :inner]


def _run_with(
    runner: StageRunner,
    node: Node,
    tensors: Mapping[str, Weight],
    arrays: Mapping[str, Array],
    x: Array,
    logits: Array,
    **changes: Any,
) -> Array:
    """Run an `Experts` node with `arrays` in the place of all its matrices and biases."""
    like = node.operands["x"].like
    values, out = {"x": like(x.shape[1]), "logits": like(logits.shape[1])}, like(x.shape[1])
    absent = dict.fromkeys((*_FIRST_PRODUCTS, "down_bias"))
    parameters = {field: Parameter(array.shape, f"{field}.weight") for field, array in arrays.items()}
    weights = {parameters[field].name: Weight.of(array) for field, array in arrays.items()}
    changed = attrs.evolve(node, operands={**node.operands, **absent, **parameters, **values, **changes}, out=out)
    return runner.run([changed], {**tensors, **weights}, {values["x"]: x, values["logits"]: logits}, [out])[out]


def _stack(parts: list[QuantizedArray]) -> QuantizedArray:
    values, scales = np.concatenate([part.values for part in parts]), np.concatenate([part.scales for part in parts])
    return QuantizedArray(format=parts[0].format, values=values, scales=scales)
