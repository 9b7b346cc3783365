"""An open device: the one way to a backend's hooks. It checks every call and owns what is allocated."""

from __future__ import annotations

import atexit
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import numpy as np
import pluggy

from tokenplane import checks
from tokenplane.audiences import Audience, Audiences, shortcut
from tokenplane.backend import Backend, new_manager, register
from tokenplane.buffers import DTYPES, FLOAT_DTYPES, Array, Buffer, BufferSpec, MemoryInfo, Purpose
from tokenplane.capabilities import Capabilities, Peaks
from tokenplane.defaults import MemoryCounter, Relauncher
from tokenplane.errors import DeviceLostError, InvalidInputError, OutOfMemoryError, PluginError, UnsupportedError
from tokenplane.fallback import Fallback, for_host
from tokenplane.handles import ActivePolicy, Event, Launch, Recording, Trace
from tokenplane.kernels import Kernel
from tokenplane.l2 import L2Grant, L2Policy, L2State
from tokenplane.packing import PACKED_PURPOSES, PackedLayout, is_packed_bytes, prepare_packed
from tokenplane.paging import PageGeometry, PageTableLayout, PageTableRequest
from tokenplane.quantization import QuantFormat, QuantizedArray
from tokenplane.rounding import check_rounding
from tokenplane.routing import Router, reads_page_table
from tokenplane.tracing import Step, make_step
from tokenplane.transfers import check_copy, check_rows, prepare, stored_alike
from tokenplane.versions import need_of, version_of

_REMEMBERED_ROUTES = 1 << 14


