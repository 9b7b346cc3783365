"""The hooks. Page tables are core's default: the kernels never read a table's padding."""

from collections.abc import Sequence
from pathlib import Path

import tokenplane as tp
from tokenplane import checks, hookimpl
from tokenplane_cuda import boxes, cards, compiler
from tokenplane_cuda.disk_cache import DiskCache, default_folder
from tokenplane_cuda.graphs import Graph
from tokenplane_cuda.known_values import MEMORIES, WEIGHT_FEATURES, WEIGHT_FORMATS
from tokenplane_cuda.launcher import Launcher
from tokenplane_cuda.memory import Memory, Storage
from tokenplane_cuda.options import CudaOptions
from tokenplane_cuda.peaks import measure_peaks
from tokenplane_cuda.pinned import PinnedReads
from tokenplane_cuda.planning import plan
from tokenplane_cuda.session import Session
from tokenplane_cuda.streams import COPY_STREAMS, Ticket
from tokenplane_cuda.tensor_maps import Im2colTensorMap, TiledTensorMap

_STEP_SIZES = ((64 << 30, 512, 8192), (32 << 30, 256, 4096), (12 << 30, 128, 2048), (0, 32, 2048))
"""The default sequences and rows in a step, for a card with at least so many bytes."""


class CudaBackend(tp.Backend):
    contract_version = 2
    priority = 100
    cluster_resource = "GPU"
    Options = CudaOptions

    def __init__(self, index: int, options: CudaOptions) -> None:
        found = cards.find_cards()
        if index >= len(found):
            raise tp.PluginError(f"there is no device cuda:{index}: the driver sees {len(found)}")
        self._dtype = options.dtype
        cache = DiskCache(Path(options.cache_dir or default_folder()))
        self._session = session = Session(found[index], cache, overlap=options.overlap_kernels, wgmma=options.wgmma)
        self._streams, self._inputs, self._policies = session.streams, session.inputs, session.policies
        self.context = session.context
        """Makes the device's context current, in a `with` block."""
        self._memory = Memory(options.memory_bytes, self._inputs)
        self._launcher = Launcher(session, fuse=options.fuse_kernels)
        self._pinned = PinnedReads(self._streams)
        self._overlaps_steps = options.overlap_steps

    @classmethod
    def probe(cls) -> tp.Probe:
        return cards.probe()

    # Native handles

    def address(self, buffer: tp.Buffer) -> int:
        """Where the buffer starts. The last axis of a float matrix is padded to a multiple of 8 elements."""
        checks.require(not buffer.freed and buffer.device.backend is self, f"{buffer} is freed or another device's")
        storage: Storage = buffer.handle
        self._inputs.note_device_write(storage.address)
        self._pinned.stop_following([buffer])
        return storage.address

    def stream(self) -> int:
        """The `CUstream` of the launches. Work that is queued on it now sees every earlier write."""
        with self.context:
            self._inputs.flush()
        return int(self._streams.main)

    def load_box(
        self, tensor_map: TiledTensorMap | Im2colTensorMap, coordinates: Sequence[int], offsets: Sequence[int] = ()
    ) -> tp.Array:
        """The bytes that one TMA copy from `coordinates` leaves in shared memory. `offsets` is an im2col filter tap."""
        with self.context:
            self._inputs.flush()
            return boxes.load_box(self._session, tensor_map, coordinates, offsets)

    # The device's life

    @hookimpl
    def capabilities(self) -> tp.Capabilities:
        card = self._session.card
        with self.context:
            memory = self._memory.info("device").total
        _, sequences, rows = next(size for size in _STEP_SIZES if memory >= size[0])
        return tp.Capabilities(
            device_name=f"{card.name}, sm_{card.capability}",
            sdk_version=f"CUDA driver {cards.driver_version()}, {compiler.toolchain()}",
            ran_on="emulator" if "emulator" in card.name.lower() else "hardware",
            activation_dtype=self._dtype,
            weight_dtypes=(self._dtype,),
            weight_formats=WEIGHT_FORMATS,
            weight_features=WEIGHT_FEATURES,
            # Queries are rounded to a float cache's dtype, which may be finer than theirs but not coarser.
            kv_dtypes=tuple(dict.fromkeys((self._dtype, "float16", "int8"))),
            memories=MEMORIES,
            copy_streams=COPY_STREAMS,
            default_sequences=sequences,
            default_rows=rows,
            ridge_rows=128,
            overlaps_steps=self._overlaps_steps,
            traces_prefill=True,
        )

    @hookimpl
    def measure_peaks(self) -> tp.Peaks:
        with self.context:
            return measure_peaks(self._session)

    @hookimpl
    def close_device(self) -> None:
        self._session.close()

    # Cache allocation

    @hookimpl
    def allocate(self, spec: tp.BufferSpec) -> Storage:
        with self.context:
            return self._memory.allocate(spec)

    @hookimpl
    def free(self, buffer: tp.Buffer) -> None:
        self._launcher.forget()
        self._pinned.forget(buffer)
        self.synchronize()
        with self.context:
            self._memory.free(buffer.spec, buffer.handle)

    @hookimpl
    def write(self, buffer: tp.Buffer, data: tp.Array | tp.QuantizedArray, start: int) -> None:
        storage: Storage = buffer.handle
        address, packed = storage.address + start * storage.layout.row_bytes, storage.layout.pack(data)
        if address in self._inputs:
            return self._inputs.write(address, packed)
        self._pinned.note_write(buffer)
        with self.context:
            self._streams.upload(address, packed)

    @hookimpl
    def read(self, buffer: tp.Buffer, start: int, stop: int) -> tp.Array | tp.QuantizedArray:
        storage: Storage = buffer.handle
        offset, size = storage.layout.extent(start, stop)
        with self.context:
            if buffer in self._pinned:
                return storage.layout.unpack(self._pinned.read(buffer, offset, size))
            self._inputs.flush()
            return storage.layout.unpack(self._streams.download(storage.address + offset, size))

    @hookimpl
    def copy(
        self, source: tp.Buffer, target: tp.Buffer, source_start: int, target_start: int, count: int, stream: int | None
    ) -> Ticket | bool | None:
        origin: Storage = source.handle
        destination: Storage = target.handle
        if origin.layout.row_bytes != destination.layout.row_bytes:
            return None  # One is padded and the other not, so core goes through the host.
        offset, size = origin.layout.extent(source_start, source_start + count)
        to = destination.address + target_start * destination.layout.row_bytes
        with self.context:
            self._inputs.flush()
            self._inputs.note_device_write(destination.address)
            if stream is not None:
                self._pinned.note_write(target)
                return self._streams.copy_beside(to, origin.address + offset, size, stream)
            self._streams.copy(to, origin.address + offset, size)
            self._pinned.note_copy(target)
        return True

    @hookimpl
    def wait_event(self, event: Ticket) -> None:
        with self.context:
            self._streams.wait(event)

    @hookimpl
    def event_done(self, event: Ticket) -> bool:
        with self.context:
            return self._streams.is_done(event)

    @hookimpl
    def synchronize(self) -> None:
        with self.context:
            self._inputs.flush()
            self._streams.synchronize()

    @hookimpl
    def memory_info(self, memory: str) -> tp.MemoryInfo:
        with self.context:
            return self._memory.info(memory)

    # Kernel launch

    @hookimpl
    def supports(self, kernel: tp.kernels.Kernel) -> bool:
        try:
            with self.context:
                return bool(plan(kernel, self._session.site))
        except tp.UnsupportedError:
            return False

    @hookimpl
    def launch(self, kernel: tp.kernels.Kernel) -> None:
        self._pinned.stop_following(kernel.writes)
        with self.context:
            launches = self._launcher.prepare(kernel)
            self._inputs.flush()
            for launch in launches:
                launch.run()

    # Trace capture

    @hookimpl
    def capture_trace(self, step: tp.Step) -> Graph:
        self._pinned.stop_following(step.outputs)
        with self.context:
            return self._launcher.capture(step)

    @hookimpl
    def replay_trace(self, record: Graph) -> None:
        with self.context:
            self._inputs.flush()
            record.replay()

    @hookimpl
    def release_trace(self, record: Graph) -> None:
        with self.context:
            record.release()

    # L2 policy

    @hookimpl
    def apply_l2_policy(self, policy: tp.L2Policy) -> tp.L2Grant:
        self._launcher.forget()
        with self.context:
            return self._policies.apply(policy)

    @hookimpl
    def restore_l2_policy(self) -> None:
        self._launcher.forget()
        with self.context:
            self._policies.restore()

    @hookimpl
    def l2_state(self) -> tp.L2State:
        with self.context:
            return self._policies.state()
