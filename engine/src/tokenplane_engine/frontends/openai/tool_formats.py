"""Describes the formats in which models write tool calls as JSON: the markers of each, and its grammar."""

from collections.abc import Mapping
from typing import Protocol

import attrs

from tokenplane_engine.decoding.grammar import json_rule
from tokenplane_engine.frontends.openai.lark_grammar import LarkGrammar, quote
from tokenplane_engine.frontends.openai.tool_parameters import Parameters

PYTHON_TAG = "<|python_tag|>"
"""Llama 3 may write it before a call."""

Functions = Mapping[str, Parameters]
"""The parameters of each function, by its name."""


class ToolFormat(Protocol):
    """Describes one way of writing tool calls."""

    @property
    def opener(self) -> str:
        """The marker that starts a call, or "" if the format has none."""

    @property
    def closer(self) -> str:
        """The marker that ends a call, or "" if the format has none."""

    @property
    def markers(self) -> tuple[str, ...]:
        """All the format's markers that may be special tokens."""

    def grammar(self, lark: LarkGrammar, functions: Functions, *, several: bool) -> str:
        """Return the expression for all that follows the first opener. `several` allows more than one call."""


@attrs.frozen(kw_only=True)
class JsonCalls:
    """Writes each call as an object with a name and arguments."""

    opener: str = ""
    closer: str = ""
    padding: str = ""
    """The white space between the markers and the object."""
    listed: bool = False
    """Whether all the calls are in one list. If not, each is between markers of its own."""
    key: str = "arguments"
    """The object's key for the arguments."""

    @property
    def markers(self) -> tuple[str, ...]:
        """All the format's markers that may be special tokens."""
        return (self.opener, self.closer) if self.opener else (PYTHON_TAG,)

    def grammar(self, lark: LarkGrammar, functions: Functions, *, several: bool) -> str:
        """Return the expression for all that follows the first opener."""
        call = lark.rule(" | ".join(self._call(name, parameters) for name, parameters in functions.items()))
        if not self.opener:
            return f"{lark.optional_token(PYTHON_TAG)} {call}"
        if self.listed:
            more = f'(", " {call})*' if several else ""
            return f'" "? "[" {call} {more} "]" {lark.marker(self.closer)}'
        padding = quote(self.padding) if self.padding else ""
        one = f"{padding} {call} {padding} {lark.marker(self.closer)}"
        return f"{one} ({padding} {lark.marker(self.opener)} {one})*" if several else one

    def _call(self, name: str, parameters: Parameters) -> str:
        # The lexer takes the longest match, so as one literal this would shut out an answer in JSON that starts alike.
        words = ["{", '"name"', ": ", f'"{name}"', ", ", f'"{self.key}"', ": "]
        return " ".join([*map(quote, words), json_rule(parameters.schema), quote("}")])


class NamedCalls:
    """Writes each call as `[TOOL_CALLS]NAME[ARGS]{...}`, which is Mistral's later format."""

    opener = "[TOOL_CALLS]"
    closer = ""
    markers = (opener, "[CALL_ID]", "[ARGS]")

    def grammar(self, lark: LarkGrammar, functions: Functions, *, several: bool) -> str:
        """Return the expression for all that follows the first opener."""
        middle = lark.marker("[ARGS]")
        calls = [f"{quote(name)} {middle} {json_rule(parameters.schema)}" for name, parameters in functions.items()]
        call = lark.rule(" | ".join(calls))
        return f"{call} ({lark.marker(self.opener)} {call})*" if several else call
