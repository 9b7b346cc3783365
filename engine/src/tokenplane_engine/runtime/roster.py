"""The requests that the engine has, and how their sequences fork, end and fail."""

from collections.abc import Iterable, Mapping

from tokenplane import DeviceLostError, TokenplaneError
from tokenplane_engine.runtime.picture_queue import PictureQueue
from tokenplane_engine.runtime.request import Request
from tokenplane_engine.scheduling.adapters import Adapters
from tokenplane_engine.scheduling.scheduler import Scheduler
from tokenplane_engine.scheduling.sequence import RequestGroup, TokenSequence


class Roster:
    """Knows whose each sequence is, and keeps the scheduler and the adapter cache in step with that."""

    def __init__(self, scheduler: Scheduler, adapters: Adapters, pictures: PictureQueue | None, backend: str) -> None:
        self.owners: dict[TokenSequence, Request] = {}
        self.loading: dict[Request, None] = {}
        """The requests that join the scheduler once their adapter is on the host."""
        self.in_tower: set[Request] = set()
        """The requests that join it once the tower has seen their pictures. A request may be in both."""
        self.version = 0
        """It changes whenever a sequence comes or goes."""
        self._scheduler = scheduler
        self._adapters = adapters
        self._pictures = pictures
        self._backend = backend

    def add(self, request: Request, group: RequestGroup) -> None:
        request.prompt.group = group
        try:
            ready = self._adapters.hold(request.adapter)
        except TokenplaneError as error:
            return request.finish(error)
        self._adopt(request, request.prompt)
        if not ready:
            self.loading[request] = None
        if request.pictures and self._pictures:
            self.in_tower.add(request)
            self._pictures.add(request)
        self._start_if_ready(request)

    def start_loaded(self) -> None:
        """Give the scheduler the requests whose adapters have arrived."""
        for adapter, error in self._adapters.finish_loads().items():
            for request in [request for request in self.loading if request.adapter == adapter]:
                del self.loading[request]
                self._start_if_ready(request)
                if error:
                    self.fail([request.prompt], error)

    def start_seen(self, outcomes: Mapping[Request, Exception | None]) -> None:
        """Give the scheduler the requests whose pictures have been through the tower, and end those that failed."""
        for request, error in outcomes.items():
            if error:
                self.fail([request.prompt], error)
            else:
                self.in_tower.remove(request)
                self._start_if_ready(request)

    def branch(self, forks: list[tuple[TokenSequence, TokenSequence]], ended: list[TokenSequence]) -> None:
        """Start the child of each (parent, child), and remove the sequences that have ended."""
        forks = [(parent, child) for parent, child in forks if parent in self.owners]
        ended = [sequence for sequence in ended if sequence in self.owners]
        for parent, child in forks:
            self._adopt(self.owners[parent], child)
        self._scheduler.branch(forks, ended)
        self.version += 1
        for sequence in ended:
            request = self.owners.pop(sequence)
            del request.sequences[sequence]
            if not request.sequences:
                self.finish(request)

    def finish(self, request: Request, error: TokenplaneError | None = None) -> None:
        """Release all that a request holds, and give it its outcome."""
        while request.sequences:
            sequence, _ = request.sequences.popitem()
            del self.owners[sequence]
            self._scheduler.remove(sequence, spoiled=error is not None)
        self.version += 1
        self.loading.pop(request, None)
        if request.pictures and self._pictures:
            self.in_tower.discard(request)
            self._pictures.remove(request)
        self._adapters.let_go(request.adapter)
        request.finish(error)

    def fail(self, sequences: Iterable[TokenSequence], error: Exception) -> None:
        """End the requests that still own any of `sequences`. The error of a lost device is raised instead."""
        if isinstance(error, DeviceLostError):
            raise error
        for sequence in list(sequences):
            if request := self.owners.get(sequence):
                self.finish(request, as_tokenplane_error(error, f"a step on {self._backend} failed"))

    def _start_if_ready(self, request: Request) -> None:
        if request not in self.loading and request not in self.in_tower:
            self._scheduler.add(request.prompt)
            self.version += 1

    def _adopt(self, request: Request, sequence: TokenSequence) -> None:
        self.owners[sequence] = request
        request.sequences[sequence] = None
        self.version += 1


def as_tokenplane_error(error: BaseException, context: str) -> TokenplaneError:
    if isinstance(error, TokenplaneError):
        return error
    wrapped = TokenplaneError(f"{context}: {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
