"""Follows the kernels that a device has run, and checks what they wrote."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tokenplane import Array, Buffer, Purpose, kernels
from tokenplane_conformance.oracle import attention, dense, experts, lora, pages, recurrent, sampling
from tokenplane_conformance.oracle.estimate import Estimate, Results, State, WrongElement
from tokenplane_conformance.oracle.precision import ROUNDOFF, Precision
from tokenplane_conformance.rules import RuleBroken

_SEQUENCES_SHOWN = 8
CACHES = (Purpose.PAGED_KV, Purpose.RECURRENT_STATE, Purpose.CONV_STATE)
Definition = tuple[Callable[[Any, State, Precision], Results], str]
DEFINITIONS: dict[type[kernels.Kernel], Definition] = {
    kernels.Embedding: (dense.embedding, "out[r] = table[ids[r]]"),
    kernels.Gather: (dense.gather, "out[r] = x[indices[r]]"),
    kernels.RmsNorm: (dense.rms_norm, "out = x / sqrt(mean(x ** 2) + eps) * weight"),
    kernels.Linear: (dense.linear, "out = x @ weight.T + bias"),
    kernels.Activation: (dense.activation, "out = function(x)"),
    kernels.Add: (dense.add, "out = x + y"),
    kernels.Multiply: (dense.multiply, "out = x * y"),
    kernels.Argmax: (dense.argmax, "the first column of the largest value, or -1 for a row that is not finite"),
    kernels.TopK: (dense.top_k, "the largest columns in order, and their share of the whole row's softmax"),
    kernels.Rope: (pages.rope, "each pair (i, i + half) of a head rotated by its row's position"),
    kernels.KVWrite: (pages.kv_write, "each live row in the slot of its position, and no other change"),
    kernels.PagedAttention: (attention.paged_attention, "softmax(scale * q @ K.T) @ V over the visible positions"),
    kernels.KVMove: (pages.kv_move, "each live source slot in its target, in order, and no other change"),
    kernels.Lora: (lora.lora, "out = base + scale * (A @ x) @ B, with each row's own adapter"),
    kernels.CausalConv: (recurrent.causal_conv, "silu(last inputs . weight + bias), with those left in the slot"),
    kernels.GatedDelta: (recurrent.gated_delta, "the gated delta rule, once for each live row, from its slot's state"),
    kernels.SelectiveScan: (
        recurrent.selective_scan,
        "Mamba-2's update, once for each live row, from its slot's state",
    ),
    kernels.Experts: (experts.experts, "the sum of each chosen expert's MLP, times its routing weight"),
    kernels.HeadLinear: (dense.head_linear, "out[:, h] = x[:, h] @ weight[h].T"),
    kernels.Sample: (sampling.sample, "the column that u picks after the edits and the cuts, or -1 if there is none"),
    kernels.LogProbabilities: (sampling.log_probabilities, "log(softmax(x)) at the token and at the largest columns"),
    kernels.Scatter: (sampling.scatter, "each update that is within the buffers and the bounds, and no other change"),
    kernels.PackedAttention: (attention.packed_attention, "softmax(scale * q @ K.T) @ V within each row's sequence"),
    kernels.LayerNorm: (dense.layer_norm, "out = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias"),
}
_CONSEQUENCES: dict[type[kernels.Kernel], Definition] = {
    kernels.Sample: (sampling.counted, "2 more in counts at each live row's draw, unless it has recent"),
}
"""Outputs that follow from a kernel's other output, of which several values may be right."""


class WrongResult(RuleBroken):
    """`kernel` is the basic kernel whose output was wrong."""

    def __init__(self, message: str, kernel: kernels.Kernel) -> None:
        super().__init__(message)
        self.kernel = kernel


def basic_kernels(step: Sequence[kernels.Kernel]) -> list[kernels.Kernel]:
    return [part for kernel in step for part in kernel.decompose() or (kernel,)]


