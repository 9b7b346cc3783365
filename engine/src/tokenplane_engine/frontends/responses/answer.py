"""Writes a chat's reply in the shape of `/v1/responses`: as events, or as a whole response."""

import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenplane_engine.frontends.openai.answer import Json
from tokenplane_engine.frontends.openai.call import Call
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.responses.schema import ResponsesBody
from tokenplane_engine.frontends.responses.tools import Toolbox
from tokenplane_engine.frontends.translation.packed_reasoning import pack
from tokenplane_engine.frontends.translation.sections import Section, SectionedAnswer
from tokenplane_engine.text.tokenizer import Tokenizer

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "function": "fc", "custom": "ctc"}


class _CallNames(NamedTuple):
    """Holds the API's words for one kind of call."""

    item_type: str
    text_field: str
    text_event: str


_CALLS = {
    "function": _CallNames("function_call", "arguments", "function_call_arguments"),
    "custom": _CallNames("custom_tool_call", "input", "custom_tool_call_input"),
}


class ResponsesAnswer(SectionedAnswer):
    """Gives each section of the reply an output item."""

    def __init__(self, call: Call, tokenizer: Tokenizer, body: ResponsesBody, toolbox: Toolbox) -> None:
        super().__init__(call, tokenizer, streamed=body.stream)
        self._id = secrets.token_hex(12)
        self._toolbox = toolbox
        self._settings = _settings(body) | {"tools": toolbox.offered}
        self._is_summarised = body.reasoning.summary is not None
        self._packs_reasoning = "reasoning.encrypted_content" in body.include
        self._sequence_numbers = itertools.count()
        self._done_items: list[Json] = []

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def open(self, section: Section) -> Iterator[Json]:
        yield self._event("output_item.added", output_index=section.index, item=self._item(section, "in_progress"))
        if section.kind not in _CALLS:
            yield self._part_event(section, "added")

    def grow(self, section: Section, text: str, logprobs: list[Json]) -> Iterator[Json]:
        yield self._text_event(section, "delta", {"delta": text}, logprobs)

    def close(self, section: Section) -> Iterator[Json]:
        field = _CALLS[section.kind].text_field if section.kind in _CALLS else "text"
        yield self._text_event(section, "done", {field: section.text}, section.logprobs)
        if section.kind not in _CALLS:
            yield self._part_event(section, "done")
        item = self._item(section, "incomplete" if section.is_cut else "completed")
        self._done_items.append(item)
        yield self._event("output_item.done", output_index=section.index, item=item)

    def end(self) -> Iterator[Json]:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def whole(self) -> Json:
        counts = self.token_counts()
        usage = {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.output,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.prompt + counts.output,
        }
        if self.finish_reason == "length":
            return self._response("incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"})
        return self._response("completed", usage=usage, completed_at=int(time.time()))

    def error_chunks(self, error: ApiError) -> list[Json]:
        """Return two events: Codex reads only the first, and OpenAI's client raises only on the second."""
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
        failed = self._event("failed", response=self._response("failed", error=cause))
        number = next(self._sequence_numbers)
        return [failed, {"type": "error", "sequence_number": number, "param": error.param} | cause | error.body]

    def _response(self, status: str, **more: Any) -> Json:
        unset = dict.fromkeys(("error", "incomplete_details", "usage", "completed_at"))
        own = {"id": f"resp_{self._id}", "object": "response", "status": status, "output": list(self._done_items)}
        return own | self._settings | unset | more

    def _item(self, section: Section, status: str) -> Json:
        item: Json = {"id": self._item_id(section), "status": status}
        if section.kind in _CALLS:
            names = _CALLS[section.kind]
            call = {"type": names.item_type, "call_id": section.call_id, names.text_field: section.text}
            return item | call | self._toolbox.names(section.name)
        parts = [] if status == "in_progress" else [self._part(section)]
        if section.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": parts}
        if self._is_summarised:
            item |= {"type": "reasoning", "summary": parts}
        else:
            item |= {"type": "reasoning", "summary": [], "content": parts}
        if self._packs_reasoning and parts:
            item["encrypted_content"] = pack(section.text)
        return item

    def _item_id(self, section: Section) -> str:
        return f"{_ID_PREFIXES[section.kind]}_{self._id}{section.index:04x}"

    def _part(self, section: Section) -> Json:
        if section.kind == "text":
            return {"type": "output_text", "text": section.text, "annotations": [], "logprobs": list(section.logprobs)}
        return {"type": "summary_text" if self._is_summarised else "reasoning_text", "text": section.text}

    def _part_event(self, section: Section, stage: str) -> Json:
        part = self._part(section)
        if section.kind == "reasoning" and self._is_summarised:
            return self._item_event(section, f"reasoning_summary_part.{stage}", summary_index=0, part=part)
        return self._item_event(section, f"content_part.{stage}", content_index=0, part=part)

    def _text_event(self, section: Section, stage: str, text: Json, logprobs: list[Json]) -> Json:
        if section.kind in _CALLS:
            return self._item_event(section, f"{_CALLS[section.kind].text_event}.{stage}", **text)
        if section.kind == "text":
            return self._item_event(section, f"output_text.{stage}", content_index=0, logprobs=logprobs, **text)
        if self._is_summarised:
            return self._item_event(section, f"reasoning_summary_text.{stage}", summary_index=0, **text)
        return self._item_event(section, f"reasoning_text.{stage}", content_index=0, **text)

    def _item_event(self, section: Section, name: str, **fields: Any) -> Json:
        return self._event(name, item_id=self._item_id(section), output_index=section.index, **fields)

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields}


def _settings(body: ResponsesBody) -> Json:
    """Return the request's settings, which every response repeats."""
    repeated = body.model_dump(include={"text", "tool_choice"}, by_alias=True, exclude_none=True)
    if body.text.format.type == "json_schema":
        repeated["text"]["format"].setdefault("name", "output")
    return repeated | {
        "created_at": int(time.time()),
        "model": body.model,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning": {"effort": body.reasoning.effort, "summary": body.reasoning.summary},
        "temperature": body.temperature,
        "top_p": body.top_p,
        "top_logprobs": body.top_logprobs,
        "metadata": body.metadata,
        "previous_response_id": None,
        "background": False,
        "store": False,
        "truncation": "disabled",
    }
