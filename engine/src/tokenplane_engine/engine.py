"""One step after another: schedule, run, sample. It has no thread of its own."""

from tokenplane import Device, DeviceLostError, TokenplaneError
from tokenplane_engine.decoding.completion import Completion
from tokenplane_engine.outputs import Stats
from tokenplane_engine.request import Request
from tokenplane_engine.running.kv_cache import KVCache
from tokenplane_engine.running.runner import Runner
from tokenplane_engine.running.shapes import Path
from tokenplane_engine.scheduling.scheduler import Scheduler
from tokenplane_engine.scheduling.sequence import Sequence


class Engine:
    def __init__(self, device: Device, cache: KVCache, scheduler: Scheduler, runner: Runner) -> None:
        self.cache = cache
        self.runner = runner
        self._device = device
        self._scheduler = scheduler
        self._active: dict[Sequence, tuple[Request, Completion]] = {}
        self._steps = self._computed_tokens = self._generated_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self._active)

    def add(self, requests: list[Request]) -> None:
        for request in requests:
            for completion in request.completions:
                self._active[completion.sequence] = (request, completion)
                self._scheduler.add(completion.sequence)

    def cancel(self, requests: list[Request]) -> None:
        for request in requests:
            for completion in request.completions:
                if completion.sequence in self._active:
                    completion.cancel()
                    self._retire(completion.sequence)

    def step(self) -> None:
        """A failure ends the requests that it touches. Only a lost device is raised."""
        chunks = self._scheduler.schedule()
        members = [self._active[chunk.sequence] for chunk in chunks]
        path, temperatures = Path.LOGITS, []
        for chunk, (_, completion) in zip(chunks, members, strict=True):
            path = max(path, completion.sampler.path(chunk.sequence.tokens))
            temperatures += [completion.sampler.rule.temperature] * chunk.outputs
        try:
            results = self.runner.run(chunks, path, temperatures)
        except Exception as error:
            for request, _ in members:
                self._fail(request, error)
            return
        self._scheduler.commit(chunks)
        self._steps += 1
        row = 0
        for chunk, (request, completion) in zip(chunks, members, strict=True):
            self._computed_tokens += chunk.rows
            try:
                if chunk.outputs and request.outcome is None:
                    self._generated_tokens += completion.advance(chunk, results, row)
                    if completion.finish_reason:
                        self._retire(chunk.sequence)
            except Exception as error:
                self._fail(request, error)
            row += chunk.outputs

    def abandon(self, error: TokenplaneError) -> None:
        """End every request with `error`, without touching the device."""
        for sequence, (request, _) in self._active.items():
            self._scheduler.remove(sequence)
            if request.outcome is None:
                request.finish(error)
        self._active.clear()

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
            waiting=len(scheduler.waiting),
            total_blocks=scheduler.pool.size,
            free_blocks=scheduler.pool.available,
        )

    def close(self) -> None:
        try:
            self.runner.close()
        finally:
            self._device.close()

    def _retire(self, sequence: Sequence) -> None:
        request, _ = self._active.pop(sequence)
        self._scheduler.remove(sequence)
        if all(completion.finish_reason for completion in request.completions):
            request.finish()

    def _fail(self, request: Request, error: Exception) -> None:
        if isinstance(error, DeviceLostError):
            raise error
        if request.outcome is not None:
            return
        pages = []
        for completion in request.completions:
            if self._active.pop(completion.sequence, None):
                pages += self._scheduler.remove(completion.sequence, spoiled=True)
        request.finish(as_tokenplane_error(error, f"a step on {self._device.name} failed"))
        self.cache.scrub(pages)


def as_tokenplane_error(error: BaseException, context: str) -> TokenplaneError:
    if isinstance(error, TokenplaneError):
        return error
    wrapped = TokenplaneError(f"{context}: {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
