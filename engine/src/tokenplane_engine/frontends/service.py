"""A model and its adapters under the names that requests use."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any

import attrs

from tokenplane import TokenplaneError, checks
from tokenplane_engine.frontends.openai.answer import Answer, Json
from tokenplane_engine.frontends.openai.context import RequestContext
from tokenplane_engine.frontends.openai.errors import ApiError, as_api_error, stopped_error
from tokenplane_engine.frontends.openai.served_adapters import ServedAdapters
from tokenplane_engine.frontends.openai.template_faults import find_template_fault, is_from_template
from tokenplane_engine.frontends.routes import ROUTES
from tokenplane_engine.llm import LLM, Internals
from tokenplane_engine.scheduling.sequence import RequestGroup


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

    def __attrs_post_init__(self) -> None:
        name = self.name or self.model
        checks.require(name not in self.adapters, f"an adapter cannot have the model's own name, {name}")


class Service:
    """Answers OpenAI requests with one model and its adapters. Any thread may use it.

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
            self.llm = guard.enter_context(LLM(config.model, **settings))
            adapters.start(self.llm)
            self._resources = guard.pop_all()

    @property
    def failure(self) -> TokenplaneError | None:
        return self.llm.failure

    @property
    def engines(self) -> dict[str, LLM]:
        """Each model, under its served name."""
        return {self.name: self.llm}

    @property
    def names(self) -> tuple[str, ...]:
        """Every name that a request may give."""
        return (self.name, *self.adapters.names)

    def chosen_name(self, path: str, body: Any) -> str | None:
        """Return the served name that a body chooses, even one that is invalid. None if it chooses none of them."""
        name = body.get("model") if isinstance(body, dict) else None
        return name if name in self.names else None

    def models(self) -> list[Json]:
        """Return the entries of `/v1/models`: the model, and then each adapter."""
        return [self.describe(name) for name in (self.name, *self.adapters.names)]

    def describe(self, name: str) -> Json:
        """Return the entry of one model or adapter, or raise a 404."""
        if name != self.name and name not in self.adapters.names:
            known = ", ".join([self.name, *self.adapters.names])
            raise ApiError(404, f"there is no model {name!r:.80}: use one of {known}", "model", "model_not_found")
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "tokenplane",
            "parent": self.name if name in self.adapters.names else None,
            "max_model_len": self.llm.max_model_len,
            "commit": self.llm.commit if name == self.name else None,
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
        llm = self.llm
        checked = route.read(route.body, body)
        name = self.name if checked.model is None else checked.model
        self.describe(name)  # Refuses an unknown name.
        try:
            lora = self.adapters.lora(name)
            context = RequestContext(model=name, llm=llm, lora=lora, caller=caller, notify=notify, group=group)
            return route.start(checked, context)
        except TokenplaneError as error:
            refusal = _start_error(llm, body, error)
            if refusal is error:
                raise
            raise refusal from error

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Service:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _start_error(llm: LLM, body: Json, error: TokenplaneError) -> ApiError:
    """Return the error for a request that did not start, with the blame where it belongs."""
    if llm.failure:
        return stopped_error(llm.failure)
    if is_from_template(error):
        with_tools = bool(body.get("tools") or body.get("functions"))
        if fault := find_template_fault(Internals.of(llm).chat_template, with_tools=with_tools):
            return fault
    return as_api_error(error)
