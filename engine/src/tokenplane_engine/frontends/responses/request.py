"""Translates a request to `/v1/responses` into a chat request, and starts it."""

from collections.abc import Sequence

from tokenplane_engine.frontends.openai.answer import Json
from tokenplane_engine.frontends.openai.context import RequestContext
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.generation import start_chat
from tokenplane_engine.frontends.openai.schema import ChatBody, read_body
from tokenplane_engine.frontends.responses.answer import ResponsesAnswer
from tokenplane_engine.frontends.responses.schema import Content, Item, ResponsesBody, TextFormat
from tokenplane_engine.frontends.responses.tools import Toolbox, chat_name, chat_tool_choice
from tokenplane_engine.frontends.translation.conversation import Conversation, picture_part, text_part
from tokenplane_engine.frontends.translation.packed_reasoning import unpack
from tokenplane_engine.frontends.translation.validation import renaming_errors, required, unsupported
from tokenplane_engine.llm import Internals
from tokenplane_engine.params import find_non_finite

_PASSED_ON = {
    "model",
    "parallel_tool_calls",
    "top_logprobs",
    "temperature",
    "top_p",
    "user",
    "safety_identifier",
    "prompt_cache_key",
    "seed",
    "stop",
    "presence_penalty",
    "frequency_penalty",
    "top_k",
    "min_p",
    "repetition_penalty",
    "priority",
    "cache_salt",
    "chat_template_kwargs",
}
_STATEFUL = {
    "previous_response_id": "this server stores no responses, so send the whole conversation in input",
    "conversation": "this server stores no conversations, so send the whole conversation in input",
    "prompt": "this server stores no prompts, so send instructions and input",
    "background": "this server stores no responses, so wait for the response or stream it",
}
_OWN_NAMES = {
    "messages": "input",
    "tools": "tools",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}


def start_response(body: ResponsesBody, context: RequestContext) -> ResponsesAnswer:
    """Start a request to `/v1/responses`."""
    for name, reason in _STATEFUL.items():
        if getattr(body, name):
            raise unsupported(name, reason)
    for name, value in body.model_dump(include={"tools", "text"}).items():
        if fault := find_non_finite(value):  # The response repeats these, even the parts that chat does not read.
            raise ApiError(400, f"{name} {fault}", name, "invalid_value")
    toolbox = Toolbox(body.tools)
    chat = {name: getattr(body, name) for name in _PASSED_ON} | {
        "stream": True,
        "messages": _messages(body),
        "max_tokens": body.max_output_tokens,
        "tools": toolbox.chat_tools,
        "tool_choice": chat_tool_choice(body.tool_choice),
        "response_format": _response_format(body.text.format),
        "verbosity": body.text.verbosity,
        "reasoning_effort": body.reasoning.effort,
        "logprobs": "message.output_text.logprobs" in body.include or body.top_logprobs > 0,
    }
    with renaming_errors(_OWN_NAMES):
        call = start_chat(read_body(ChatBody, chat), context)
    return ResponsesAnswer(call, Internals.of(context.llm).tokenizer, body, toolbox)


def _response_format(wanted: TextFormat) -> Json:
    if wanted.type != "json_schema":
        return {"type": wanted.type}
    schema = required(wanted.definition, "text.format.schema")
    return {"type": "json_schema", "json_schema": {"schema": schema, "strict": wanted.strict}}


def _messages(body: ResponsesBody) -> list[Json]:
    conversation = Conversation()
    if body.instructions:
        conversation.add_message("system", [text_part(body.instructions)])
    items = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    first_kept_reasoning = 0
    if body.reasoning.context == "current_turn":
        first_kept_reasoning = max((index for index, item in enumerate(items) if item.role == "user"), default=0)
    for index, item in enumerate(items):
        if item.type != "reasoning" or index >= first_kept_reasoning:
            _add_item(conversation, item, f"input[{index}]")
    return required(conversation.messages() or None, "input")


def _add_item(conversation: Conversation, item: Item, place: str) -> None:
    if item.type == "message":
        role = required(item.role, f"{place}.role")
        content = required(item.content, f"{place}.content")
        if role == "assistant":
            conversation.add_reply("".join(_texts(content, f"{place}.content")))
        else:
            conversation.add_message(role, _parts(content, f"{place}.content"))
    elif item.type == "reasoning":
        texts = _texts(item.content or [], f"{place}.content") or _texts(item.summary, f"{place}.summary")
        conversation.add_reasoning(unpack(item.encrypted_content) or "\n\n".join(texts))
    elif item.type in ("function_call", "custom_tool_call"):
        conversation.add_call(_call(item, place))
    else:
        output = _parts(required(item.output, f"{place}.output"), f"{place}.output")
        conversation.add_result(required(item.call_id, f"{place}.call_id"), output)


def _call(item: Item, place: str) -> Json:
    call_id = required(item.call_id, f"{place}.call_id")
    name = chat_name(item.namespace, required(item.name, f"{place}.name"))
    if item.type == "function_call":
        return {"id": call_id, "function": {"name": name, "arguments": item.arguments}}
    return {"id": call_id, "custom": {"name": name, "input": item.input}}


def _parts(content: str | Sequence[Content], place: str) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    return [_part(part, f"{place}[{index}]") for index, part in enumerate(content)]


def _part(part: Content, place: str) -> Json:
    if part.type == "refusal":
        return text_part(required(part.refusal, f"{place}.refusal"))
    if part.type != "input_image":
        return text_part(required(part.text, f"{place}.text"))
    if part.file_id:
        raise unsupported(f"{place}.file_id", "this server stores no files, so send the picture as a data: URL")
    url = required(part.image_url, f"{place}.image_url")
    if url[:5].lower() != "data:":
        raise unsupported(f"{place}.image_url", "this server fetches nothing, so send the picture as a data: URL")
    return picture_part(url, part.detail)


def _texts(content: str | Sequence[Content], place: str) -> list[str]:
    parts = _parts(content, place)
    if any(part["type"] != "text" for part in parts):
        raise unsupported(place, "it has a picture, and the assistant writes only text")
    return [part["text"] for part in parts]
