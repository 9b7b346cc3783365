"""Tells a chat template that is broken, which is the server's fault, from one that refuses a request's messages."""

from typing import Any

from tokenplane import TokenplaneError
from tokenplane_engine.frontends.openai.errors import ServerFault
from tokenplane_engine.text.chat import ChatTemplate

_USER = {"role": "user", "content": "Hello"}
_SYSTEM = {"role": "system", "content": "Be brief."}
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}, "required": []}
_TOOL = {"type": "function", "function": {"name": "weather", "description": "Looks.", "parameters": _PARAMETERS}}


def is_from_template(error: TokenplaneError) -> bool:
    """Return whether `error` reports that a chat template failed to compile or to render."""
    return str(error).startswith("the chat template ")


def find_template_fault(template: ChatTemplate, *, with_tools: bool) -> ServerFault | None:
    """Try the template on the plainest conversations, and return the fault if it cannot render even those."""
    error = _failure(template, [_USER]) and _failure(template, [_SYSTEM, _USER])
    if error is None and with_tools:
        error = _failure(template, [_USER], [_TOOL])
        if error and not _is_accident(error):
            return None
    if error is None:
        return None
    message = "the server's chat template is broken: its log has the cause, under this request's id"
    return ServerFault(500, message, f"on a sample conversation, {error}: mend it, or give --chat-template")


def _failure(template: ChatTemplate, messages: list[Any], tools: list[Any] | None = None) -> TokenplaneError | None:
    try:
        template.prompt(messages, tools, {})
    except TokenplaneError as error:
        return error
    return None


def _is_accident(error: TokenplaneError) -> bool:
    """Return whether the template failed, as opposed to calling `raise_exception`."""
    import jinja2

    return error.__cause__ is not None and type(error.__cause__) is not jinja2.TemplateError
