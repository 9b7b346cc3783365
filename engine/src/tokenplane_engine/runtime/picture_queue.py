"""Takes requests' pictures through the vision tower, a few layers between two of the engine's steps."""

import logging
import time
from collections import deque
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress

import attrs
import numpy as np

from tokenplane import Array, DeviceLostError, TokenplaneError
from tokenplane_engine.pictures.feature_cache import FeatureCache
from tokenplane_engine.pictures.picture import Picture
from tokenplane_engine.pictures.processor import PictureProcessor
from tokenplane_engine.runtime.request import Request
from tokenplane_engine.runtime.tower import Tower
from tokenplane_engine.scheduling.embedded import NO_ROWS
from tokenplane_engine.scheduling.sequence import RequestGroup

TURN_SECONDS = 0.05
"""After this long, the tower stops at its next pause, and the language model takes a step."""
_MAX_STARTED = 4
"""So many requests hold a decoded picture. The others wait for a place."""
_MAX_HELD_BYTES = 1 << 30
"""While requests hold so many features and some wait for the scheduler, no other request starts."""
_MAX_UNFINISHED_BYTES = 1 << 29
"""While the requests in the queue hold so many features, each keeps its place until its last picture."""
_DECODING_THREADS = 2
_IDLE_WAIT_SECONDS = 0.01

Outcomes = dict[Request, Exception | None]

log = logging.getLogger("tokenplane")


@attrs.define(eq=False)
class _Job:
    """One request's way through the tower."""

    request: Request
    features: list[Array] = attrs.Factory(list)
    """Of each picture that is done."""
    tiles: Future[list[Array]] | None = None
    """Of the next picture, once a thread has been asked to cut it."""
    tile_features: list[Array] = attrs.Factory(list)

    @property
    def group(self) -> RequestGroup:
        return self.request.prompt.group

    @property
    def picture(self) -> Picture:
        return self.request.pictures[len(self.features)]

    @property
    def is_done(self) -> bool:
        return len(self.features) == len(self.request.pictures)


