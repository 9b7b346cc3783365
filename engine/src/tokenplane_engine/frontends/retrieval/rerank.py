"""Answers `/v1/rerank`."""

import secrets
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from tokenplane_engine.frontends.openai.answer import Json
from tokenplane_engine.frontends.openai.context import RequestContext
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.schema import Count, TextOr
from tokenplane_engine.frontends.retrieval.pooled_answer import (
    MAX_INPUTS,
    PooledAnswer,
    Truncation,
    check_total_length,
)
from tokenplane_engine.llm import LLM, Internals, submit_score
from tokenplane_engine.runtime.pooling.request import PoolingHandle


class RerankDocument(BaseModel):
    """Holds a document that is given as an object. Its other keys, such as an id, are ignored."""

    model_config = ConfigDict(strict=True, frozen=True)

    text: str


class RerankBody(BaseModel):
    """Holds a request to `/v1/rerank`."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid")

    model: str | None = None
    query: str
    documents: Annotated[list[TextOr[RerankDocument]], Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)]
    top_n: Count = 0
    """0 returns every document."""
    return_documents: bool = True
    truncate_prompt_tokens: Truncation | None = None
    user: str | None = None
    # These are Cohere's:
    max_tokens_per_doc: Annotated[Count, Field(ge=1)] | None = None
    rank_fields: Annotated[list[Literal["text"]], Field(max_length=1)] = []


class Ranking(PooledAnswer):
    """Formats the scores of one request, best first."""

    def __init__(self, handle: PoolingHandle, model: str, top_n: int, texts: list[str] | None) -> None:
        """`texts` are the documents, if they are to be returned."""
        super().__init__(handle)
        self._model = model
        self._top_n = top_n
        self._texts = texts

    def response(self) -> Json:
        scores = self.rows()[:, 0].tolist()
        best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: self._top_n or None]
        return {
            "id": f"rerank-{secrets.token_hex(12)}",
            "model": self._model,
            "results": (self._item(index, scores[index]) for index in best),
            "usage": {"prompt_tokens": self.tokens, "total_tokens": self.tokens},
        }

    def _item(self, index: int, score: float) -> Json:
        item: Json = {"index": index, "relevance_score": score}
        if self._texts:
            item["document"] = {"text": self._texts[index]}
        return item


def start_rerank(body: RerankBody, context: RequestContext) -> Ranking:
    """Start a request to `/v1/rerank`."""
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    length = sum(len(body.query) + len(text) for text in texts)
    check_total_length(length, "the characters of the documents, each with the query,", "documents")
    truncate = body.truncate_prompt_tokens
    if body.max_tokens_per_doc:
        _check_document_limit(texts, body.max_tokens_per_doc, context.llm)
        if truncate is None:
            truncate = -1
    handle = submit_score(
        context.llm, body.query, texts, truncate_prompt_tokens=truncate, notify=context.notify, group=context.group
    )
    return Ranking(handle, context.model, body.top_n, texts if body.return_documents else None)


def _check_document_limit(texts: list[str], limit: int, llm: LLM) -> None:
    """Refuse a `max_tokens_per_doc` that would cut a document shorter than the model's own limit does."""
    if limit >= llm.max_model_len:
        return
    tokenizer = Internals.of(llm).tokenizer
    for index, text in enumerate(texts):
        if len(tokenizer.encode(text, add_special_tokens=False)) > limit:
            message = (
                f"document {index} is longer than max_tokens_per_doc, and a value below this model's limit of "
                f"{llm.max_model_len} cannot cut it: raise it, or use truncate_prompt_tokens"
            )
            raise ApiError(400, message, "max_tokens_per_doc", "unsupported_value")
