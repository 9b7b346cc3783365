"""Builds each shape's kernels once, and runs them eagerly or from a trace."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple, Protocol

from tokenplane import Array, Buffer, Device, L2Policy, Purpose, TraceConfig, UnsupportedError, WarmupConfig, kernels
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.decoder import Pairs
from tokenplane_engine.models.ops import Adapted, Labels, Ops, StepInputs
from tokenplane_engine.running.kv_cache import KVCache
from tokenplane_engine.running.plan import make_plan
from tokenplane_engine.running.program import Program
from tokenplane_engine.running.results import Reduction, StepResults
from tokenplane_engine.running.shapes import DraftKind, Feed, SamplingMode, Shape, Shapes
from tokenplane_engine.running.step_buffers import StepBuffers
from tokenplane_engine.scheduling.sequence import Chunk

TOP_K = 64
"""The candidates that the device hands to the sampler. A draw beyond them reads the row's logits."""

log = logging.getLogger("tokenplane")


class Model(Protocol):
    config: ModelConfig
    vocab_map: Array | None
    """The token of each column of its logits, if they are fewer than the vocabulary."""

    def forward(self, ops: Ops, caches: Pairs) -> Buffer:
        """Emit one step, and return its logits."""


class _Body(NamedTuple):
    inputs: StepInputs
    ops: Ops
    logits: Buffer


class _Step(NamedTuple):
    body: _Body
    selection: kernels.Argmax | kernels.TopK | None
    program: Program


