"""Describes the formats in which models write a tool call's arguments as JSON: markers, grammar and spelling."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenplane_engine.decoding.grammar import json_rule
from tokenplane_engine.frontends.openai.lark_grammar import LarkGrammar, quote
from tokenplane_engine.frontends.openai.tool_parameters import Parameters
from tokenplane_engine.text.history import Message
from tokenplane_engine.text.template_text import concatenate, from_template

PYTHON_TAG = "<|python_tag|>"
"""Llama 3 may write it before a call."""

Functions = Mapping[str, Parameters]
"""The parameters of each function, by its name."""


class FunctionCall(NamedTuple):
    """Holds a call that is to be written into a prompt."""

    name: str
    arguments: Any
    """An object, or the text that the model wrote if that was none."""


def json_text(value: Any) -> str:
    """Return `value` as JSON, spelt as chat templates spell it."""
    return json.dumps(value, ensure_ascii=False)


class ToolFormat(ABC):
    """Describes one way of writing tool calls."""

    opener = ""
    """The marker that starts the calls, or "" if the format has none."""
    closer = ""
    """The marker that ends a call or a list of them, or "" if the format has none."""
    inner_markers: tuple[str, ...] = ()
    """Any other markers."""
    optional_opener = PYTHON_TAG
    """A marker that may stand before a call, but need not."""
    end_marker = ""
    """The token with which the model hands its calls over and waits for their results, if it has one for that."""
    reply_start = ""
    """The grammar of what a reply may have before its first marker."""
    result_role = "tool"
    """The role of a tool's result, in a template that does not write past calls itself."""
    has_text_beside_calls = True
    """Whether the format's templates have a place for content in a message with calls."""

    @property
    def markers(self) -> tuple[str, ...]:
        """All the format's markers that may be special tokens."""
        return (self.opener or self.optional_opener, self.closer, *self.inner_markers)

    @abstractmethod
    def grammar(self, lark: LarkGrammar, functions: Functions, *, several: bool) -> str:
        """Return the expression for all that follows the first opener. `several` allows more than one call."""

    def unmarked_starts(self, functions: Functions) -> list[str]:
        """Return the ways in which a call may start, if the format has no opener."""
        return ["{"]

    def write(self, calls: Sequence[FunctionCall]) -> str:
        """Return calls as text for a prompt, in which only the markers can become control tokens.

        A format whose templates all write past calls themselves keeps this plain JSON.
        """
        return "\n".join(json_text({"name": call.name, "arguments": call.arguments}) for call in calls)

    def as_messages(self, text: str, calls: Sequence[FunctionCall]) -> list[Message]:
        """Return a past turn of the assistant for a template that does not read `tool_calls`."""
        return [{"role": "assistant", "content": concatenate(filter(None, [text, self.write(calls)]), "\n")}]


class JsonCalls(ToolFormat):
    """Writes each call as an object with a name and arguments."""

    def __init__(
        self,
        opener: str = "",
        closer: str = "",
        *,
        padding: str = "",
        listed: bool = False,
        key: str = "arguments",
        result_role: str = "tool",
    ) -> None:
        self.opener = opener
        self.closer = closer
        self.result_role = result_role
        self._padding = padding  # The white space between the markers and the object.
        self._listed = listed  # Whether all the calls are in one list. If not, each is between markers of its own.
        self._key = key  # The object's key for the arguments.

    def grammar(self, lark: LarkGrammar, functions: Functions, *, several: bool) -> str:
        call = lark.rule(" | ".join(self._call(name, parameters) for name, parameters in functions.items()))
        if not self.opener:
            return f"{lark.optional_token(PYTHON_TAG)} {call}"
        if self._listed:
            more = f'(", " {call})*' if several else ""
            return f'" "? "[" {call} {more} "]" {lark.marker(self.closer)}'
        padding = quote(self._padding) if self._padding else ""
        one = f"{padding} {call} {padding} {lark.marker(self.closer)}"
        return rf'{one} ("\n" {lark.marker(self.opener)} {one})*' if several else one

    def write(self, calls: Sequence[FunctionCall]) -> str:
        objects = [{"name": call.name, self._key: call.arguments} for call in calls]
        opener = from_template(self.opener + self._padding)
        closer = from_template(self._padding + self.closer)
        values = [objects] if self._listed else objects
        return concatenate([concatenate([opener, json_text(value), closer]) for value in values], "\n")

    def _call(self, name: str, parameters: Parameters) -> str:
        # The lexer takes the longest match, so as one literal this would shut out an answer in JSON that starts alike.
        words = ["{", '"name"', ": ", f'"{name}"', ", ", f'"{self._key}"', ": "]
        return " ".join([*map(quote, words), json_rule(parameters.schema), quote("}")])


