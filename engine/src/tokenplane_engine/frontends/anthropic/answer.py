"""Writes a chat's reply in the shape of `/v1/messages`: as events, or as a whole message."""

import secrets
from collections.abc import Iterator
from contextlib import suppress

import pydantic_core

from tokenplane_engine.frontends.anthropic.errors import error_body
from tokenplane_engine.frontends.anthropic.schema import MessagesBody
from tokenplane_engine.frontends.openai.answer import Json
from tokenplane_engine.frontends.openai.call import Call
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.tool_formats import json_text
from tokenplane_engine.frontends.translation.packed_reasoning import pack
from tokenplane_engine.frontends.translation.sections import Section, SectionedAnswer
from tokenplane_engine.params import find_non_finite
from tokenplane_engine.text.tokenizer import Tokenizer


class MessagesAnswer(SectionedAnswer):
    """Gives each section of the reply a content block."""

    def __init__(self, call: Call, tokenizer: Tokenizer, body: MessagesBody) -> None:
        super().__init__(call, tokenizer, streamed=body.stream, shows_reasoning=body.thinking.type != "disabled")
        (self._handle,) = call.handles
        self._id = f"msg_{secrets.token_hex(12)}"
        self._model = body.model
        self._max_tokens = body.max_tokens
        self._omits_thinking = body.thinking.display == "omitted"
        self._eager_tools = {tool.name for tool in body.tools if tool.eager_input_streaming}

    def begin(self) -> Iterator[Json]:
        usage = _usage(len(self._handle.prompt_token_ids), self._handle.num_cached_tokens, 0)
        yield {"type": "message_start", "message": self._message([], usage)}

    def open(self, section: Section) -> Iterator[Json]:
        block = self._block(section)
        if section.kind == "reasoning":
            block["signature"] = ""
        yield {"type": "content_block_start", "index": section.index, "content_block": block}

    def grow(self, section: Section, text: str, logprobs: list[Json]) -> Iterator[Json]:
        """Yield a delta for every piece. It is empty if the text is held, and shows that the stream is alive."""
        if section.kind == "text":
            yield _delta(section, type="text_delta", text=text)
        elif section.kind == "reasoning":
            yield _delta(section, type="thinking_delta", thinking="" if self._omits_thinking else text)
        else:
            # Anthropic's clients raise on arguments that go wrong, so those are sent once they have been checked.
            yield _delta(section, type="input_json_delta", partial_json=text if self._is_eager(section) else "")

    def close(self, section: Section) -> Iterator[Json]:
        if section.kind == "reasoning":
            yield _delta(section, type="signature_delta", signature=self._block(section)["signature"])
        elif section.kind == "function" and not self._is_eager(section):
            yield _delta(section, type="input_json_delta", partial_json=json_text(_input(section)))
        yield {"type": "content_block_stop", "index": section.index}

    def end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._final_usage()}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        return self._message([self._block(section) for section in self.sections], self._final_usage()) | self._stop()

    def error_chunks(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def _is_eager(self, section: Section) -> bool:
        return section.name in self._eager_tools

    def _message(self, content: list[Json], usage: Json) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _block(self, section: Section) -> Json:
        if section.kind == "text":
            return {"type": "text", "text": section.text}
        if section.kind != "reasoning":
            return {"type": "tool_use", "id": section.call_id, "name": section.name, "input": _input(section)}
        if self._omits_thinking:
            return {"type": "thinking", "thinking": "", "signature": pack(section.text)}
        # Some clients send a block back only if it has a signature.
        return {"type": "thinking", "thinking": section.text, "signature": pack("")}

    def _stop(self) -> Json:
        (output,) = self.results()[0].outputs
        sequence = None
        if self.finish_reason == "length":
            reason = "max_tokens" if len(output.token_ids) >= self._max_tokens else "model_context_window_exceeded"
        elif any(section.kind == "function" for section in self.sections):
            reason = "tool_use"
        elif isinstance(output.stop_reason, str):
            reason = "stop_sequence"
            sequence = output.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _final_usage(self) -> Json:
        counts = self.token_counts()
        details = {"output_tokens_details": {"thinking_tokens": counts.reasoning}}
        return _usage(counts.prompt, counts.cached, counts.output) | details


def _usage(prompt_tokens: int, cached_tokens: int, output_tokens: int) -> Json:
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    }


def _delta(section: Section, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": section.index, "delta": delta}


def _input(call: Section) -> Json:
    """Return a call's arguments as an object: the complete ones if it was cut, and the raw text if it went wrong."""
    if not call.text:
        return {}
    with suppress(ValueError):
        arguments = pydantic_core.from_json(call.text.encode(errors="replace"), allow_partial=call.is_cut)
        if isinstance(arguments, dict) and not find_non_finite(arguments):
            return arguments
    return {"INVALID_JSON": call.text}
