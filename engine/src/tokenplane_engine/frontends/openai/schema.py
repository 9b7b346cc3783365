"""Defines and validates the bodies of requests. An unknown field is refused, since it might change the output."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import pydantic
import pydantic_core
from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag

from tokenplane_engine.frontends.openai.errors import ApiError, missing_error
from tokenplane_engine.params import (
    MAX_BAD_WORDS,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    SamplingParams,
    find_non_finite,
    schema_fault,
)

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_TOOLS = 128
MAX_MESSAGES = 16384
MAX_TOKEN_IDS = 1024
"""The limit for `logit_bias`, and for `stop_token_ids`."""
MAX_ALLOWED_TOKEN_IDS = 16384
MAX_BEAMS = 32
"""The engine's thread reads a row of logits for each beam, while every request waits."""
MAX_BEAM_WIDTHS = 1024
MAX_GRAMMAR_CHARACTERS = 16384
"""The limit for a grammar or a regular expression. One mask's time can grow with the square of a rule's length."""
MAX_CHOICE_STRINGS = 4096

_REMEDIES = {
    "guided_json": "use structured_outputs.json",
    "guided_regex": "use structured_outputs.regex",
    "guided_choice": "use structured_outputs.choice",
    "guided_grammar": "use structured_outputs.grammar",
    "chat_template": "start the server with --chat-template",
    "logprob_token_ids": "ask for the top log-probabilities instead",
    "thinking_token_budget": "use reasoning_effort or max_tokens",
}
"""What to do about some of vLLM's fields that are refused."""

Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]
Count = Annotated[int, Field(ge=0, lt=2**31)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Grammar = Annotated[str, Field(max_length=MAX_GRAMMAR_CHARACTERS)]
BeamWidth = Annotated[int, Field(ge=1, le=MAX_BEAMS)]
# A long list stops at its first bad item: an error for each would take far more memory than the body.
_FAIL_FAST = Field(fail_fast=True)
Tokens = Annotated[list[Count], _FAIL_FAST]


def _list_tag(value: Any) -> str:
    return "<list>" if isinstance(value, list) else "<one>"


BeamWidths = Annotated[
    Annotated[BeamWidth, Tag("<one>")]
    | Annotated[list[BeamWidth], Field(min_length=1, max_length=MAX_BEAM_WIDTHS), _FAIL_FAST, Tag("<list>")],
    Discriminator(_list_tag),
]


def _tag(value: Any) -> str:
    return "<text>" if isinstance(value, str) else "<other>"


_Other = TypeVar("_Other")
TextOr = Annotated[Annotated[str, Tag("<text>")] | Annotated[_Other, Tag("<other>")], Discriminator(_tag)]
"""Either a string or the other type. Its validation error speaks only of the side that the client meant."""


class _Part(BaseModel):
    """Models a part of a body. It ignores unknown fields, since clients send replies back with fields of their own."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)


class JsonSchema(_Part):
    """Holds the schema in a `response_format`."""

    name: str | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class ResponseFormat(_Part):
    """Says whether the output is free text, any JSON object, or JSON of a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(_Part):
    """Says what the output must match, as vLLM's field of this name does."""

    model_config = ConfigDict(extra="forbid")

    json_schema: TextOr[dict[str, Any]] | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: Grammar | None = None
    choice: Annotated[list[str], Field(min_length=1, max_length=MAX_CHOICE_STRINGS), _FAIL_FAST] | None = None
    grammar: Grammar | None = None
    disable_any_whitespace: bool | None = None  # JSON always has a fixed layout.
    # These are refused if they are set:
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


class StreamOptions(_Part):
    """Holds the options of a streamed response."""

    include_usage: bool | None = None


class Body(_Part):
    """Holds the fields that both routes have."""

    model_config = ConfigDict(extra="forbid")

    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: TextOr[Annotated[list[Stop], Field(max_length=MAX_STOPS)]] = Field(default=[])
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[
        dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]],
        Field(max_length=MAX_TOKEN_IDS),
    ] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    user: str | None = None
    # These go beyond OpenAI's API:
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop_token_ids: Annotated[Tokens, Field(max_length=MAX_TOKEN_IDS)] = []
    cache_salt: str = ""
    structured_outputs: StructuredOutputs | None = None
    grammar: Grammar | None = None
    allowed_token_ids: Annotated[Tokens, Field(min_length=1, max_length=MAX_ALLOWED_TOKEN_IDS)] | None = None
    bad_words: Annotated[list[str], Field(max_length=MAX_BAD_WORDS), _FAIL_FAST] = []
    use_beam_search: bool = False
    beam_width: BeamWidths | None = None
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = 1
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**63)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0
    prompt_logprobs: TopLogprobs | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: Annotated[str, Field(pattern=r"^[!-~]{1,128}$")] | None = None
    # These have no effect:
    session_id: str = ""
    spaces_between_special_tokens: bool = True
    stream_interval: Annotated[int, Field(ge=1)] = 1

    def sampling(self, kind: Callable[..., SamplingParams] = SamplingParams, **more: Any) -> SamplingParams:
        """Return the body's sampling settings as a `kind`, with the route's own in `more`."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return kind(
            **self._search_settings(),
            seed=self.seed,
            stop=[stop for stop in stops if stop],
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            repetition_penalty=self.repetition_penalty,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            stop_token_ids=self.stop_token_ids,
            allowed_token_ids=self.allowed_token_ids,
            bad_words=self.bad_words,
            include_stop_str_in_output=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            priority=self.priority,
            **more,
        )

    def scored_count(self) -> int | None:
        """Return `SamplingParams.prompt_logprobs`. It is never 0, so that the likeliest token has its rank."""
        if self.prompt_logprobs is None:
            return None
        if self.stream:
            raise ApiError(400, "prompt_logprobs cannot be set with stream", "prompt_logprobs", "invalid_value")
        return max(self.prompt_logprobs, 1)

    def _search_settings(self) -> dict[str, Any]:
        """Return the settings of a beam search if the body asks for one, and otherwise those of sampling."""
        if not self.use_beam_search and self.beam_width is None:
            top_p = None if self.top_p is None else max(self.top_p, 1e-9)  # 0 keeps the likeliest token.
            return {
                "n": self.n,
                "temperature": self.temperature,
                "top_p": top_p,
                "top_k": self.top_k,
                "min_p": self.min_p,
            }

        for name, neutral in (("temperature", (0, 1)), ("top_p", (1,)), ("top_k", (-1, 0)), ("min_p", (0,))):
            if getattr(self, name) not in (None, *neutral):
                raise ApiError(
                    400, f"{name} cannot be set for a beam search, which does not sample", name, "invalid_value"
                )
        widths = self.beam_width or self.n
        last_width = widths[-1] if isinstance(widths, list) else widths
        if last_width > MAX_BEAMS:
            raise ApiError(400, f"n may be at most {MAX_BEAMS} for a beam search", "n", "invalid_value")
        if self.n not in (1, last_width):
            message = f"n is {self.n}, but a search returns all its {last_width} beams: leave n out"
            raise ApiError(400, message, "n", "invalid_value")
        return {"beam_width": widths, "length_penalty": self.length_penalty, "temperature": 0}


class CompletionBody(Body):
    """Holds a request to `/v1/completions`."""

    prompt: TextOr[Annotated[list[str], _FAIL_FAST] | Tokens | Annotated[list[Tokens], _FAIL_FAST]]
    max_tokens: Count = 16
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: Count = 1
    suffix: Literal[""] = ""
    add_special_tokens: bool = True


Detail = Literal["auto", "low", "high", "original"]


class ImageUrl(_Part):
    """Holds a picture, as a `data:` URL."""

    url: str
    detail: Detail | None = None


class ImagePart(_Part):
    """Holds a picture in a message's content."""

    type: Literal["image_url"]
    image_url: ImageUrl


