"""Buffers of each purpose at any shape, large transfers, and many buffers and copies."""

from functools import partial

import numpy as np

import tokenplane as tp
from tokenplane import Purpose
from tokenplane_conformance.envelope import ranges
from tokenplane_conformance.envelope.contents import (
    edge_rows,
    float_kv_dtypes,
    narrowest_first,
    noise,
    rows_at_every_edge,
    rows_to_reach,
    sparse_noise,
)
from tokenplane_conformance.envelope.paged_kernels import CACHE
from tokenplane_conformance.envelope.row_kernels import OFFSET, ROWS, VOCABULARY, WIDTH
from tokenplane_conformance.envelope.subject import Dimension, Shape, Subject
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_conformance.rules import needs

_KEPT = "a buffer holds exactly what was written to it, and a transfer touches only its own rows"
_ROW_BYTES = 1 << 14  # Of the matrices that large transfers move.
_QUEUED_ROWS = 32  # In each of the writes that follow one another with no wait.
_SLOTS, _HEADS = Dimension(ranges.STATE_SLOTS, 3), Dimension(ranges.HEADS, 1)
_STATE_SIZE = Dimension(ranges.STATE_SIZE, 32)

AXES: dict[Purpose, dict[str, Dimension]] = {
    Purpose.WEIGHT: {"outputs": VOCABULARY, "inputs": WIDTH},
    Purpose.EMBEDDING: {"vocabulary": VOCABULARY, "width": WIDTH},
    Purpose.CONSTANT: {"context": Dimension(ranges.CONTEXT, 3), "width": WIDTH},
    Purpose.ACTIVATION: {"rows": ROWS, "width": VOCABULARY},
    Purpose.INPUT: {"rows": ROWS, "width": Dimension(ranges.TABLE_WIDTH, 64)},
    Purpose.PAGED_KV: {
        **{name: CACHE[name] for name in ("blocks", "kv_heads", "block_size")},
        "head_size": Dimension(ranges.HEAD_SIZE, 64),
    },
    Purpose.LORA_PAGES: {"slots": Dimension(ranges.ADAPTER_SLOTS, 3), "slot_width": WIDTH},
    Purpose.RECURRENT_STATE: {"slots": _SLOTS, "heads": _HEADS, "rows": _STATE_SIZE, "columns": _STATE_SIZE},
    Purpose.CONV_STATE: {"slots": _SLOTS, "channels": WIDTH, "taps": Dimension(ranges.TAPS, 4)},
}
_SMALL_PURPOSES = (Purpose.CONSTANT, Purpose.INPUT)  # No real one comes near 2 GiB.


def _dtypes(rig: Rig, purpose: Purpose) -> tuple[str, ...]:
    if purpose in (Purpose.WEIGHT, Purpose.EMBEDDING, Purpose.LORA_PAGES):
        return rig.capabilities.weight_dtypes
    if purpose is Purpose.PAGED_KV:
        return float_kv_dtypes(rig)
    if purpose in (Purpose.ACTIVATION, Purpose.CONSTANT):
        return (rig.capabilities.activation_dtype,)
    return ("int32",) if purpose is Purpose.INPUT else ("float32",)


def rows_round_trip(purpose: Purpose, rig: Rig, shape: Shape) -> None:
    """Write and read the rows at the edges, and copy the last one to another buffer and from it."""
    rows, *row_shape = (shape[axis] or rig.capabilities.default_block_size for axis in AXES[purpose])
    if offset := shape.sizes.get("offset"):
        if len(row_shape) == 1:  # No real matrix has more rows than a vocabulary.
            row_shape = [max(row_shape[0], offset >> 18)]
        rows = rows_to_reach(offset, *row_shape)
    dtype = shape.choose("dtype", narrowest_first(_dtypes(rig, purpose)))
    large, small = (
        sparse_noise(rig, (size, *row_shape), edge_rows(size), purpose, dtype, name=name)
        for name, size in (("the large buffer", rows), ("the small buffer", 2))
    )
    rig.verify_unchanged(_KEPT)
    last, replacement = rig.contents(large)[-1:], rig.contents(small)[1:]
    stream = shape.choose("stream", [None, 0] if rig.capabilities.copy_streams else [None])
    rig.device.wait(rig.device.copy(large, small, source_start=rows - 1, target_start=0, count=1, stream=stream))
    rig.device.wait(rig.device.copy(small, large, source_start=1, target_start=rows - 1, count=1, stream=stream))
    rig.note(small, last, 0)
    rig.note(large, replacement, rows - 1)
    rig.verify_unchanged("a copy moves its rows and no others")


