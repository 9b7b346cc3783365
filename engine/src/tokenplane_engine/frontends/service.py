"""Opens the models and adapters that a server or a batch job offers, and starts requests on them by name."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import attrs

from tokenplane import InvalidInputError, PluginError, TokenplaneError, checks, find_backend
from tokenplane_engine.frontends.openai.answer import Answer, Json
from tokenplane_engine.frontends.openai.context import RequestContext
from tokenplane_engine.frontends.openai.errors import ApiError, as_api_error, stopped_error
from tokenplane_engine.frontends.openai.served_adapters import ServedAdapters
from tokenplane_engine.frontends.openai.template_faults import find_template_fault, is_from_template
from tokenplane_engine.frontends.routes import ROUTES
from tokenplane_engine.llm import LLM, Internals
from tokenplane_engine.models.tasks import Task
from tokenplane_engine.scheduling.sequence import RequestGroup

_SHARED_SETTINGS = ("threads", "fallback")
_DEVICE_SETTINGS = ("backend", "backend_options")
"""These two kinds of setting reach the side models too. The others describe the main model."""


class _Kind(NamedTuple):
    """Holds the words for the models of one task."""

    name: str
    route: str
    remedy: str


_KINDS: dict[Task, _Kind] = {
    "generate": _Kind("a model that generates text", "/v1/chat/completions", "give one as MODEL"),
    "embed": _Kind("an embedding model", "/v1/embeddings", "give one with --embedding-model"),
    "score": _Kind("a reranker", "/v1/rerank", "give one with --rerank-model"),
}


@attrs.frozen(kw_only=True)
class SideModel:
    """Describes an embedding model or a reranker that is served beside the main model."""

    name: str
    """What requests call it."""
    model: str
    task: Task
    revision: str | None = None
    backend: str | None = None
    """None: the main model's, with its options."""


@attrs.frozen(kw_only=True)
class ServiceConfig:
    """What a `Service` opens. It can be sent to another process."""

    model: str
    settings: Mapping[str, Any] = attrs.field(factory=dict)
    """`LLM`'s keywords."""
    name: str | None = None
    """What requests call the model. None: `model` as it was given."""
    adapters: Mapping[str, str] = attrs.field(factory=dict)
    """The folder or hub name of each adapter, under the name that requests use."""
    side_models: tuple[SideModel, ...] = ()

    def __attrs_post_init__(self) -> None:
        name = self.name or self.model
        checks.require(name not in self.adapters, f"an adapter cannot have the model's own name, {name}")
        names = [name, *self.adapters]
        for side in self.side_models:
            checks.require(side.name not in names, f"two models have the name {side.name}: give one as NAME=MODEL")
            names.append(side.name)


