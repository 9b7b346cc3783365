"""`/v1/chat/completions`: a conversation to a prompt, and the reply to a message."""

import hashlib
import json
import re
import secrets
from typing import Any

from tokenplane_engine.api.call import Json, Names
from tokenplane_engine.api.dialect import Dialect
from tokenplane_engine.api.errors import ApiError
from tokenplane_engine.api.lark import Lark
from tokenplane_engine.api.logprobs import chat_logprobs
from tokenplane_engine.api.reply import ReplyReader
from tokenplane_engine.api.schema import ChatBody, Message, PastCall, parse_json
from tokenplane_engine.api.tools import Tools, offered_tools
from tokenplane_engine.decoding.grammar import json_rule
from tokenplane_engine.outputs import Piece
from tokenplane_engine.request import RequestHandle
from tokenplane_engine.text.chat import ChatTemplate
from tokenplane_engine.text.tokenizer import Tokenizer

_RESERVED = ("chat_template", "messages", "tools")


class ChatJob:
    names = Names("chatcmpl-", "chat.completion", "chat.completion.chunk")
    counts_output = True

    def __init__(self, body: ChatBody, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        self._body = body
        self._tokenizer = tokenizer
        self._dialect = dialect = Dialect.of(template.source(with_tools=bool(body.tools)))
        self._tools = tools = offered_tools(body, dialect)
        messages = [_message(message, index, dialect) for index, message in enumerate(body.messages)]
        prompt = template.prompt(messages, tools.definitions if tools else None, _variables(body, dialect))
        self.prompts = [prompt]

        thinking, ending = dialect.thinking, (prompt.text or "").rstrip()
        self._is_thinking = bool(thinking and ending.endswith(thinking[0]))
        self._thinking = None if thinking and ending.endswith(thinking[1]) else thinking
        markers = (*(self._thinking or ()), *(tools.format.markers if tools else ()))
        schema = body.output_schema()
        grammar = self._grammar(schema) if tools or (self._thinking and schema is not None) else None
        self.params = body.sampling(
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            json_schema=None if grammar else schema,
            grammar=grammar,
            shown_token_ids=[tokenizer.added_ids[marker] for marker in markers if marker in tokenizer.added_ids],
        )

    def choice(self, prompt: int, handle: RequestHandle) -> "ChatChoice":
        form, schemas = (self._tools.format, self._tools.schemas) if self._tools else (None, {})
        reader = ReplyReader(self._thinking, form, schemas, is_thinking=self._is_thinking)
        return ChatChoice(self._body, self._tokenizer, reader, short_ids=self._dialect.short_ids)

    def _grammar(self, schema: Json | None) -> str | None:
        """Reasoning is free. What follows it is bound."""
        lark = Lark(self._tokenizer)
        tools: Tools | None = self._tools
        answer = None if schema is None else json_rule(schema)
        if (reply := tools.grammar(lark, answer) if tools else answer) is None:
            return None
        if not self._thinking:
            return lark.text(reply)
        thought = rf"{lark.through(self._thinking[1])} /\n{{1,2}}/?"
        thought = thought if self._is_thinking else f"({lark.marker(self._thinking[0])} {thought})?"
        return lark.text(f"{thought} {lark.rule(reply)}")


class ChatChoice:
    def __init__(self, body: ChatBody, tokenizer: Tokenizer, reader: ReplyReader, *, short_ids: bool) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._reader = reader
        self._short_ids = short_ids
        self._has_begun = False

    def deltas(self, piece: Piece) -> list[Json]:
        delta, logprobs, finish_reason = self._read(piece)
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        deltas: list[tuple[Json, Json | None, str | None]] = []
        if not self._has_begun:
            self._has_begun = True
            deltas.append(({"role": "assistant", "content": ""}, None, None))
        if delta or logprobs:
            deltas.append((delta, logprobs, None))
        if finish_reason:
            deltas.append(({}, None, finish_reason))
        return [{"delta": delta, "logprobs": logprobs, "finish_reason": reason} for delta, logprobs, reason in deltas]

    def whole(self, piece: Piece) -> Json:
        parts, logprobs, finish_reason = self._read(piece)
        message = {"role": "assistant", "content": None if "tool_calls" in parts else "", "refusal": None} | parts
        return {"message": message, "logprobs": logprobs, "finish_reason": finish_reason}

    def _read(self, piece: Piece) -> tuple[Json, Json | None, str | None]:
        reasoning, content, calls = self._reader.push(piece.text, final=piece.finish_reason is not None)
        called = [
            {
                "id": secrets.token_hex(5)[:9] if self._short_ids else f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": name, "arguments": _as_text(arguments)},
            }
            for name, arguments in (calls if self._body.parallel_tool_calls else calls[:1])
        ]
        parts = {"reasoning_content": reasoning, "content": content, "tool_calls": called}
        return (
            {name: part for name, part in parts.items() if part},
            chat_logprobs(self._tokenizer, piece, self._body.top_logprobs) if self._body.logprobs else None,
            "tool_calls" if called and piece.finish_reason == "stop" else piece.finish_reason,
        )


def _as_text(arguments: Json) -> str:
    """Half a surrogate pair, which a model can write as an escape, stays an escape."""
    return json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _variables(body: ChatBody, dialect: Dialect) -> Json:
    for name in _RESERVED:
        if name in body.chat_template_kwargs:
            raise ApiError(400, f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
    effort = body.reasoning_effort
    if effort and dialect.switches_thinking:
        return {"reasoning_effort": effort, "enable_thinking": effort != "none"} | body.chat_template_kwargs
    if effort and (effort != "none") != bool(dialect.thinking):
        message = f"this model's chat template has no switch for reasoning_effort {effort}"
        raise ApiError(400, message, "reasoning_effort", "unsupported_value")
    return body.chat_template_kwargs


def _message(message: Message, index: int, dialect: Dialect) -> Json:
    """As templates expect it: content is always text, and a call's arguments are an object."""
    content, place = message.content, f"messages[{index}]"
    if content is None and message.role != "assistant":
        raise ApiError(400, f"{place}.content is required", f"{place}.content", "missing_required_parameter")
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [_past_call(call, place, dialect) for call in message.tool_calls or ()],
        "tool_call_id": message.tool_call_id and _call_id(message.tool_call_id, dialect),
    }
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": "\n".join(part.text for part in content) if isinstance(content, list) else content or "",
    } | {name: value for name, value in optional.items() if value}


def _past_call(call: PastCall, place: str, dialect: Dialect) -> Json:
    arguments: Any = call.function.arguments
    try:
        arguments = parse_json(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except ApiError:
        arguments = None
    if not isinstance(arguments, dict):
        raise ApiError(400, f"the arguments of a call in {place} are not a JSON object", f"{place}.tool_calls")
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": _call_id(call.id, dialect), "type": "function", "function": function}


def _call_id(id: str, dialect: Dialect) -> str:
    if dialect.short_ids and not re.fullmatch("[a-zA-Z0-9]{9}", id):
        return hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]
    return id
