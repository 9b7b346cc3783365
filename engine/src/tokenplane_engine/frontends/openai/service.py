"""A model and its adapters under the names that requests use."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any

import attrs

from tokenplane import TokenplaneError, checks
from tokenplane_engine.frontends.openai.bounds import within_bounds
from tokenplane_engine.frontends.openai.call import Call, Job, Json
from tokenplane_engine.frontends.openai.chat import ChatJob
from tokenplane_engine.frontends.openai.completions import CompletionJob
from tokenplane_engine.frontends.openai.errors import ApiError, as_api_error
from tokenplane_engine.frontends.openai.schema import Body, ChatBody, CompletionBody, read_body
from tokenplane_engine.frontends.openai.served_adapters import ServedAdapters
from tokenplane_engine.llm import LLM, Internals, submit_together
from tokenplane_engine.scheduling.sequence import RequestGroup

BODIES: dict[str, type[ChatBody | CompletionBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
}
ROUTES = tuple(BODIES)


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
        route: str,
        body: Any,
        notify: Callable[[], object] | None = None,
        *,
        caller: str = "",
        group: RequestGroup | None = None,
    ) -> Call:
        """Start a request, or raise `ApiError`. `notify` is as in `LLM.submit`.

        Requests share cached prefixes only with those of the same `caller`. Those of one `group` get one share of
        the engine between them, and are served in order.
        """
        if route not in ROUTES:
            raise ApiError(404, f"there is no route {route!r:.80}: use {' or '.join(ROUTES)}", code="unknown_url")
        llm = self.llm
        checked = read_body(BODIES[route], body)
        self.describe(checked.model)  # Refuses an unknown name.
        inner = Internals.of(llm)
        try:
            job: Job
            if isinstance(checked, ChatBody):
                job = ChatJob(checked, inner.tokenizer, inner.chat_template)
            else:
                job = CompletionJob(checked, inner.tokenizer, llm.max_model_len)
            salt = _cache_salt(caller, checked)
            handles = submit_together(
                llm,
                [attrs.evolve(prompt, cache_salt=salt) for prompt in job.prompts],
                within_bounds(job.params, len(job.prompts), llm.max_model_len),
                lora=self.adapters.lora(checked.model),
                notify=notify,
                keep_pieces=checked.stream,
                group=group,
            )
        except TokenplaneError as error:
            if llm.failure:
                raise ApiError(503, str(llm.failure)) from error
            raise as_api_error(error) from error
        return Call(checked, job, handles)

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Service:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _cache_salt(caller: str, body: Body) -> str:
    """Hash all that identifies a caller, to keep callers' cached prefixes apart.

    A prefix hit is quick, so its timing would tell one caller what another has asked.
    """
    names = [caller, body.cache_salt, body.user or ""]
    if isinstance(body, ChatBody):
        names += [body.safety_identifier, body.prompt_cache_key]
    return hashlib.sha256(json.dumps({place: name for place, name in enumerate(names) if name}).encode()).hexdigest()
