"""Defines the body of a request to `/v1/responses`. Chat's own schema checks the ranges of the settings."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from tokenplane_engine.frontends.openai.schema import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Count,
    Detail,
    Name,
    TextOr,
    TopLogprobs,
)
from tokenplane_engine.frontends.translation.validation import Items, Kind, Part


class Content(Part):
    """Holds one part of a message, of a tool's output, or of reasoning."""

    type: Kind[Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal", "input_image"]]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: Detail | None = None
    file_id: str | None = None


class Item(Part):
    """Holds one item of the input: a message, reasoning, a call, or a call's output."""

    type: Kind[
        Literal[
            "message",
            "reasoning",
            "function_call",
            "function_call_output",
            "custom_tool_call",
            "custom_tool_call_output",
        ]
    ] = "message"
    role: Kind[Literal["user", "assistant", "system", "developer"]] | None = None
    content: TextOr[Items[Content]] | None = None
    summary: Items[Content] = Field(default=[])
    encrypted_content: str = ""
    call_id: str | None = None
    name: str | None = None
    namespace: str = ""
    arguments: str = ""
    input: str = ""
    output: TextOr[Items[Content]] | None = None


class InputFormat(Part):
    """Says whether a custom tool's input is free text, or has a grammar."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class InnerTool(Part):
    """Defines a tool that is not a namespace."""

    type: str
    name: Name | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    external_web_access: bool | None = None


class Tool(InnerTool):
    """Defines a function, a custom tool, or a namespace of those."""

    tools: Annotated[Items[InnerTool], Field(max_length=MAX_TOOLS)] | None = None


class ChosenTool(Part):
    """Names one of the request's tools."""

    type: Kind[Literal["function", "custom"]]
    name: Name
    namespace: str = ""


class ToolChoice(Part):
    """Names the tool that must be called, or those that may be."""

    type: Kind[Literal["function", "custom", "allowed_tools"]]
    name: Name | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Annotated[Items[ChosenTool], Field(max_length=MAX_TOOLS)] | None = None


class Reasoning(Part):
    """Says how much the model reasons, and where the reasoning is returned."""

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    mode: Kind[Literal["standard"]] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class TextFormat(Part):
    """Says whether the output is free text, any JSON object, or JSON of a schema."""

    type: Kind[Literal["text", "json_object", "json_schema"]]
    name: str | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class Text(Part):
    """Holds the settings of the output's text."""

    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None


class ResponsesBody(Part):
    """Holds a request to `/v1/responses`."""

    model_config = ConfigDict(extra="forbid")

    model: str
    input: TextOr[Annotated[Items[Item], Field(max_length=MAX_MESSAGES)]] = Field(default=[])
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: Annotated[Count, Field(ge=1)] | None = None
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = Field(default=[])
    tool_choice: TextOr[ToolChoice] = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: Items[str] = Field(default=[])
    top_logprobs: TopLogprobs = 0
    metadata: dict[str, str] = Field(default={})
    # These are passed on to chat as they are:
    temperature: float | None = None
    top_p: float | None = None
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    seed: int | None = None
    stop: TextOr[Items[str]] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    priority: int | None = None
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # These need a server that stores things, and are refused:
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False
    # These have no effect:
    store: bool = False
    truncation: Literal["auto", "disabled"] = "disabled"
    max_tool_calls: int = 0
    stream_options: dict[str, Any] = Field(default={})
    service_tier: str = ""
    client_metadata: dict[str, Any] = Field(default={})
    prompt_cache_retention: str = ""
    prompt_cache_options: dict[str, Any] = Field(default={})
