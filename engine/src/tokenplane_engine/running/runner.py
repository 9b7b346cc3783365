"""Compiles a decoder once for each shape of step, and runs its kernels eagerly or from a trace."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from tokenplane import (
    Array,
    Buffer,
    Device,
    L2Policy,
    Purpose,
    TraceConfig,
    UnsupportedError,
    WarmupConfig,
    kernels,
)
from tokenplane_engine.caches.cache import Cache
from tokenplane_engine.graph.compiler import CompiledStep, Compiler
from tokenplane_engine.graph.recording import LOGITS, layer_input
from tokenplane_engine.models.description import DecoderDescription
from tokenplane_engine.running.advance import Advance
from tokenplane_engine.running.patches import may_patch_inputs
from tokenplane_engine.running.plan import make_plan
from tokenplane_engine.running.program import Program, capture_all, require_native
from tokenplane_engine.running.results import Reduction, StepOutputs, StepResults
from tokenplane_engine.running.shapes import DraftKind, Feed, SamplingMode, Shape, Shapes
from tokenplane_engine.running.step_inputs import StepBuffers, StepInputs
from tokenplane_engine.scheduling.schedule import Schedule

TOP_K = 64
"""The candidates that the device hands to the sampler. A draw beyond them reads the row's logits."""

Selection = kernels.Argmax | kernels.TopK | None
PrepareSampler = Callable[[list[StepOutputs], list[StepOutputs]], None]
"""It gets the outputs of every shape, and those of the steps that have just run with no live row."""

log = logging.getLogger("tokenplane")


class _Body(NamedTuple):
    """A shape's kernels up to the logits, which all sampling modes share."""

    inputs: StepInputs
    compiled: CompiledStep


class _Step(NamedTuple):
    body: _Body
    outputs: StepOutputs
    program: Program


