"""Defines `SamplingParams`, the settings that say how one request is decoded, and checks them."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from tokenplane import InvalidInputError, checks

MAX_N = 1024
MAX_BEAM_WIDTH = 256
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 256
MAX_BAD_WORD_LENGTH = 128
MAX_SCHEMA_LENGTH = 128 << 10
MAX_GRAMMAR_LENGTH = 1 << 20


def _as_tuple(value: Any) -> Any:
    if value is None:
        return ()
    if isinstance(value, str):
        return (value,)
    if isinstance(value, list | set | range):
        return tuple(value)
    return value


def _as_optional_tuple(value: Any) -> Any:
    return None if value is None else _as_tuple(value)


def _as_dict(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else value


def _is_index(value: object) -> bool:
    return checks.is_integer(value) and value >= 0


def _one_or_more(value: Any) -> tuple[Any, ...]:
    """Return the items of a tuple that has any. Any other value, the empty tuple too, counts as one item."""
    return value if isinstance(value, tuple) and value else (value,)


def find_non_finite(data: object) -> str | None:
    """Say where `data` has a NaN or an infinity, as a phrase for an error message. Return None if it has none."""
    # The walk is depth first and keeps its own stack, since the data may be nested deeply. Each level is a
    # container's remaining items, and that container's key. The first two levels wrap `data`, and have no key.
    stack: list[tuple[Iterator[tuple[Any, Any]], Any]] = [(iter([(None, data)]), None)]
    while stack:
        items, _ = stack[-1]
        for key, value in items:
            if isinstance(value, float) and not math.isfinite(value):
                keys = [outer_key for _, outer_key in stack] + [key]
                place = "/".join(map(str, keys[2:])) or "the top"
                return f"has {json.dumps(value)} at {place:.200}, which is no number in JSON: use a finite one"
            if isinstance(value, dict | list | tuple):
                inner_items = iter(value.items()) if isinstance(value, dict) else enumerate(value)
                stack.append((inner_items, key))
                break
        else:
            stack.pop()
    return None


def schema_fault(schema: object) -> str | None:
    """Say why `schema` cannot be used as JSON, as a phrase for an error message. Return None if it can."""
    try:
        length = len(json.dumps(schema))
    except (TypeError, ValueError, RecursionError) as error:
        return f"cannot be written as JSON: {error}"
    if length > MAX_SCHEMA_LENGTH:
        return f"has {length:,} characters of schema: it may have at most {MAX_SCHEMA_LENGTH:,} characters"
    return find_non_finite(schema)


def _check_schema(_owner: object, field: "attrs.Attribute[Any]", schema: object) -> None:
    if not isinstance(schema, dict | None):
        raise InvalidInputError(f"{field.name} must be a dict, not {schema!r:.80}")
    fault = None if schema is None else schema_fault(schema)
    if fault:
        raise InvalidInputError(f"{field.name} {fault}")


_check_grammar = checks.rule(
    lambda text: isinstance(text, str) and len(text) <= MAX_GRAMMAR_LENGTH and not re.search("[\ud800-\udfff]", text),
    f"Unicode text of at most {MAX_GRAMMAR_LENGTH:,} characters",
    optional=True,
)
_check_stops = checks.rule(
    lambda stops: (
        isinstance(stops, tuple)
        and len(stops) <= MAX_STOPS
        and all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops)
    ),
    f"at most {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters",
)
_check_token_ids = checks.rule(
    lambda ids: isinstance(ids, tuple) and all(map(_is_index, ids)), "a sequence of token ids"
)
_check_allowed_token_ids = checks.rule(
    lambda ids: isinstance(ids, tuple) and bool(ids) and all(map(_is_index, ids)),
    "a sequence of one or more token ids",
    optional=True,
)
_check_bad_words = checks.rule(
    lambda words: (
        isinstance(words, tuple)
        and len(words) <= MAX_BAD_WORDS
        and all(isinstance(word, str) and word.strip() and len(word) <= MAX_BAD_WORD_LENGTH for word in words)
    ),
    f"at most {MAX_BAD_WORDS} strings that are not blank, of at most {MAX_BAD_WORD_LENGTH} characters",
)
_check_truncation = checks.rule(
    lambda count: checks.is_integer(count) and (count > 0 or count == -1), "-1, or an integer above 0", optional=True
)
_check_side = checks.rule(lambda side: isinstance(side, str) and side in ("left", "right"), '"left" or "right"')
_check_beam_widths = checks.rule(
    lambda given: all(checks.is_integer(width) and 0 < width <= MAX_BEAM_WIDTH for width in _one_or_more(given)),
    f"an integer from 1 to {MAX_BEAM_WIDTH}, or a sequence of them",
)
_check_lm_heads = checks.rule(
    lambda given: all(map(_is_index, _one_or_more(given))),
    "an integer of 0 or more, or a sequence of them",
    optional=True,
)
_check_logit_bias = checks.rule(
    lambda biases: (
        isinstance(biases, dict)
        and all(_is_index(token) and checks.is_number(bias) and abs(bias) <= 1e6 for token, bias in biases.items())
    ),
    "a dict from token id to a number from -1e6 to 1e6",
    optional=True,
)


@attrs.frozen(kw_only=True)
class SamplingParams:
    """Says how one request is decoded. The first five settings take the model's defaults when left at None.

    Logits pass through the repetition, presence and frequency penalties, the bias, the temperature, then top-k, top-p
    and min-p. Log-probabilities are the model's, from before all of those.
    """

    temperature: float | None = attrs.field(default=None, validator=checks.number(0, optional=True))
    """0 is greedy."""
    top_k: int | None = attrs.field(default=None, validator=checks.integer(-1, optional=True))
    """0 or -1 keeps every token."""
    top_p: float | None = attrs.field(default=None, validator=checks.number(0, 1, above=True, optional=True))
    min_p: float | None = attrs.field(default=None, validator=checks.number(0, 1, optional=True))
    repetition_penalty: float | None = attrs.field(default=None, validator=checks.number(1e-6, 1e6, optional=True))
    """Acts on the tokens of the prompt and the output."""
    max_tokens: int | None = attrs.field(default=None, validator=checks.integer(optional=True))
    """With None, the output goes on until it stops or the context is full."""
    min_tokens: int = attrs.field(default=0, validator=checks.integer(0))
    seed: int | None = attrs.field(default=None, validator=checks.integer(-(2**63), 2**64 - 1, optional=True))
    n: int = attrs.field(default=1, validator=checks.integer(1, MAX_N))
    stop: Sequence[str] = attrs.field(default=(), converter=_as_tuple, validator=_check_stops)
    stop_token_ids: Sequence[int] = attrs.field(default=(), converter=_as_tuple, validator=_check_token_ids)
    ignore_eos: bool = attrs.field(default=False, validator=checks.flag)
    logprobs: int | None = attrs.field(default=None, validator=checks.integer(0, optional=True))
    """Report each chosen token's log-probability, and those of this many of the likeliest."""
    prompt_logprobs: int | None = attrs.field(default=None, validator=checks.integer(0, optional=True))
    presence_penalty: float = attrs.field(default=0.0, validator=checks.number(-2, 2))
    """Acts on the tokens of the output, as does the frequency penalty."""
    frequency_penalty: float = attrs.field(default=0.0, validator=checks.number(-2, 2))
    logit_bias: Mapping[int, float] | None = attrs.field(
        default=None, converter=_as_dict, validator=_check_logit_bias, hash=False
    )
    beam_width: int | Sequence[int] = attrs.field(default=1, converter=_as_tuple, validator=_check_beam_widths)
    """How many beams are kept, or one number for each step. The last number repeats, and that many are returned."""
    length_penalty: float = attrs.field(default=1.0, validator=checks.number(-10, 10))
    """A finished beam's log-probability is divided by its length to this power."""
    lm_head: int | Sequence[int] | None = attrs.field(
        default=None, converter=_as_optional_tuple, validator=_check_lm_heads
    )
    """A head that was bound with `LLM.bind_lm_head`, or one for each step, the last repeating."""
    json_schema: Mapping[str, Any] | None = attrs.field(
        default=None, converter=_as_dict, validator=_check_schema, hash=False
    )
    """The output is a JSON value of this schema."""
    grammar: str | None = attrs.field(default=None, validator=_check_grammar)
    """The output matches this grammar, in llguidance's Lark syntax."""
    shown_token_ids: Sequence[int] = attrs.field(default=(), converter=_as_tuple, validator=_check_token_ids)
    """Special tokens that appear in the text. The others are left out."""
    skip_special_tokens: bool = attrs.field(default=True, validator=checks.flag)
    """If false, every special token appears in the text."""
    include_stop_str_in_output: bool = attrs.field(default=False, validator=checks.flag)
    """Whether the text keeps the stop string or the stop token that ended it."""
    allowed_token_ids: Sequence[int] | None = attrs.field(
        default=None, converter=_as_optional_tuple, validator=_check_allowed_token_ids
    )
    """The output has only these tokens."""
    bad_words: Sequence[str] = attrs.field(default=(), converter=_as_tuple, validator=_check_bad_words)
    """The output never has the tokens of one of these words, with or without a space before it."""
    truncate_prompt_tokens: int | None = attrs.field(default=None, validator=_check_truncation)
    """The prompt is cut to this many tokens. -1 keeps as many as leave room for `max_tokens`."""
    truncation_side: str = attrs.field(default="left", validator=_check_side)
    """The side that is cut off. "left" keeps the prompt's end."""
    priority: int = attrs.field(default=0, validator=checks.integer(-(2**63), 2**63 - 1))
    """Among one caller's waiting requests, lower starts sooner."""

    def __attrs_post_init__(self) -> None:
        structured = [name for name in ("json_schema", "grammar") if getattr(self, name) is not None]
        checks.require(len(structured) < 2, "json_schema and grammar cannot both be set")
        if structured and self.ignore_eos:
            raise InvalidInputError(f"ignore_eos cannot be set with {structured[0]}: only the end can follow a match")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidInputError(f"min_tokens {self.min_tokens} is above max_tokens {self.max_tokens}")
        if beam_widths(self):
            for name, neutral in (("temperature", 0), ("top_k", 0), ("top_p", 1), ("min_p", 0), ("n", 1)):
                if getattr(self, name) not in (None, neutral):
                    raise InvalidInputError(f"{name} cannot be set with beam_width: beam search does not sample")