class Device:
    """An open device, as `open_device` returns it. Leaving a `with` block closes it.

    Any thread may call its methods. It has pluggy managers of its own, so no hook call reaches another device.
    """

    def __init__(
        self, name: str, backend: Backend, extensions: Sequence[object], open_host: Callable[[], Device] | None
    ) -> None:
        self.name: str = name
        """The backend's name."""
        self.backend: Backend = backend
        """The plugin's own object, for an extension that uses the native handles that it publishes."""
        self.allows_fallback: bool = open_host is not None
        """Whether what the backend declines runs on the fallback backend. If not, it is an error."""
        self.contract_version: int = min(map(version_of, (backend, *extensions)))
        """The oldest version among its backend and extensions. One of them would be shown nothing newer."""
        manager = new_manager()
        self._hooks = manager.hook  # Of all plugins, for the hooks that show them no value.
        self._fallback = Fallback(self, open_host)
        self._relauncher = Relauncher()
        self._lock = threading.RLock()
        self._buffers: dict[Buffer, pluggy.HookRelay] = {}  # With the hooks of the plugins that know each.
        self._adopted: set[Buffer] = set()
        self._traces: list[Trace] = []
        self._policies: list[ActivePolicy] = []
        # By the kernel's identity, until a buffer is freed: an eager step launches the same values again and again.
        self._routes: dict[int, tuple[Kernel, list[Launch]]] = {}
        self._closed = False
        self._lost: DeviceLostError | None = None
        try:
            self._audiences = Audiences(manager, backend, extensions, self._fallback, self._relauncher)
            self._router = Router(self, self._audiences, self._fallback)
            self.capabilities: Capabilities = self._answer(Capabilities, self._hooks.capabilities)
            """What the backend declared when the device opened."""
            self.reports_memory: bool = any(hook.plugin is backend for hook in self._hooks.memory_info.get_hookimpls())
            """Whether `memory_info` gives the backend's own figures. If not, they are core's count of the buffers."""
            if not self.reports_memory:
                register(manager, MemoryCounter(self.capabilities, self._buffers))
            self._hooks.device_opened(device=self)
        except BaseException:
            self.close()
            raise
        atexit.register(self.close)

    # Cache allocation

    def allocate(self, spec: BufferSpec) -> Buffer:
        """Allocate a buffer. Its contents are undefined, but always within its bounds if it has any."""
        with self._lock:
            audience = self._audiences.of(spec)
            if not self._stores(spec, audience):
                if spec.purpose is Purpose.PAGED_KV:  # A cache that it does not declare is refused, and never moved.
                    self.capabilities.check_buffer(spec, self.name)
                kind = spec.quantization or f"{spec.dtype} {spec.purpose.value} buffers"
                return self._fallback.host_for(str(kind), need_of(spec)).allocate(for_host(spec))
            self.capabilities.check_buffer(spec, self.name)
            try:
                buffer = Buffer(spec, self._answer(object, audience.hooks.allocate, spec=spec), self)
            except MemoryError as error:
                raise OutOfMemoryError(f"{self.name} has no room for {spec}, of {spec.nbytes:,} bytes") from error
            self._buffers[buffer] = audience.hooks
            with ExitStack() as guard:
                guard.enter_context(buffer)
                self._call(audience.hooks.buffer_allocated, buffer=buffer)
                if spec.bounds is not None:
                    self.write(buffer, np.full(spec.shape, spec.bounds.start))
                guard.pop_all()
            return buffer

    def free(self, buffer: Buffer) -> None:
        """Free a buffer, and release the traces that use it. Freeing it again does nothing."""
        with self._lock:
            if buffer.freed:
                return
            owner = self._owner(buffer)
            self._routes.clear()
            if any(active.policy.buffer is buffer for active in self._policies):
                raise InvalidInputError(f"{buffer} is under an L2 policy: leave the policy before freeing it")
            for trace in [trace for trace in self._traces if buffer in trace.buffers]:
                self.release(trace)
            if owner is not self:
                return owner.free(buffer)
            self._fallback.forget(buffer)
            try:
                self._undo(self._buffers[buffer].free, buffer=buffer)
            finally:
                del self._buffers[buffer]
                self._adopted.discard(buffer)
                buffer.freed, buffer.handle = True, None

    def write(self, buffer: Buffer, data: Any, *, start: int = 0) -> None:
        """Store an array, rounded to the buffer's dtype, in the rows from `start`."""
        with self._lock:
            owner = self._owner(buffer)
            self._check_writable(buffer)
            hooks, data = owner._buffers[buffer], prepare(buffer.spec, data, start)
            if not isinstance(data, np.ndarray):  # An array has the buffer's dtype, but a value may be newer.
                audience = owner._audiences.of(buffer, data)
                if not audience.has_backend:
                    raise UnsupportedError(f"{owner.name} cannot store in {buffer} data that uses {need_of(data)}")
                hooks = audience.hooks
            self._fallback.forget(buffer)
            owner._call(hooks.write, buffer=buffer, data=data, start=start)

    def read(self, buffer: Buffer, *, start: int = 0, stop: int | None = None) -> Array:
        """A copy of the rows from `start` to `stop`. It waits for queued work."""
        if buffer.spec.quantization is not None:
            raise InvalidInputError(f"{buffer} is quantised: use read_quantized")
        rows: Array = self._read(np.ndarray, buffer, start, stop)
        return rows

    def read_quantized(self, buffer: Buffer) -> QuantizedArray:
        """A copy of the whole of a quantised buffer."""
        checks.require(buffer.spec.quantization, f"{buffer} is not quantised: use read")
        return cast(QuantizedArray, self._read(QuantizedArray, buffer, 0, None))

    def copy(
        self,
        source: Buffer,
        target: Buffer,
        *,
        source_start: int = 0,
        target_start: int = 0,
        count: int | None = None,
        stream: int | None = None,
    ) -> Event:
        """Copy `count` rows (None: the rest of `source`). After naming a stream, `wait` before using them."""
        count = source.shape[0] - source_start if count is None else count
        check_copy(source.spec, target.spec, source_start, target_start, count)
        checks.require(source is not target or abs(source_start - target_start) >= count, "the two ranges overlap")
        streams = self.capabilities.copy_streams
        if stream is not None and not (checks.is_integer(stream) and 0 <= stream < streams):
            raise UnsupportedError(f"stream {stream} is not supported by {self.name}, which has {streams}")
        with self._lock:
            owners = {self._owner(source), self._owner(target)}
            self._check_writable(target)
            is_direct = owners == {self} and self._buffers[source] is self._buffers[target]
            is_direct = is_direct and stored_alike(source.spec, target.spec, count)
            if not is_direct or target.spec.bounds not in (None, source.spec.bounds):
                # Through the host, where the target's bounds are checked, and each plugin sees the side that it knows.
                self.write(target, self._read(object, source, source_start, source_start + count), start=target_start)
                return Event(self, True, self._hooks)
            self._fallback.forget(target)
            rows = {"source_start": source_start, "target_start": target_start, "count": count}
            hooks = self._buffers[source]
            return Event(self, self._call(hooks.copy, source=source, target=target, stream=stream, **rows), hooks)

    def wait(self, event: Event | None = None) -> None:
        """Block until a copy is complete; with no event, until all queued work is."""
        if event is None:
            self._call(self._hooks.synchronize)
        elif event.handle is not True:
            event.device._call(event.hooks.wait_event, event=event.handle)

    def is_done(self, event: Event) -> bool:
        """Whether a copy is complete. It does not block."""
        return event.handle is True or bool(event.device._call(event.hooks.event_done, event=event.handle))

    def memory_info(self, memory: str = "device") -> MemoryInfo:
        """The total and free bytes of a memory. `reports_memory` says whether the backend or core counted them."""
        self.capabilities.check_buffer(BufferSpec(shape=(1,), memory=memory), self.name)
        return cast(MemoryInfo, self._answer(MemoryInfo, self._hooks.memory_info, memory=memory))

    def quantize_matrix(self, matrix: Array, format: QuantFormat) -> QuantizedArray:
        """The result of `tokenplane.quantize`, from the backend if it has a faster way."""
        check_rounding(matrix, format)
        dtype = matrix.dtype.name if matrix.dtype.name in FLOAT_DTYPES else "float32"
        matrix = np.ascontiguousarray(matrix, DTYPES[dtype])
        with self._lock:
            hook = self._audiences.of(format).hooks.quantize_matrix
            rounded: QuantizedArray = self._answer(QuantizedArray, hook, matrix=matrix, format=format)
        if (rounded.format, rounded.shape) != (format, matrix.shape):
            raise PluginError(f"{self.name} answered quantize_matrix with another format or shape")
        return rounded

    def packed_layout(self, spec: BufferSpec) -> PackedLayout | None:
        """The layout in which such a buffer can be read as bytes and adopted, or None if it cannot.

        It is always None beside an extension that implements `write` and not `adopt_packed`.
        """
        with self._lock:
            if spec.purpose not in PACKED_PURPOSES or self._audiences.unaware_of_packing:
                return None
            audience = self._audiences.of(spec)
            if not self._stores(spec, audience):
                return None
            self.capabilities.check_buffer(spec, self.name)
            layout = self._call(audience.hooks.packed_layout, spec=spec)
        if not isinstance(layout, PackedLayout | None):
            raise PluginError(f"{self.name} answered packed_layout with {layout!r:.60}, not PackedLayout")
        return layout

    def read_packed(self, buffer: Buffer) -> Array:
        """A copy of a buffer's bytes in its packed layout, as a flat uint8 array. It waits for queued work."""
        with self._lock:
            self._owner(buffer)
            layout = self._required_layout(buffer.spec)
            self.wait()
            data: Array = self._answer(np.ndarray, self._buffers[buffer].read_packed, buffer=buffer)
        if not is_packed_bytes(data, layout):
            raise PluginError(f"{self.name} packed {buffer} as {data.dtype}{data.shape}, not as {layout.nbytes} bytes")
        return data

    def adopt_packed(self, spec: BufferSpec, key: str, data: Array) -> Buffer:
        """Allocate a read-only buffer that holds `data`, which `read_packed` gave in the layout named `key`.

        The backend may use `data` in place, so it must not change until the buffer is freed.
        """
        with self._lock, ExitStack() as guard:
            layout = self._required_layout(spec)
            if key != layout.key:
                raise UnsupportedError(f"{spec} was packed as {key!r:.200}, and {self.name} reads {layout.key!r}")
            data = prepare_packed(spec, layout, data)
            buffer = guard.enter_context(self.allocate(spec))
            self._call(self._buffers[buffer].adopt_packed, buffer=buffer, data=data)
            self._adopted.add(buffer)
            guard.pop_all()
            return buffer

    # Page-table resolution

    def resolve_page_layout(self, geometry: PageGeometry) -> PageTableLayout:
        """The widths of the page tables for a geometry."""
        return cast(PageTableLayout, self._ask_about_pages(PageTableLayout, "resolve_page_layout", geometry=geometry))

    def spare_blocks(self, geometry: PageGeometry, layout: PageTableLayout) -> int:
        """How many blocks to allocate past the pool. No sequence may own them."""
        return cast(int, self._ask_about_pages(int, "spare_blocks", geometry=geometry, layout=layout))

    def fill_page_table(self, request: PageTableRequest) -> Array:
        """The int32 page table of a batch, padded as the backend needs it."""
        table: Array = self._ask_about_pages(np.ndarray, "fill_page_table", request=request)
        shape = (len(request.blocks), request.layout.width(request.use))
        if table.shape != shape or table.dtype != np.int32:
            raise PluginError(f"{self.name} filled a table of {table.dtype}{table.shape}, not int32{shape}")
        return table

    # Kernel launch

    def supports(self, kernel: Kernel) -> bool:
        """Whether the kernel runs with no fallback, whole or split."""
        with self._lock:
            return all(launch.by != "fallback" for launch in self._router.route(kernel))

    def launch(self, kernel: Kernel) -> None:
        """Run or queue a kernel, splitting it or falling back as needed."""
        with self._lock:
            if id(kernel) not in self._routes:
                if len(self._routes) == _REMEMBERED_ROUTES:
                    self._routes.clear()
                self._routes[id(kernel)] = kernel, self._router.admit([kernel])
            for launch in self._routes[id(kernel)][1]:
                self._call(launch.hook, kernel=launch.kernel)

    @property
    def fallbacks(self) -> dict[str, int]:
        """How often each kind of kernel has run on the fallback backend."""
        return dict(self._fallback.counts.copy())

    # Trace capture

    def capture(self, kernels: Sequence[Kernel]) -> Trace:
        """Record a step without running it. Each kernel that runs elsewhere splits the record in two."""
        with self._lock, ExitStack() as guard:
            launches = self._router.admit(kernels)
            buffers = frozenset(buffer for kernel in kernels for buffer in kernel.buffers)
            trace = guard.enter_context(Trace(self, tuple(kernels), buffers, tuple(self._policies)))
            self._traces.append(trace)
            done = 0
            for native, group in itertools.groupby(launches, lambda launch: launch.by == "backend"):
                run = list(group)
                done += len(run)
                if native:
                    later = make_step([launch.kernel for launch in launches[done:]], ()).inputs
                    step = make_step([launch.kernel for launch in run], set(later))
                    self._record(trace, step, run)
                else:
                    trace.segments += run
            guard.pop_all()
            return trace

    def replay(self, trace: Trace) -> None:
        """Run or queue a captured step, over the present contents of its buffers."""
        with self._lock:
            if trace.released or trace.device is not self:
                raise InvalidInputError("this trace is another device's, or was released with a buffer or policy")
            for segment in trace.segments:
                if isinstance(segment, Launch):
                    self._call(segment.hook, kernel=segment.kernel)
                else:
                    self._call(segment.replay, record=segment.record)

    def release(self, trace: Trace) -> None:
        """Release a trace. Releasing it again does nothing."""
        checks.require(trace.device is self, "this trace is another device's")
        with self._lock:
            if not trace.released:
                trace.released = True
                self._traces.remove(trace)
                self._release_records(trace.segments)

    # L2 policy

    @contextmanager
    def l2_policy(self, policy: L2Policy) -> Iterator[L2Grant]:
        """Apply a policy for a `with` block. Leaving it releases the traces that were captured inside."""
        with self._lock:
            active = ActivePolicy(policy, L2Grant(), self._audiences.of(policy).hooks)
            if self._owner(policy.buffer) is self:
                active.grant = self._answer(L2Grant, active.hooks.apply_l2_policy, policy=policy)
                self._policies.append(active)
        try:
            yield active.grant
        finally:
            with self._lock:
                while active in self._policies:
                    self._leave_policy()

    def l2_state(self) -> L2State:
        """The present state of the device's fast memory."""
        return cast(L2State, self._answer(L2State, self._hooks.l2_state))

    # The device's life

    def measure_peaks(self) -> Peaks | None:
        """Measure the device's bandwidth and arithmetic rate now. None if the backend cannot."""
        return cast(Peaks | None, self._call(self._hooks.measure_peaks))

    def close(self) -> None:
        """Release everything and give the device back, even if a part of that fails."""
        with self._lock, ExitStack() as steps:  # The steps run from the last to the first.
            if self._closed:
                return
            atexit.unregister(self.close)
            steps.callback(self._hooks.close_device)
            steps.callback(setattr, self, "_closed", True)
            if self._fallback.host is not None:
                steps.callback(self._fallback.host.close)
            for buffer in self._buffers:
                steps.callback(self.free, buffer)
            for _ in self._policies:
                steps.callback(self._leave_policy)
            for trace in self._traces:
                steps.callback(self.release, trace)

    def __enter__(self) -> Device:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, hook: Any, **arguments: Any) -> Any:
        with self._lock:
            if self._closed:
                raise InvalidInputError(f"device {self.name} is closed")
            if self._lost is not None:
                raise DeviceLostError(str(self._lost))
            try:
                return hook(**arguments)
            except DeviceLostError as error:
                self._lost = error
                raise

    def _answer(self, kind: type, hook: Any, **arguments: Any) -> Any:
        answer = self._call(hook, **arguments)
        if answer is None or not isinstance(answer, kind):
            name = getattr(hook, "name", None) or hook.__name__
            raise PluginError(f"{self.name} answered {name} with {answer!r:.60}, not {kind.__name__}")
        return answer

    def _undo(self, hook: Any, **arguments: Any) -> None:
        """Call a hook that releases something. A lost device has nothing left to release."""
        if self._lost is None:
            self._call(hook, **arguments)

    def _read(self, kind: type, buffer: Buffer, start: int, stop: int | None) -> Any:
        spec = buffer.spec
        is_whole = stop is None and type(start) is int and not start
        stop = spec.shape[0] if stop is None else stop
        if not is_whole:
            check_rows(spec, start, stop)
        with self._lock:
            owner = self._owner(buffer)
            return owner._answer(kind, owner._buffers[buffer].read, buffer=buffer, start=start, stop=stop)

    def _stores(self, spec: BufferSpec, audience: Audience) -> bool:
        """Whether such a buffer lives on the backend, and not on the fallback."""
        format = spec.quantization
        has_format = format is None or self.capabilities.stores(format) or self.backend.runs_fallbacks
        return has_format and audience.has_backend

    def _required_layout(self, spec: BufferSpec) -> PackedLayout:
        layout = self.packed_layout(spec)
        if layout is None:
            raise UnsupportedError(f"{self.name} has no packed layout for {spec}")
        return layout

    def _check_writable(self, buffer: Buffer) -> None:
        if buffer in self._adopted:
            raise InvalidInputError(f"{buffer} was adopted, so it is read-only: copy it to a buffer of your own")

    def _owner(self, buffer: Buffer) -> Device:
        if buffer.freed:
            raise InvalidInputError(f"{buffer} was freed")
        if buffer.device is not self and buffer.device is not self._fallback.host:
            raise InvalidInputError(f"{buffer} belongs to another device")
        return buffer.device

    def _ask_about_pages(self, kind: type, name: str, **arguments: Any) -> Any:
        with self._lock:
            return self._answer(kind, self._router.page_table_hook(name, arguments), **arguments)

    def _reroute_paged_kernels(self) -> None:
        """Route them anew. A trace that holds one is launched kernel by kernel from now on."""
        self._routes.clear()
        for trace in self._traces:
            if any(map(reads_page_table, trace.kernels)):
                recorded, trace.segments = trace.segments, [*self._router.admit(trace.kernels)]
                self._release_records(recorded)

    def _record(self, trace: Trace, step: Step, launches: list[Launch]) -> None:
        """Capture a step with the plugins that know all of it. Without the backend, the record is the step itself."""
        hooks = self._audiences.knowing(self._router.need(step)).hooks
        record = self._call(hooks.capture_trace, step=step)
        replay = shortcut(hooks.replay_trace, silent=None if isinstance(record, Step) else self._relauncher)
        trace.segments.append(Recording(record, hooks, replay))
        if isinstance(record, Step):
            self._relauncher.launches[record] = launches if record is step else self._router.admit(record.kernels)

    def _release_records(self, segments: list[Recording | Launch]) -> None:
        with ExitStack() as records:
            for segment in segments:
                if isinstance(segment, Recording):
                    records.callback(self._undo, segment.hooks.release_trace, record=segment.record)

    def _leave_policy(self) -> None:
        active = self._policies.pop()
        with ExitStack() as steps:
            steps.callback(self._undo, active.hooks.restore_l2_policy, policy=active.policy, grant=active.grant)
            for trace in self._traces:
                if active in trace.policies:
                    steps.callback(self.release, trace)
