"""The loop's body: schedule a step, submit it, and collect its results. The worker owns the thread that calls it."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack

from tokenplane import Device, DeviceLostError, TokenplaneError, WarmupConfig
from tokenplane_engine.caches.cache import Cache
from tokenplane_engine.decoding.batch import assemble
from tokenplane_engine.decoding.completion import Completion
from tokenplane_engine.decoding.device_sampler import DeviceSampler
from tokenplane_engine.decoding.output_rows import OutputRows, settle_tokens
from tokenplane_engine.decoding.strategy import Changes, Strategy
from tokenplane_engine.outputs import Stats
from tokenplane_engine.running.lm_heads import LMHeads
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.running.runner import Runner
from tokenplane_engine.running.shapes import SamplingMode
from tokenplane_engine.runtime.overlap import PinnedResults, StepInFlight
from tokenplane_engine.runtime.request import Request
from tokenplane_engine.scheduling.adapters import Adapters
from tokenplane_engine.scheduling.schedule import Schedule
from tokenplane_engine.scheduling.scheduler import Scheduler
from tokenplane_engine.scheduling.sequence import Chunk, RequestGroup, TokenSequence
from tokenplane_engine.speculation.interface import Speculation


class Engine:
    """Runs requests one step at a time. A failure ends the requests that it touches. Only a lost device is raised.

    Where steps overlap, a plain step stays in flight when `step` returns, and the next call collects it.
    """

    def __init__(
        self,
        device: Device,
        cache: Cache,
        heads: LMHeads,
        scheduler: Scheduler,
        runner: Runner,
        adapters: Adapters,
        speculation: Speculation,
        sampler: DeviceSampler | None,
        *,
        overlaps: bool,
    ) -> None:
        """Without a `sampler`, the host samples."""
        self.device_samples = sampler is not None
        self.cache = cache
        self.heads = heads
        self.runner = runner
        self.adapters = adapters
        self._device = device
        self._scheduler = scheduler
        self._speculation = speculation
        self._sampler = sampler
        self._pinned = PinnedResults(device) if overlaps else None
        self._in_flight: StepInFlight | None = None
        self._rows: OutputRows | None = None  # Of the last step, until a sequence ends.
        self._owners: dict[TokenSequence, Request] = {}
        self._loading: dict[Request, None] = {}  # They join the scheduler once their adapter is on the host.
        self._steps = 0
        self._computed_tokens = 0
        self._generated_tokens = 0

    @property
    def scheduler(self) -> Scheduler:
        """For a tool that runs the steps itself, in place of `step`."""
        return self._scheduler

    @property
    def busy(self) -> bool:
        return bool(self._owners or self._in_flight)

    def add(self, requests: list[Request], group: RequestGroup) -> None:
        for request in requests:
            request.prompt.group = group
            try:
                ready = self.adapters.hold(request.adapter)
            except TokenplaneError as error:
                request.finish(error)
                continue
            self._adopt(request, request.prompt)
            if ready:
                self._scheduler.add(request.prompt)
            else:
                self._loading[request] = None

    def cancel(self, requests: list[Request]) -> None:
        for request in requests:
            if request.sequences:
                request.strategy.cancel()
                self._finish(request)

    def step(self) -> None:
        if self._loading:
            self._start_loaded()
        if (schedule := self._schedule()) is None:
            return self._drain()
        try:
            self._run(self._speculation.add_drafts(schedule, self._strategy_of))
        except Exception as error:
            self._drain()  # The failed step may have overwritten its tokens on the device.
            self._fail_sequences(schedule.sequences, error)

    def warm_up(self, config: WarmupConfig) -> None:
        self._drain()
        self.runner.warm_up(config)
        if self._sampler:
            self._sampler.warm_up()

    def abandon(self, error: TokenplaneError) -> None:
        """End every request with `error`, without touching the device."""
        for request in dict.fromkeys(self._owners.values()):
            self._finish(request, error)

    def stats(self) -> Stats:
        scheduler, runner = self._scheduler, self.runner
        return Stats(
            steps=self._steps,
            computed_tokens=self._computed_tokens,
            generated_tokens=self._generated_tokens,
            prefix_hit_tokens=scheduler.allocator.prefix_hit_tokens,
            preemptions=scheduler.preemptions,
            trace_captures=runner.captures,
            trace_replays=runner.replays,
            trace_misses=runner.misses,
            fallbacks=sum(self._device.fallbacks.values()),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._loading),
            total_blocks=scheduler.allocator.total_blocks,
            free_blocks=scheduler.allocator.free_blocks,
            drafted_tokens=self._speculation.drafted,
            accepted_tokens=self._speculation.accepted,
            **self.adapters.counts()._asdict(),
        )

    def close(self) -> None:
        with ExitStack() as steps:
            steps.callback(self._device.close)
            steps.callback(self.runner.close)
            self.adapters.close()

    def _start_loaded(self) -> None:
        for adapter, error in self.adapters.finish_loads().items():
            for request in [request for request in self._loading if request.adapter == adapter]:
                del self._loading[request]
                self._scheduler.add(request.prompt)
                if error:
                    self._fail([request], error)

    def _strategy_of(self, sequence: TokenSequence) -> Strategy:
        return self._owners[sequence].strategy

    def _schedule(self) -> Schedule | None:
        scheduler = self._scheduler
        try:
            if not (schedule := scheduler.schedule()).sequences and not self._in_flight:
                self.adapters.wait()
        except Exception as error:  # Only moving an adapter for a waiting sequence touches the device.
            self._fail([self._owners[scheduler.last_tried]] if scheduler.last_tried else [], error)
            return None
        return self.heads.select(schedule) if self._flush_cache() and schedule.sequences else None

    def _flush_cache(self) -> bool:
        """Make the cache's pending copies. If that fails, so does every running request, and it returns False."""
        try:
            self.cache.flush()
        except Exception as error:
            self._fail([self._owners[sequence] for sequence in self._scheduler.running], error)
            return False
        return True

    def _run(self, schedule: Schedule) -> None:
        """Submit a step, and then collect the one before it. The new one stays in flight if it may."""
        if self._rows is None or not self._rows.serves(schedule):
            self._rows = OutputRows(schedule, self._owners, may_be_plain=not self._speculation.is_on)
        rows = self._rows
        results = self._submit(schedule, rows)
        if rows.completions is None:
            self._drain()
            return self._collect(schedule.chunks, results)
        drawn = results.chosen
        if self._pinned:
            self._pinned.keep(results)
        self._drain()
        self._advance(schedule, rows)
        self._in_flight = StepInFlight(rows, results, drawn)
        if not self._pinned:
            self._drain()

    def _submit(self, schedule: Schedule, rows: OutputRows) -> StepResults:
        """Start a step on the device."""
        self._computed_tokens += schedule.rows
        if self._speculation.is_on:
            self.cache.flush()  # The drafts may have taken blocks that must be cleared.
        self.heads.switch()
        mode = rows.mode if rows.mode in self.runner.modes else SamplingMode.LOGITS
        drawn = self._in_flight.drawn if self._in_flight else None
        results = self.runner.run(schedule, mode, rows.temperatures, None, drawn)
        self._steps += 1
        if self._sampler and (rows.is_sampled or rows.most_logprobs >= 0):
            if rows.has_grammar:
                self._drain()  # A mask depends on the last token. The model runs meanwhile.
            self._sampler.run(schedule, rows, results, self._owners)
        return results

    def _advance(self, schedule: Schedule, rows: OutputRows) -> None:
        """Record a plain step as done, with a pending token for each output, so that the next can be scheduled."""
        assert rows.completions is not None
        outputs: Iterable[tuple[int, Completion]] = enumerate(rows.completions)
        if self._rows is not rows:  # Some of its sequences have ended since it was scheduled.
            schedule = schedule.of(self._owners)
            outputs = [(row, completion) for row, completion in outputs if completion.sequence in self._owners]
        self._scheduler.commit(schedule)
        self.cache.save_states()
        for row, completion in outputs:
            sequence = completion.sequence
            sequence.logits_from = length = sequence.computed
            sequence.tokens.append(~row)
            if length + 1 >= completion.max_length and self._pinned:
                self._scheduler.remove(sequence)  # That token is its last, so another sequence can have its place.

    def _drain(self) -> None:
        """Wait for the step in flight, if there is one, and give each of its outputs its token."""
        if self._in_flight is None:
            return
        (rows, results, _), self._in_flight = self._in_flight, None
        changes = Changes()
        try:
            errors = settle_tokens(rows, results, self._owners, changes)
        except Exception as error:
            return self._fail_sequences(rows.sequences, error)
        self._generated_tokens += changes.tokens
        for sequence, cause in errors.items():
            self._fail_sequences([sequence], cause)
        if changes.ended:
            self._branch(changes)

    def _collect(self, chunks: list[Chunk], results: StepResults) -> None:
        """Give each request its rows of a step, and then tell the scheduler what they made of them."""
        batch = assemble(chunks, self._speculation.decoder_tokens)
        changes = Changes()
        errors: dict[Request, Exception] = {}
        for step in batch.steps:
            for entry, rows in step:
                request = self._owners.get(entry.sequence)  # It may have ended in the step before.
                if request and request not in errors:
                    try:
                        request.take(entry, rows, results, changes)
                    except Exception as error:
                        errors[request] = error
        self._generated_tokens += changes.tokens
        kept = self._speculation.keep_accepted(chunks, batch.entries, changes.accepted, results)
        self._scheduler.commit(Schedule(kept).of(self._owners))
        self.cache.save_states()
        for request, cause in errors.items():
            self._fail([request], cause)
        if changes.forks or changes.ended:
            self._branch(changes)

    def _branch(self, changes: Changes) -> None:
        forks = [(parent, child) for parent, child in changes.forks if parent in self._owners]
        ended = [sequence for sequence in changes.ended if sequence in self._owners]
        for parent, child in forks:
            self._adopt(self._owners[parent], child)
        self._scheduler.branch(forks, ended)
        self._forget_rows()
        for sequence in ended:
            request = self._owners.pop(sequence)
            del request.sequences[sequence]
            if not request.sequences:
                self._finish(request)

    def _adopt(self, request: Request, sequence: TokenSequence) -> None:
        self._owners[sequence] = request
        request.sequences[sequence] = None

    def _finish(self, request: Request, error: TokenplaneError | None = None) -> None:
        """Release all that a request holds, and give it its outcome."""
        while request.sequences:
            sequence, _ = request.sequences.popitem()
            del self._owners[sequence]
            self._scheduler.remove(sequence, spoiled=error is not None)
        self._forget_rows()
        self._loading.pop(request, None)
        self.adapters.let_go(request.adapter)
        request.finish(error)

    def _forget_rows(self) -> None:
        self._rows = None
        if self._sampler:
            self._sampler.release()

    def _fail_sequences(self, sequences: Iterable[TokenSequence], error: Exception) -> None:
        self._fail([self._owners[sequence] for sequence in sequences if sequence in self._owners], error)

    def _fail(self, requests: Iterable[Request], error: Exception) -> None:
        if isinstance(error, DeviceLostError):
            raise error
        for request in requests:
            if request.sequences:
                self._finish(request, as_tokenplane_error(error, f"a step on {self._device.name} failed"))


def as_tokenplane_error(error: BaseException, context: str) -> TokenplaneError:
    if isinstance(error, TokenplaneError):
        return error
    wrapped = TokenplaneError(f"{context}: {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
