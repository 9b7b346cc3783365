"""Attention steps of many sequences, and a log of what each thread block does in one."""

from itertools import islice

import numpy as np

from tests.plugins.cuda.steps import shrink_workspace
from tests.plugins.cuda.test_planted_faults import plant
from tokenplane import Purpose
from tokenplane_conformance.harness.pages import Batch, Pool, Span, blocks_for
from tokenplane_cuda import compiler
from tokenplane_cuda.layouts import ceil_div
from tokenplane_cuda.planning import plan
from tokenplane_cuda.planning.site import COUNTERS, PART_BYTES

_LOG_OFFSET = PART_BYTES - (1 << 17)
_TASK = np.dtype([(field, np.int32) for field in ("tiles", "splits", "counter", "offset", "bytes")])
_IN_SHARE = "const auto start_of = [&](u32 index) {"
_LOG_THE_TASK = f"""
if (threadIdx.x == 0) {{
  char* const workspace = static_cast<char*>(sharing.workspace.parts);
  int* const log = reinterpret_cast<int*>(workspace + {_LOG_OFFSET} + {_TASK.itemsize} * blockIdx.x);
  log[0] = each + (split < left_over);
  log[1] = splits;
  log[2] = counter(tile, sharing);
  log[3] = reinterpret_cast<char*>(parts(sharing, tile, split)) - workspace;
  log[4] = tile.live * sizeof(Part);
}}
"""


class AttentionStep:
    """One launch's buffers. `load` fills them with other lengths, as the engine does between replays of a graph."""

    def __init__(self, rig, chunks, *, group, window=None, tree=0, block_size=16, **pool_options):
        """`chunks` has each sequence's (first position, rows). `tree` is the width of a random mask."""
        self.rig, self._window = rig, window
        self._pool = pool = Pool(
            rig,
            blocks_for(chunks, block_size),
            block_size=block_size,
            table_width=max(first + rows for first, rows in chunks) // block_size + 1,
            **pool_options,
        )
        self._batch = Batch(pool, [rows for _, rows in chunks], decode=all(rows == 1 for _, rows in chunks))
        self._width = group * pool.kv_heads * pool.head_size
        queries = rig.buffer(np.zeros((self._batch.rows, self._width)), name="queries")
        mask = rig.buffer(rig.rng.integers(0, 2, (self._batch.rows, tree)), Purpose.INPUT, "int32") if tree else None
        self.kernel = self._batch.attention(queries, window=window, mask=mask)
        self.load(chunks)

    def load(self, chunks):
        """Every slot that no row may see is NaN: those past a sequence's end, and those before its window."""
        rig, pool = self.rig, self._pool
        free = iter(rig.rng.permutation(pool.spare.start).tolist())
        spans = [Span([*islice(free, ceil_div(first + rows, pool.block_size))], first, rows) for first, rows in chunks]
        for cache in (pool.keys, pool.values):
            contents = np.full(cache.shape, np.nan, np.float32)
            for blocks, first, rows in spans:
                seen = np.arange(max(0, first + 1 - self._window) if self._window else 0, first + rows)
                columns, slots = np.divmod(seen, pool.block_size)
                contents[np.array(blocks, int)[columns], :, slots] = pool.random(len(seen))
            rig.write(cache, contents)
        self._batch.load(spans)
        queries, live = np.full(self.kernel.queries.shape, np.nan), self._batch.live_rows()
        # Large enough for a few keys to dominate, so that a split that is lost or counted twice shows.
        queries[live] = rig.normal(len(live), self._width, scale=3)
        rig.write(self.kernel.queries, queries)


def launch_of(rig, kernel):
    """The one launch that the device makes for an attention kernel, after any self-check."""
    session = rig.device.backend._session
    with session.context:
        (call,) = plan(kernel, session.site_for(0))
    return call


def log_tasks(monkeypatch):
    """Make each block of the attention kernels note its task at the end of the workspace."""
    plant(monkeypatch, "attention_splits.cuh", _IN_SHARE, _LOG_THE_TASK + _IN_SHARE)
    plant(monkeypatch, "attention_splits.cuh", "Span share(", "Span share(const Sharing& sharing, ")
    for name, text in compiler.sources().items():
        if b"task.share(" in text:
            plant(monkeypatch, name, "task.share(", "task.share(sharing, ")


def positions_of_blocks(rig, kernel, part_bytes=_LOG_OFFSET):
    """Run a kernel, after `log_tasks`. Returns the positions, in whole tiles, that each block that works takes."""
    shrink_workspace(rig, part_bytes)
    call, session = launch_of(rig, kernel), rig.device.backend._session
    address, log = session.site.parts_address + _LOG_OFFSET, np.zeros(call.grid[0], _TASK)
    assert log.nbytes <= PART_BYTES - _LOG_OFFSET
    with session.context:
        session.streams.upload(address, log.view(np.uint8))
    rig.run(kernel)
    with session.context:
        log = session.streams.download(address, log.nbytes).view(_TASK)
    _assert_splits_keep_apart(log[log["splits"] > 1], part_bytes)
    return log["tiles"][log["tiles"] > 0] * dict(call.unit.macros)["KEYS"]


def _assert_splits_keep_apart(tasks, part_bytes):
    """The emulator runs one block at a time, so its results would not show two jobs that share a part or a counter."""
    tasks = np.sort(tasks, order="offset")
    assert (tasks["offset"] + tasks["bytes"] <= np.append(tasks["offset"][1:], part_bytes)).all()
    assert (tasks["counter"] < COUNTERS).all()
    assert (np.bincount(tasks["counter"])[tasks["counter"]] == tasks["splits"]).all()
