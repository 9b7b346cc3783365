"""Defines the bodies of requests to `/v1/messages`. Chat's own schema checks the ranges of the settings."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from tokenplane_engine.frontends.openai.schema import MAX_MESSAGES, MAX_TOOLS, Count, Name, TextOr
from tokenplane_engine.frontends.translation.validation import Items, Kind, Part


class TextBlock(Part):
    """Holds a block in a place that takes only text."""

    type: Kind[Literal["text"]]
    text: str


class Source(Part):
    """Holds a picture or a document."""

    type: Kind[Literal["base64", "text"]]
    media_type: Annotated[str, Field(pattern=r"^[\w.+-]{1,64}/[\w.+-]{1,64}$")]
    data: str


class Citations(Part):
    """Says whether the reply should cite a document."""

    enabled: bool = False


class _Content(Part):
    """Holds the fields of text, pictures and documents."""

    type: str
    text: str | None = None
    source: Source | None = None
    title: str = ""
    context: str = ""
    citations: Items[Any] | Citations | None = None
    """A text block lists its citations, and a document has this setting."""


class ResultBlock(_Content):
    """Holds one block of a tool's result."""

    type: Kind[Literal["text", "image", "document", "tool_reference"]]
    tool_name: str | None = None


class Block(_Content):
    """Holds one block of a message."""

    type: Kind[Literal["text", "image", "document", "tool_use", "tool_result", "thinking", "redacted_thinking"]]
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] = Field(default={})
    tool_use_id: str | None = None
    content: TextOr[Items[ResultBlock]] = ""
    is_error: bool = False
    thinking: str = ""
    signature: str = ""


class Turn(Part):
    """Holds one message of a conversation."""

    role: Kind[Literal["user", "assistant", "system"]]
    content: TextOr[Items[Block]]
    clear_at: Literal["next_user_message", "never"] = "never"


class Tool(Part):
    """Defines a tool that the client runs."""

    type: str = "custom"
    name: Name | None = None
    description: str = ""
    input_schema: dict[str, Any] | None = None
    input_examples: Items[dict[str, Any]] = Field(default=[])
    strict: bool | None = None
    eager_input_streaming: bool = False


class ToolChoice(Part):
    """Says whether the model may call a tool, or must."""

    type: Kind[Literal["auto", "any", "tool", "none"]]
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Part):
    """Says whether the model reasons, and whether the reasoning is shown."""

    type: Kind[Literal["enabled", "adaptive", "disabled"]]
    budget_tokens: Count | None = None
    display: str = "summarized"


class OutputFormat(Part):
    """Holds the JSON schema of the output."""

    type: Kind[Literal["json_schema"]]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Part):
    """Holds the output's format, and the effort of the reasoning."""

    model_config = ConfigDict(extra="forbid")

    format: OutputFormat | None = None
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class ContextEdit(Part):
    """Holds a rule by which the server would shorten the conversation."""

    type: str
    keep: Any = None


class ContextManagement(Part):
    """Lists the rules by which the server would shorten the conversation."""

    edits: Items[ContextEdit] = Field(default=[])


class Metadata(Part):
    """Identifies the client's user."""

    user_id: str | None = None


class CountTokensBody(Part):
    """Holds a request to `/v1/messages/count_tokens`."""

    model_config = ConfigDict(extra="forbid")

    model: str
    messages: Annotated[Items[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: TextOr[Items[TextBlock]] = ""
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = Field(default=[])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    context_management: ContextManagement = ContextManagement()
    metadata: Metadata = Metadata()
    max_tokens: Annotated[Count, Field(ge=1)] | None = None
    stop_sequences: Items[str] = Field(default=[])
    stream: bool = False
    # These are passed on to chat as they are:
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # These have no effect:
    cache_control: dict[str, Any] = Field(default={})
    service_tier: str = ""
    speed: str = ""
    inference_geo: str = ""
    diagnostics: dict[str, Any] = Field(default={})


class MessagesBody(CountTokensBody):
    """Holds a request to `/v1/messages`."""

    max_tokens: Annotated[Count, Field(ge=1)]
