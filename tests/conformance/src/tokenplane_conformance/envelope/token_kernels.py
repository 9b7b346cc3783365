"""The kernels that draw tokens, score them and pass them on, at any shape."""

import math
from functools import partial
from typing import Any

import attrs
import numpy as np

from tokenplane import Array, Buffer, BufferSpec, Purpose, kernels
from tokenplane_conformance.envelope import ranges
from tokenplane_conformance.envelope.contents import edge_rows, noise, rows_to_reach
from tokenplane_conformance.envelope.kernel_run import Staged, kernel_subject
from tokenplane_conformance.envelope.row_kernels import VOCABULARY, live_rows
from tokenplane_conformance.envelope.sampling import stage_sampled
from tokenplane_conformance.envelope.subject import Dimension, Shape
from tokenplane_conformance.harness import sampling
from tokenplane_conformance.harness.rig import Rig

_stage_sampled = partial(stage_sampled, most_elements=0)  # The oracle takes long for a row, however narrow it is.


def sample(rig: Rig, shape: Shape) -> Staged:
    """If only some rows are judged, the others have no counts, so that no two rows share any."""
    staged = _stage_sampled(_sample, rig, shape)
    whole: Any = staged.kernel
    judged: Any = staged.sample
    if judged is None:
        return staged
    count_rows = np.full(whole.out.shape, -1)
    count_rows[rig.snapshot([whole.out])[whole.out].rows] = rig.contents(judged.count_rows)
    rig.write(whole.count_rows, count_rows)
    counts = sampling.integers(rig, rig.contents(judged.counts), "counts")
    return Staged(whole, sample=attrs.evolve(judged, counts=counts))