class TextPart(_Part):
    """Holds a text in a message's content."""

    type: Literal["text", "refusal"]
    text: str | None = None
    refusal: str | None = None


def _part_tag(part: Any) -> str | None:
    kind = part.get("type") if isinstance(part, dict) else getattr(part, "type", None)
    if kind == "image_url":
        return "<image>"
    return "<text>" if kind in ("text", "refusal") else None


ContentPart = Annotated[
    Annotated[TextPart, Tag("<text>")] | Annotated[ImagePart, Tag("<image>")],
    Discriminator(
        _part_tag,
        custom_error_type="part_type",
        custom_error_message="Input should be 'text', 'refusal' or 'image_url'",
    ),
]


class CalledFunction(_Part):
    """Holds the name and the arguments of an earlier function call."""

    name: str
    arguments: TextOr[dict[str, Any]] | None = None


class CalledCustomTool(_Part):
    """Holds the name and the input of an earlier call of a custom tool."""

    name: str
    input: str


class PastCall(_Part):
    """Holds a tool call that the assistant made earlier in the conversation."""

    id: str | None = None
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None


class Message(_Part):
    """Holds one message of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: TextOr[Annotated[list[ContentPart], _FAIL_FAST]] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: Annotated[list[PastCall], _FAIL_FAST] | None = None
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Function(_Part):
    """Defines a function that the model may call."""

    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class CustomGrammar(_Part):
    """Holds the grammar of a custom tool's input."""

    syntax: Literal["lark", "regex"]
    definition: str


