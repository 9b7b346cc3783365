"""Checks each wgmma kernel against its mma.sync counterpart before its first use, since no card has yet run them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import attrs
import numpy as np

import tokenplane as tp
from tokenplane_cuda.compiler import Unit, fingerprint
from tokenplane_cuda.disk_cache import DiskCache
from tokenplane_cuda.driver import call, releaser
from tokenplane_cuda.launches import Call, Launch
from tokenplane_cuda.layouts import layout_of
from tokenplane_cuda.memory import Storage
from tokenplane_cuda.streams import Streams

log = logging.getLogger("tokenplane")

TOLERANCE = 2**-6
"""As a share of the largest result. The kernels sum in different orders, and a step of bfloat16 is up to 2^-7."""


@attrs.frozen(kw_only=True)
class Trial:
    """One small problem, planned both ways. Each plan must write all of `out`, with finite values."""

    wgmma: Sequence[Call]
    reference: Sequence[Call]
    out: tp.Buffer


class TrialBuffers:
    """Makes a trial's buffers. Planners can read them as any others, but they belong to no device."""

    def __init__(self, streams: Streams, resources: ExitStack) -> None:
        self._streams = streams
        self._resources = resources
        self.random = np.random.default_rng(0)

    def empty(self, spec: tp.BufferSpec) -> tp.Buffer:
        layout = layout_of(spec)
        address = int(call("cuMemAlloc", layout.nbytes))
        self._resources.callback(releaser("cuMemFree", address))
        return tp.Buffer(spec=spec, handle=Storage(address, layout), device=cast(Any, None))

    def filled(self, spec: tp.BufferSpec, data: tp.Array | tp.QuantizedArray) -> tp.Buffer:
        buffer = self.empty(spec)
        if isinstance(data, np.ndarray):
            data = np.ascontiguousarray(data, spec.numpy_dtype)
        self._streams.upload(buffer.handle.address, buffer.handle.layout.pack(data))
        return buffer

    def normal(self, spec: tp.BufferSpec, scale: float = 1) -> tp.Buffer:
        return self.filled(spec, scale * self.random.standard_normal(spec.shape, np.float32))


class SelfCheck:
    """The verdicts of one open device. It runs while a kernel is planned, which is never during a capture."""

    def __init__(self, streams: Streams, prepare: Callable[[Call], Launch], cache: DiskCache, target: int) -> None:
        self._streams = streams
        self._prepare = prepare
        self._cache = cache
        self._target = target
        self._verdicts: dict[Unit, bool] = {}

    def passes(self, unit: Unit, make_trial: Callable[[TrialBuffers], Trial]) -> bool:
        """Whether a wgmma unit may be launched. The first time, it runs the trial and warns if that fails."""
        if unit not in self._verdicts:
            objection = self._objection_to(unit, make_trial)
            if objection:
                log.warning("cuda uses mma.sync in place of the wgmma kernel %s, which %s", unit, objection)
            self._verdicts[unit] = objection is None
        return self._verdicts[unit]

    def _objection_to(self, unit: Unit, make_trial: Callable[[TrialBuffers], Trial]) -> str | None:
        fault_key = f"faulted-{fingerprint(unit, self._target)}"
        if self._cache.get(fault_key):
            return f"faulted in an earlier process: delete {fault_key}.cubin from the kernel cache to try it again"
        try:
            with self._buffers() as buffers:
                trial = make_trial(buffers)
                expected = self._result(trial.reference, trial.out)  # It also shows any fault of earlier work.
                with self._remembering_a_fault(unit, fault_key):
                    found = self._result(trial.wgmma, trial.out)
        except tp.DeviceLostError:
            raise
        except tp.TokenplaneError as error:
            return f"could not be checked: {error}"
        limit = TOLERANCE * np.abs(expected).max()
        agrees = np.isfinite(expected) & np.isclose(found, expected, rtol=0, atol=limit if np.isfinite(limit) else 0)
        if not agrees.all():
            return f"differed from it in {np.count_nonzero(~agrees):,} of {agrees.size:,} results of a self-check"
        return None

    @contextmanager
    def _buffers(self) -> Iterator[TrialBuffers]:
        with ExitStack() as resources:
            try:
                yield TrialBuffers(self._streams, resources)
            finally:
                releaser("cuStreamSynchronize", self._streams.main)()

    @contextmanager
    def _remembering_a_fault(self, unit: Unit, fault_key: str) -> Iterator[None]:
        """A fault ends all work in the process, so only the next process can give way. The cache tells it to."""
        try:
            yield
        except tp.DeviceLostError as error:
            self._cache.put(fault_key, str(error).encode())
            raise tp.DeviceLostError(
                f"the wgmma kernel {unit} faulted in its self-check: {error}. A process with the same kernel cache "
                "will use mma.sync in its place, as does any with the backend option wgmma=False"
            ) from error

    def _result(self, calls: Sequence[Call], out: tp.Buffer) -> tp.Array:
        storage: Storage = out.handle
        _, size = storage.layout.extent(0, out.shape[0])
        call("cuMemsetD8Async", storage.address, 0xFF, size, self._streams.main)  # NaN in every float dtype.
        for planned in calls:
            self._prepare(planned).run()
        return np.asarray(storage.layout.unpack(self._streams.download(storage.address, size)), np.float32)