class Runner:
    """Runs the steps of one decoder: the model, or a drafter that has a cache."""

    def __init__(
        self,
        device: Device,
        model: DecoderDescription,
        compiler: Compiler,
        cache: Cache,
        shapes: Shapes,
        trace: TraceConfig,
        vocab_map: Array | None = None,
        *,
        device_samples: bool = False,
    ) -> None:
        """`vocab_map` gives the token of each column of the logits, if those are fewer than the vocabulary.

        If the `device_samples`, no step needs `TopK`.
        """
        self.model = model
        self.weights = compiler.weights
        self.limits = shapes.limits
        self.replays = 0
        self.misses = 0
        self._device = device
        self._compiler = compiler
        self._cache = cache
        self._shapes = shapes
        self._trace = trace
        self._device_samples = device_samples
        self._reduction = None if vocab_map is None else Reduction(vocab_map, model.vocab_size)
        adapters = compiler.adapted.pages.slots.shape[0] if compiler.adapted else 0
        self._buffers = StepBuffers(device, cache, model, adapters)
        self._bodies: dict[Shape, _Body] = {}
        self._steps: dict[tuple[Shape, SamplingMode], _Step] = {}
        self._warm: set[tuple[Shape, SamplingMode]] = set()
        self._policies = ExitStack()
        self._last: _Step | None = None
        self._advances: dict[Buffer, Advance] = {}
        self._advance: Program | None = None  # For the last step.
        wanted = [mode for mode in SamplingMode if not (device_samples and mode is SamplingMode.TOP_K)]
        selections = {mode: self._selection(shapes.decode[0], mode) for mode in wanted}
        self.modes = frozenset(mode for mode, kernel in selections.items() if kernel is None or device.supports(kernel))
        """The sampling modes that the device runs natively. In place of the others, the host samples from logits."""

    @property
    def captures(self) -> int:
        return sum(step.program.trace is not None for step in list(self._steps.values()))

    def run(
        self,
        schedule: Schedule,
        mode: SamplingMode,
        temperatures: Sequence[float],
        given: Mapping[str, Array] | None = None,
        drawn: Buffer | None = None,
    ) -> StepResults:
        """Submit one step. `temperatures` has an entry for each output row, and `given` the graph's own inputs.

        `drawn` holds the pending tokens, if the step before is still running.
        """
        shape = self._shapes.choose(schedule)
        if mode is SamplingMode.ARGMAX and not (shape.decode or shape.drafts):
            mode = self._prefill_mode
        step = self._steps.get((shape, mode)) or self._build(shape, mode)
        self._upload(step, schedule, shape, temperatures, drawn)
        if given:
            for name, rows in given.items():
                self._device.write(step.outputs.named[name], rows)
        self._last = step
        return self._start(step)

    def prepare_repeats(self, count: int) -> bool:
        """Get ready to `repeat` the last step, which decoded `count` sequences. Return False if it cannot be."""
        assert self._last is not None
        if (advance := self._advance_of(self._last)) is None:
            return False
        self._advance = advance.prepare(count)
        self._buffers.forget(self._last.body.inputs.tokens, self._last.body.inputs.positions)
        return True

    def repeat(self) -> StepResults:
        """Submit the last step again, for the next token of the same sequences, in the same blocks."""
        assert self._last is not None
        assert self._advance is not None
        self._advance.run()
        return self._start(self._last)

    def runs_trees(self) -> bool:
        """Whether the device has masked attention of its own."""
        step = self._body(Shape(decode=False, rows=2, sequences=1, outputs=2, drafts=DraftKind.TREES)).compiled
        masked = [kernel for kernel in step.kernels if isinstance(kernel, kernels.PagedAttention)]
        return all(map(self._device.supports, masked))

    def warm_up(self, config: WarmupConfig, prepare_sampler: PrepareSampler | None = None) -> None:
        """Run and trace the shapes that `config` names. Every row is padding, so no block or state is written.

        If the device cannot capture at any time, `prepare_sampler` is called before the captures.
        """
        steps = {key: self._steps.get(key) or self._build(*key) for key in self._warm_up_keys(config)}
        cold = [key for key in steps if key not in self._warm]
        capture_anytime = self._device.capabilities.capture_anytime
        if cold and self.captures and not capture_anytime:
            raise UnsupportedError(f"{self._device.name} captures only before serving: give LLM the warmup instead")
        for shape, mode in cold:
            self._upload(steps[shape, mode], Schedule(), shape, [], None)
            steps[shape, mode].program.launch()
            self._warm.add((shape, mode))
        if not capture_anytime:
            self._reserve_persistent_buffers()
            if prepare_sampler and cold:
                every = [self._outputs(shape, {LOGITS: self._logits(shape)}, None) for shape in self._shapes.every()]
                prepare_sampler(every, [steps[key].outputs for key in cold])
        capture_all([step.program for step in steps.values()], may_fail=not capture_anytime)
        for step in steps.values():
            if advance := self._advance_of(step):
                advance.warm_up()
        self._shapes.preferred.update(self._shapes.prefill(config))

    def check_kernels(self) -> None:
        """With fallbacks off, refuse a model that needs one now, and not in its first request."""
        largest_prefill = Shape(decode=False, rows=self._shapes.limits.max_rows, sequences=1, outputs=1)
        for shape in (self._shapes.decode[0], largest_prefill):
            require_native(self._device, self._body(shape).compiled.kernels)

    def keep_in_fast_memory(self, what: str) -> None:
        """Apply L2 policies over the KV cache ("kv") or the decode steps' hidden state, until `close`."""
        if what == "kv":
            pairs = {layer: pair for storage in self._cache.block_storage for layer, pair in storage.layers.items()}
            buffers = [buffer for layer in self.model.kv_caches for buffer in pairs[layer]]
        else:
            buffers = [self._body(shape).compiled.marks[layer_input(0)] for shape in self._shapes.decode]
        total = sum(buffer.spec.nbytes for buffer in buffers)
        policies = (L2Policy(buffer=buffer, hit_ratio="auto", set_aside_bytes=total) for buffer in buffers)
        grants = [self._policies.enter_context(self._device.l2_policy(policy)) for policy in policies]
        if not any(grant.window_bytes for grant in grants):
            log.warning("l2_policy %s has no effect: %s granted nothing", what, self._device.name)

    def close(self) -> None:
        self._policies.close()

    def _start(self, step: _Step) -> StepResults:
        if step.program.run():
            self.replays += 1
        elif step.program.traced:
            self.misses += 1
        return StepResults(self._device, step.outputs, self._reduction)

    @property
    def _prefill_mode(self) -> SamplingMode:
        """Top-k also gives the argmax, so one prefill trace serves both."""
        return SamplingMode.TOP_K if SamplingMode.TOP_K in self.modes else SamplingMode.ARGMAX

    def _warm_up_keys(self, config: WarmupConfig) -> list[tuple[Shape, SamplingMode]]:
        short_shapes, prefill_shapes = self._shapes.warm(config)
        short_modes = [SamplingMode.LOGITS, SamplingMode.ARGMAX]
        if config.include_decode_top_k:
            short_modes.append(SamplingMode.TOP_K)
        keys = [(shape, mode) for shape in short_shapes for mode in short_modes]
        keys += [(shape, mode) for shape in prefill_shapes for mode in (SamplingMode.LOGITS, self._prefill_mode)]
        return [(shape, mode) for shape, mode in keys if mode in self.modes]

    def _body(self, shape: Shape) -> _Body:
        if shape not in self._bodies:
            inputs = self._buffers.inputs(shape)
            bind = partial(self._buffers.bind, inputs)
            compiled = self._compiler.compile(inputs.kind, shape.rows, shape.outputs, self._buffers, bind)
            self._bodies[shape] = _Body(inputs, compiled)
        return self._bodies[shape]

    def _build(self, shape: Shape, mode: SamplingMode) -> _Step:
        body = self._body(shape)
        selection = self._selection(shape, mode)
        traced = self._trace.decode_enabled if shape.decode or shape.drafts else self._trace.prefill_enabled
        step_kernels = [*body.compiled.kernels, selection] if selection else body.compiled.kernels
        outputs = self._outputs(shape, body.compiled.buffers, selection)
        step = self._steps[shape, mode] = _Step(body, outputs, Program(self._device, step_kernels, traced=traced))
        return step

    def _outputs(self, shape: Shape, named: Mapping[str, Buffer], selection: Selection) -> StepOutputs:
        inputs = self._buffers.inputs(shape)
        tokens = self._best(shape) if self._device_samples else None
        positions = inputs.positions if shape.decode else None
        return StepOutputs(named, inputs.trimmed.live, positions, selection, tokens)

    def _logits(self, shape: Shape) -> Buffer:
        return self._buffers.activation(LOGITS, shape.outputs, self.model.logits_size, persistent=True)

    def _selection(self, shape: Shape, mode: SamplingMode) -> Selection:
        """Make the kernel that picks tokens from the logits, if the mode has one."""
        buffers = self._buffers
        logits = self._logits(shape)
        live = buffers.inputs(shape).trimmed.live
        if mode is SamplingMode.ARGMAX:
            return kernels.Argmax(x=logits, out=self._best(shape), live=live, label="argmax")
        if mode is SamplingMode.TOP_K:
            return buffers.top_k(logits, TOP_K, live)
        return None

    def _best(self, shape: Shape) -> Buffer:
        return self._buffers.get("best", (shape.outputs,), "int32", Purpose.ACTIVATION)

    def _advance_of(self, step: _Step) -> Advance | None:
        """Return what moves a decode step on by one token. None if that takes more than tokens and positions."""
        inputs, chosen = step.body.inputs, step.outputs.tokens
        if chosen is None or step.outputs.positions is None or inputs.prompt or not may_patch_inputs(self._device):
            return None
        if inputs.rotary_positions is not inputs.positions or inputs.position_ids is not None:
            return None
        if chosen not in self._advances:
            traced = self._trace.decode_enabled
            advance = Advance(self._device, self._buffers, inputs.tokens, inputs.positions, chosen, traced=traced)
            self._advances[chosen] = advance
        return self._advances[chosen]

    def _reserve_persistent_buffers(self) -> None:
        """Allocate every shape's buffers now. On some devices a replay may overwrite one made after the capture."""
        for shape in self._shapes.every():
            for mode in self.modes:
                self._selection(shape, mode)
            for feed in Feed:
                self._buffers.inputs(shape._replace(feed=feed))

    def _upload(
        self, step: _Step, schedule: Schedule, shape: Shape, temperatures: Sequence[float], drawn: Buffer | None
    ) -> None:
        if isinstance(step.outputs.selection, kernels.TopK):
            self._buffers.put(step.outputs.selection.temperatures, list(temperatures), 1.0)
        self._buffers.upload(step.body.inputs, schedule, make_plan(schedule, shape, packed=self._shapes.mixed), drawn)
