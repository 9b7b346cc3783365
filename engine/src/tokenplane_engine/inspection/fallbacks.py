"""Asks a real device which of a dry run's kernels it would decline.

A backend may look at a buffer's handle to answer, so it is shown buffers that it has allocated itself. They have their
real shapes, are never written, and exist for one kernel at a time. Kernels that are alike are asked about once.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress

import attrs

from tokenplane import Buffer, BufferSpec, Device, OutOfMemoryError, Purpose, kernels
from tokenplane.versions import need_of, version_of
from tokenplane_engine.device_limits import free_memory
from tokenplane_engine.inspection.dry_run import WEIGHT_PURPOSES

_STACKED_FIELDS = ("up", "down", "gate", "up_bias", "down_bias", "gate_bias")
"""The fields of `Experts` that have rows for each expert."""


@attrs.frozen(kw_only=True)
class Fallback:
    """Basic kernels of one class and feature set that would run on the fallback backend."""

    kernel: str
    """The class's name, as `Device.fallbacks` has it."""
    feature: str
    first: str
    """The label of the first of them, such as `layers.0.attention`."""
    reason: str


@attrs.frozen(kw_only=True)
class Fallbacks:
    declined: Sequence[Fallback]
    unasked: Sequence[str]
    """The classes of the kernels for whose buffers alone the device has no room."""
    host_bytes: int
    """The weights of the declined kernels, of which the fallback backend keeps a copy."""


def find_fallbacks(device: Device, step_kernels: Iterable[kernels.Kernel]) -> Fallbacks:
    asker = _Asker(device)
    found: dict[tuple[str, str], Fallback] = {}
    weights: set[Buffer] = set()
    for whole in step_kernels:
        for kernel in asker.declined_parts(whole):
            weights.update(buffer for buffer in kernel.reads if buffer.spec.purpose in WEIGHT_PURPOSES)
            name, feature = type(kernel).__name__, kernel.feature
            if (name, feature) not in found:
                reason = _reason(device, kernel)
                found[name, feature] = Fallback(kernel=name, feature=feature, first=kernel.label, reason=reason)
    host_bytes = sum(buffer.spec.nbytes for buffer in weights)
    return Fallbacks(declined=list(found.values()), unasked=sorted(asker.unasked), host_bytes=host_bytes)


def holds(device: Device, spec: BufferSpec) -> bool:
    """Return whether the device has a buffer's format. If not, the buffer lives on the fallback backend."""
    return spec.quantization is None or device.capabilities.stores(spec.quantization) or device.backend.runs_fallbacks


class _Asker:
    def __init__(self, device: Device) -> None:
        self.unasked: set[str] = set()
        self._device = device
        self._answers: dict[kernels.Kernel, bool | None] = {}
        self._nameless: dict[Buffer, BufferSpec] = {}
        self._stand_ins: dict[tuple[int, BufferSpec], Buffer] = {}

    def declined_parts(self, kernel: kernels.Kernel) -> Iterator[kernels.Kernel]:
        """Yield the basic kernels, of those that `kernel` equals, that the device would not run."""
        pattern = self._pattern(kernel)
        if pattern not in self._answers:
            self._answers[pattern] = self._supports(kernel)
        if self._answers[pattern]:
            return
        if parts := kernel.decompose():
            for part in parts:
                yield from self.declined_parts(part)
        elif self._answers[pattern] is None:
            self.unasked.add(type(kernel).__name__)
        else:
            yield kernel

    def _pattern(self, kernel: kernels.Kernel) -> kernels.Kernel:
        """Return a value that is equal for all the kernels that differ only in their buffers' identities and names."""
        stand_ins = {}
        for place, buffer in enumerate(kernel.buffers):
            if buffer not in self._nameless:
                self._nameless[buffer] = attrs.evolve(buffer.spec, name="")
            key = place, self._nameless[buffer]
            stand_ins[buffer] = self._stand_ins.setdefault(key, Buffer(key[1], None, buffer.device))
        return kernel.with_buffers(stand_ins.__getitem__)

    def _supports(self, kernel: kernels.Kernel) -> bool | None:
        """Return whether the kernel runs with no fallback, or None if the device has no room to be asked."""
        device = self._device
        if _structural_reason(device, kernel) and not kernel.decompose():
            return False
        if not all(holds(device, buffer.spec) for buffer in kernel.buffers):
            return False
        # Experts that do not fit stand for a model that does not fit. Its fallbacks are still worth knowing.
        for asked in [kernel, _with_one_expert(kernel)] if isinstance(kernel, kernels.Experts) else [kernel]:
            if free_memory(device).lacks(sum(device.capabilities.stored_bytes(one.spec) for one in asked.buffers)):
                continue
            with suppress(OutOfMemoryError), ExitStack() as allocated:
                buffers = {one: allocated.enter_context(device.allocate(one.spec)) for one in asked.buffers}
                return device.supports(asked.with_buffers(buffers.__getitem__))
        return None


def _with_one_expert(kernel: kernels.Experts) -> kernels.Experts:
    """Return the kernel with its real widths and routing, but with the matrices of only its first expert."""
    smaller = {}
    for field in _STACKED_FIELDS:
        if buffer := getattr(kernel, field):
            shape = (buffer.shape[0] // len(kernel.held), *buffer.shape[1:])
            smaller[buffer] = Buffer(attrs.evolve(buffer.spec, shape=shape, shard_axis=None), None, buffer.device)
    return kernel.with_buffers(lambda buffer: smaller.get(buffer, buffer))


def _structural_reason(device: Device, kernel: kernels.Kernel) -> str | None:
    """Say why the backend would not even be asked about a kernel, if that is so."""
    need, version = need_of(kernel), version_of(device.backend)
    if need.version > version:
        return f"{device.name} is written for contract version {version}, and so does not know {need}"
    for buffer in kernel.buffers:
        if buffer.spec.quantization and not holds(device, buffer.spec):
            return f"{device.name} cannot hold {buffer.spec.quantization.feature} weights of this group size"
    return None


def _reason(device: Device, kernel: kernels.Kernel) -> str:
    """A backend does not say why it declines, so this lists what sets the kernel apart."""
    if reason := _structural_reason(device, kernel):
        return reason
    details = []
    for field in attrs.fields(type(kernel)):
        value = getattr(kernel, field.name)
        if field.name == "label" or value is None:
            continue
        if isinstance(value, Buffer) and (
            field.name == "out" or value.spec.purpose in (*WEIGHT_PURPOSES, Purpose.PAGED_KV)
        ):
            details.append(str(attrs.evolve(value.spec, name=field.name)))
        elif isinstance(value, str | int | float):
            details.append(f"{field.name} {value:g}" if isinstance(value, float) else f"{field.name} {value}")
    return f"{device.name} declines it with {', '.join(details)}"
