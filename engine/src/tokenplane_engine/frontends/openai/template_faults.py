"""Tells a chat template that is broken, which is the server's fault, from one that refuses a request's messages."""

from typing import Any

from tokenplane import TokenplaneError
from tokenplane_engine.frontends.openai.errors import ServerFault
from tokenplane_engine.text.chat import ChatTemplate

_USER = {"role": "user", "content": "Hello"}
_SYSTEM = {"role": "system", "content": "Be brief."}


def is_from_template(error: TokenplaneError) -> bool:
    """Return whether `error` reports that a chat template failed to compile or to render."""
    return str(error).startswith("the chat template ")


def find_template_fault(template: ChatTemplate) -> ServerFault | None:
    """Try the template on the plainest conversations, and return the fault if it cannot render even those."""
    error = _failure(template, [_USER]) and _failure(template, [_SYSTEM, _USER])
    if error is None:
        return None
    message = "the server's chat template is broken: its log has the cause, under this request's id"
    return ServerFault(500, message, f"on a sample conversation, {error}: mend it, or give --chat-template")


def _failure(template: ChatTemplate, messages: list[Any]) -> TokenplaneError | None:
    try:
        template.prompt(messages, None, {})
    except TokenplaneError as error:
        return error
    return None
