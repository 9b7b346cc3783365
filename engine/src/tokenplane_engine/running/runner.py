"""Builds each shape's kernels once, and runs them eagerly or from a trace."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack

import attrs

from tokenplane import (
    Buffer,
    Device,
    L2Policy,
    OutOfMemoryError,
    Purpose,
    Trace,
    TraceConfig,
    UnsupportedError,
    WarmupConfig,
    kernels,
)
from tokenplane_engine.models.llama import Llama
from tokenplane_engine.models.ops import Ops, StepInputs
from tokenplane_engine.running.kv_cache import KVCache
from tokenplane_engine.running.plan import make_plan
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.running.shapes import Path, Shape, Shapes
from tokenplane_engine.running.step_buffers import StepBuffers
from tokenplane_engine.scheduling.sequence import Chunk

TOP_K = 64
"""The candidates that the device hands to the sampler. A draw beyond them reads the row's logits."""

log = logging.getLogger("tokenplane")


@attrs.define(kw_only=True)
class _Step:
    inputs: StepInputs
    body: list[kernels.Kernel]
    logits: Buffer
    selection: kernels.Argmax | kernels.TopK | None
    trace: Trace | None = None
    warm: bool = False
    capture_failed: bool = False

    @property
    def kernels(self) -> list[kernels.Kernel]:
        return self.body if self.selection is None else [*self.body, self.selection]


