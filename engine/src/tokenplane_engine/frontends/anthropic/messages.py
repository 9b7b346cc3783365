"""Translates Anthropic's `system` and `messages` into chat's messages."""

from collections.abc import Sequence

from tokenplane_engine.frontends.anthropic.schema import Block, Citations, CountTokensBody, ResultBlock, TextBlock
from tokenplane_engine.frontends.openai.answer import Json
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.template_gaps import keeps_later_system_message
from tokenplane_engine.frontends.translation.conversation import Conversation, picture_part, text_part
from tokenplane_engine.frontends.translation.packed_reasoning import unpack
from tokenplane_engine.frontends.translation.validation import required, unsupported
from tokenplane_engine.text.chat import ChatTemplate

_BILLING_LINE = "x-anthropic-billing-header:"
"""Claude Code starts `system` with such a line. It differs in each request, so no prefix would ever be reused."""
_BLOCKS_OF_ROLE = {
    "system": ("text",),
    "user": ("text", "image", "document", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}


def chat_messages(body: CountTokensBody, template: ChatTemplate) -> list[Json]:
    """Return the request's conversation, with `system` as its first message."""
    conversation = Conversation()
    if system := _system_parts(body.system):
        conversation.add_message("system", system)
    last_user_turn = max((index for index, turn in enumerate(body.messages) if turn.role == "user"), default=0)
    for index, turn in enumerate(body.messages):
        blocks = [Block(type="text", text=turn.content)] if isinstance(turn.content, str) else turn.content
        placed = [(block, f"messages[{index}].content[{position}]") for position, block in enumerate(blocks)]
        for block, place in placed:
            if block.type not in _BLOCKS_OF_ROLE[turn.role]:
                raise ApiError(400, f"{place}: the {turn.role} role cannot have a block of type {block.type}", place)

        if turn.role == "assistant":
            for block, place in placed:
                _add_assistant_block(conversation, block, place)
        elif turn.role == "user":
            _add_user_turn(conversation, placed)
        elif turn.clear_at == "never" or index > last_user_turn:
            parts = [_part(block, place) for block, place in placed]
            if index == 0 or keeps_later_system_message(template):
                conversation.add_message("system", parts)
            else:  # Moved to the top, it would change the start of the prompt in each turn.
                conversation.extend_last_message(parts)
    return conversation.messages()


def _system_parts(system: str | Sequence[TextBlock]) -> list[Json]:
    texts = [system] if isinstance(system, str) else [block.text for block in system]
    if texts and texts[0].startswith(_BILLING_LINE):
        texts[0] = texts[0].partition("\n")[2]
    return [text_part(text) for text in texts if text]


def _add_assistant_block(conversation: Conversation, block: Block, place: str) -> None:
    """Add one block. That of `redacted_thinking` adds nothing, since only Anthropic can read it."""
    if block.type == "text":
        conversation.add_reply(required(block.text, f"{place}.text"))
    elif block.type == "thinking":
        conversation.add_reasoning(block.thinking or unpack(block.signature))
    elif block.type == "tool_use":
        function = {"name": required(block.name, f"{place}.name"), "arguments": block.input}
        conversation.add_call({"id": required(block.id, f"{place}.id"), "function": function})


def _add_user_turn(conversation: Conversation, placed: Sequence[tuple[Block, str]]) -> None:
    """Add the tools' results, which must follow their calls at once, and then the rest of the turn."""
    parts = []
    for block, place in placed:
        if block.type == "tool_result":
            conversation.add_result(required(block.tool_use_id, f"{place}.tool_use_id"), _result_parts(block, place))
        else:
            parts.append(_part(block, place))
    if parts or not placed:  # An empty turn still ends the assistant's, which would otherwise be continued.
        conversation.add_message("user", parts)


def _result_parts(block: Block, place: str) -> list[Json]:
    parts = [text_part("The tool failed.")] if block.is_error else []
    if isinstance(block.content, str):
        return [*parts, text_part(block.content)]
    return parts + [_part(inner, f"{place}.content[{index}]") for index, inner in enumerate(block.content)]


def _part(block: Block | ResultBlock, place: str) -> Json:
    if block.type == "text":
        return text_part(required(block.text, f"{place}.text"))
    if isinstance(block, ResultBlock) and block.type == "tool_reference":
        return text_part(f"The tool {required(block.tool_name, f'{place}.tool_name')} is available.")
    source = required(block.source, f"{place}.source")
    if block.type == "image":
        if source.type != "base64":
            raise unsupported(f"{place}.source", "a picture's source must be base64")
        return picture_part(f"data:{source.media_type};base64,{source.data}")
    if source.type != "text":
        raise unsupported(f"{place}.source", "a document's source must be plain text")
    if isinstance(block.citations, Citations) and block.citations.enabled:
        raise unsupported(f"{place}.citations", "leave it out")
    return text_part("\n".join(filter(None, [block.title, block.context, source.data])))