class CustomFormat(_Part):
    """Says whether a custom tool's input is free text, or has a grammar."""

    grammar: CustomGrammar | None = None


class CustomTool(_Part):
    """Defines a tool that takes text, and not JSON."""

    name: Name
    description: str | None = None
    format: CustomFormat | None = None


class Tool(_Part):
    """Holds one of a request's tools."""

    type: Literal["function", "custom"]
    function: Function | None = None
    custom: CustomTool | None = None


class AllowedTools(_Part):
    """Limits the model to some of the request's tools."""

    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)]


class ToolChoice(_Part):
    """Names the tool that must be called, or those that may be."""

    type: Literal["function", "custom", "allowed_tools"]
    function: Function | None = None
    custom: CustomTool | None = None
    allowed_tools: AllowedTools | None = None


class PromptFields(_Part):
    """Holds the fields, beside `messages`, that change a chat's prompt."""

    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: TextOr[ToolChoice] = "auto"
    functions: Annotated[list[Function], Field(max_length=MAX_TOOLS)] = []
    function_call: TextOr[Function] | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    # These go beyond OpenAI's API:
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    documents: Annotated[list[dict[str, Any]], _FAIL_FAST] | None = None


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES), _FAIL_FAST]


class ChatBody(PromptFields, Body):
    """Holds a request to `/v1/chat/completions`."""

    model_config = ConfigDict(extra="forbid")

    messages: Messages
    max_tokens: Annotated[Count, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[Count, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    parallel_tool_calls: bool = True
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    # These go beyond OpenAI's API:
    add_special_tokens: bool = False
    echo: bool = False
    include_reasoning: bool = True
    return_prompt_text: bool = False
    # These have no effect:
    modalities: Annotated[list[Literal["text"]], _FAIL_FAST] = []
    metadata: dict[str, Any] = {}
    store: bool = False
    service_tier: str = ""
    prediction: dict[str, Any] = {}
    prompt_cache_retention: str = ""
    prompt_cache_options: dict[str, Any] = {}


_Body = TypeVar("_Body", bound=BaseModel)


def parse_json(data: bytes | str) -> Any:
    """Parse strict JSON: no NaN, no half of a surrogate pair, and no nesting that would exhaust the stack."""
    try:
        raw = (data.encode() if isinstance(data, str) else data).removeprefix(b"\xef\xbb\xbf")
        value = pydantic_core.from_json(raw, allow_inf_nan=True)
    except ValueError as error:
        raise ApiError(400, f"the request is not valid JSON in UTF-8: {error}", code="invalid_json") from None
    if b"NaN" in raw or b"Infinity" in raw:
        fault = find_non_finite(value)
        if fault:
            raise ApiError(400, f"the request is not valid JSON: it {fault}", code="invalid_json")
    return value


def read_body(kind: type[_Body], body: Any) -> _Body:
    """Validate parsed JSON as a body of this `kind`, or raise `ApiError`. A null counts as a field left out."""
    if not isinstance(body, dict):
        raise ApiError(400, "the request's body must be a JSON object")
    given = {name: int(value) if _is_whole(value) else value for name, value in body.items() if value is not None}
    for name in given:
        if name not in kind.model_fields:
            remedy = f": {_REMEDIES[name]}" if name in _REMEDIES else ""
            raise ApiError(400, f"{name!r:.80} is not a supported parameter{remedy}", str(name), "unknown_parameter")
    biases = given.get("logit_bias")
    if isinstance(biases, dict) and len(biases) > MAX_TOKEN_IDS:  # Pydantic cannot fail fast on a dict.
        raise ApiError(400, f"logit_bias has over {MAX_TOKEN_IDS:,} tokens", "logit_bias", "invalid_value")
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
    # Steps in angle or square brackets name a side of a union, not a place in the body.
    steps = [step for step in first["loc"] if isinstance(step, int) or not {"<", "["} & set(step)]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)[1:]
    if first["type"] == "part_type":
        param += ".type"
    if first["type"] == "missing":
        raise missing_error(param)
    raise ApiError(400, f"{param:.200}: {first['msg']}", param, "invalid_value")


def _is_whole(value: Any) -> bool:
    """Return whether `value` is a float such as 12.0. JSON Schema counts that as an integer, and pandas writes it."""
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53


def check_schema(schemas: Any, param: str) -> None:
    """Refuse JSON schemas that are too large or are not valid JSON. `param` is the field that holds them."""
    if fault := schema_fault(schemas):
        raise ApiError(400, f"{param} {fault}", param)