class Runner:
    def __init__(self, device: Device, model: Llama, cache: KVCache, shapes: Shapes, trace: TraceConfig) -> None:
        self.captures = self.replays = self.misses = 0
        self._device = device
        self.model = model
        self._cache = cache
        self._shapes = shapes
        self._trace = trace
        self._buffers = StepBuffers(device, cache, model.config.vocab_size)
        self._bodies: dict[Shape, _Step] = {}
        self._steps: dict[tuple[Shape, Path], _Step] = {}
        self._policies = ExitStack()
        smallest = shapes.decode[0]
        selections = {path: self._selection(smallest, path) for path in Path}
        self.paths = frozenset(path for path, kernel in selections.items() if kernel is None or device.supports(kernel))
        """The paths that the device runs natively. The host samples from logits in place of the others."""

    def run(self, chunks: list[Chunk], path: Path, temperatures: list[float]) -> StepResults:
        """Run one step. `temperatures` has one entry an output row, and is read on the top-k path."""
        shape = self._shapes.choose(chunks)
        if path is Path.ARGMAX and not shape.decode and Path.TOP_K in self.paths:
            path = Path.TOP_K  # One prefill trace serves both.
        step = self._steps.get((shape, path)) or self._build(shape, path)
        self._upload(step, chunks, shape, temperatures)
        if step.trace is None and self._is_traced(shape):
            self._capture_on_first_use(step)
        if step.trace is None:
            self.misses += self._is_traced(shape)
            self._launch(step)
        else:
            self._device.replay(step.trace)
            self.replays += 1
        return StepResults(self._device, step.logits, step.selection)

    def warm_up(self, config: WarmupConfig) -> None:
        """Run and trace the shapes that `config` names. Every row is padding, so no page is written."""
        prefill = self._shapes.prefill(config)
        decode_paths = [Path.LOGITS, Path.ARGMAX, *[Path.TOP_K] * config.include_decode_top_k]
        prefill_paths = [Path.LOGITS, Path.TOP_K if Path.TOP_K in self.paths else Path.ARGMAX]
        keys = [(shape, path) for shape in self._shapes.decode for path in decode_paths if path in self.paths]
        keys += [(shape, path) for shape in prefill for path in prefill_paths if path in self.paths]
        steps = [(shape, self._steps.get((shape, path)) or self._build(shape, path)) for shape, path in keys]
        cold = [(shape, step) for shape, step in steps if not step.warm]
        capture_anytime = self._device.capabilities.capture_anytime
        if cold and self.captures and not capture_anytime:
            raise UnsupportedError(f"{self._device.name} captures only before serving: give LLM the warmup instead")
        for shape, step in cold:
            self._upload(step, [], shape, [])
            self._launch(step)
            step.warm = True
        if not capture_anytime:
            self._reserve_persistent_buffers()
        for shape, step in steps:
            if step.trace is None and self._is_traced(shape):
                self._capture(step)
        self._shapes.preferred.update(prefill)

    def check_kernels(self) -> None:
        """With fallbacks off, refuse a model that needs one now, and not in its first request."""
        for shape in (self._shapes.decode[0], Shape(False, self._shapes.limits.max_rows, 1, 1)):
            for kernel in self._body(shape).body:
                if not self._device.supports(kernel):
                    kind = f"{type(kernel).__name__} kernel of {kernel.label}"
                    raise UnsupportedError(f"{self._device.name} does not support the {kind}, and fallback is off")

    def keep_in_fast_memory(self, what: str) -> None:
        """Apply L2 policies over the cache or the decode steps' hidden state, until `close`."""
        buffers = [buffer for layer in self._cache.layers for buffer in layer]
        if what == "activations":
            width = self.model.config.hidden_size
            buffers = [self._buffers.activation("hidden", shape.rows, width) for shape in self._shapes.decode]
        total = sum(buffer.spec.nbytes for buffer in buffers)
        policies = (L2Policy(buffer=buffer, hit_ratio="auto", set_aside_bytes=total) for buffer in buffers)
        grants = [self._policies.enter_context(self._device.l2_policy(policy)) for policy in policies]
        if not any(grant.window_bytes for grant in grants):
            log.warning("l2_policy %s has no effect: %s granted nothing", what, self._device.name)

    def close(self) -> None:
        self._policies.close()

    def _body(self, shape: Shape) -> _Step:
        if shape not in self._bodies:
            inputs = self._buffers.inputs(shape)
            ops = Ops(inputs, self._buffers.activation)
            logits = self.model.forward(ops, self._cache.layers)
            self._bodies[shape] = _Step(inputs=inputs, body=ops.kernels, logits=logits, selection=None)
        return self._bodies[shape]

    def _build(self, shape: Shape, path: Path) -> _Step:
        step = self._steps[shape, path] = attrs.evolve(self._body(shape), selection=self._selection(shape, path))
        return step

    def _selection(self, shape: Shape, path: Path) -> kernels.Argmax | kernels.TopK | None:
        get, rows, vocabulary = self._buffers.get, shape.outputs, self.model.config.vocab_size
        logits, live = self._buffers.activation("logits", rows, vocabulary), self._buffers.inputs(shape).live_outputs
        if path is Path.LOGITS:
            return None
        if path is Path.ARGMAX:
            return kernels.Argmax(
                x=logits, out=get("best", (rows,), "int32", Purpose.ACTIVATION), live=live, label="argmax"
            )
        size = (rows, min(TOP_K, vocabulary))
        return kernels.TopK(
            x=logits,
            temperatures=get("temperatures", (rows,), "float32", Purpose.INPUT),
            out=get("candidates", size, "int32", Purpose.ACTIVATION),
            probabilities=get("probabilities", size, "float32", Purpose.ACTIVATION),
            live=live,
            label="top_k",
        )

    def _reserve_persistent_buffers(self) -> None:
        """On some devices a replay may overwrite a buffer that was made after the capture."""
        for shape in self._shapes.every():
            for path in self.paths:
                self._selection(shape, path)

    def _upload(self, step: _Step, chunks: Sequence[Chunk], shape: Shape, temperatures: list[float]) -> None:
        self._buffers.upload(step.inputs, make_plan(chunks, shape, self._cache.block_size, packed=self._shapes.mixed))
        if isinstance(step.selection, kernels.TopK):
            self._buffers.put(step.selection.temperatures, temperatures + [1.0] * (shape.outputs - len(temperatures)))

    def _is_traced(self, shape: Shape) -> bool:
        return self._trace.decode_enabled if shape.decode else self._trace.prefill_enabled

    def _launch(self, step: _Step) -> None:
        for kernel in step.kernels:
            self._device.launch(kernel)

    def _capture(self, step: _Step) -> None:
        step.trace = self._device.capture(step.kernels)
        self.captures += 1

    def _capture_on_first_use(self, step: _Step) -> None:
        if self._device.capabilities.capture_anytime and not step.capture_failed:
            try:
                self._capture(step)
            except (OutOfMemoryError, UnsupportedError) as error:
                step.capture_failed = True
                log.warning("a step will run eagerly, because its capture failed: %s", error)
