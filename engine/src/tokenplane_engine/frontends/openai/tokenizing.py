"""Answers `/tokenize` and `/detokenize`, and finds a prompt's tokens without running it."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from tokenplane import InvalidInputError
from tokenplane_engine.frontends.openai.answer import Json, ReadyAnswer
from tokenplane_engine.frontends.openai.chat import ChatJob
from tokenplane_engine.frontends.openai.context import RequestContext
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.schema import ChatBody, Messages, PromptFields, Tokens
from tokenplane_engine.llm import LLM, Internals
from tokenplane_engine.text.prompts import Prompt

MAX_TEXT_BYTES = 1 << 20
"""The limit for a text that does not fit the context. Tokenising takes some hundreds of bytes for each."""
MAX_DECODED_TOKENS = 1 << 18
"""The limit for `/detokenize`, unless the context is longer."""


class TokenizeBody(PromptFields):
    """Holds a request to `/tokenize`: a prompt, or messages with the fields that change a chat's prompt."""

    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: Annotated[bool | None, Field(description="Defaults to true only for a prompt.")] = None
    return_token_strs: bool = False


class DetokenizeBody(BaseModel):
    """Holds a request to `/detokenize`."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid")

    model: str | None = None
    tokens: Tokens


def start_tokenize(body: TokenizeBody, context: RequestContext) -> ReadyAnswer:
    """Answer a request to `/tokenize`."""
    llm = context.llm
    if (body.prompt is None) == (body.messages is None):
        raise ApiError(400, "exactly one of prompt and messages is required", "prompt", "missing_required_parameter")
    chat_fields = {name: getattr(body, name) for name in PromptFields.model_fields if name in body.model_fields_set}
    if body.messages is not None:
        add_special_tokens = bool(body.add_special_tokens)
        chat = ChatBody(
            model=context.model, messages=body.messages, add_special_tokens=add_special_tokens, **chat_fields
        )
        tokens = chat_tokens(llm, chat)
    else:
        for name, value in chat_fields.items():
            if value:
                raise ApiError(400, f"{name} needs messages, and not a prompt", name, "invalid_value")
        tokens = prompt_tokens(llm, Prompt(text=body.prompt, add_special_tokens=body.add_special_tokens is not False))
    spellings = Internals.of(llm).tokenizer.spellings(tokens) if body.return_token_strs else None
    response: Json = {"count": len(tokens), "max_model_len": llm.max_model_len}
    return ReadyAnswer(response | {"tokens": tokens, "token_strs": spellings})


def start_detokenize(body: DetokenizeBody, context: RequestContext) -> ReadyAnswer:
    """Answer a request to `/detokenize`."""
    inner = Internals.of(context.llm)
    limit = max(MAX_DECODED_TOKENS, context.llm.max_model_len)
    if len(body.tokens) > limit:
        raise ApiError(400, f"tokens has over {limit:,} items: send fewer at a time", "tokens", "invalid_value")
    size = inner.tokenizer.size
    if not size:
        raise ApiError(400, "this model has no tokenizer, so its tokens have no text", "model", "unsupported_value")
    if context.llm.task == "generate":  # The model may sample from more tokens. Those have no text.
        size = max(size, inner.model.vocab_size)
    largest = max(body.tokens, default=0)
    if largest >= size:
        raise ApiError(400, f"token id {largest} is not in the vocabulary, 0 to {size - 1}", "tokens", "invalid_value")
    return ReadyAnswer({"prompt": inner.tokenizer.decode(body.tokens)})


def chat_tokens(llm: LLM, body: ChatBody) -> list[int]:
    """Return the tokens of the prompt that this chat request would run, even if they do not fit the context."""
    inner = Internals.of(llm)
    (prompt,) = ChatJob(body, inner.tokenizer, inner.chat_template).prompts
    return prompt_tokens(llm, prompt)


def prompt_tokens(llm: LLM, prompt: Prompt) -> list[int]:
    """Return a prompt's tokens. A text that does not fit the context may have `MAX_TEXT_BYTES`."""
    text = prompt.text
    if text is None:
        return list(prompt.token_ids or ())
    tokenizer = Internals.of(llm).tokenizer
    is_large = len(text.encode(errors="replace")) > MAX_TEXT_BYTES
    if is_large and tokenizer.is_longer_than(text, llm.max_model_len, prompt._chat):
        raise InvalidInputError(
            f"the prompt is too long to count: it does not fit in max_model_len {llm.max_model_len}, and has over "
            f"{MAX_TEXT_BYTES:,} bytes: count it in parts"
        )
    if prompt._chat is None:
        return tokenizer.encode(text, add_special_tokens=prompt.add_special_tokens)
    return tokenizer.encode_chat(text, prompt._chat, add_special_tokens=prompt.add_special_tokens)
