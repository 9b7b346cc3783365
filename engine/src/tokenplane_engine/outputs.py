"""Defines what the engine returns: whole outputs, streamed pieces, and statistics."""

from typing import TypeAlias

import attrs

Logprobs: TypeAlias = dict[int, float]
"""Token id to log-probability: the token at that position first, then the likeliest in order."""


@attrs.frozen(kw_only=True)
class CompletionOutput:
    """Holds one of a request's `n` outputs, or one of its beams."""

    index: int
    text: str
    """The text, without special tokens, and without the stop string or stop token that ended it."""
    token_ids: list[int]
    """Every token that was sampled, including the one that ended the output."""
    logprobs: list[Logprobs] | None
    finish_reason: str
    """"stop", "length" or "cancelled"."""
    stop_reason: str | int | None = None
    """The one of `stop` or `stop_token_ids` that ended the output. None for any other end."""
    score: float | None = None
    """A beam's log-probability, divided by its length to the power of `length_penalty`."""


@attrs.frozen(kw_only=True)
class RequestOutput:
    """Holds a finished request: its prompt and its outputs."""

    prompt: str | None
    """None if the prompt was given as token ids."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    """One entry for each prompt token. The first is None, because nothing predicts it."""
    outputs: list[CompletionOutput]
    num_cached_tokens: int = attrs.field(default=0, eq=False)
    """How many of the prompt's tokens came from the prefix cache."""


@attrs.frozen(kw_only=True)
class EmbeddingOutput:
    """Holds one input's vector."""

    embedding: list[float]


@attrs.frozen(kw_only=True)
class EmbeddingRequestOutput:
    """Holds one input of `embed`, and its result."""

    prompt_token_ids: list[int]
    """The input as the model got it: with its special tokens, and after any truncation."""
    outputs: EmbeddingOutput


@attrs.frozen(kw_only=True)
class ScoringOutput:
    """Holds one pair's score. The higher it is, the better the document answers the query."""

    score: float


@attrs.frozen(kw_only=True)
class ScoringRequestOutput:
    """Holds one pair of `score`, and its result."""

    prompt_token_ids: list[int]
    """The pair as the model got it: with its special tokens, and after any truncation."""
    outputs: ScoringOutput


@attrs.frozen(kw_only=True)
class Piece:
    """Holds what one output has gained since its last piece. Joined, the pieces give its text and its tokens."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    finish_reason: str | None
    """Set on an output's last piece."""
    stop_reason: str | int | None = None
    """As in `CompletionOutput`, on the last piece."""


@attrs.frozen(kw_only=True)
class Stats:
    """Reports the engine's counters since it started, and its present load."""

    steps: int
    computed_tokens: int
    """Tokens that went through the model: prompts, outputs, drafts, and those recomputed after a preemption."""
    generated_tokens: int
    prefix_hit_tokens: int
    preemptions: int
    trace_captures: int
    trace_replays: int
    trace_misses: int
    """Steps that the trace mode covers, but that ran eagerly because their shape had no trace."""
    fallbacks: int
    """Kernels that ran on the fallback backend."""
    running: int
    waiting: int
    total_blocks: int
    free_blocks: int
    """KV cache blocks that no sequence holds, including the ones kept for prefix hits."""
    drafted_tokens: int
    """Draft tokens that the model verified."""
    accepted_tokens: int
    adapter_loads: int
    """Adapters that were read from their files."""
    adapter_evictions: int
    """Adapters that were evicted from the device tier. The next two fields count that tier's pages."""
    total_adapter_pages: int
    free_adapter_pages: int
    """Pages that no running sequence needs, including the ones of idle adapters."""
