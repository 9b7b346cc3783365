"""Finds out from a model's chat template how the model marks its reasoning and its tool calls."""

import attrs

from tokenplane_engine.frontends.openai import harmony
from tokenplane_engine.frontends.openai.keyword_calls import GemmaCalls, PythonCalls
from tokenplane_engine.frontends.openai.tool_formats import (
    DeepSeekCalls,
    JsonCalls,
    NamedCalls,
    NameLineCalls,
    ToolFormat,
)
from tokenplane_engine.frontends.openai.xml_calls import KeyValueCalls, XmlCalls

_THINKING = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")]
_ANSWER_TAGS = ("<response>", "</response>")
# Each format follows the strings that identify it. The first whose strings are all in the template is used.
_FORMATS: list[tuple[tuple[str, ...], ToolFormat | None]] = [
    ((harmony.START, harmony.CHANNEL, harmony.MESSAGE), harmony.HarmonyCalls()),
    (("<tool_call>", "<arg_key>", "<arg_value>"), KeyValueCalls()),
    # These have familiar markers around arguments in formats that we cannot read.
    (("<arg_key",), None),
    (("<invoke name=",), None),
    (("<tool_call>", "<function=", "<parameter="), XmlCalls()),
    (("<tool_calls>[",), JsonCalls("<tool_calls>", "</tool_calls>", listed=True)),
    # SmolLM3 writes no line breaks inside the markers, although its prompt shows some.
    (("<tool_call>", "xml_tools"), JsonCalls("<tool_call>", "</tool_call>")),
    (("<tool_call>",), JsonCalls("<tool_call>", "</tool_call>", padding="\n")),
    (("<TOOLCALL>",), JsonCalls("<TOOLCALL>", "</TOOLCALL>", listed=True)),
    (("[TOOL_CALLS]", "[ARGS]"), NamedCalls()),
    (("[TOOL_CALLS]",), JsonCalls("[TOOL_CALLS]", listed=True)),
    (("<|start_header_id|>", '"parameters"'), JsonCalls(key="parameters")),
    (("<|tool_call>call:",), GemmaCalls()),
    (("<function_calls>",), PythonCalls()),
    ((DeepSeekCalls.call_opener, "```json"), DeepSeekCalls(fenced=True)),
    ((DeepSeekCalls.call_opener,), DeepSeekCalls(fenced=False)),
    # Granite 3.
    (("<|start_of_role|>", "<|tool_call|>"), JsonCalls("<|tool_call|>", listed=True)),
    # Phi-4-mini's template names only the markers around the list of tools.
    (("<|/tool|>",), JsonCalls("<|tool_call|>", "<|/tool_call|>", listed=True, result_role="tool_response")),
    # The dense GLM-4 models' templates name no marker of a call. This is their heading "available tools".
    (("[gMASK]", "# 可用工具"), NameLineCalls()),
]


@attrs.frozen(kw_only=True)
class ReplyFormat:
    """Describes the markup in a model's replies."""

    thinking: tuple[str, str] | None
    """The markers around reasoning, or None if the model does not reason."""
    answer_tags: tuple[str, ...]
    """The tags around an answer that follows reasoning, which only Granite 3.3 has."""
    calls: ToolFormat | None
    """The format of tool calls, or None if the template has none that we can parse."""

    @classmethod
    def of(cls, template: str) -> "ReplyFormat":
        """Detect the markup from the source of a chat template."""
        calls = next((form for signs, form in _FORMATS if all(sign in template for sign in signs)), None)
        thinking = next((pair for pair in _THINKING if pair[0] in template or pair[1] in template), None)
        return cls(
            thinking=harmony.THINKING if isinstance(calls, harmony.HarmonyCalls) else thinking,
            answer_tags=_ANSWER_TAGS if "".join(_ANSWER_TAGS) in template else (),
            calls=calls,
        )

    @property
    def is_harmony(self) -> bool:
        """Whether the whole reply is in gpt-oss's format, with or without calls."""
        return isinstance(self.calls, harmony.HarmonyCalls)

    @property
    def short_ids(self) -> bool:
        """Whether a call's id must be nine letters and digits, as the templates with `[TOOL_CALLS]` demand."""
        return self.calls is not None and self.calls.opener == "[TOOL_CALLS]"
