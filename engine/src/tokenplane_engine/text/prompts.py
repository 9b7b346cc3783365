"""Defines the forms that a prompt may take, and checks and encodes it before any work is done."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from tokenplane import Array, InvalidInputError, checks
from tokenplane_engine.pictures.prompting import PlacedPicture
from tokenplane_engine.text.control_tokens import RenderedChat
from tokenplane_engine.text.tokenizer import Tokenizer


def _array_field(name: str, dtype: type, kinds: str) -> dict[str, Any]:
    """Return the options of a field that keeps a read-only copy of whatever NumPy can read as an array."""

    def convert(given: Any) -> Array | None:
        if given is None:
            return None
        try:
            if isinstance(given, list | tuple):
                given = [np.asarray(part) for part in given]
            array = np.asarray(given)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidInputError(f"{name} is not an array that NumPy can read: {error}") from None
        is_number = array.dtype.kind in kinds or (dtype is np.float32 and array.dtype.name == "bfloat16")
        checks.require(array.ndim and (is_number or not array.size), f"{name} must be an array of {dtype.__name__}")
        with np.errstate(over="ignore"):
            array = array.astype(dtype)
        checks.require(np.isfinite(array).all(), f"{name} must be finite")
        array.flags.writeable = False
        return array

    return {"converter": convert, "eq": attrs.cmp_using(eq=np.array_equal), "hash": False, "repr": False}


@attrs.frozen(kw_only=True)
class Prompt:
    """Holds a prompt as a text, token ids or embeddings, with its options."""

    text: str | None = attrs.field(
        default=None, validator=checks.rule(lambda text: isinstance(text, str), "a string", optional=True)
    )
    token_ids: Sequence[int] | None = None
    add_special_tokens: bool = attrs.field(default=True, validator=checks.flag)
    """Whether the tokenizer may add its BOS to a text."""
    cache_salt: str = attrs.field(default="", validator=checks.rule(lambda salt: isinstance(salt, str), "a string"))
    """Prompts share cached blocks only if their salts are equal."""
    embeddings: Any = attrs.field(default=None, **_array_field("embeddings", np.float32, "fiu"))
    """[rows, hidden size]: the whole prompt, or what stands in place of some of its tokens."""
    embedding_mask: Any = attrs.field(default=None, **_array_field("embedding_mask", np.bool_, "b"))
    """One entry for each token: true where the next row of `embeddings` takes its place. None means everywhere."""
    deepstack: Any = attrs.field(default=None, **_array_field("deepstack", np.float32, "fiu"))
    """[features, rows, hidden size]: feature i is added to those same rows after layer i."""
    positions: Any = attrs.field(default=None, **_array_field("positions", np.int64, "iu"))
    """[3, prompt length]: each token's time, height and width. The output goes on from the largest."""
    _chat: RenderedChat | None = attrs.field(default=None, alias="_chat", repr=False)
    """For a text from a chat template: which parts of it a request wrote, and so are never control tokens."""
    _starts_reply: bool = attrs.field(default=False, alias="_starts_reply", repr=False)
    _pictures: tuple[PlacedPicture, ...] = attrs.field(default=(), alias="_pictures", repr=False)
    """A chat's pictures, in the order of their tokens."""

    def __attrs_post_init__(self) -> None:
        given = (self.text is not None) + (self.token_ids is not None)
        if self.embeddings is None:
            checks.require(given, "a Prompt takes either text or token_ids, or embeddings")
            for name in ("embedding_mask", "deepstack", "positions"):
                checks.require(getattr(self, name) is None, f"{name} needs embeddings")
        checks.require(given < 2, "a Prompt takes either text or token_ids, not both")
        checks.require(given or self.embedding_mask is None, "embedding_mask needs text or token_ids")


PromptLike: TypeAlias = str | Sequence[int] | Prompt


def has_tokens(prompt: Prompt) -> bool:
    """Return whether a prompt has a text or token ids, and is not only embeddings."""
    return prompt.text is not None or prompt.token_ids is not None


def starts_reply(prompt: Prompt) -> bool:
    """Return whether the output is a new message of a chat, and does not continue a text."""
    return prompt._starts_reply


