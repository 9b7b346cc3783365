"""How one request is sampled."""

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
MAX_SCHEMA_LENGTH = 128 << 10
MAX_GRAMMAR_LENGTH = 1 << 20


def _as_tuple(value: Any) -> Any:
    if value is None:
        return ()
    return (value,) if isinstance(value, str) else tuple(value) if isinstance(value, list | set | range) else value


def _as_heads(value: Any) -> Any:
    return None if value is None else _as_tuple(value)


def _as_dict(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else value


def _is_token(value: object) -> bool:
    return checks.is_integer(value) and value >= 0


def find_non_finite(data: object) -> str | None:
    """Say where `data` has a NaN or an infinity, as a phrase for an error message."""
    pending: list[tuple[Iterator[tuple[Any, Any]], Any]] = [(iter([(None, data)]), None)]
    while pending:
        for key, value in pending[-1][0]:
            if isinstance(value, float) and not math.isfinite(value):
                steps = [*(step for _, step in pending), key][2:]
                place = "/".join(map(str, steps)) or "the top"
                return f"has {json.dumps(value)} at {place:.200}, which is no number in JSON: use a finite one"
            if isinstance(value, dict | list | tuple):
                pending.append((iter(value.items()) if isinstance(value, dict) else enumerate(value), key))
                break
        else:
            pending.pop()
    return None


def schema_fault(schema: object) -> str | None:
    """Say why `schema` cannot be taken as JSON, as a phrase for an error message."""
    try:
        length = len(json.dumps(schema))
    except (TypeError, ValueError, RecursionError) as error:
        return f"cannot be written as JSON: {error}"
    if length > MAX_SCHEMA_LENGTH:
        return f"has {length:,} characters of schema: it may have at most {MAX_SCHEMA_LENGTH:,} characters"
    return find_non_finite(schema)


def _schema(_owner: object, field: "attrs.Attribute[Any]", schema: object) -> None:
    if not isinstance(schema, dict | None):
        raise InvalidInputError(f"{field.name} must be a dict, not {schema!r:.80}")
    if schema is not None and (fault := schema_fault(schema)):
        raise InvalidInputError(f"{field.name} {fault}")


_grammar = checks.rule(
    lambda text: isinstance(text, str) and len(text) <= MAX_GRAMMAR_LENGTH and not re.search("[\ud800-\udfff]", text),
    f"Unicode text of at most {MAX_GRAMMAR_LENGTH:,} characters",
    optional=True,
)
_stops = checks.rule(
    lambda stops: (
        isinstance(stops, tuple)
        and len(stops) <= MAX_STOPS
        and all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops)
    ),
    f"at most {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters",
)
_tokens = checks.rule(lambda ids: isinstance(ids, tuple) and all(map(_is_token, ids)), "a sequence of token ids")
_widths = checks.rule(
    lambda given: all(
        checks.is_integer(width) and 0 < width <= MAX_BEAM_WIDTH
        for width in (given if isinstance(given, tuple) and given else (given,))
    ),
    f"an integer from 1 to {MAX_BEAM_WIDTH}, or a sequence of them",
)
_heads = checks.rule(
    lambda given: all(map(_is_token, given if isinstance(given, tuple) and given else (given,))),
    "an integer of 0 or more, or a sequence of them",
    optional=True,
)
_biases = checks.rule(
    lambda biases: (
        isinstance(biases, dict)
        and all(_is_token(token) and checks.is_number(bias) and abs(bias) <= 1e6 for token, bias in biases.items())
    ),
    "a dict from token id to a number from -1e6 to 1e6",
    optional=True,
)


