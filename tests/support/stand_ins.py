"""Extensions and backends through which tests watch, steer and break the engine's hook calls."""

import threading

import attrs
import numpy as np

import tokenplane as tp
from tokenplane import hookimpl
from tokenplane_reference import ReferenceBackend


class Recorder:
    """Keeps each hook call as (name, argument)."""

    contract_version = 2

    def __init__(self):
        self.calls = []

    def of(self, name):
        return [argument for called, argument in self.calls if called == name]

    @hookimpl
    def allocate(self, spec):
        self.calls.append(("allocate", spec))

    @hookimpl
    def read(self, buffer):
        self.calls.append(("read", buffer.spec.name))

    @hookimpl
    def resolve_page_layout(self, geometry):
        self.calls.append(("resolve_page_layout", geometry))

    @hookimpl
    def fill_page_table(self, request):
        self.calls.append(("fill_page_table", request))

    @hookimpl
    def launch(self, kernel):
        self.calls.append(("launch", kernel))

    @hookimpl
    def capture_trace(self, step):
        self.calls.append(("capture_trace", describe(step)))

    @hookimpl
    def replay_trace(self, record):
        self.calls.append(("replay_trace", record))

    @hookimpl
    def apply_l2_policy(self, policy):
        self.calls.append(("apply_l2_policy", policy))


def describe(step):
    """(phase, rows, sequences, sampling path)."""
    batch = next((kernel.batch for kernel in step.kernels if isinstance(kernel, tp.kernels.PagedAttention)), None)
    if batch is None:
        return "rows", step.kernels[0].writes[0].shape[0], 0, step.kernels[-1].label
    phase = "decode" if batch.use is tp.PageTableUse.DECODE else "prefill"
    return phase, batch.positions.shape[0], batch.table.shape[0], step.kernels[-1].label


class Gate:
    """Holds the engine at each decode step until the test lets it through."""

    def __init__(self):
        self.reached = threading.Event()
        self.opened = threading.Event()

    @hookimpl
    def replay_trace(self):
        self.reached.set()
        assert self.opened.wait(60)


class Fault:
    """Raises `error` from the next `times` calls of one hook."""

    contract_version = 2

    def __init__(self, hook, error, times=1):
        self.hook, self.error, self.times = hook, error, times

    def _strike(self, hook):
        if hook == self.hook and self.times:
            self.times -= 1
            raise self.error

    @hookimpl
    def capture_trace(self):
        self._strike("capture_trace")

    @hookimpl
    def replay_trace(self):
        self._strike("replay_trace")

    @hookimpl
    def copy(self):
        self._strike("copy")


class Poison:
    """Fills each recurrent state with NaN as it is made."""

    contract_version = 2

    @hookimpl
    def buffer_allocated(self, buffer):
        if buffer.spec.purpose in (tp.Purpose.CONV_STATE, tp.Purpose.RECURRENT_STATE):
            buffer.device.write(buffer, np.full(buffer.shape, np.nan))


class Script:
    """Makes a greedy request say the given tokens."""

    def __init__(self, tokens):
        self.tokens = iter(tokens)

    @hookimpl(wrapper=True)
    def read(self, buffer):
        data = yield
        if buffer.spec.name in ("best", "candidates"):
            data[...] = next(self.tokens)
        return data


def limited(max_buffer_bytes, base=ReferenceBackend, **declared):
    """`base` with a largest buffer, which it enforces, and with no `memory_info`."""

    class Limited(base):
        runs_fallbacks = False
        memory_info = None

        @hookimpl
        def capabilities(self):
            return attrs.evolve(super().capabilities(), max_buffer_bytes=max_buffer_bytes, **declared)

        @hookimpl
        def allocate(self, spec):
            on_a_chip = spec.shard(self._chips).nbytes if spec.shard_axis is not None else spec.nbytes
            assert max_buffer_bytes is None or on_a_chip <= max_buffer_bytes, f"{spec} is too large"
            return super().allocate(spec)

    return Limited


class Rigid(ReferenceBackend):
    """The reference's kernels behind the limits of a tiled accelerator, each of which it enforces."""

    contract_version = 1
    runs_fallbacks = False
    captured = False

    @hookimpl
    def capabilities(self):
        return tp.Capabilities(
            default_block_size=32,
            block_size_multiple=32,
            decode_batch_sizes=(8,),
            prefill_lengths=(64, 128),
            max_rows=256,
            mixed_steps=False,
            chunk_alignment=64,
            capture_anytime=False,
            finite_kv=True,
            tied_embeddings=False,
            whole_page_writes=True,
            max_prefill_sequences=2,
            memories=("device", "host"),
            kv_memories=("device",),
            quantization_remedy="its own packing",
        )

    @hookimpl
    def resolve_page_layout(self, geometry):
        return tp.PageTableLayout.resolve(**attrs.asdict(geometry))

    @hookimpl
    def spare_blocks(self, geometry, layout):
        return max(0, layout.decode_width - geometry.physical_num_blocks)

    @hookimpl
    def allocate(self, spec):
        assert spec.scratch or spec.memory == "host" or not self.captured, f"{spec} was made after a capture"
        return super().allocate(spec)

    @hookimpl
    def capture_trace(self, step):
        self.captured = True
        return step

    @hookimpl
    def launch(self, kernel):
        if isinstance(kernel, tp.kernels.Embedding):
            assert kernel.table.spec.purpose is tp.Purpose.EMBEDDING
        if isinstance(kernel, tp.kernels.PagedAttention):
            self._check_step(kernel)
        super().launch(kernel)

    def _check_step(self, kernel):
        batch = kernel.batch
        positions, starts = (self.read(buffer, 0, buffer.shape[0]) for buffer in (batch.positions, batch.starts))
        if batch.use is tp.PageTableUse.DECODE:
            assert len(positions) == 8
            assert batch.table.shape[1] <= kernel.key_cache.shape[0]
        else:
            assert batch.table.shape[0] <= 2
            assert set(np.diff(starts)) in ({64}, {128})
            assert all(first % 64 == 0 for _, _, first in batch.spans(positions, starts))


class OlderExtension:
    """It does nothing, but is of contract version 1, so the host samples."""

    @hookimpl
    def device_opened(self):
        pass
