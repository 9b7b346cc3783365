"""Answers `/v1/embeddings`."""

import base64
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag

from tokenplane import Array
from tokenplane_engine.frontends.openai.answer import Json
from tokenplane_engine.frontends.openai.context import RequestContext
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.schema import Tokens
from tokenplane_engine.frontends.retrieval.pooled_answer import (
    MAX_INPUTS,
    PooledAnswer,
    Truncation,
    check_total_length,
)
from tokenplane_engine.llm import Internals, submit_embed
from tokenplane_engine.runtime.pooling.request import PoolingHandle
from tokenplane_engine.text.tokenizer import Tokenizer


def _kind_of_input(value: Any) -> str:
    """Choose one side of the union, so that a validation error speaks only of what the client meant."""
    if not isinstance(value, list):
        return "<text>"
    if not value or isinstance(value[0], str):
        return "<texts>"
    return "<lists of ids>" if isinstance(value[0], list) else "<ids>"


_SEVERAL = Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)
_Input = Annotated[
    Annotated[str, Tag("<text>")]
    | Annotated[list[str], _SEVERAL, Tag("<texts>")]
    | Annotated[Tokens, Tag("<ids>")]
    | Annotated[list[Tokens], _SEVERAL, Tag("<lists of ids>")],
    Discriminator(_kind_of_input),
]


class EmbeddingBody(BaseModel):
    """Holds a request to `/v1/embeddings`."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid")

    model: str | None = None
    input: _Input
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    user: str | None = None
    # These go beyond OpenAI's API:
    truncate_prompt_tokens: Truncation | None = None
    prompt_name: str | None = None
    add_special_tokens: bool = True


class Embeddings(PooledAnswer):
    """Formats the vectors of one request."""

    def __init__(self, handle: PoolingHandle, model: str, *, as_base64: bool) -> None:
        super().__init__(handle)
        self._model = model
        self._as_base64 = as_base64

    def response(self) -> Json:
        items = (
            {"object": "embedding", "index": index, "embedding": self._encode(vector)}
            for index, vector in enumerate(self.rows())
        )
        usage = {"prompt_tokens": self.tokens, "total_tokens": self.tokens}
        return {"object": "list", "model": self._model, "data": items, "usage": usage}

    def _encode(self, vector: Array) -> Any:
        if self._as_base64:
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


def start_embedding(body: EmbeddingBody, context: RequestContext) -> Embeddings:
    """Start a request to `/v1/embeddings`."""
    given: Any = body.input
    is_one = _kind_of_input(given) in ("<text>", "<ids>")
    inputs = [given] if is_one else given
    check_total_length(sum(map(len, inputs)), "the characters or token ids of the inputs", "input")
    if isinstance(inputs[0], str):
        if not body.add_special_tokens:
            message = "add_special_tokens can be false only for token ids: a text always gets the model's own"
            raise ApiError(400, message, "add_special_tokens", "unsupported_value")
    elif body.add_special_tokens:
        _refuse_foreign_ids(inputs, Internals.of(context.llm).tokenizer)
    handle = submit_embed(
        context.llm,
        inputs,
        dimensions=body.dimensions,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        prompt_name=body.prompt_name,
        notify=context.notify,
        group=context.group,
    )
    return Embeddings(handle, context.model, as_base64=body.encoding_format == "base64")


def _refuse_foreign_ids(inputs: list[list[int]], tokenizer: Tokenizer) -> None:
    """Refuse ids that lack the special tokens which this model's tokenizer puts around every text.

    Some clients tokenise with OpenAI's tiktoken, whatever the model. Their ids would give meaningless vectors.
    """
    if not tokenizer.size:  # A model with no tokenizer takes only ids.
        return
    around = tokenizer.encode("")
    starts_with_special = bool(around) and tokenizer.encode("a")[0] == around[0]
    before = around[:1] if starts_with_special else []
    after = around[len(before) :][-1:]
    for index, ids in enumerate(inputs):
        is_framed = ids[: len(before)] == before and ids[len(ids) - len(after) :] == after
        if ids and not is_framed:
            frame = ", ".join(map(str, [*before, "...", *after]))
            message = (
                f"input {index} is token ids that do not come from this model's tokenizer, which gives [{frame}]. "
                "Send text: in LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False. "
                "To embed these very ids, set add_special_tokens to false"
            )
            raise ApiError(400, message, "input", "foreign_token_ids")
