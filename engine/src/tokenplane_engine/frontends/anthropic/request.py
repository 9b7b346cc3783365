"""Translates a request to `/v1/messages` into a chat request, and starts it or counts its tokens."""

from collections.abc import Callable
from typing import TypeVar

from tokenplane import InvalidInputError
from tokenplane_engine.frontends.anthropic.answer import MessagesAnswer
from tokenplane_engine.frontends.anthropic.messages import chat_messages
from tokenplane_engine.frontends.anthropic.schema import CountTokensBody, MessagesBody, Tool, ToolChoice
from tokenplane_engine.frontends.openai.answer import Json, ReadyAnswer
from tokenplane_engine.frontends.openai.context import RequestContext
from tokenplane_engine.frontends.openai.errors import ApiError, as_api_error
from tokenplane_engine.frontends.openai.generation import start_chat
from tokenplane_engine.frontends.openai.schema import ChatBody, read_body
from tokenplane_engine.frontends.openai.tokenizing import chat_tokens
from tokenplane_engine.frontends.openai.tool_formats import json_text
from tokenplane_engine.frontends.translation.validation import renaming_errors, required, unsupported
from tokenplane_engine.llm import Internals

_Result = TypeVar("_Result")

_PASSED_ON = ("model", "max_tokens", "temperature", "top_p", "top_k", "cache_salt", "chat_template_kwargs")
_OWN_NAMES = {
    "messages": "messages",
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "continue_final_message": "a final assistant message",
}
_MEDIUM_BUDGET = 4096
_HIGH_BUDGET = 16384


def start_message(body: MessagesBody, context: RequestContext) -> MessagesAnswer:
    """Start a request to `/v1/messages`."""
    try:
        call = _with_chat(body, context, lambda chat: start_chat(chat, context))
    except InvalidInputError as error:
        if as_api_error(error).code != "context_length_exceeded":
            raise
        tokens = _count(body, context)
        most = context.llm.max_model_len - 1
        if tokens <= most:  # Another limit was passed, and the error says which.
            raise
        # Claude Code and other clients look for these very words, and then shorten the conversation.
        message = f"prompt is too long: {tokens} tokens > {most} maximum"
        raise ApiError(400, message, code="context_length_exceeded") from error
    return MessagesAnswer(call, Internals.of(context.llm).tokenizer, body)


def count_tokens(body: CountTokensBody, context: RequestContext) -> ReadyAnswer:
    """Answer a request to `/v1/messages/count_tokens`."""
    return ReadyAnswer({"input_tokens": _count(body, context)})


def _count(body: CountTokensBody, context: RequestContext) -> int:
    return len(_with_chat(body, context, lambda chat: chat_tokens(context.llm, chat)))


def _with_chat(body: CountTokensBody, context: RequestContext, use: Callable[[ChatBody], _Result]) -> _Result:
    """Call `use` on the chat request, with the first effort of reasoning that the model's template can meet."""
    chat = _chat_request(body, context)
    with renaming_errors(_OWN_NAMES):
        for effort in _efforts(body):
            try:
                return use(read_body(ChatBody, chat | {"reasoning_effort": effort}))
            except ApiError as error:
                if error.param != "reasoning_effort":
                    raise
        return use(read_body(ChatBody, chat))


def _efforts(body: CountTokensBody) -> list[str]:
    """Return the values of chat's `reasoning_effort` that would suit the request, the best first."""
    if body.thinking.type == "disabled":
        return ["none", "low"]
    if effort := body.output_config.effort:
        return [effort if effort in ("low", "medium") else "high"]
    budget = body.thinking.budget_tokens
    if budget is None or budget >= _HIGH_BUDGET:
        return ["high"]
    return ["medium" if budget >= _MEDIUM_BUDGET else "low"]


def _chat_request(body: CountTokensBody, context: RequestContext) -> Json:
    for index, edit in enumerate(body.context_management.edits):
        keeps_everything = edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"})
        if not keeps_everything:
            reason = "this server does not shorten a conversation, so do that in the client"
            raise unsupported(f"context_management.edits[{index}]", reason)
    messages = required(chat_messages(body, Internals.of(context.llm).chat_template) or None, "messages")
    is_prefilled = messages[-1]["role"] == "assistant"
    if is_prefilled and messages[-1]["tool_calls"]:
        raise ApiError(400, "messages cannot end with a tool_use block: send its tool_result too", "messages")

    chat = {name: getattr(body, name) for name in _PASSED_ON} | {
        "stream": True,
        "messages": messages,
        "continue_final_message": is_prefilled,
        "stop": body.stop_sequences,
        "user": body.metadata.user_id,
        "tools": [_chat_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools)],
        "tool_choice": _chat_tool_choice(body.tool_choice),
        "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
    }
    if wanted := body.output_config.format or body.output_format:
        if is_prefilled:
            raise ApiError(400, "output_config.format cannot be used with a final assistant message", "messages")
        chat["response_format"] = {"type": "json_schema", "json_schema": {"schema": wanted.definition, "strict": True}}
    return chat


def _chat_tool(tool: Tool, place: str) -> Json:
    if tool.type != "custom":
        reason = "this server has no hosted or built-in tools, so leave it out or give it an input_schema and no type"
        raise unsupported(f"{place}.type", f"the type is {tool.type!r:.60}, and {reason}")
    examples = [f"An example of its input: {json_text(example)}" for example in tool.input_examples]
    function = {
        "name": required(tool.name, f"{place}.name"),
        "description": "\n".join([tool.description, *examples]).strip() or None,
        "parameters": required(tool.input_schema, f"{place}.input_schema"),
        "strict": tool.strict,
    }
    return {"type": "function", "function": function}


def _chat_tool_choice(choice: ToolChoice) -> str | Json:
    if choice.type == "tool":
        return {"type": "function", "function": {"name": required(choice.name, "tool_choice.name")}}
    return "required" if choice.type == "any" else choice.type
