"""One step after another: schedule, guess, run, decode. It has no thread of its own."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack

from tokenplane import Device, DeviceLostError, TokenplaneError
from tokenplane_engine.decoding.batch import assemble
from tokenplane_engine.decoding.strategy import Changes
from tokenplane_engine.outputs import Stats
from tokenplane_engine.running.kv_cache import KVCache
from tokenplane_engine.running.lm_heads import LMHeads
from tokenplane_engine.running.runner import Runner
from tokenplane_engine.running.shapes import SamplingMode
from tokenplane_engine.running.state_cache import StateCache
from tokenplane_engine.runtime.request import Request
from tokenplane_engine.scheduling.adapters import Adapters
from tokenplane_engine.scheduling.groups import RequestGroup
from tokenplane_engine.scheduling.scheduler import Scheduler
from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence
from tokenplane_engine.speculation.interface import Speculation


class Engine:
    """A failure ends the requests that it touches. Only a lost device is raised."""

    def __init__(
        self,
        device: Device,
        cache: KVCache,
        states: StateCache,
        heads: LMHeads,
        scheduler: Scheduler,
        runner: Runner,
        adapters: Adapters,
        guessing: Speculation,
    ) -> None:
        self.cache = cache
        self.heads = heads
        self.runner = runner
        self.adapters = adapters
        self._device = device
        self._scheduler = scheduler
        self._states = states
        self._guessing = guessing
        self._owners: dict[TokenSequence, Request] = {}
        self._loading: dict[Request, None] = {}  # They join the scheduler once their adapter is on the host.
        self._steps = self._computed_tokens = self._generated_tokens = 0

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
            self._run(chunks, requests)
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
            prefix_hit_tokens=scheduler.prefix_hit_tokens,
            preemptions=scheduler.preemptions,
            trace_captures=runner.captures,
            trace_replays=runner.replays,
            trace_misses=runner.misses,
            fallbacks=sum(self._device.fallbacks.values()),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._loading),
            total_blocks=scheduler.pool.size,
            free_blocks=scheduler.pool.available,
            drafted_tokens=self._guessing.drafted,
            accepted_tokens=self._guessing.accepted,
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
        try:
            while scheduler.copies:
                self.cache.copy_page(*scheduler.copies.pop(0))
            while scheduler.states.copies:
                self._states.copy_slot(*scheduler.states.copies.pop(0))
        except Exception as error:
            self._fail([self._owners[sequence] for sequence in scheduler.running], error)
            return []
        return chunks

    def _run(self, chunks: list[Chunk], requests: list[Request]) -> None:
        guessing, path, temperatures = self._guessing, SamplingMode.LOGITS, []
        self.heads.switch()
        chunks = guessing.extend(chunks, (request.strategy for request in requests))
        for chunk, request in zip(chunks, requests, strict=True):
            sampler = request.strategy.sampler(chunk.sequence)
            path = max(path, sampler.mode)
            temperatures += [sampler.rule.temperature] * chunk.outputs
            self._computed_tokens += chunk.rows
        results = self.runner.run(chunks, path, temperatures)
        self._steps += 1

        batch, changes = assemble(chunks, guessing.decoder_tokens), Changes()
        errors: dict[Request, Exception] = {}
        for step in batch.steps:
            for slot, rows in step:
                if (request := self._owners[slot.sequence]) not in errors:
                    try:
                        request.take(slot, rows, results, changes)
                    except Exception as error:
                        errors[request] = error
        self._generated_tokens += changes.tokens
        self._scheduler.commit(guessing.settle(chunks, batch.slots, changes.accepted, results))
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

    def _finish(self, request: Request, error: TokenplaneError | None = None) -> list[int]:
        """Release all that a request holds, give it its outcome, and return the pages that became free."""
        pages = []
        while request.sequences:
            sequence, _ = request.sequences.popitem()
            del self._owners[sequence]
            pages += self._scheduler.remove(sequence, spoiled=error is not None)
        self._loading.pop(request, None)
        self.adapters.let_go(request.adapter)
        request.finish(error)
        return pages

    def _fail(self, requests: Iterable[Request], error: Exception) -> None:
        if isinstance(error, DeviceLostError):
            raise error
        for request in requests:
            if request.sequences:
                self.cache.scrub(
                    self._finish(request, as_tokenplane_error(error, f"a step on {self._device.name} failed"))
                )


def as_tokenplane_error(error: BaseException, context: str) -> TokenplaneError:
    if isinstance(error, TokenplaneError):
        return error
    wrapped = TokenplaneError(f"{context}: {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