def _sample(rig: Rig, shape: Shape) -> Staged:
    """The last column has a large share, which each of its edits changes. That moves a draw among the others."""
    rng, rows, offset = rig.rng, shape["rows"], shape["offset"]
    width = max(shape["vocabulary"], 2 * shape["top_k"], offset >> 18)
    x, edits = noise(rig, rows, width, scale=0.5), sampling.random_edits(rig, rows, width)
    repetition, presence, frequency = 1.5, 0.25, 0.75
    times = 1
    recent = None
    if "recent" in shape.sizes:
        recent, times = rng.integers(-1, min(4, width - 1), (rows, shape["recent"])), 2
        recent[:, -1] = width - 1
    x[:, -1] = repetition * (math.log(width) + presence + frequency * times + 1)
    edits["counts"][:, -1], edits["biases"][:, -1] = 2, -1.5

    def last_first(*values: float) -> Array:
        return np.resize(values, rows)[::-1]

    kernel = sampling.sample(
        rig,
        x,
        draws=rng.uniform(0.7, 0.95, rows),
        temperature=last_first(0.9, 1, 1.2, 1, 0),
        top_k=shape["top_k"] or last_first(width // 2 + 1, 0, 0, width // 2 + 1),
        top_p=last_first(1, 1, 0.9, 0.95),
        min_p=last_first(0, 0, 0, 0.5 / width),
        repetition=repetition,
        presence=presence,
        frequency=frequency,
        live=live_rows(rig, shape),
    )
    size = max(shape["table_rows"], rows + 1, rows_to_reach(offset, width))
    table = partial(_table, rig, size, is_sparse=bool(offset))
    counts, count_rows = table(edits["counts"].astype(np.int32), "counts")
    biases, bias_rows = table(edits["biases"].astype(np.float32), "biases")
    masks, mask_rows = table(sampling.packed_masks(edits["allowed"]), "masks")
    kernel = attrs.evolve(
        kernel,
        counts=counts,
        count_rows=count_rows,
        biases=biases,
        bias_rows=bias_rows,
        masks=masks,
        mask_rows=mask_rows,
        recent=None if recent is None else rig.indices(recent, range(-1, width), "recent"),
    )
    return Staged(kernel)


def _table(rig: Rig, size: int, data: Array, name: str, *, is_sparse: bool) -> tuple[Buffer, Buffer]:
    """A table whose last rows hold `data`, and the index of each of those."""
    places = np.arange(size - len(data), size)
    indices = rig.indices(places, range(-1, size), f"rows of {name}")
    if is_sparse:
        spec = BufferSpec(shape=(size, data.shape[1]), dtype=data.dtype.name, purpose=Purpose.INPUT, name=name)
        return rig.sparse(spec, places, data), indices
    whole = np.pad(data, [(size - len(data), 0), (0, 0)])
    return rig.buffer(whole, Purpose.INPUT, data.dtype.name, name=name), indices


def log_probabilities(rig: Rig, shape: Shape) -> Staged:
    """The last column is the largest, and is the last row's token."""
    rows, k = shape["rows"], shape["k"]
    width = max(shape["vocabulary"], k)
    x = noise(rig, rows, width)
    x[:, -1] = math.log(width) + 3
    tokens, wanted = np.resize(edge_rows(width), rows)[::-1], np.resize([k, 0, k // 2], rows)[::-1]
    return Staged(sampling.log_probabilities(rig, x, k, tokens=tokens, wanted=wanted, live=live_rows(rig, shape)))


def scatter_entries(rig: Rig, shape: Shape) -> Staged:
    sequences, count, blocks = shape["sequences"], shape["updates"], shape["blocks"]
    width = max(shape["width"], math.ceil(count / sequences))
    table = rig.indices(np.full((sequences, width), blocks - 1), range(-1, blocks), "table")
    updates = _updates(rig, sequences * width, np.resize(edge_rows(blocks - 1 or 1), count))
    return Staged(kernels.Scatter(out=table, updates=updates))


def scatter_tokens(rig: Rig, shape: Shape) -> Staged:
    rows, drawn, vocabulary = shape["rows"], shape["source_rows"], shape["vocabulary"]
    tokens = rig.indices(np.zeros(rows), range(vocabulary), "tokens")
    source = rig.buffer(np.resize(edge_rows(vocabulary), drawn)[::-1], dtype="int32", name="source")
    updates = _updates(rig, rows, np.resize(edge_rows(drawn, 7), rows))
    return Staged(kernels.Scatter(out=tokens, updates=updates, source=source))


def far_scatter(rig: Rig, shape: Shape) -> Staged:
    """Into a buffer with no bounds, since one that has bounds is written whole when it is allocated."""
    width = 1 << 10
    size = rows_to_reach(shape["offset"], width)
    rows = np.unique(edge_rows(size))
    spec = BufferSpec(shape=(size, width), dtype="int32", purpose=Purpose.INPUT, name="out")
    out = rig.sparse(spec, rows, noise(rig, len(rows), width, dtype="int32"))
    updates = np.column_stack([rows * width + 1, noise(rig, len(rows), dtype="int32")])
    return Staged(kernels.Scatter(out=out, updates=sampling.integers(rig, updates, "updates")))


def _updates(rig: Rig, size: int, values: Array) -> Buffer:
    """The last update stores the first of `values` in the last of `size` elements."""
    others = rig.rng.choice(size - 1, len(values) - 1, replace=False)
    return sampling.integers(rig, np.column_stack([[*others, size - 1], values[::-1]]), "updates")


_ROWS = Dimension(ranges.ROWS, 4)
_SAMPLE = {
    "rows": _ROWS,
    "vocabulary": VOCABULARY,
    "top_k": Dimension(ranges.TOP_K, 0),
    "table_rows": Dimension(ranges.SAMPLING_TABLE_ROWS, 5),
    "offset": Dimension(ranges.OFFSET, 0),
}
_LOGITS = {"rows": 128, "vocabulary": 151_936}
_subject = partial(kernel_subject, feature="sampling")

SUBJECTS = [
    _subject("Sample", sample, _SAMPLE, real_steps=[_LOGITS]),
    _subject(
        "Sample_recent",
        sample,
        {**_SAMPLE, "recent": Dimension(ranges.TREE_NODES, 2)},
        swept=["rows", "vocabulary", "recent"],
    ),
    _subject(
        "LogProbabilities",
        partial(_stage_sampled, log_probabilities),
        {"rows": _ROWS, "vocabulary": VOCABULARY, "k": Dimension(ranges.TOP_K, 4)},
        real_steps=[{**_LOGITS, "k": 20}],
    ),
    _subject(
        "Scatter",
        scatter_entries,
        {
            "sequences": Dimension(ranges.DECODES, 2),
            "width": Dimension(ranges.TABLE_WIDTH, 8),
            "blocks": Dimension(ranges.BLOCK_IDS, 20),
            "updates": Dimension(ranges.UPDATES, 4),
        },
        real_steps=[{"sequences": 256, "width": 8192, "blocks": 2**20, "updates": 8192}],
    ),
    _subject("Scatter_tokens", scatter_tokens, {"rows": _ROWS, "source_rows": _ROWS, "vocabulary": VOCABULARY}),
    _subject("Scatter_far", far_scatter, {"offset": Dimension(ranges.SCATTER_OFFSET, 1)}),
]