def check_step(
    step: Sequence[kernels.Kernel],
    state: dict[Buffer, Estimate],
    read: Callable[[Buffer], Array | None],
    precision: Precision,
    margin: float = 1.0,
) -> None:
    """Move `state` from before `step` to after it. `read` gives what a buffer holds now, if it can be read.

    Once a result is checked, later kernels are judged on what the device really computed. So errors only
    add up through the results that cannot be seen.
    """
    parts = basic_kernels(step)
    last_writer = {buffer: index for index, part in enumerate(parts) for buffer in part.writes}
    settled = {}
    stages = [
        (index, part, *definition)
        for index, part in enumerate(parts)
        for definition in (DEFINITIONS[type(part)], _CONSEQUENCES.get(type(part)))
        if definition
    ]
    for index, part, define, meaning in stages:
        with np.errstate(all="ignore"):
            results = define(part, state, precision)
        state.update(results)
        for buffer, estimate in results.items():
            if last_writer[buffer] != index or (actual := read(buffer)) is None:
                continue
            rule = f"{type(part).__name__} gives {meaning}"
            if part.feature != "sampling":
                rule += f", at the declared precision ({precision})"
            try:
                estimate.check(actual, rule, buffer, margin)
            except RuleBroken as error:
                details = _describe_batch(part, state) + _describe_draw(part, buffer, state, error)
                details += _describe_sequence(part, state, error)
                raise WrongResult(f"{error}{details}", part) from None
            undefined = np.isinf(estimate.slack)
            state[buffer] = settled[buffer] = Estimate(actual, np.where(undefined, np.inf, 0.0), rows=estimate.rows)
            # A fused step may hand on a result from before it was rounded, but never from before the cache.
            if index < len(parts) - 1 and buffer.spec.purpose not in CACHES:
                size = np.abs(np.where(undefined, 0, estimate.value))
                state[buffer] = Estimate(actual, settled[buffer].slack + ROUNDOFF[buffer.dtype] * size)
    state.update(settled)


def _describe_draw(kernel: kernels.Kernel, buffer: Buffer, state: State, error: RuleBroken) -> str:
    """For a wrong token, a line that gives its row's settings."""
    if isinstance(kernel, kernels.Sample) and buffer is kernel.out and isinstance(error, WrongElement):
        return f"\n{sampling.describe_row(kernel, state, error.row)}"
    return ""


def _describe_sequence(kernel: kernels.Kernel, state: State, error: RuleBroken) -> str:
    """For attention with no cache, a line that says where the wrong row lies."""
    if not (isinstance(kernel, kernels.PackedAttention) and isinstance(error, WrongElement)):
        return ""
    starts = state[kernel.starts].value
    sequence = int(np.searchsorted(starts, error.row, side="right")) - 1
    rows = f"rows {starts[sequence]} to {starts[sequence + 1] - 1}"
    settings = f"heads of {kernel.head_size}, {'causal' if kernel.causal else 'not causal'}"
    return f"\nsequence: row {error.row} is in sequence {sequence} of {len(starts) - 1}, with {rows} ({settings})"


def _describe_batch(kernel: kernels.Kernel, state: State) -> str:
    """For a kernel over pages, a line that gives the context length of each row."""
    if not isinstance(kernel, kernels.PagedKernel):
        return ""
    sequences = [
        f"row {rows[0]} has {positions[0] + 1}"
        if len(rows) == 1
        else f"rows {rows[0]} to {rows[-1]} have {positions[0] + 1} to {positions[-1] + 1}"
        for _, rows, positions in pages.live_sequences(kernel.batch, state)
    ]
    if len(sequences) > _SEQUENCES_SHOWN:
        longest = state[kernel.batch.positions].value.max() + 1
        sequences[_SEQUENCES_SHOWN:] = [f"the longest of all {len(sequences)} sequences has {longest}"]
    settings = f"{kernel.batch.use.value} table, blocks of {kernel.key_cache.shape[2]}"
    if isinstance(kernel, kernels.PagedAttention):
        if kernel.window:
            settings += f", window of {kernel.window}"
        if kernel.softcap:
            settings += f", softcap of {kernel.softcap:g}"
        if kernel.sinks:
            settings += ", with sinks"
    return f"\ncontext length: {'; '.join(sequences)} ({settings})"
