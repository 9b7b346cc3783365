"""Lists the routes that take a JSON body. The server, its schemas and batch jobs all follow this table."""

from collections.abc import Callable
from typing import Any

import attrs
from pydantic import BaseModel

from tokenplane_engine.frontends.anthropic.errors import error_body as anthropic_error
from tokenplane_engine.frontends.anthropic.request import count_tokens, start_message
from tokenplane_engine.frontends.anthropic.schema import CountTokensBody, MessagesBody
from tokenplane_engine.frontends.openai.answer import Answer, Json
from tokenplane_engine.frontends.openai.context import RequestContext
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.generation import start_chat, start_completion
from tokenplane_engine.frontends.openai.schema import ChatBody, CompletionBody, read_body
from tokenplane_engine.frontends.openai.tokenizing import DetokenizeBody, TokenizeBody, start_detokenize, start_tokenize
from tokenplane_engine.frontends.responses.request import start_response
from tokenplane_engine.frontends.responses.schema import ResponsesBody
from tokenplane_engine.frontends.retrieval.embeddings import EmbeddingBody, start_embedding
from tokenplane_engine.frontends.retrieval.rerank import RerankBody, start_rerank
from tokenplane_engine.models.tasks import Task


def _openai_error(error: ApiError) -> Json:
    return error.body


@attrs.frozen(kw_only=True)
class Route:
    """Describes one route."""

    body: type[BaseModel]
    """It has the field `model`. Where that may be None, None chooses the first model that has the route's task."""
    start: Callable[[Any, RequestContext], Answer]
    """Starts a request from its checked body. It runs on a thread, and may raise any `TokenplaneError`."""
    task: Task | None = "generate"
    """The `LLM.task` that the model must have, or None if any model will do."""
    read: Callable[[Any, Any], Any] = read_body
    """Checks parsed JSON as a `body`, or raises `ApiError`."""
    error_body: Callable[[ApiError], Json] = _openai_error
    names_events: bool = False
    """Whether a stream names each event by its chunk's `type`. Otherwise events have no names, and `[DONE]` ends it."""


_RERANK = Route(body=RerankBody, start=start_rerank, task="score")

ROUTES = {
    "/v1/chat/completions": Route(body=ChatBody, start=start_chat),
    "/v1/completions": Route(body=CompletionBody, start=start_completion),
    "/v1/embeddings": Route(body=EmbeddingBody, start=start_embedding, task="embed"),
    "/v1/rerank": _RERANK,
    "/v2/rerank": _RERANK,  # Cohere's client calls this one, and LiteLLM's provider for vLLM may call the next.
    "/rerank": _RERANK,
    "/tokenize": Route(body=TokenizeBody, start=start_tokenize, task=None),
    "/detokenize": Route(body=DetokenizeBody, start=start_detokenize, task=None),
    "/v1/responses": Route(body=ResponsesBody, start=start_response, names_events=True),
    "/v1/messages": Route(body=MessagesBody, start=start_message, error_body=anthropic_error, names_events=True),
    "/v1/messages/count_tokens": Route(body=CountTokensBody, start=count_tokens, error_body=anthropic_error),
}


def error_body(path: str, error: ApiError) -> Json:
    """Return the body that reports `error` at this path. An unknown path gets the format of the route above it."""
    for known, route in ROUTES.items():
        if path == known or path.startswith(f"{known}/"):
            return route.error_body(error)
    return error.body
