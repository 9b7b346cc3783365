"""A batch job on Ray Data. One task reads the input, replicas answer it in chunks, and the caller writes the records.

A block holds one row, and the row one pickled chunk, so that Ray neither joins nor splits chunks.
"""

import logging
import pickle
import warnings
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import attrs

from tokenplane import TokenplaneError
from tokenplane_engine.frontends.batch.entries import Entry
from tokenplane_engine.frontends.batch.job import Work
from tokenplane_engine.frontends.batch.records import Record
from tokenplane_engine.frontends.cluster.placement import Placement, place
from tokenplane_engine.frontends.service import Service
from tokenplane_engine.runtime.settings import MODEST_SEQUENCES

_CHUNK_BYTES = 1 << 20
_CHUNKS_AT_ONCE = 8
"""The chunks that one replica works on. With several, its steps stay full while a chunk's last requests end."""
_RETRIES = 10
"""How often a chunk is retried if its replica dies. With no limit, a request that kills replicas would run for ever.
Ray also spends retries on a replica that it does not yet know to be dead."""
_QUEUED_BYTES = 64 << 20


def answer_on_replicas(work: Work, *, replicas: int, address: str | None) -> Generator[Record, None, None]:
    """Yield the record of each remaining line, in order, as the replicas answer them."""
    with place(work.config, replicas, address) as placement:
        import ray.data

        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # No other way limits the retries.
        _configure(ray.data.DataContext.get_current())
        # A short job is cut finer, so that every replica gets a part.
        lines = (work.config.settings.get("max_num_seqs") or MODEST_SEQUENCES) // 2
        lines = max(1, min(lines, (work.total - work.done) // (replicas * _CHUNKS_AT_ONCE)))
        pool = ray.data.ActorPoolStrategy(
            size=replicas,
            max_tasks_in_flight_per_actor=_CHUNKS_AT_ONCE,
            max_concurrent_calls_per_actor=_CHUNKS_AT_ONCE,
            enable_true_multi_threading=True,
        )
        answered = _read(work, lines).map_batches(
            BatchReplica,
            fn_constructor_args=(placement, work),
            batch_size=1,
            batch_format="pyarrow",
            compute=pool,
            max_task_retries=_RETRIES,
            **placement.actor_options(),
        )
        for block in answered.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            yield from _unpack(block)


class BatchReplica:
    """Answers chunks with one engine.

    An expected failure is returned in place of a chunk, so that it reaches the user without Ray's traceback.
    """

    def __init__(self, placement: Placement, work: Work) -> None:
        self._work = work
        self._service: Service | TokenplaneError
        try:
            self._service = attrs.evolve(work, config=placement.config_here()).open_service()
        except TokenplaneError as error:
            self._service = error

    def __call__(self, block: Any) -> Any:
        if isinstance(self._service, TokenplaneError):
            return _pack(self._service)
        try:
            return _pack(list(self._work.answer(self._service, _unpack(block))))
        except TokenplaneError as error:
            return _pack(error)


def _configure(context: Any) -> None:
    """Make Ray Data keep the order, bound its queues, leave blocks as they are and print nothing."""
    context.execution_options.preserve_order = True
    context.execution_options.resource_limits = context.execution_options.resource_limits.copy(
        object_store_memory=_QUEUED_BYTES
    )
    context.target_min_block_size = context.target_max_block_size = 1
    context.enable_progress_bars = context.print_on_execution_start = False
    for handler in logging.getLogger("ray.data").handlers:
        if not isinstance(handler, logging.FileHandler):
            handler.setLevel(logging.CRITICAL)


def _read(work: Work, lines: int) -> Any:
    """Return a dataset of the job's remaining entries, in chunks of at most `lines`."""
    import ray.data
    from ray.data.block import BlockMetadata

    def blocks() -> Iterator[Any]:
        try:
            yield from map(_pack, _chunks(work.entries(), lines))
        except TokenplaneError as error:
            yield _pack(error)

    class Source(ray.data.Datasource):  # type: ignore[misc]
        supports_distributed_reads = False  # So it runs on this machine, and no other needs the file.

        def estimate_inmemory_data_size(self) -> None:
            return None

        def get_read_tasks(self, *_: object, **__: object) -> list[Any]:
            unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
            return [ray.data.ReadTask(blocks, unknown)]

    return ray.data.read_datasource(Source(), override_num_blocks=1, num_cpus=0)


def _chunks(entries: Iterable[Entry], lines: int) -> Iterator[list[Entry]]:
    chunk: list[Entry] = []
    size = 0
    for entry in entries:
        chunk.append(entry)
        size += entry.size
        if len(chunk) == lines or size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _pack(chunk: list[Entry] | list[Record] | TokenplaneError) -> Any:
    import pyarrow

    return pyarrow.table({"chunk": pyarrow.array([pickle.dumps(chunk)], pyarrow.large_binary())})


def _unpack(block: Any) -> Iterator[Any]:
    for data in block["chunk"].to_pylist():
        chunk = pickle.loads(data)
        if isinstance(chunk, TokenplaneError):
            raise chunk
        yield from chunk
