"""Writes one reply in the shape of `/v1/chat/completions`: as deltas, or as a whole message."""

import itertools
import secrets
from collections.abc import Iterable
from contextlib import suppress

from tokenplane_engine.frontends.openai.call import Json
from tokenplane_engine.frontends.openai.logprobs import LogprobAligner, chat_logprobs
from tokenplane_engine.frontends.openai.parsing.cursor import Cursor, ParseError, Parsing, PushParser
from tokenplane_engine.frontends.openai.parsing.literals import LiteralReader
from tokenplane_engine.frontends.openai.parsing.reply import Part, Reader
from tokenplane_engine.frontends.openai.schema import ChatBody
from tokenplane_engine.frontends.openai.tools import Tools
from tokenplane_engine.outputs import Piece
from tokenplane_engine.text.tokenizer import Tokenizer

_FIELDS = {"reasoning": "reasoning_content", "content": "content"}


class ChatChoice:
    """Formats one reply, with its reasoning, content, tool calls and log-probabilities."""

    def __init__(
        self,
        body: ChatBody,
        tokenizer: Tokenizer,
        reader: Reader,
        aligner: LogprobAligner,
        tools: Tools | None,
        *,
        short_ids: bool,
    ) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._reader = reader
        self._aligner = aligner
        self._calls = CallDeltas(tools, short_ids=short_ids) if tools else None
        self._has_begun = False

    def deltas(self, piece: Piece) -> list[Json]:
        """Return the streamed choices for one piece: the role first, then what is new, and last the finish reason."""
        delta = self._delta(piece)
        logprobs = self._logprobs(piece)
        choices = []
        if not self._has_begun:
            self._has_begun = True
            # A reply that is only calls has no content, streamed or not.
            choices.append(_streamed_choice({"role": "assistant", "content": None if self._calls else ""}))
        if delta or (logprobs and logprobs["content"]):
            choices.append(_streamed_choice(delta, logprobs=logprobs))
        if piece.finish_reason:
            has_no_call = self._calls and not self._calls.count
            last_delta = {"content": ""} if has_no_call else {}
            choices.append(_streamed_choice(last_delta, finish_reason=self._finish_reason(piece)))
        return choices

    def whole(self, piece: Piece) -> Json:
        """Return the choice for a piece that holds the whole reply."""
        parts = self._delta(piece)
        for call in parts.get("tool_calls", ()):
            del call["index"]
        has_call = self._calls and self._calls.count
        message = {"role": "assistant", "content": None if has_call else "", "refusal": None} | parts
        return {"message": message, "logprobs": self._logprobs(piece), "finish_reason": self._finish_reason(piece)}

    def _delta(self, piece: Piece) -> Json:
        parts = self._reader.push(piece.text, piece.finish_reason)
        delta: Json = {field: _joined(part for part in parts if part.kind == kind) for kind, field in _FIELDS.items()}
        calls = self._calls.push(part for part in parts if part.kind not in _FIELDS) if self._calls else []
        if calls and self._body.functions:
            delta["function_call"] = calls[0]["function"]
        else:
            delta["tool_calls"] = calls
        return {field: value for field, value in delta.items() if value}

    def _logprobs(self, piece: Piece) -> Json | None:
        if not self._body.logprobs:
            return None
        as_ids = self._body.return_tokens_as_token_ids
        return chat_logprobs(self._tokenizer, self._aligner.push(piece), self._body.top_logprobs, as_ids=as_ids)

    def _finish_reason(self, piece: Piece) -> str | None:
        if piece.finish_reason == "stop" and self._calls and self._calls.has_complete_call:
            return "function_call" if self._body.functions else "tool_calls"
        return piece.finish_reason


class CallDeltas:
    """Turns the parts of calls into deltas. A call's first delta has its id and its name."""

    def __init__(self, tools: Tools, *, short_ids: bool) -> None:
        self._tools = tools
        self._short_ids = short_ids
        self._custom_input: CustomInput | None = None
        self.count = 0
        self.has_complete_call = False

    def push(self, parts: Iterable[Part]) -> list[Json]:
        """Return one delta for each call that has grown."""
        deltas: list[Json] = []
        for kind, group in itertools.groupby(parts, lambda part: part.kind):
            text = _joined(group)
            if kind == "name":
                self.count += 1
            if self.count > 1 and not self._tools.several:
                break
            if kind == "name":
                deltas.append(self._start(text))
            elif kind == "arguments":
                deltas = deltas or [{"index": self.count - 1}]
                self._add_arguments(deltas[-1], text)
            else:
                self.has_complete_call = True
        return deltas

    def _start(self, name: str) -> Json:
        id = secrets.token_hex(5)[:9] if self._short_ids else f"call_{secrets.token_hex(12)}"
        self._custom_input = CustomInput() if name in self._tools.custom else None
        kind = "custom" if self._custom_input else "function"
        return {"index": self.count - 1, "id": id, "type": kind, kind: {"name": name}}

    def _add_arguments(self, delta: Json, text: str) -> None:
        if self._custom_input:
            delta.setdefault("custom", {})["input"] = self._custom_input.push(text)
        else:
            delta.setdefault("function", {})["arguments"] = text


class CustomInput:
    """Extracts a custom tool's text from the arguments of the function that stands for it."""

    def __init__(self) -> None:
        self._characters: list[str] = []
        self._parser = PushParser(self._read)

    def push(self, arguments: str) -> str:
        """Take more of the arguments' JSON, and return the text that it adds."""
        with suppress(ParseError):
            self._parser.push(arguments)
        text = "".join(self._characters)
        self._characters.clear()
        return text.encode(errors="replace").decode()

    def _read(self, cursor: Cursor) -> Parsing[None]:
        literals = LiteralReader(cursor)
        yield from cursor.expect("{")
        yield from literals.read_key()
        if (yield from cursor.at('"')):
            yield from literals.read_string(self._characters.append)
        else:
            yield from literals.copy_value(self._characters.append)


def _streamed_choice(delta: Json, *, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
    return {"delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}


def _joined(parts: Iterable[Part]) -> str:
    return "".join(part.text for part in parts)