def beam_widths(params: SamplingParams) -> tuple[int, ...]:
    """Return the beam width of each step, or an empty tuple if the request is not a beam search."""
    widths = _each_step(params.beam_width)
    return widths if max(widths) > 1 else ()


def output_count(params: SamplingParams) -> int:
    """Return how many outputs one prompt gets, at most: `n`, or the last beam width."""
    widths = beam_widths(params)
    return widths[-1] if widths else params.n


def lm_heads(params: SamplingParams) -> tuple[int, ...]:
    """Return the LM head of each step, or an empty tuple if the request uses the model's own."""
    return () if params.lm_head is None else _each_step(params.lm_head)


def check_vocabulary(params: SamplingParams, size: int) -> None:
    """Refuse the settings that a vocabulary of `size` tokens cannot meet."""
    for name in ("stop_token_ids", "shown_token_ids", "allowed_token_ids", "logit_bias"):
        largest = max(getattr(params, name) or (), default=0)
        if largest >= size:
            raise InvalidInputError(f"{name} holds token {largest}, outside the vocabulary of {size}")
    for name, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
        if (count or 0) > size:
            raise InvalidInputError(f"{name} {count} is more than the vocabulary of {size}")


def _each_step(given: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(given) if isinstance(given, Sequence) else (given,)
