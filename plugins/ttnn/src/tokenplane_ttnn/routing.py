"""Each row's choice of experts, made on the chip so that a trace can hold it. The arithmetic is float32."""

import math

import numpy as np

from tokenplane import kernels
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.mesh.collectives import own_columns
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import Form

_PER_EXPERT = Form("float32", True, lambda vector: vector.reshape(1, 1, 1, -1))
_LIVE_ROWS = Form("float32", True, lambda live, rows: (np.arange(rows) < live[0]).reshape(1, 1, -1, 1))


def route(chip: Chip, k: kernels.Experts) -> Tensor:
    """Each held expert's weight in each row, as [1, 1, rows, held]. It is 0 where the row did not choose it."""
    routing = k.routing
    rows, experts = routing.logits.shape
    logits = ttnn.typecast(routing.logits.handle.rows(), ttnn.float32, memory_config=chip.dram)
    # A padding row may hold NaN, which has no place in a sorted order.
    logits = ttnn.where(ttnn.isfinite(logits), logits, 0.0)
    if routing.scoring == "softmax":
        scores = ttnn.softmax(logits, dim=-1, compute_kernel_config=chip.float32_sums)
    else:
        scores = ttnn.sigmoid(logits)

    chosen = _mark_largest(_merits(chip, routing, logits, scores), routing.top_k)
    if k.live is not None:  # Padding rows choose nothing, so that no expert is read for their sake.
        chosen = ttnn.multiply(chosen, k.live.handle.form(_LIVE_ROWS, rows))

    weights = scores
    if routing.normalize:
        total = _row_sums(chip, ttnn.multiply(scores, chosen))
        weights = ttnn.divide(weights, ttnn.add(total, 1e-20))
    if routing.scales is not None:
        weights = ttnn.multiply(weights, routing.scales.handle.form(_PER_EXPERT))
    weights = ttnn.typecast(ttnn.where(chosen, weights, 0.0), ttnn.bfloat16)
    chips = k.up.handle.shard_count  # Those of a mesh hold runs of experts that follow each other.
    held = len(k.held) * chips
    if held < experts:
        weights = ttnn.slice(weights, [0, 0, 0, k.first_expert], [1, 1, rows, k.first_expert + held])
    return weights if chips == 1 else own_columns(chip, weights)


def _merits(chip: Chip, routing: kernels.Routing, logits: Tensor, scores: Tensor) -> Tensor:
    """What the experts are ranked by."""
    merits = scores
    if routing.choice_bias is not None:
        merits = ttnn.add(scores, routing.choice_bias.handle.form(_PER_EXPERT))
    if routing.top_groups < routing.groups:
        return _keep_best_groups(chip, routing, merits)
    # Logits are in the order of their scores, and stay apart where those round to 0 or 1.
    return logits if routing.choice_bias is None else merits


def _keep_best_groups(chip: Chip, routing: kernels.Routing, merits: Tensor) -> Tensor:
    """Set the merits in a row's other groups to minus infinity."""
    (rows, experts), groups = routing.logits.shape, routing.groups
    grouped = ttnn.reshape(merits, (1, rows, groups, experts // groups))
    best_two, _ = ttnn.topk(grouped, 2, dim=-1, stable=True)
    ranks = ttnn.reshape(_row_sums(chip, best_two), (1, 1, rows, groups))
    kept = ttnn.reshape(_mark_largest(ranks, routing.top_groups), (1, rows, groups, 1))
    return ttnn.reshape(ttnn.where(kept, grouped, -math.inf), (1, 1, rows, experts))


def _mark_largest(values: Tensor, count: int) -> Tensor:
    """1 at the `count` largest values of each row, and 0 elsewhere. Of two equal values the first wins."""
    largest, columns = ttnn.topk(values, count, dim=-1, stable=True)
    # The scatter refuses tiles of float32.
    zeros = ttnn.zeros_like(ttnn.typecast(values, ttnn.bfloat16))
    ones = ttnn.ones_like(ttnn.typecast(largest, ttnn.bfloat16))
    return ttnn.typecast(ttnn.scatter(zeros, -1, columns, ones), ttnn.float32)


def _row_sums(chip: Chip, values: Tensor) -> Tensor:
    return ttnn.sum(values, dim=-1, keepdim=True, compute_kernel_config=chip.float32_sums)
