"""The forms that a prompt may take, and the checks that it passes before any work."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from tokenplane import InvalidInputError, checks
from tokenplane_engine.text.tokenizer import Tokenizer

MAX_CHARACTERS_PER_TOKEN = 128
"""A text longer than this many times the context is refused without being tokenised."""


@attrs.frozen(kw_only=True)
class Prompt:
    """A text or token ids, with options."""

    text: str | None = attrs.field(
        default=None, validator=checks.rule(lambda text: isinstance(text, str), "a string", optional=True)
    )
    token_ids: Sequence[int] | None = None
    add_special_tokens: bool = attrs.field(default=True, validator=checks.flag)
    """Whether the tokenizer may add its BOS to a text."""
    cache_salt: str = attrs.field(default="", validator=checks.rule(lambda salt: isinstance(salt, str), "a string"))
    """Prompts share cached pages only if their salts are equal."""

    def __attrs_post_init__(self) -> None:
        checks.require((self.text is None) != (self.token_ids is None), "a Prompt takes either text or token_ids")


PromptLike: TypeAlias = str | Sequence[int] | Prompt


def as_prompt(prompt: Any) -> Prompt:
    if isinstance(prompt, Prompt):
        return prompt
    if isinstance(prompt, str):
        return Prompt(text=prompt)
    checks.require(_is_list(prompt), f"a prompt is a str, a list of token ids or a Prompt, not {prompt!r:.40}")
    return Prompt(token_ids=prompt)


def as_batch(prompts: Any) -> list[Any]:
    """One prompt or several, as a list of prompts."""
    is_one = not _is_list(prompts) or (len(prompts) > 0 and checks.is_integer(prompts[0]))
    return [prompts] if is_one else list(prompts)


@attrs.frozen(kw_only=True)
class PromptEncoder:
    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int
    pool_tokens: int

    def encode(self, prompt: Prompt) -> list[int]:
        ids: Any = prompt.token_ids
        if prompt.text is not None:
            if len(prompt.text) > self.max_model_len * MAX_CHARACTERS_PER_TOKEN:
                raise InvalidInputError(
                    f"the prompt is too long: {len(prompt.text):,} characters, for max_model_len {self.max_model_len}"
                )
            ids = self.tokenizer.encode(prompt.text, add_special_tokens=prompt.add_special_tokens)
        checks.require(_is_list(ids), f"token_ids must be a list, not a {type(ids).__name__}")
        checks.require(len(ids), "the prompt is empty: it needs at least one token")
        if len(ids) >= self.max_model_len:
            raise InvalidInputError(
                f"the prompt is too long: {len(ids):,} tokens leave no room for an answer in max_model_len "
                f"{self.max_model_len}"
            )
        if len(ids) > self.pool_tokens:
            raise InvalidInputError(
                f"the prompt is too long: {len(ids):,} tokens, and the KV cache holds {self.pool_tokens:,}: "
                "raise num_blocks or kv_cache_memory_bytes"
            )
        for token in ids:
            if not (checks.is_integer(token) and 0 <= token < self.vocab_size):
                raise InvalidInputError(f"token id {token!r:.40} is not in the vocabulary, 0 to {self.vocab_size - 1}")
        return list(map(int, ids))


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)