class PictureQueue:
    """Callers take turns at the tower, a tile each. Only the engine's thread may use it.

    Each tile is a step of its own, so its features do not depend on what else is queued.
    """

    def __init__(self, tower: Tower, processor: PictureProcessor, cache: FeatureCache) -> None:
        self._tower = tower
        self._cache = cache
        self._processor = processor
        self._waiting: dict[RequestGroup, deque[_Job]] = {}
        self._started: list[_Job] = []
        self._jobs: dict[Request, _Job] = {}
        self._running: tuple[_Job, Generator[None, None, Array]] | None = None
        self._held_bytes: dict[Request, int] = {}
        self._threads = ThreadPoolExecutor(_DECODING_THREADS, "tokenplane-pictures")

    def add(self, request: Request) -> None:
        self._jobs[request] = job = _Job(request)
        self._waiting.setdefault(job.group, deque()).append(job)

    def remove(self, request: Request) -> None:
        """Forget a request that has ended, wherever it is. It does not touch the device."""
        if self._held_bytes.pop(request, None) and request.prompt.embedded:
            request.prompt.embedded.rows = NO_ROWS  # Its caller may keep the request for long.
        job = self._jobs.pop(request, None)
        if job is None:
            return
        if job in self._started:
            self._started.remove(job)
            if job.tiles:
                job.tiles.cancel()
        else:
            self._take_waiting(job)

    def advance(self, *, scheduler_is_full: bool, may_wait: bool) -> Outcomes:
        """Work for one turn. Return the requests that now have their features, and the error of each that failed."""
        outcomes: Outcomes = {}
        deadline = time.monotonic() + TURN_SECONDS
        if self._running and self._running[0].request not in self._jobs:
            self._stop_tile()
        if not (scheduler_is_full and sum(self._held_bytes.values()) > _MAX_HELD_BYTES):
            self._start_waiting()
        while not outcomes and (job := self._next_job()):
            try:
                self._work_on(job)
                if job.is_done:
                    self._deliver(job)
                    outcomes[job.request] = None
            except DeviceLostError:
                raise
            except Exception as error:
                outcomes[job.request] = error
            if time.monotonic() >= deadline:
                return outcomes
        if may_wait and not outcomes:
            wait([job.tiles for job in self._started if job.tiles], _IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        return outcomes

    @property
    def has_work(self) -> bool:
        """Whether it has a request, or the buffers of a tile whose request has ended."""
        return bool(self._jobs or self._running)

    def load_tower(self) -> None:
        """Load the tower now, and not for the first picture. Text still runs if that fails."""
        if self._running:  # That tile has loaded it, or is doing so.
            return
        try:
            for _ in self._tower.load():
                pass
        except DeviceLostError:
            raise
        except TokenplaneError as error:
            log.warning("%s", error)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._stop_tile()

    def _stop_tile(self) -> None:
        running, self._running = self._running, None
        if running:
            with suppress(Exception):  # If the device is lost, the next step finds that out.
                running[1].close()

    def _start_waiting(self) -> None:
        """Fill the free places, each with the next request of the caller that has the fewest."""
        while self._waiting and len(self._started) < _MAX_STARTED:
            groups = [job.group for job in self._started]
            job = self._waiting[min(self._waiting, key=groups.count)][0]
            self._take_waiting(job)
            self._started.append(job)

    def _take_waiting(self, job: _Job) -> None:
        jobs = self._waiting.pop(job.group)
        jobs.remove(job)
        if jobs:
            self._waiting[job.group] = jobs

    def _next_job(self) -> _Job | None:
        """Return a job that can go on. Those with a picture to look up come first, since that takes no time."""
        if idle := next((job for job in self._started if job.tiles is None), None):
            return idle
        if self._running:
            return self._running[0]
        return next((job for job in self._started if job.tiles and job.tiles.done()), None)

    def _work_on(self, job: _Job) -> None:
        """Do the next small piece of a job."""
        if self._running and self._running[0] is job:
            self._continue_tile(*self._running)
        elif (known := self._cache.get(job.request.cache_salt, job.picture)) is not None:
            self._finish_picture(job, known)
        elif job.tiles is None:
            job.tiles = self._threads.submit(self._processor.tiles, job.picture)
        else:
            self._running = job, self._tower.run(job.tiles.result()[len(job.tile_features)])

    def _continue_tile(self, job: _Job, steps: Generator[None, None, Array]) -> None:
        try:
            return next(steps)
        except StopIteration as finished:
            job.tile_features.append(finished.value)
        self._running = None
        self._started.sort(key=lambda other: other.group is job.group)
        if job.tiles and len(job.tile_features) == len(job.tiles.result()):
            features = _joined(job.tile_features)
            self._cache.put(job.request.cache_salt, job.picture, features)
            self._finish_picture(job, features)
            if not job.is_done:
                self._make_way(job)

    def _make_way(self, job: _Job) -> None:
        """Between two of its pictures, give a job's place to a caller that waits and has none."""
        if self._waiting.keys() <= {other.group for other in self._started}:
            return
        if sum(rows.nbytes for other in self._jobs.values() for rows in other.features) > _MAX_UNFINISHED_BYTES:
            return
        self._started.remove(job)
        later_jobs = self._waiting.pop(job.group, ())
        self._waiting[job.group] = deque([job, *later_jobs])

    def _finish_picture(self, job: _Job, features: Array) -> None:
        job.features.append(features)
        job.tiles = None
        job.tile_features = []

    def _deliver(self, job: _Job) -> None:
        embedded = job.request.prompt.embedded
        assert embedded is not None
        embedded.rows = _joined(job.features)
        self.remove(job.request)
        self._held_bytes[job.request] = embedded.rows.nbytes


def _joined(features: list[Array]) -> Array:
    return features[0] if len(features) == 1 else np.concatenate(features, axis=1)
