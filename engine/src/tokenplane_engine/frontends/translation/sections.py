"""Reads a chat's reply as a row of sections: reasoning, text and calls. Each is an item or a block in another API."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

import attrs

from tokenplane_engine.frontends.openai.answer import Json, TranslatedAnswer
from tokenplane_engine.frontends.openai.call import Call
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.text.tokenizer import Tokenizer

SectionKind = Literal["reasoning", "text", "function", "custom"]


@attrs.define(kw_only=True)
class Section:
    """Holds one stretch of reasoning or of text, or one call."""

    kind: SectionKind
    index: int
    """Its place among the reply's sections."""
    call_id: str = ""
    name: str = ""
    """The name of the tool that is called."""
    pieces: list[str] = attrs.field(factory=list)
    logprobs: list[Json] = attrs.field(factory=list)
    is_cut: bool = False
    """Whether the reply ran out of tokens inside it."""

    @property
    def text(self) -> str:
        """All its text so far, which for a call is its arguments or its input."""
        return "".join(self.pieces)


class TokenCounts(NamedTuple):
    """Counts the tokens of a finished request."""

    prompt: int
    cached: int
    """Those of the prompt that were found in the prefix cache."""
    output: int
    reasoning: int
    """Those of the output that are reasoning."""


class SectionedAnswer(TranslatedAnswer):
    """Turns a chat's chunks into another API's events. A subclass writes the events, and the whole response.

    The chat is always streamed, so a whole response has the very sections that a stream would have.
    """

    def __init__(self, call: Call, tokenizer: Tokenizer, *, streamed: bool, shows_reasoning: bool = True) -> None:
        super().__init__(call)
        self.streamed = streamed
        self.sections: list[Section] = []
        self.finish_reason: str | None = None
        self._tokenizer = tokenizer
        self._shows_reasoning = shows_reasoning
        self._has_begun = False
        self._reasoning: list[str] = []
        self._logprobs: list[Json] = []  # Those of the tokens whose text the chat's reader still holds.

    @abstractmethod
    def begin(self) -> Iterator[Json]:
        """Yield the events that start a stream."""

    @abstractmethod
    def open(self, section: Section) -> Iterator[Json]:
        """Yield the events that start a section, which is still empty."""

    @abstractmethod
    def grow(self, section: Section, text: str, logprobs: list[Json]) -> Iterator[Json]:
        """Yield the events for what a section has just gained."""

    @abstractmethod
    def close(self, section: Section) -> Iterator[Json]:
        """Yield the events that end a section."""

    @abstractmethod
    def end(self) -> Iterator[Json]:
        """Yield the events that end a stream."""

    @abstractmethod
    def whole(self) -> Json:
        """Return the response, once every section has been read."""

    def response(self) -> Json:
        self.results()
        while not self.inner.ended:
            for _ in self._read_chunks():
                pass
        return self.whole()

    def chunks(self) -> Iterator[Json]:
        if self._has_begun:
            yield from self._read_chunks()
        else:
            self._has_begun = True
            yield from self.begin()
            with suppress(ApiError):  # These events must be sent first. The next call raises it again.
                yield from self._read_chunks()
        if self.inner.ended:
            yield from self.end()
            self.ended = True

    def token_counts(self) -> TokenCounts:
        """Count the request's tokens. Those of the reasoning are found by tokenising its text again."""
        (result,) = self.results()
        output = len(result.outputs[0].token_ids)
        reasoning = len(self._tokenizer.encode("".join(self._reasoning), add_special_tokens=False))
        return TokenCounts(len(result.prompt_token_ids), result.num_cached_tokens, output, min(reasoning, output))

    def _read_chunks(self) -> Iterator[Json]:
        for chunk in self.inner.chunks():
            for choice in chunk["choices"]:
                yield from self._read_choice(choice)

    def _read_choice(self, choice: Json) -> Iterator[Json]:
        delta = choice["delta"]
        reasoning = delta.get("reasoning_content")
        calls = delta.get("tool_calls", [])
        if choice["logprobs"]:
            self._logprobs += choice["logprobs"]["content"]

        # One delta may hold the end of a call, some text, and the start of the next call.
        for call in calls:
            if "id" not in call:
                yield from self._add(_arguments(call))
        if reasoning:
            self._reasoning.append(reasoning)
            if self._shows_reasoning:
                yield from self._add_text("reasoning", reasoning)
        if delta.get("content"):
            yield from self._add_text("text", delta["content"])
        for call in calls:
            if "id" in call:
                yield from self._start(call["type"], call_id=call["id"], name=call[call["type"]]["name"])
                yield from self._add(_arguments(call))
        if reasoning or calls:
            self._logprobs = []

        if choice["finish_reason"]:
            self.finish_reason = choice["finish_reason"]
            if self.sections:
                self.sections[-1].is_cut = self.finish_reason == "length"
                yield from self.close(self.sections[-1])

    def _start(self, kind: SectionKind, *, call_id: str = "", name: str = "") -> Iterator[Json]:
        if self.sections:
            yield from self.close(self.sections[-1])
        self.sections.append(Section(kind=kind, index=len(self.sections), call_id=call_id, name=name))
        yield from self.open(self.sections[-1])

    def _add_text(self, kind: SectionKind, text: str) -> Iterator[Json]:
        if not self.sections or self.sections[-1].kind != kind:
            yield from self._start(kind)
        yield from self._add(text)

    def _add(self, text: str) -> Iterator[Json]:
        if not text:
            return
        section = self.sections[-1]
        logprobs: list[Json] = []
        if section.kind == "text":
            logprobs = _spelling(text, self._logprobs)
            self._logprobs = []
        section.pieces.append(text)
        section.logprobs += logprobs
        yield from self.grow(section, text, logprobs)


def _arguments(call: Json) -> str:
    """Return what a call's delta adds to its arguments, or to its input."""
    if "custom" in call:
        return str(call["custom"].get("input", ""))
    return str(call.get("function", {}).get("arguments", ""))


def _spelling(text: str, logprobs: list[Json]) -> list[Json]:
    """Return the last entries, which spell `text`. Any before them are those of markers, such as `</think>`."""
    missing_bytes = len(text.encode())
    start = len(logprobs)
    while start and missing_bytes > 0:
        start -= 1
        missing_bytes -= len(logprobs[start]["bytes"])
    return logprobs[start:]
