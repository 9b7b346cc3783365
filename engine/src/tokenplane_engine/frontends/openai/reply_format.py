"""Finds out from a model's chat template how the model marks its reasoning and its tool calls."""

import attrs

from tokenplane_engine.frontends.openai.tool_formats import JsonCalls, NamedCalls, ToolFormat
from tokenplane_engine.frontends.openai.xml_calls import XmlCalls

_THINKING = [("<think>", "</think>"), ("[THINK]", "[/THINK]")]
# Each format follows the strings that identify it. The first whose strings are all in the template is used.
_FORMATS: list[tuple[tuple[str, ...], ToolFormat | None]] = [
    # These have Hermes's markers around arguments in formats that we cannot read.
    (("<arg_key",), None),
    (("<invoke name=",), None),
    (("<tool_call>", "<function=", "<parameter="), XmlCalls()),
    (("<tool_calls>[",), JsonCalls(opener="<tool_calls>", closer="</tool_calls>", listed=True)),
    (("<tool_call>",), JsonCalls(opener="<tool_call>", closer="</tool_call>", padding="\n")),
    (("<TOOLCALL>",), JsonCalls(opener="<TOOLCALL>", closer="</TOOLCALL>", listed=True)),
    (("[TOOL_CALLS]", "[ARGS]"), NamedCalls()),
    (("[TOOL_CALLS]",), JsonCalls(opener="[TOOL_CALLS]", listed=True)),
    (("<|start_header_id|>", '"parameters"'), JsonCalls(key="parameters")),
]


@attrs.frozen(kw_only=True)
class ReplyFormat:
    """Describes the markup in a model's replies."""

    thinking: tuple[str, str] | None
    """The markers around reasoning, or None if the model does not reason."""
    calls: ToolFormat | None
    """The format of tool calls, or None if the template has none that we can parse."""

    @classmethod
    def of(cls, template: str) -> "ReplyFormat":
        """Detect the markup from the source of a chat template."""
        return cls(
            thinking=next((pair for pair in _THINKING if pair[0] in template or pair[1] in template), None),
            calls=next((form for signs, form in _FORMATS if all(sign in template for sign in signs)), None),
        )

    @property
    def short_ids(self) -> bool:
        """Whether a call's id must be nine letters and digits, as the templates with `[TOOL_CALLS]` demand."""
        return self.calls is not None and self.calls.opener == "[TOOL_CALLS]"
