"""Assembles a real engine on a device that holds and computes nothing, to see what it would allocate and launch."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import attrs

import tokenplane as tp
from tokenplane import Buffer, Device, Purpose, hookimpl, kernels
from tokenplane_engine.decoding.device_sampler import DeviceSampler
from tokenplane_engine.decoding.edit_tables import table_bytes
from tokenplane_engine.models.loading import ModelFiles
from tokenplane_engine.runtime.assembly import assemble
from tokenplane_engine.runtime.settings import Settings
from tokenplane_engine.text.tokenizer import Tokenizer

WEIGHT_PURPOSES = (Purpose.WEIGHT, Purpose.EMBEDDING, Purpose.CONSTANT)


@attrs.frozen(kw_only=True)
class DryRun:
    """What an engine would be on a device. Sizes are in bytes."""

    weights: Sequence[tp.BufferSpec]
    rotary_bytes: int
    activation_bytes: int
    token_bytes: int
    """One token's keys and values, in all layers."""
    context_bytes: int
    """The KV cache of one sequence of `max_length`."""
    cache_bytes: int
    """The KV cache that it would allocate."""
    kv_cache_dtype: str
    max_length: int
    capacity: int
    """The most positions that one sequence could reach in that cache."""
    max_rows: int
    step_kernels: Sequence[kernels.Kernel]
    """Those of each decode step, and of the shortest and the longest prefill. Their buffers hold nothing."""


class _EmptyBackend(tp.Backend):
    """It declares what another device declares, and lays out pages as that does. Core counts its memory."""

    contract_version = tp.CONTRACT_VERSION
    runs_fallbacks = True  # So that core gives it the weights of every format, and opens no other backend for them.

    @attrs.frozen(kw_only=True)
    class Options:
        real: Device
        memory_bytes: int | None
        samples: bool

    def __init__(self, index: int, options: Any) -> None:
        self._real: Device = options.real
        self._memory_bytes = options.memory_bytes
        self._samples: bool = options.samples
        self._buffers: list[Buffer] = []
        self.launched: dict[int, kernels.Kernel] = {}  # By identity, since each sampling mode launches the same ones.

    def held(self, *purposes: Purpose) -> list[Buffer]:
        return [buffer for buffer in self._buffers if buffer.spec.purpose in purposes and not buffer.freed]

    @hookimpl
    def capabilities(self) -> tp.Capabilities:
        # There is no cache to fill with zeros.
        return attrs.evolve(self._real.capabilities, memory_bytes=self._memory_bytes, finite_kv=False)

    @hookimpl
    def allocate(self) -> bool:
        return True

    @hookimpl
    def buffer_allocated(self, buffer: Buffer) -> None:
        self._buffers.append(buffer)

    @hookimpl
    def free(self) -> None:
        pass

    @hookimpl
    def write(self) -> None:
        pass

    @hookimpl
    def read(self, buffer: Buffer) -> None:
        raise tp.UnsupportedError(f"a dry run cannot read {buffer}")

    @hookimpl
    def resolve_page_layout(self, geometry: tp.PageGeometry) -> tp.PageTableLayout:
        return self._real.resolve_page_layout(geometry)

    @hookimpl
    def spare_blocks(self, geometry: tp.PageGeometry, layout: tp.PageTableLayout) -> int:
        return self._real.spare_blocks(geometry, layout)

    @hookimpl
    def supports(self, kernel: kernels.Kernel) -> bool:
        return self._samples or kernel.feature != "sampling"

    @hookimpl
    def launch(self, kernel: kernels.Kernel) -> None:
        # These never fall back: where a device lacks them, the engine samples on the host.
        if kernel.feature != "sampling" and not isinstance(kernel, kernels.Argmax | kernels.TopK):
            self.launched[id(kernel)] = kernel


def dry_run(
    real: Device, memory_bytes: int | None, files: ModelFiles, tokenizer: Tokenizer, settings: Settings
) -> DryRun:
    """Assemble an engine as if `real` had `memory_bytes` free (None: unknown). It raises what a real load would."""
    samples = DeviceSampler.open(real, 1, files.description.vocab_size, drafts=False) is not None
    options = {"real": real, "memory_bytes": memory_bytes, "samples": samples}
    with tp.open_device(_EmptyBackend, options=options) as device:
        device.name = real.name  # For the engine's refusals.
        backend = device.backend
        assert isinstance(backend, _EmptyBackend)
        settings = attrs.evolve(settings, reads_weights=False, trace="none")
        with closing(assemble(device, files, tokenizer, settings)) as engine:
            cache, sizing, runner = engine.cache, engine.cache.sizing, engine.runner
            # A device that only captures before serving has the buffers of all its shapes by now.
            early_activations = backend.held(Purpose.ACTIVATION)
            lengths = tuple({2, runner.limits.max_rows})
            runner.warm_up(tp.WarmupConfig(prefill_seq_lens=lengths, prefill_batch_sizes=(1,)))
            weights, caches = backend.held(*WEIGHT_PURPOSES), backend.held(Purpose.PAGED_KV)
            sampling_bytes = table_bytes(runner.limits.max_sequences, runner.model.vocab_size) if engine.sampler else 0
            rotary = set(backend.held(Purpose.CONSTANT)) - set(runner.weights.values())

        def size(buffers: Iterable[Buffer]) -> int:
            return sum(device.capabilities.stored_bytes(buffer.spec) for buffer in buffers)

        return DryRun(
            weights=[buffer.spec for buffer in weights if buffer not in rotary],
            rotary_bytes=size(rotary),
            activation_bytes=max(cache.reserved_bytes, size(early_activations)) + sampling_bytes,
            token_bytes=sizing.token_bytes,
            context_bytes=sizing.context_bytes,
            cache_bytes=size(caches),
            kv_cache_dtype=str(cache.config.dtype),
            max_length=sizing.max_length,
            capacity=cache.capacity,
            max_rows=runner.limits.max_rows,
            step_kernels=list(backend.launched.values()),
        )
