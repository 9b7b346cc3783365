"""The hooks. Page tables and L2 policy are core's defaults: a CPU has no control that keeps lines in cache."""

import platform
from pathlib import Path

import attrs

import tokenplane as tp
from tokenplane import checks, hookimpl
from tokenplane_cpu import lowering, rounding
from tokenplane_cpu.memory import Memory
from tokenplane_cpu.native import ISAS, Pool, Program, usable_isas
from tokenplane_cpu.pages import Pages
from tokenplane_cpu.peaks import measure_peaks
from tokenplane_cpu.storage import Panels, Plain, packed_layout

_REMEMBERED_LAUNCHES = 1 << 14


@attrs.frozen(kw_only=True)
class CpuOptions:
    threads: int | None = attrs.field(default=None, validator=checks.integer(1, 1024, optional=True))
    """None: the physical cores that the process may use."""
    isa: str | None = attrs.field(default=None, validator=checks.one_of(ISAS, optional=True))
    """None: the widest that the processor runs."""
    memory_bytes: int | None = attrs.field(default=None, validator=checks.integer(optional=True))
    """The most that it allocates. None: what the host has free when the device opens."""
    huge_pages: bool = attrs.field(default=True, validator=checks.flag)
    """If not, each buffer is an allocation of its own, whose ends a memory checker can see."""


class CpuBackend(tp.Backend):
    contract_version = 2
    priority = 10
    Options = CpuOptions

    def __init__(self, index: int, options: CpuOptions) -> None:
        usable = usable_isas()
        self._isa = options.isa or usable[0]
        if self._isa not in usable:
            raise tp.UnsupportedError(f"isa {self._isa} is not supported by this processor: use {' or '.join(usable)}")
        self._used = 0
        # By the kernel's identity, until a buffer is freed: lowering one costs more than running a small one.
        self._launched: dict[int, tuple[tp.kernels.Kernel, Program]] = {}
        self._memory = Memory(huge_pages=options.huge_pages)
        self._pool = Pool(self._isa, options.threads or tp.host_threads())
        self._total = options.memory_bytes or tp.host_memory_available()  # After the threads have their stacks.

    @classmethod
    def probe(cls) -> tp.Probe:
        return tp.Probe(reason=f"instruction sets: {', '.join(usable_isas())}")

    @hookimpl
    def capabilities(self) -> tp.Capabilities:
        return tp.Capabilities(
            device_name=f"{_processor()}, {self._isa}, threads: {self._pool.threads}",
            weight_formats=(
                tp.QuantFormat(bits=8, group_size=64),
                tp.QuantFormat(bits=8, group_size=32),
                tp.QuantFormat(bits=4, group_size=32),
            ),
            weight_features=("int4", "int8", "affine", "codebook", "float8", "reordered"),
            kv_dtypes=("float16", "bfloat16", "float32", "int8"),
            quantized_activation_bits=7,  # The worst case of any instruction set.
            batch_invariant=True,
            memories=("device", "host", "pinned"),
            copy_streams=4,  # Each copy is complete at once.
            lazy_memory=True,
            step_work=self._pool.threads << 35,
        )

    @hookimpl
    def measure_peaks(self) -> tp.Peaks:
        return measure_peaks(self._pool)

    @hookimpl
    def close_device(self) -> None:
        self._pool.close()
        del self._memory

    @hookimpl
    def allocate(self, spec: tp.BufferSpec) -> Plain | Panels | Pages:
        if spec.nbytes > (free := self._total - self._used):
            raise tp.OutOfMemoryError(f"cpu has no room for {spec}: it needs {spec.nbytes:,} bytes, {free:,} are free")
        storage: Plain | Panels | Pages
        if spec.purpose in (tp.Purpose.WEIGHT, tp.Purpose.EMBEDDING):
            storage = Panels(spec, self._memory, self._pool)
        elif spec.purpose is tp.Purpose.PAGED_KV:
            storage = Pages(spec, self._memory)
        else:
            storage = Plain(spec, self._memory)
        self._used += spec.nbytes
        return storage

    @hookimpl
    def free(self, buffer: tp.Buffer) -> None:
        self._forget_launches()
        self._used -= buffer.spec.nbytes

    @hookimpl
    def write(self, buffer: tp.Buffer, data: tp.Array | tp.QuantizedArray, start: int) -> None:
        buffer.handle.write(data, start)

    @hookimpl
    def read(self, buffer: tp.Buffer, start: int, stop: int) -> tp.Array | tp.QuantizedArray:
        storage: Plain | Panels | Pages = buffer.handle
        return storage.read(start, stop)

    @hookimpl
    def copy(self, source: tp.Buffer, target: tp.Buffer, count: int) -> bool | None:
        """A whole matrix moves as it is packed. The rest is as fast through core's read and write."""
        if not (isinstance(source.handle, Panels) and isinstance(target.handle, Panels)):
            return None
        if not source.shape[0] == target.shape[0] == count:
            return None
        target.handle.copy_from(source.handle)
        return True

    @hookimpl
    def memory_info(self) -> tp.MemoryInfo:
        return tp.MemoryInfo(total=self._total, free=self._total - self._used)

    @hookimpl
    def quantize_matrix(self, matrix: tp.Array, format: tp.QuantFormat) -> tp.QuantizedArray | None:
        return rounding.quantize(self._pool, matrix, format) if format in rounding.FORMATS else None

    @hookimpl
    def packed_layout(self, spec: tp.BufferSpec) -> tp.PackedLayout:
        return packed_layout(spec, self._pool)

    @hookimpl
    def read_packed(self, buffer: tp.Buffer) -> tp.Array:
        storage: Panels = buffer.handle
        return storage.read_packed()

    @hookimpl
    def adopt_packed(self, buffer: tp.Buffer, data: tp.Array) -> None:
        """The buffer still counts as used memory: each step reads it, so its pages must stay resident."""
        buffer.handle.adopt(data)

    @hookimpl
    def supports(self, kernel: tp.kernels.Kernel) -> bool:
        return lowering.supports(kernel)

    @hookimpl
    def launch(self, kernel: tp.kernels.Kernel) -> None:
        if id(kernel) not in self._launched:
            if len(self._launched) == _REMEMBERED_LAUNCHES:
                self._forget_launches()
            self._launched[id(kernel)] = kernel, lowering.compile_kernels(self._pool, [kernel])
        self._launched[id(kernel)][1].run()

    @hookimpl
    def capture_trace(self, step: tp.Step) -> Program:
        return lowering.compile_kernels(self._pool, step.kernels)

    @hookimpl
    def replay_trace(self, record: Program) -> None:
        record.run()

    @hookimpl
    def release_trace(self, record: Program) -> None:
        record.close()

    def _forget_launches(self) -> None:
        while self._launched:
            _, (_, program) = self._launched.popitem()
            program.close()


def _processor() -> str:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next(line.split(":", 1)[1].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        return platform.machine()