def large_transfer(rig: Rig, shape: Shape) -> None:
    """A weight in which only the rows at the edges are not zero. Its first row is left out of each transfer."""
    dtype = narrowest_first(rig.capabilities.weight_dtypes)[0]
    count, width = max(shape.sizes.values()) // _ROW_BYTES + 1, _ROW_BYTES // tp.DTYPES[dtype].itemsize
    buffer = rig.allocate(tp.BufferSpec(shape=(1 + count, width), dtype=dtype, purpose=Purpose.WEIGHT))
    marked = rows_at_every_edge(count)
    data = np.zeros((count, width), tp.DTYPES[dtype])  # The host does not commit the pages that stay zero.
    data[marked] = noise(rig, len(marked), width)
    piece = _QUEUED_ROWS if shape["queued_bytes"] else count
    for start in range(0, count, piece):
        rig.device.write(buffer, data[start : start + piece], start=1 + start)
    if shape["copied_bytes"]:
        source, buffer = buffer, rig.allocate(buffer.spec)
        rig.device.copy(source, buffer, source_start=1, target_start=1)
    if shape["read_bytes"]:
        found = rig.read(buffer, 1)[marked]
    else:
        found = np.concatenate([rig.read(buffer, 1 + row, 2 + row) for row in marked.tolist()])
    Estimate(data[marked], np.zeros(found.shape), rows=1 + marked).check(found, _KEPT, buffer)


def many_buffers(rig: Rig, shape: Shape) -> None:
    """Some stay allocated, while others come and go."""
    for row in noise(rig, shape["live_buffers"], 1, 64):
        rig.buffer(row)
    spec = rig.buffer(noise(rig, 1, 64)).spec
    for count, row in enumerate(noise(rig, shape["allocations"], 1, 64, dtype=spec.dtype), 1):
        with rig.device.allocate(spec) as buffer:
            rig.device.write(buffer, row)
            Estimate.exactly(row).check(rig.read(buffer), _KEPT, f"allocation {count}")
    rig.verify_unchanged("each live buffer has storage of its own")


def many_copies(rig: Rig, shape: Shape) -> None:
    """Each row is copied on a stream, and nothing waits until the end."""
    streams, count = rig.capabilities.copy_streams, shape["queued_copies"]
    needs(streams, "it declares no copy streams")
    dtype = rig.capabilities.weight_dtypes[0]
    source, target = (rig.buffer(noise(rig, count, 64), Purpose.LORA_PAGES, dtype) for _ in range(2))
    events = [
        rig.device.copy(source, target, source_start=row, target_start=row, count=1, stream=row % streams)
        for row in range(count)
    ]
    for event in events:
        rig.device.wait(event)
    rig.note(target, rig.contents(source))
    rig.verify_unchanged("a copy is complete once its event has been waited for")


def purpose_subject(purpose: Purpose) -> Subject:
    dimensions = AXES[purpose] if purpose in _SMALL_PURPOSES else {**AXES[purpose], "offset": OFFSET}
    return Subject(name=purpose.value, dimensions=dimensions, attempt=partial(rows_round_trip, purpose))


_MOVED = Dimension(ranges.MOVED_BYTES, 0)
SUBJECTS = [
    Subject(
        name="transfer",
        dimensions={
            "written_bytes": Dimension(ranges.WRITTEN_BYTES, 0),
            "read_bytes": _MOVED,
            "copied_bytes": _MOVED,
            "queued_bytes": _MOVED,
        },
        attempt=large_transfer,
    ),
    Subject(
        name="device",
        dimensions={"live_buffers": Dimension(ranges.KEPT, 1), "allocations": Dimension(ranges.KEPT, 1)},
        attempt=many_buffers,
    ),
    Subject(name="stream", dimensions={"queued_copies": Dimension(ranges.KEPT, 1)}, attempt=many_copies),
]