class Service:
    """Answers requests with a main model, its adapters and any side models. Any thread may use it.

    A request picks from the names that were given at the start, and never names a file.
    """

    def __init__(self, config: ServiceConfig) -> None:
        self.name = config.name or config.model
        self._created = int(time.time())
        settings = dict(config.settings)
        with ExitStack() as guard:
            self.adapters = adapters = guard.enter_context(closing(ServedAdapters(config.adapters)))
            if adapters.names and not settings.get("max_lora_rank"):
                settings["max_lora_rank"] = adapters.largest_rank()
            if config.side_models and settings.get("backend", "auto") == "auto":  # Choose, and warn, only once.
                settings["backend"] = find_backend("auto").name
            # These open first, because the main model sizes its KV cache from the memory that is left.
            sides: dict[str, LLM] = {}
            with _explaining_shared_device(sides):
                for side in config.side_models:
                    sides[side.name] = guard.enter_context(_open_side(side, settings))
                self.llm = guard.enter_context(LLM(config.model, **settings))
            adapters.start(self.llm)
            self._resources = guard.pop_all()
        self.engines = {self.name: self.llm, **sides}
        """Each model under its served name, with the main one first."""
        self.names = (self.name, *adapters.names, *sides)
        """Every name that a request may give."""

    @property
    def failure(self) -> TokenplaneError | None:
        """The error that has stopped one of the engines, or None while all run."""
        return next((llm.failure for llm in self.engines.values() if llm.failure), None)

    @property
    def takes_pictures(self) -> bool:
        """Whether the main model's conversations may hold pictures."""
        return self.llm.task == "generate" and Internals.of(self.llm).chat_template.takes_pictures

    def chosen_name(self, path: str, body: Any) -> str | None:
        """Return the served name that a body chooses, even one that is invalid. None if it chooses none of them."""
        if not isinstance(body, dict):
            return None
        name = body.get("model")
        if name is None:
            return next(iter(self._names_for(ROUTES[path].task)), None)
        return name if name in self.names else None

    def models(self) -> list[Json]:
        """Return the entries of `/v1/models`: the main model, its adapters, and then the side models."""
        return [self.describe(name) for name in self.names]

    def describe(self, name: str) -> Json:
        """Return the entry of one model or adapter, or raise a 404."""
        if name not in self.names:
            known = ", ".join(self.names)
            raise ApiError(404, f"there is no model {name!r:.80}: use one of {known}", "model", "model_not_found")
        llm = self._engine_of(name)
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "tokenplane",
            "parent": self.name if name in self.adapters.names else None,
            "task": llm.task,
            "max_model_len": llm.max_model_len,
            "commit": None if name in self.adapters.names else llm.commit,
        }

    def submit(
        self,
        path: str,
        body: Any,
        notify: Callable[[], object] | None = None,
        *,
        caller: str = "",
        group: RequestGroup | None = None,
    ) -> Answer:
        """Start a request, or raise `ApiError`. The other arguments are as in `RequestContext`."""
        route = ROUTES.get(path)
        if route is None:
            raise ApiError(404, f"there is no route {path!r:.80}: use {' or '.join(ROUTES)}", code="unknown_url")
        checked = route.read(route.body, body)
        name = self._choose(checked.model, route.task)
        llm = self._engine_of(name)
        try:
            lora = self.adapters.lora(name)
            context = RequestContext(model=name, llm=llm, lora=lora, caller=caller, notify=notify, group=group)
            return route.start(checked, context)
        except TokenplaneError as error:
            refusal = _start_error(llm, error)
            if refusal is error:
                raise
            raise refusal from error

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Service:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _engine_of(self, name: str) -> LLM:
        return self.llm if name in self.adapters.names else self.engines[name]

    def _names_for(self, task: Task | None) -> list[str]:
        return [name for name in self.names if task in (None, self._engine_of(name).task)]

    def _choose(self, name: str | None, task: Task | None) -> str:
        """Return `name`, or for None the first model with this task. Refuse a model that is unknown or has another."""
        fitting = self._names_for(task)
        if name in fitting:
            return name
        if name is None and fitting:
            return fitting[0]
        wanted = _KINDS[task or "generate"]
        remedy = f"use {' or '.join(fitting)}" if fitting else f"none is served, so {wanted.remedy}"
        message = f"this route needs {wanted.name}: {remedy}"
        if name is not None:
            found = _KINDS[self.describe(name)["task"]]
            message = f"{name} is {found.name}, for {found.route}, and {message}"
        raise ApiError(400, message, "model", "wrong_kind_of_model")


@contextmanager
def _explaining_shared_device(opened: Mapping[str, LLM]) -> Iterator[None]:
    """Add the remedy to the error of a backend, such as ttnn, that gives a device to only one model."""
    try:
        yield
    except PluginError as error:
        if not opened:
            raise
        remedy = "If this backend gives a device to only one model, add --retrieval-backend cpu"
        raise PluginError(f"{error}. {remedy}") from error


def _open_side(side: SideModel, settings: Mapping[str, Any]) -> LLM:
    shared = {name: settings[name] for name in _SHARED_SETTINGS if name in settings}
    if side.backend:
        shared["backend"] = side.backend
    else:
        shared |= {name: settings[name] for name in _DEVICE_SETTINGS if name in settings}
    wanted = _KINDS[side.task].name
    try:
        llm = LLM(side.model, revision=side.revision, runner="pooling", **shared)
    except TokenplaneError as error:
        raise type(error)(f"cannot open {side.name} as {wanted}: {error}") from error
    if llm.task != side.task:
        llm.close()
        reason = "it has no head that scores a pair of texts" if side.task == "score" else "it is a reranker"
        raise InvalidInputError(f"cannot open {side.name} as {wanted}: {reason}")
    return llm


def _start_error(llm: LLM, error: TokenplaneError) -> ApiError:
    """Return the error for a request that did not start, with the blame where it belongs."""
    if llm.failure:
        return stopped_error(llm.failure)
    if is_from_template(error) and (fault := find_template_fault(Internals.of(llm).chat_template)):
        return fault
    return as_api_error(error)
