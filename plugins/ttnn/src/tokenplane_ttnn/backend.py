"""The five hook families on a Tenstorrent chip, or on a mesh of them."""

from contextlib import ExitStack

import tokenplane as tp
from tokenplane import hookimpl
from tokenplane_ttnn import launching, limits, page_tables, probing
from tokenplane_ttnn.allocation import make_storage
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.l1_budget import L1Budget
from tokenplane_ttnn.options import TtnnOptions
from tokenplane_ttnn.recurrent.states import States
from tokenplane_ttnn.sampling.folding import BYTES_PER_COLUMN
from tokenplane_ttnn.sdk import translated, ttnn
from tokenplane_ttnn.storage import Matrix, Pages, Rows, Storage
from tokenplane_ttnn.traces import Record, Tracer

_PACKED_BITS = {"bfloat8_b": 8.5, "bfloat4_b": 4.5}


class TtnnBackend(tp.Backend):
    contract_version = 2
    priority = 100
    cluster_resource = "TTNPU"
    Options = TtnnOptions

    @classmethod
    def probe(cls) -> tp.Probe:
        return probing.probe()

    def __init__(self, index: int, options: TtnnOptions) -> None:
        self._options = options
        with ExitStack() as closing:
            self._chip = Chip(index, options, closing)
            self._l1 = L1Budget(self._chip)
            self._closing = closing.pop_all()
        self._launcher = launching.Launcher(self._chip)
        self._tracer = Tracer(self._chip, self._launcher)
        self._host_bytes = tp.host_memory_available()
        self._last_read: tuple[tp.Buffer, tp.Array] | None = None

    @hookimpl
    def capabilities(self) -> tp.Capabilities:
        return tp.Capabilities(
            device_name=self._chip.name,
            sdk_version=f"ttnn {probing.installed_version() or 'from source'}",
            ran_on=probing.ran_on(),
            weight_dtypes=("bfloat16",),
            quantization_remedy="the backend option weight_dtype=bfloat8_b or bfloat4_b, the chip's own formats",
            kv_dtypes=("bfloat16",),
            activation_dtype="bfloat16",
            # Products and norms sum in float32, but decode attention does not always.
            accumulation_dtype="bfloat16",
            tensor_parallel_size=self._chip.count,
            memories=("device", "l1", "host"),
            kv_memories=("device",),
            weight_bits=_PACKED_BITS.get(self._options.weight_dtype or "bfloat16"),
            own_formats={} if self._options.weight_dtype else dict(_PACKED_BITS),
            kv_bits=_PACKED_BITS.get(self._options.kv_dtype),
            tied_embeddings=False,
            finite_kv=True,
            default_block_size=limits.CHUNK_ALIGNMENT,  # Prefill attends page by page, so the larger is better.
            block_size_multiple=limits.TILE,
            head_sizes=limits.HEAD_SIZES,
            max_sequences=max(limits.DECODE_BATCH_SIZES),
            max_prefill_sequences=limits.MAX_PREFILL_SEQUENCES,
            max_rows=max(limits.PREFILL_LENGTHS),
            decode_batch_sizes=limits.DECODE_BATCH_SIZES,
            prefill_lengths=limits.PREFILL_LENGTHS,
            mixed_steps=False,
            chunk_alignment=limits.CHUNK_ALIGNMENT,
            whole_page_writes=True,
            capture_anytime=False,
            sampling_bytes_per_column=BYTES_PER_COLUMN,
        )

    @hookimpl
    def close_device(self) -> None:
        self._closing.close()

    # Cache allocation

    @hookimpl
    def allocate(self, spec: tp.BufferSpec) -> Storage:
        if spec.shard(self._chip.count).nbytes > (total := self.memory_info(spec.memory).total):
            raise tp.OutOfMemoryError(f"ttnn has no room for {spec}: its {spec.memory} memory is {total:,} bytes")
        with translated(spec):
            return make_storage(self._chip, spec, self._options)

    @hookimpl
    def free(self, buffer: tp.Buffer) -> None:
        # There is one queue, so whatever takes the memory next comes after the work that still uses it.
        self._contents_change()
        buffer.handle.free()

    @hookimpl
    def write(self, buffer: tp.Buffer, data: tp.Array, start: int) -> None:
        self._contents_change()
        with translated(f"writing {buffer}"):
            buffer.handle.write(data, start)

    @hookimpl
    def read(self, buffer: tp.Buffer, start: int, stop: int) -> tp.Array:
        storage: Storage = buffer.handle
        with translated(f"reading {buffer}"):
            if not isinstance(storage, Rows) or stop - start == buffer.shape[0]:
                return storage.read(start, stop)
            # Logits are read row by row. They cross once, and whole: a slice would be compiled for each row.
            if self._last_read is None or self._last_read[0] is not buffer:
                self._last_read = buffer, storage.read(0, buffer.shape[0])
            return self._last_read[1][start:stop].copy()

    @hookimpl
    def copy(
        self, source: tp.Buffer, target: tp.Buffer, source_start: int, target_start: int, count: int
    ) -> bool | None:
        if isinstance(target.handle, Matrix | Pages | States):
            with translated(f"copying {source}"):
                if target.handle.copy(source.handle, source_start, target_start, count):
                    return True
        return None  # Core copies it through the host.

    @hookimpl
    def synchronize(self) -> None:
        with translated("waiting"):
            ttnn.synchronize_device(self._chip.device)

    @hookimpl
    def memory_info(self, memory: str) -> tp.MemoryInfo:
        if memory == "host":
            return tp.MemoryInfo(total=self._host_bytes, free=min(self._host_bytes, tp.host_memory_available()))
        return self._chip.memory_info(memory)

    # Page-table resolution

    @hookimpl
    def resolve_page_layout(self, geometry: tp.PageGeometry) -> tp.PageTableLayout:
        return page_tables.resolve_layout(geometry)

    @hookimpl
    def spare_blocks(self, geometry: tp.PageGeometry, layout: tp.PageTableLayout) -> int:
        return page_tables.spare_blocks(geometry, layout)

    @hookimpl
    def fill_page_table(self, request: tp.PageTableRequest) -> tp.Array:
        return page_tables.fill(request)

    # Kernel launch

    @hookimpl
    def supports(self, kernel: tp.kernels.Kernel) -> bool:
        return self._launcher.supports(kernel)

    @hookimpl
    def launch(self, kernel: tp.kernels.Kernel) -> None:
        self._last_read = None
        self._launcher.launch(kernel)

    # Trace capture

    @hookimpl
    def capture_trace(self, step: tp.Step) -> Record:
        return self._tracer.capture(step)

    @hookimpl
    def replay_trace(self, record: Record) -> None:
        self._last_read = None
        self._tracer.replay(record)

    @hookimpl
    def release_trace(self, record: Record) -> None:
        self._tracer.release(record)

    # L2 policy

    @hookimpl
    def apply_l2_policy(self, policy: tp.L2Policy) -> tp.L2Grant:
        return self._l1.apply(policy)

    @hookimpl
    def restore_l2_policy(self) -> None:
        self._l1.restore()

    @hookimpl
    def l2_state(self) -> tp.L2State:
        return self._l1.state()

    def _contents_change(self) -> None:
        self._last_read = None
        self._chip.forget_shared()
