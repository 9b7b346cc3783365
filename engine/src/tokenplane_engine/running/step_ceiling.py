"""The largest step whose activations, logits and recurrent states each fit the device's largest buffer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tokenplane import DTYPES, Device, kernels
from tokenplane_engine.caches.state_group import slots_per_sequence
from tokenplane_engine.device_limits import past_the_limit
from tokenplane_engine.models.description import DecoderDescription
from tokenplane_engine.running.runner import TOP_K

_WORD_BYTES = 4  # Of an int32 or a float32.


class StepCeiling(NamedTuple):
    sequences: int
    rows: int
    outputs: int
    """The rows that give logits."""


def step_ceiling(device: Device, models: Sequence[DecoderDescription], *, speculates: bool) -> StepCeiling | None:
    """Return the ceiling for all of `models`, which share their steps' shapes. None if the device has no limit."""
    capabilities = device.capabilities
    limit = capabilities.max_buffer_bytes
    if limit is None:
        return None
    element_bytes = DTYPES[capabilities.activation_dtype].itemsize
    rows = limit // (max(map(_widest_activation, models)) * element_bytes)
    if speculates:
        rows = min(rows, math.isqrt(limit // _WORD_BYTES))  # A tree's mask is [rows, rows].

    logits_bytes = max(model.logits_size for model in models) * element_bytes
    outputs = min(rows, limit // max(logits_bytes, TOP_K * _WORD_BYTES))

    largest_state = max((state.nbytes for model in models for state in model.states), default=1)
    slots_each = slots_per_sequence(speculates=speculates) if any(model.states for model in models) else 1
    sequences = min(outputs, limit // (largest_state * slots_each))
    if capabilities.decode_batch_sizes:  # A batch is padded to one of these, but its states are not.
        batches = [size for size in capabilities.decode_batch_sizes if size <= outputs]
        sequences = min(sequences, max(batches, default=0))

    shortest_prefill = min(capabilities.prefill_lengths or [capabilities.chunk_alignment])
    fewest_outputs = max(capabilities.chunk_alignment, 2 if speculates else 1)
    if not sequences or rows < shortest_prefill or outputs < fewest_outputs:
        raise past_the_limit(device, "even the smallest step of this model", "use a smaller model")
    return StepCeiling(sequences, rows, outputs)


def _widest_activation(model: DecoderDescription) -> int:
    """Return the width of the widest value that may have every row of a step. None does from the LM head on."""
    nodes = model.graph.nodes
    head = max(index for index, node in enumerate(nodes) if node.kernel is kernels.Linear)
    return max(node.out.width for node in nodes[:head] if node.out)