class Runner:
    def __init__(
        self,
        device: Device,
        model: Model,
        cache: KVCache,
        layers: Pairs,
        shapes: Shapes,
        trace: TraceConfig,
        labels: Labels,
        adapted: Adapted | None = None,
    ) -> None:
        self.replays = self.misses = 0
        self._device = device
        self.model = model
        self.limits = shapes.limits
        self._cache = cache
        self._layers = layers
        self._shapes = shapes
        self._trace = trace
        self._labels = labels
        self._adapted = adapted
        self._reduction = None if model.vocab_map is None else Reduction(model.vocab_map, model.config.vocab_size)
        adapters = adapted.pages.slots.shape[0] if adapted else 0
        self._buffers = StepBuffers(device, cache, model.config, adapters, shapes.limits.max_sequences)
        self._bodies: dict[Shape, _Body] = {}
        self._steps: dict[tuple[Shape, SamplingMode], _Step] = {}
        self._warm: set[tuple[Shape, SamplingMode]] = set()
        self._policies = ExitStack()
        selections = {path: self._selection(shapes.decode[0], path) for path in SamplingMode}
        self.paths = frozenset(path for path, kernel in selections.items() if kernel is None or device.supports(kernel))
        """The paths that the device runs natively. The host samples from logits in place of the others."""

    @property
    def captures(self) -> int:
        return sum(step.program.trace is not None for step in list(self._steps.values()))

    def run(
        self,
        chunks: list[Chunk],
        path: SamplingMode,
        temperatures: list[float],
        given: Mapping[str, Array] | None = None,
    ) -> StepResults:
        """Run one step. `temperatures` has one entry an output row, and `given` the rows that the model takes."""
        shape = self._shapes.choose(chunks)
        if path is SamplingMode.ARGMAX and not (shape.decode or shape.guesses) and SamplingMode.TOP_K in self.paths:
            path = SamplingMode.TOP_K  # One prefill trace serves both.
        body, selection, program = step = self._steps.get((shape, path)) or self._build(shape, path)
        self._upload(step, chunks, shape, temperatures)
        for name, rows in given.items() if given else ():
            self._device.write(body.ops.given[name], rows)
        if program.run():
            self.replays += 1
        else:
            self.misses += program.traced
        return StepResults(self._device, body.logits, selection, body.ops.exposed, self._reduction)

    def runs_trees(self) -> bool:
        """Whether the device has masked attention of its own."""
        step = self._body(Shape(False, 2, 1, 2, DraftKind.TREES)).ops.kernels
        return all(self._device.supports(kernel) for kernel in step if kernel.feature == "tree")

    def warm_up(self, config: WarmupConfig) -> None:
        """Run and trace the shapes that `config` names. Every row is padding, so no page or state is written."""
        decode, long = self._shapes.warm(config)
        decode_paths = [SamplingMode.LOGITS, SamplingMode.ARGMAX, *[SamplingMode.TOP_K] * config.include_decode_top_k]
        prefill_paths = [
            SamplingMode.LOGITS,
            SamplingMode.TOP_K if SamplingMode.TOP_K in self.paths else SamplingMode.ARGMAX,
        ]
        keys = [(shape, path) for shape in decode for path in decode_paths if path in self.paths]
        keys += [(shape, path) for shape in long for path in prefill_paths if path in self.paths]
        steps = {key: self._steps.get(key) or self._build(*key) for key in keys}
        cold = [key for key in keys if key not in self._warm]
        capture_anytime = self._device.capabilities.capture_anytime
        if cold and self.captures and not capture_anytime:
            raise UnsupportedError(f"{self._device.name} captures only before serving: give LLM the warmup instead")
        for key in cold:
            self._upload(steps[key], [], key[0], [])
            steps[key].program.launch()
            self._warm.add(key)
        if not capture_anytime:
            self._reserve_persistent_buffers()
        for _, _, program in steps.values():
            if program.traced and program.trace is None:
                program.capture()
        self._shapes.preferred.update(self._shapes.prefill(config))

    def check_kernels(self) -> None:
        """With fallbacks off, refuse a model that needs one now, and not in its first request."""
        for shape in (self._shapes.decode[0], Shape(False, self._shapes.limits.max_rows, 1, 1)):
            for kernel in self._body(shape).ops.kernels:
                if not self._device.supports(kernel):
                    kind = f"{type(kernel).__name__} kernel of {kernel.label}"
                    raise UnsupportedError(f"{self._device.name} does not support the {kind}, and fallback is off")

    def keep_in_fast_memory(self, what: str) -> None:
        """Apply L2 policies over the cache or the decode steps' hidden state, until `close`."""
        buffers = [buffer for layer in self._layers for buffer in layer]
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

    def _body(self, shape: Shape) -> _Body:
        if shape not in self._bodies:
            inputs = self._buffers.inputs(shape)
            ops = Ops(inputs, self._buffers, self._adapted, self._labels)
            self._bodies[shape] = _Body(inputs, ops, self.model.forward(ops, self._layers))
        return self._bodies[shape]

    def _build(self, shape: Shape, path: SamplingMode) -> _Step:
        body = self._body(shape)
        selection = self._selection(shape, path, body.logits)
        traced = self._trace.decode_enabled if shape.decode or shape.guesses else self._trace.prefill_enabled
        program = Program(self._device, body.ops.kernels + ([selection] if selection else []), traced=traced)
        return self._steps.setdefault((shape, path), _Step(body, selection, program))

    def _selection(
        self, shape: Shape, path: SamplingMode, logits: Buffer | None = None
    ) -> kernels.Argmax | kernels.TopK | None:
        buffers, rows = self._buffers, shape.outputs
        logits = logits or buffers.activation("logits", rows, self.model.config.logits_size, persistent=True)
        live = buffers.inputs(shape).live_outputs
        if path is SamplingMode.ARGMAX:
            best = buffers.get("best", (rows,), "int32", Purpose.ACTIVATION)
            return kernels.Argmax(x=logits, out=best, live=live, label="argmax")
        return buffers.top_k(logits, TOP_K, live) if path is SamplingMode.TOP_K else None

    def _reserve_persistent_buffers(self) -> None:
        """On some devices a replay may overwrite a buffer that was made after the capture."""
        for shape in self._shapes.every():
            for path in self.paths:
                self._selection(shape, path)
            for feed in Feed:
                self._buffers.inputs(shape._replace(feed=feed))

    def _upload(self, step: _Step, chunks: Sequence[Chunk], shape: Shape, temperatures: list[float]) -> None:
        plan = make_plan(chunks, shape, self._cache.block_size, packed=self._shapes.mixed)
        self._buffers.upload(step.body.inputs, chunks, plan)
        if isinstance(step.selection, kernels.TopK):
            self._buffers.put(step.selection.temperatures, temperatures, 1.0)
