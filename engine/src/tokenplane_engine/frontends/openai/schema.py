"""The bodies of requests. A field that is not named here is refused, since it might have changed the output."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import pydantic
import pydantic_core
from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag

from tokenplane_engine.decoding.schemas import best_effort
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.params import MAX_STOP_LENGTH, MAX_STOPS, SamplingParams, find_non_finite, schema_fault

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_TOOLS = 128
MAX_MESSAGES = 16384
MAX_TOKEN_IDS = 1024
"""In `logit_bias`, and in `stop_token_ids`."""

Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]
Count = Annotated[int, Field(ge=0, lt=2**31)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
# A long list stops at its first bad item: an error for each would take far more memory than the body.
_FAIL_FAST = Field(fail_fast=True)
Tokens = Annotated[list[Count], _FAIL_FAST]


def _tag(value: Any) -> str:
    return "<text>" if isinstance(value, str) else "<other>"


_Other = TypeVar("_Other")
TextOr = Annotated[Annotated[str, Tag("<text>")] | Annotated[_Other, Tag("<other>")], Discriminator(_tag)]
"""A union whose error speaks only of the side that was meant."""


class _Part(BaseModel):
    """Clients send back what they were given, with fields of their own, so a part ignores what it does not know."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)


class JsonSchema(_Part):
    name: str | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(_Part):
    include_usage: bool | None = None


class Body(_Part):
    model_config = ConfigDict(extra="forbid")

    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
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
    # Beyond OpenAI's:
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop_token_ids: Annotated[Tokens, Field(max_length=MAX_TOKEN_IDS)] = []
    cache_salt: str = ""

    def output_schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted.type != "json_schema":
            return {"type": "object"} if wanted.type == "json_object" else None
        if wanted.json_schema is None:
            raise ApiError(400, "response_format needs a json_schema", "response_format.json_schema")
        schema = wanted.json_schema.definition
        if schema is None:
            return {"type": "object"}
        check_schema(schema, "response_format")
        return schema if wanted.json_schema.strict else best_effort(schema)

    def sampling(self, kind: Callable[..., SamplingParams] = SamplingParams, **more: Any) -> SamplingParams:
        return kind(
            n=self.n,
            temperature=self.temperature,
            top_p=None if self.top_p is None else max(self.top_p, 1e-9),  # 0 keeps the likeliest token.
            seed=self.seed,
            stop=[stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop],
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            stop_token_ids=self.stop_token_ids,
            **more,
        )


class CompletionBody(Body):
    prompt: TextOr[Annotated[list[str], _FAIL_FAST] | Tokens | Annotated[list[Tokens], _FAIL_FAST]]
    max_tokens: Count = 16
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: Count = 1
    suffix: Literal[""] = ""


class TextPart(_Part):
    type: Literal["text", "refusal"]
    text: str | None = None
    refusal: str | None = None


class CalledFunction(_Part):
    name: str
    arguments: TextOr[dict[str, Any]] | None = None


class CalledCustomTool(_Part):
    name: str
    input: str


class PastCall(_Part):
    id: str | None = None
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None


class Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: TextOr[Annotated[list[TextPart], _FAIL_FAST]] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: Annotated[list[PastCall], _FAIL_FAST] | None = None
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Function(_Part):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class CustomGrammar(_Part):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomFormat(_Part):
    grammar: CustomGrammar | None = None


class CustomTool(_Part):
    name: Name
    description: str | None = None
    format: CustomFormat | None = None


class Tool(_Part):
    type: Literal["function", "custom"]
    function: Function | None = None
    custom: CustomTool | None = None


class AllowedTools(_Part):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)]


class ToolChoice(_Part):
    type: Literal["function", "custom", "allowed_tools"]
    function: Function | None = None
    custom: CustomTool | None = None
    allowed_tools: AllowedTools | None = None


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES), _FAIL_FAST]
    max_tokens: Annotated[Count, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[Count, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: TextOr[ToolChoice] = "auto"
    parallel_tool_calls: bool = True
    functions: Annotated[list[Function], Field(max_length=MAX_TOOLS)] = []
    function_call: TextOr[Function] | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    # These have no effect:
    modalities: Annotated[list[Literal["text"]], _FAIL_FAST] = []
    metadata: dict[str, Any] = {}
    store: bool = False
    service_tier: str = ""
    prediction: dict[str, Any] = {}
    prompt_cache_retention: str = ""
    prompt_cache_options: dict[str, Any] = {}


_Body = TypeVar("_Body", bound=Body)


def parse_json(data: bytes | str) -> Any:
    """Strict JSON: no NaN, no half of a surrogate pair, and no nesting that would exhaust the stack."""
    try:
        raw = (data.encode() if isinstance(data, str) else data).removeprefix(b"\xef\xbb\xbf")
        value = pydantic_core.from_json(raw, allow_inf_nan=True)
    except ValueError as error:
        raise ApiError(400, f"the request is not valid JSON in UTF-8: {error}", code="invalid_json") from None
    if (b"NaN" in raw or b"Infinity" in raw) and (fault := find_non_finite(value)):
        raise ApiError(400, f"the request is not valid JSON: it {fault}", code="invalid_json")
    return value


def read_body(kind: type[_Body], body: Any) -> _Body:
    """A null counts as a field left out."""
    if not isinstance(body, dict):
        raise ApiError(400, "the request's body must be a JSON object")
    given = {name: int(value) if _is_whole(value) else value for name, value in body.items() if value is not None}
    if (unknown := next((name for name in given if name not in kind.model_fields), None)) is not None:
        raise ApiError(400, f"{unknown!r:.80} is not a supported parameter", str(unknown), "unknown_parameter")
    if isinstance(biases := given.get("logit_bias"), dict) and len(biases) > MAX_TOKEN_IDS:  # A dict cannot fail fast.
        raise ApiError(400, f"logit_bias has over {MAX_TOKEN_IDS:,} tokens", "logit_bias", "invalid_value")
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
    # Steps in angle or square brackets name a side of a union, not a place in the body.
    steps = [step for step in first["loc"] if isinstance(step, int) or not {"<", "["} & set(step)]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)[1:]
    if first["type"] == "missing":
        raise ApiError(400, f"{param} is required", param, "missing_required_parameter")
    raise ApiError(400, f"{param:.200}: {first['msg']}", param, "invalid_value")


def _is_whole(value: Any) -> bool:
    """JSON Schema counts 12.0 as an integer, and pandas writes a column with gaps so."""
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53


def check_schema(schemas: Any, param: str) -> None:
    if fault := schema_fault(schemas):
        raise ApiError(400, f"{param} {fault}", param)
