"""Limits the largest parts of a request: the objects in its JSON, and its log-probabilities."""

from collections.abc import Iterable

import attrs

from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.params import SamplingParams, output_count

MAX_CONTAINERS = 100_000
MAX_LOGPROBS = 1 << 20
MAX_PROMPT_LOGPROBS = 1 << 18
"""It is lower, because each entry of `prompt_logprobs` is an object."""
_ENOUGH_TOKENS = 4096
"""A request with no `max_tokens` is cut at the bound only if that leaves so many tokens. Otherwise it is refused."""


def check_containers(json_text: str) -> None:
    """Refuse JSON with too many arrays and objects. A parser holds the GIL, so a million would stop every thread."""
    if _count_brackets(json_text) <= MAX_CONTAINERS:
        return
    without_escapes = json_text.replace("\\\\", "").replace('\\"', "")
    outside_strings = "".join(without_escapes.split('"')[::2])
    if _count_brackets(outside_strings) > MAX_CONTAINERS:
        raise ApiError(400, f"the request has over {MAX_CONTAINERS:,} JSON arrays and objects", code="invalid_value")


def _count_brackets(text: str) -> int:
    return text.count("[") + text.count("{")


def check_prompt_logprobs(prompt_lengths: Iterable[int], entries_per_token: int) -> None:
    """Refuse a request whose `prompt_logprobs` would have too many entries. It stops reading at the limit."""
    entries = 0
    for length in prompt_lengths:
        entries += length * entries_per_token
        if entries > MAX_PROMPT_LOGPROBS:
            message = f"prompt_logprobs would have over {MAX_PROMPT_LOGPROBS:,} entries: lower it, or send less"
            raise ApiError(400, message, "prompt_logprobs", "invalid_value")


def within_bounds(params: SamplingParams, prompts: int, max_model_len: int) -> SamplingParams:
    """Return `params` with a `max_tokens` that keeps the request's log-probabilities within the bound."""
    if params.logprobs is None:
        return params
    choices = prompts * output_count(params)
    per_token = params.logprobs + 1
    most_tokens = MAX_LOGPROBS // (choices * per_token)
    if min(params.max_tokens or max_model_len, max_model_len) <= most_tokens:
        return params
    if params.max_tokens is None and most_tokens >= max(_ENOUGH_TOKENS, params.min_tokens):
        if params.truncate_prompt_tokens == -1:  # This limit is not the request's, so the prompt leaves no room for it.
            params = attrs.evolve(params, truncate_prompt_tokens=max_model_len)
        return attrs.evolve(params, max_tokens=most_tokens)
    message = (
        f"{choices} choices with {per_token} log-probabilities a token could pass the limit of "
        f"{MAX_LOGPROBS:,}: set max_tokens to {most_tokens:,} or less, or ask for fewer"
    )
    raise ApiError(400, message, "max_tokens", "invalid_value")
