"""The loop's body: schedule a step, and run it. The worker owns the thread that calls it."""

from contextlib import ExitStack

from tokenplane import Device, TokenplaneError, WarmupConfig
from tokenplane_engine.caches.cache import Cache
from tokenplane_engine.decoding.device_sampler import DeviceSampler
from tokenplane_engine.outputs import Stats
from tokenplane_engine.running.lm_heads import LMHeads
from tokenplane_engine.running.pinned_results import PinnedResults
from tokenplane_engine.running.runner import Runner
from tokenplane_engine.runtime.picture_queue import PictureQueue
from tokenplane_engine.runtime.pipeline import Pipeline
from tokenplane_engine.runtime.prompt_pictures import PictureIntake
from tokenplane_engine.runtime.request import Request
from tokenplane_engine.runtime.roster import Roster
from tokenplane_engine.scheduling.adapters import Adapters
from tokenplane_engine.scheduling.schedule import Schedule
from tokenplane_engine.scheduling.scheduler import Scheduler
from tokenplane_engine.scheduling.sequence import RequestGroup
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
        sampler: DeviceSampler | None,
        *,
        overlaps: bool,
        picture_intake: PictureIntake,
        pictures: PictureQueue | None,
    ) -> None:
        """Without a `sampler`, the host samples. If it `overlaps` steps, one may be in flight between two calls."""
        self.cache = cache
        self.heads = heads
        self.runner = runner
        self.adapters = adapters
        self.sampler = sampler
        self.picture_intake = picture_intake
        self.scheduler = scheduler
        """It is public for a tool that runs the steps itself, in place of `step`."""
        self._device = device
        self._pictures = pictures
        self._roster = Roster(scheduler, adapters, pictures, device.name)
        self._pipeline = Pipeline(
            roster=self._roster,
            scheduler=scheduler,
            cache=cache,
            heads=heads,
            runner=runner,
            speculation=speculation,
            sampler=sampler,
            pinned=PinnedResults(device) if overlaps else None,
        )

    @property
    def busy(self) -> bool:
        return bool(self._roster.owners or self._pipeline.in_flight or (self._pictures and self._pictures.has_work))

    def add(self, requests: list[Request], group: RequestGroup) -> None:
        for request in requests:
            self._roster.add(request, group)

    def cancel(self, requests: list[Request]) -> None:
        for request in requests:
            if request.sequences:
                request.strategy.cancel()
                self._roster.finish(request)
        self._pipeline.forget()

    def step(self) -> None:
        pipeline = self._pipeline
        if self._roster.loading:
            self._roster.start_loaded()
        if self._pictures and self._pictures.has_work:
            self._run_tower(self._pictures)
        if not pipeline.repeat():
            if schedule := self._schedule():
                pipeline.run(schedule)
            else:
                pipeline.drain()
        if not self._roster.owners:
            pipeline.forget()

    def warm_up(self, config: WarmupConfig) -> None:
        self._pipeline.drain()
        self._pipeline.forget()
        if self._pictures:
            self._pictures.load_tower()
        if self.sampler:
            self.sampler.warm_up()
        self.runner.warm_up(config, self.sampler.prepare if self.sampler else None)

    def abandon(self, error: TokenplaneError) -> None:
        """End every request with `error`, without touching the device."""
        for request in dict.fromkeys(self._roster.owners.values()):
            self._roster.finish(request, error)

    def stats(self) -> Stats:
        scheduler, runner, pipeline = self.scheduler, self.runner, self._pipeline
        return Stats(
            steps=pipeline.steps,
            computed_tokens=pipeline.computed_tokens,
            generated_tokens=pipeline.generated_tokens,
            prefix_hit_tokens=scheduler.allocator.prefix_hit_tokens,
            preemptions=scheduler.preemptions,
            trace_captures=runner.captures,
            trace_replays=runner.replays,
            trace_misses=runner.misses,
            fallbacks=sum(self._device.fallbacks.values()),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len({*self._roster.loading, *self._roster.in_tower}),
            total_blocks=scheduler.allocator.total_blocks,
            free_blocks=scheduler.allocator.free_blocks,
            drafted_tokens=pipeline.speculation.drafted,
            accepted_tokens=pipeline.speculation.accepted,
            **self.adapters.counts()._asdict(),
        )

    def close(self) -> None:
        with ExitStack() as steps:
            steps.callback(self._device.close)
            steps.callback(self.runner.close)
            if self._pictures:
                steps.callback(self._pictures.close)
            self.adapters.close()

    def _run_tower(self, pictures: PictureQueue) -> None:
        scheduler = self.scheduler
        is_idle = not (scheduler.running or scheduler.waiting or self._pipeline.in_flight)
        self._roster.start_seen(pictures.advance(scheduler_is_full=bool(scheduler.waiting), may_wait=is_idle))

    def _schedule(self) -> Schedule | None:
        """Return the next step, with the cache made ready for it. None if there is nothing to run."""
        scheduler = self.scheduler
        try:
            schedule = scheduler.schedule()
            if not (schedule.sequences or self._pipeline.in_flight):
                self.adapters.wait()
        except Exception as error:  # Only moving an adapter for a waiting sequence touches the device.
            self._roster.fail([scheduler.last_tried] if scheduler.last_tried else [], error)
            return None
        try:
            self.cache.flush()
        except Exception as error:  # The copies that were lost were for the running sequences.
            self._roster.fail(scheduler.running, error)
            return None
        return self.heads.select(schedule) if schedule.sequences else None