PLAIN_CALLS = JsonCalls(result_role="user")
"""The format for a model that has none that we know: one JSON object with no markers."""


class NamedCalls(ToolFormat):
    """Writes each call as `[TOOL_CALLS]NAME[ARGS]{...}`, which is Mistral's later format."""

    opener = "[TOOL_CALLS]"
    inner_markers = ("[CALL_ID]", "[ARGS]")

    def grammar(self, lark: LarkGrammar, functions: Functions, *, several: bool) -> str:
        middle = lark.marker("[ARGS]")
        calls = [f"{quote(name)} {middle} {json_rule(parameters.schema)}" for name, parameters in functions.items()]
        call = lark.rule(" | ".join(calls))
        return f"{call} ({lark.marker(self.opener)} {call})*" if several else call


class NameLineCalls(ToolFormat):
    """Writes each call as a message with the name on its first line and then JSON, as the dense GLM-4 models do."""

    optional_opener = "<|assistant|>"
    end_marker = "<|observation|>"
    result_role = "observation"

    def grammar(self, lark: LarkGrammar, functions: Functions, *, several: bool) -> str:
        # The name and its line break are one literal: the lexer would take a name alone for the start of free text.
        calls = [quote(name + "\n") + " " + json_rule(parameters.schema) for name, parameters in functions.items()]
        call = lark.rule(" | ".join(calls))
        return f"{call} ({lark.marker(self.optional_opener)} {call})*" if several else call

    def unmarked_starts(self, functions: Functions) -> list[str]:
        return [name + gap + "{" for name in functions for gap in ("\n", " \n")]

    def as_messages(self, text: str, calls: Sequence[FunctionCall]) -> list[Message]:
        said: list[Message] = [{"role": "assistant", "content": text}] if text else []
        return said + [
            {"role": "assistant", "metadata": call.name, "content": json_text(call.arguments)} for call in calls
        ]


def _deepseek_marker(words: str) -> str:
    """Spell a marker as DeepSeek does, between bars of full width and with SentencePiece's spaces."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


class DeepSeekCalls(ToolFormat):
    """Writes each call between markers of its own, inside one pair for all the calls."""

    opener = _deepseek_marker("tool calls begin")
    closer = _deepseek_marker("tool calls end")
    call_opener = _deepseek_marker("tool call begin")
    call_closer = _deepseek_marker("tool call end")
    separator = _deepseek_marker("tool sep")
    inner_markers = (call_opener, call_closer, separator)

    def __init__(self, *, fenced: bool) -> None:
        """V3 and R1 are `fenced`: the word "function" is before the separator, and the JSON is in a code block."""
        self._fenced = fenced

    def grammar(self, lark: LarkGrammar, functions: Functions, *, several: bool) -> str:
        separator = lark.marker(self.separator)
        calls = []
        for name, parameters in functions.items():
            arguments = json_rule(parameters.schema)
            if self._fenced:
                calls.append(rf'"function" {separator} {quote(name)} "\n```json\n" {arguments} "\n```"')
            else:
                calls.append(f"{quote(name)} {separator} {arguments}")
        call = lark.rule(f"{lark.marker(self.call_opener)} ({' | '.join(calls)}) {lark.marker(self.call_closer)}")
        more = rf'("\n"? {call})*' if several else ""
        return f"{call} {more} {lark.marker(self.closer)}"

    def write(self, calls: Sequence[FunctionCall]) -> str:
        separator = from_template(self.separator)
        written = []
        for name, arguments in calls:
            if self._fenced:
                inside = ["function", separator, f"{name}\n```json\n{json_text(arguments)}\n```"]
            else:
                inside = [name, separator, json_text(arguments)]
            written.append(concatenate([from_template(self.call_opener), *inside, from_template(self.call_closer)]))
        joined = concatenate(written, "\n" if self._fenced else "")
        return concatenate([from_template(self.opener), joined, from_template(self.closer)])