def pictures_of(prompt: Prompt) -> tuple[PlacedPicture, ...]:
    """Return the pictures of a prompt that a chat template made."""
    return prompt._pictures


def as_prompt(prompt: Any) -> Prompt:
    """Return a text, a list of token ids or a `Prompt` as a `Prompt`."""
    if isinstance(prompt, Prompt):
        return prompt
    if isinstance(prompt, str):
        return Prompt(text=prompt)
    checks.require(_is_list(prompt), f"a prompt is a str, a list of token ids or a Prompt, not {prompt!r:.40}")
    return Prompt(token_ids=prompt)


def check_token_ids(ids: Sequence[Any], vocab_size: int) -> None:
    """Refuse anything that is not the id of one of the vocabulary's tokens."""
    for token in ids:
        if not (checks.is_integer(token) and 0 <= token < vocab_size):
            raise InvalidInputError(f"token id {token!r:.40} is not in the vocabulary, 0 to {vocab_size - 1}")


def as_batch(prompts: Any) -> list[Any]:
    """Return one prompt, or several, as a list of prompts."""
    is_one = not _is_list(prompts) or (len(prompts) > 0 and checks.is_integer(prompts[0]))
    return [prompts] if is_one else list(prompts)


@attrs.frozen(kw_only=True)
class PromptEncoder:
    """Turns prompts into token ids, and refuses those that the model or the KV cache cannot take."""

    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int
    pool_tokens: int
    """How many tokens the KV cache holds."""
    pool_remedy: str = "raise num_blocks or kv_cache_memory_bytes"
    """What to do about a prompt of more than `pool_tokens`."""
    max_input_len: int | None = None
    """The longest prompt that an engine folder was built for. None for any other model."""

    def encode(self, prompt: Prompt) -> list[int]:
        """Return a prompt's checked token ids. A prompt that is only embeddings has a 0 for each row."""
        self._check_picture_tokens(prompt)
        ids: Any = prompt.token_ids if has_tokens(prompt) else [0] * len(prompt.embeddings)
        if prompt.text is not None:
            ids = self._encode_text(prompt.text, prompt)
        checks.require(_is_list(ids), f"token_ids must be a list, not a {type(ids).__name__}")
        checks.require(len(ids), "the prompt is empty: it needs at least one token")
        if self.max_input_len and len(ids) > self.max_input_len:
            raise InvalidInputError(
                f"the prompt is too long: {len(ids):,} tokens, and this engine's max_input_len is "
                f"{self.max_input_len:,}: build it again with --max-input-len {len(ids)}"
            )
        if len(ids) >= self.max_model_len:
            remedy = ": raise it, or the engine's --max-kv-cache-capacity" if self.max_input_len else ""
            raise InvalidInputError(
                f"the prompt is too long: {len(ids):,} tokens leave no room for an answer in max_model_len "
                f"{self.max_model_len}{remedy}"
            )
        if len(ids) > self.pool_tokens:
            raise InvalidInputError(
                f"the prompt is too long: {len(ids):,} tokens, and the KV cache holds {self.pool_tokens:,}: "
                f"{self.pool_remedy}"
            )
        check_token_ids(ids, self.vocab_size)
        return list(map(int, ids))

    def _check_picture_tokens(self, prompt: Prompt) -> None:
        tokens = sum(layout.tokens for _, layout in prompt._pictures)
        if tokens >= self.max_model_len:
            raise InvalidInputError(
                f"the prompt is too long: its pictures alone take {tokens:,} tokens, and max_model_len is "
                f"{self.max_model_len}: send fewer, or give them the detail low"
            )

    def _encode_text(self, text: str, prompt: Prompt) -> list[int]:
        if self.tokenizer.is_longer_than(text, self.max_model_len, prompt._chat):
            raise InvalidInputError(
                f"the prompt is too long: {len(text):,} characters do not fit in max_model_len {self.max_model_len}"
            )
        if prompt._chat is None:
            return self.tokenizer.encode(text, add_special_tokens=prompt.add_special_tokens)
        return self.tokenizer.encode_chat(text, prompt._chat, add_special_tokens=prompt.add_special_tokens)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)