@attrs.frozen(kw_only=True)
class SamplingParams:
    """The first five settings are the model's own when left at None.

    Logits pass through the repetition, presence and frequency penalties, the bias, the temperature, then
    top-k, top-p and min-p. Log-probabilities are the model's, from before all of those.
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
    """None: until it stops, or the context is full."""
    min_tokens: int = attrs.field(default=0, validator=checks.integer(0))
    seed: int | None = attrs.field(default=None, validator=checks.integer(-(2**63), 2**64 - 1, optional=True))
    n: int = attrs.field(default=1, validator=checks.integer(1, MAX_N))
    stop: Sequence[str] = attrs.field(default=(), converter=_as_tuple, validator=_stops)
    stop_token_ids: Sequence[int] = attrs.field(default=(), converter=_as_tuple, validator=_tokens)
    ignore_eos: bool = attrs.field(default=False, validator=checks.flag)
    logprobs: int | None = attrs.field(default=None, validator=checks.integer(0, optional=True))
    """Report each chosen token's log-probability, and those of this many of the likeliest."""
    prompt_logprobs: int | None = attrs.field(default=None, validator=checks.integer(0, optional=True))
    presence_penalty: float = attrs.field(default=0.0, validator=checks.number(-2, 2))
    """Acts on the tokens of the output, as does the frequency penalty."""
    frequency_penalty: float = attrs.field(default=0.0, validator=checks.number(-2, 2))
    logit_bias: Mapping[int, float] | None = attrs.field(
        default=None, converter=_as_dict, validator=_biases, hash=False
    )
    beam_width: int | Sequence[int] = attrs.field(default=1, converter=_as_tuple, validator=_widths)
    """The beams that are kept, or one number for each step, the last repeating. The last is how many are returned."""
    length_penalty: float = attrs.field(default=1.0, validator=checks.number(-10, 10))
    """A finished beam's log-probability is divided by its length to this power."""
    lm_head: int | Sequence[int] | None = attrs.field(default=None, converter=_as_heads, validator=_heads)
    """A head that was bound with `LLM.bind_lm_head`, or one for each step, the last repeating."""
    json_schema: Mapping[str, Any] | None = attrs.field(default=None, converter=_as_dict, validator=_schema, hash=False)
    """The output is a JSON value of this schema."""
    grammar: str | None = attrs.field(default=None, validator=_grammar)
    """The output matches this grammar, in llguidance's Lark syntax."""
    shown_token_ids: Sequence[int] = attrs.field(default=(), converter=_as_tuple, validator=_tokens)
    """Special tokens that appear in the text. The others are left out."""

    def __attrs_post_init__(self) -> None:
        structured = [name for name in ("json_schema", "grammar") if getattr(self, name) is not None]
        checks.require(len(structured) < 2, "json_schema and grammar cannot both be set")
        if structured and self.ignore_eos:
            raise InvalidInputError(f"ignore_eos cannot be set with {structured[0]}: only the end can follow a match")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidInputError(f"min_tokens {self.min_tokens} is above max_tokens {self.max_tokens}")
        for name in ("temperature", "top_k", "top_p", "min_p", "n") if beam_widths(self) else ():
            if getattr(self, name) not in ((None, 0) if name in ("temperature", "top_k", "min_p") else (None, 1)):
                raise InvalidInputError(f"{name} cannot be set with beam_width: beam search does not sample")


def beam_widths(params: SamplingParams) -> tuple[int, ...]:
    """The width of each step. Empty if this is no beam search."""
    widths = _each_step(params.beam_width)
    return widths if max(widths) > 1 else ()


def lm_heads(params: SamplingParams) -> tuple[int, ...]:
    """The head of each step. Empty if it is the model's own."""
    return () if params.lm_head is None else _each_step(params.lm_head)


def check_vocabulary(params: SamplingParams, size: int) -> None:
    """Refuse the settings that a vocabulary of `size` tokens cannot meet."""
    for name in ("stop_token_ids", "shown_token_ids", "logit_bias"):
        if (largest := max(getattr(params, name) or (), default=0)) >= size:
            raise InvalidInputError(f"{name} holds token {largest}, outside the vocabulary of {size}")
    for name, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
        if (count or 0) > size:
            raise InvalidInputError(f"{name} {count} is more than the vocabulary of {size}")


def _each_step(given: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(given) if isinstance(given, Sequence) else (given,)
