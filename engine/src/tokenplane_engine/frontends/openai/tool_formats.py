"""The ways in which models write a call as JSON: the markers of each, and the grammar that forces it."""

from collections.abc import Mapping
from typing import Protocol

import attrs

from tokenplane_engine.decoding.grammar import json_rule
from tokenplane_engine.frontends.openai.lark import Lark, quote
from tokenplane_engine.frontends.openai.parameters import Parameters

PYTHON_TAG = "<|python_tag|>"
"""Llama 3 may write it before a call."""

Functions = Mapping[str, Parameters]
"""The parameters of each function, by its name."""


class ToolFormat(Protocol):
    @property
    def opener(self) -> str:
        """What a call starts with, if the format has such a marker."""

    @property
    def closer(self) -> str:
        """What a call ends with, if the format has such a marker."""

    @property
    def markers(self) -> tuple[str, ...]:
        """All that may be special tokens."""

    def grammar(self, lark: Lark, functions: Functions, *, several: bool) -> str:
        """All that follows the first opener."""


@attrs.frozen(kw_only=True)
class JsonCalls:
    """Objects with a name and arguments: each between markers of its own, or all in one list."""

    opener: str = ""
    closer: str = ""
    padding: str = ""
    listed: bool = False
    key: str = "arguments"

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opener, self.closer) if self.opener else (PYTHON_TAG,)

    def grammar(self, lark: Lark, functions: Functions, *, several: bool) -> str:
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
    """Mistral's later format: the name as text, and then the arguments as JSON."""

    opener = "[TOOL_CALLS]"
    closer = ""
    markers = (opener, "[CALL_ID]", "[ARGS]")

    def grammar(self, lark: Lark, functions: Functions, *, several: bool) -> str:
        middle = lark.marker("[ARGS]")
        calls = [f"{quote(name)} {middle} {json_rule(parameters.schema)}" for name, parameters in functions.items()]
        call = lark.rule(" | ".join(calls))
        return f"{call} ({lark.marker(self.opener)} {call})*" if several else call
