"""The loop's body: schedule a step, submit it, and collect its results. The worker owns the thread that calls it."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack

from tokenplane import Device, DeviceLostError, TokenplaneError
from tokenplane_engine.caches.cache import Cache
from tokenplane_engine.decoding.batch import assemble
from tokenplane_engine.decoding.strategy import Changes
from tokenplane_engine.outputs import Stats
from tokenplane_engine.running.lm_heads import LMHeads
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.running.runner import Runner
from tokenplane_engine.running.shapes import SamplingMode
from tokenplane_engine.runtime.request import Request
from tokenplane_engine.scheduling.adapters import Adapters
from tokenplane_engine.scheduling.scheduler import Scheduler
from tokenplane_engine.scheduling.sequence import Chunk, RequestGroup, TokenSequence
from tokenplane_engine.speculation.interface import Speculation


class Engine:
    """Runs requests one step at a time. A failure ends the requests that it touches. Only a lost device is raised."""

    def __init__(
        self,
        device: Device,
        cache: Cache,
        heads: LMHeads,
        scheduler: Scheduler,
        runner: Runner,
        adapters: Adapters,
        speculation: Speculation,
    ) -> None:
        self.cache = cache
        self.heads = heads
        self.runner = runner
        self.adapters = adapters
        self._device = device
        self._scheduler = scheduler
        self._speculation = speculation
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
        return bool(self._owners)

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
        if not (chunks := self._schedule()):
            return
        chunks = self.heads.select(chunks)
        requests = [self._owners[chunk.sequence] for chunk in chunks]
        try:
            chunks = self._speculation.add_drafts(chunks, (request.strategy for request in requests))
            self._collect(chunks, self._submit(chunks, requests))
        except Exception as error:
            self._fail(requests, error)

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

    def _schedule(self) -> list[Chunk]:
        scheduler = self._scheduler
        try:
            if not (chunks := scheduler.schedule()):
                self.adapters.wait()
        except Exception as error:  # Only moving an adapter for a waiting sequence touches the device.
            self._fail([self._owners[scheduler.last_tried]] if scheduler.last_tried else [], error)
            return []
        return chunks if self._flush_cache() else []

    def _flush_cache(self) -> bool:
        """Make the cache's pending copies. If that fails, so does every running request, and it returns False."""
        try:
            self.cache.flush()
        except Exception as error:
            self._fail([self._owners[sequence] for sequence in self._scheduler.running], error)
            return False
        return True

    def _submit(self, chunks: list[Chunk], requests: list[Request]) -> StepResults:
        """Start a step on the device."""
        mode = SamplingMode.LOGITS
        temperatures: list[float] = []
        for chunk, request in zip(chunks, requests, strict=True):
            sampler = request.strategy.sampler(chunk.sequence)
            mode = max(mode, sampler.mode)
            temperatures += [sampler.rule.temperature] * chunk.outputs
            self._computed_tokens += chunk.rows
        if self._speculation.is_on:
            self.cache.flush()  # The drafts may have taken blocks that must be cleared.
        self.heads.switch()
        results = self.runner.run(chunks, mode, temperatures)
        self._steps += 1
        return results

    def _collect(self, chunks: list[Chunk], results: StepResults) -> None:
        """Give each request its rows of a step, and then tell the scheduler what they made of them."""
        batch = assemble(chunks, self._speculation.decoder_tokens)
        changes = Changes()
        errors: dict[Request, Exception] = {}
        for step in batch.steps:
            for entry, rows in step:
                request = self._owners[entry.sequence]
                if request not in errors:
                    try:
                        request.take(entry, rows, results, changes)
                    except Exception as error:
                        errors[request] = error
        self._generated_tokens += changes.tokens
        self._scheduler.commit(self._speculation.keep_accepted(chunks, batch.entries, changes.accepted, results))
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
        self._loading.pop(request, None)
        self.adapters.let_go(request.adapter)
        request.finish(error)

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
