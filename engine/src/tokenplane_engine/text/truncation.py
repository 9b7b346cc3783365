"""Cuts a prompt down to `truncate_prompt_tokens`, and tokenises little more of its text than it keeps."""

from collections.abc import Sequence
from typing import Any

import attrs

from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.params import SamplingParams
from tokenplane_engine.text.prompts import Prompt, PromptEncoder
from tokenplane_engine.text.tokenizer import Tokenizer

_FIRST_WINDOW = 32768
"""The characters that are tokenised first. The window doubles until it has enough tokens."""
_MARGIN_TOKENS = 1024
"""The tokens next to a window's edge may differ from the whole text's, so this many more are read and dropped."""


def truncated(prompt: Prompt, params: SamplingParams, encoder: PromptEncoder) -> Prompt:
    """Return the token ids that are kept, as a prompt. A prompt that loses nothing is returned as it is."""
    if params.truncate_prompt_tokens is None:
        return prompt
    count = _kept_count(params.truncate_prompt_tokens, params.max_tokens, encoder)
    keeps_end = params.truncation_side == "left"
    before: list[int] = []
    after: list[int] = []
    ids: Any = prompt.token_ids
    if prompt.text is not None:
        ids = _encode_one_end(prompt, encoder.tokenizer, count + _MARGIN_TOKENS, is_end=keeps_end)
        if prompt.add_special_tokens:
            before, after = _added_around(encoder.tokenizer)
    elif ids is None:
        ids = prompt.embeddings
    is_list = isinstance(ids, Sequence) or getattr(ids, "ndim", 0) > 0  # The encoder refuses anything else.
    if not is_list or len(ids) <= count:
        return prompt
    if prompt.embeddings is not None:
        raise UnsupportedError("truncate_prompt_tokens cannot cut a prompt that has embeddings: shorten it yourself")

    room = count - len(before) - len(after)
    if room < 1:
        raise InvalidInputError(f"truncate_prompt_tokens {count} leaves no room beside the tokenizer's special tokens")
    content = ids[len(before) : len(ids) - len(after)]
    kept = content[-room:] if keeps_end else content[:room]
    return attrs.evolve(prompt, text=None, token_ids=[*before, *kept, *after], _chat=None)


def _kept_count(wanted: int, max_tokens: int | None, encoder: PromptEncoder) -> int:
    """Return the most tokens that the prompt may keep. -1 asks for as many as leave room for `max_tokens`."""
    context = encoder.max_model_len
    if wanted > context:
        raise InvalidInputError(
            f"truncate_prompt_tokens {wanted} is above max_model_len {context}: lower it, or use -1"
        )
    if wanted > 0:
        return min(wanted, context - 1)
    context = min(context, encoder.pool_tokens + 1)  # The last token is never run, so it needs no room in the cache.
    room = context - (max_tokens or 1)
    if room < 1:
        raise InvalidInputError(
            f"truncate_prompt_tokens -1 leaves no prompt, because max_tokens {max_tokens} fills the context of "
            f"{context}: lower max_tokens"
        )
    return min(room, encoder.max_input_len or room)


def _encode_one_end(prompt: Prompt, tokenizer: Tokenizer, count: int, *, is_end: bool) -> list[int]:
    """Encode enough of a text's start or end to give over `count` tokens, or else the whole text."""
    text = prompt.text or ""
    chat = prompt._chat
    origin = chat.origin_of(text) if chat else b""
    length = _FIRST_WINDOW
    while True:
        window = slice(-length, None) if is_end else slice(length)
        part = text[window]
        if chat is None:
            ids = tokenizer.encode(part, add_special_tokens=prompt.add_special_tokens)
        else:
            part_of_chat = attrs.evolve(chat, text=part, origin=origin[window])
            ids = tokenizer.encode_chat(part, part_of_chat, add_special_tokens=prompt.add_special_tokens)
        if len(ids) > count or length >= len(text):
            return ids
        length *= 2


def _added_around(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Return the special tokens that the tokenizer puts before any text, and those that it puts after."""
    added = tokenizer.encode("")
    around_word = tokenizer.encode("a")
    before = 0
    while before < len(added) and added[before] == around_word[before]:
        before += 1
    return added[:before], added[before:]
