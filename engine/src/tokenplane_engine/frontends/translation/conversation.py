"""Builds a chat's messages from the items or blocks of another API, one at a time."""

from collections.abc import Sequence

from tokenplane_engine.frontends.openai.answer import Json


def text_part(text: str) -> Json:
    """Return the part of a chat message that holds `text`."""
    return {"type": "text", "text": text}


def picture_part(url: str, detail: str | None = None) -> Json:
    """Return the part of a chat message that holds a picture."""
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


class Conversation:
    """Gathers messages. All that the assistant did between two other messages becomes one message."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def add_message(self, role: str, parts: Sequence[Json]) -> None:
        """Add a message of the user, the system or the developer."""
        self._messages.append({"role": role, "parts": list(parts)})

    def extend_last_message(self, parts: Sequence[Json]) -> None:
        """Add to the last message if it is the user's or a tool's. Otherwise start one of the user's."""
        if self._messages and self._messages[-1]["role"] in ("user", "tool"):
            self._messages[-1]["parts"] += parts
        else:
            self.add_message("user", parts)

    def add_reasoning(self, text: str) -> None:
        """Add to the assistant's reasoning."""
        if text:
            self._assistant()["reasoning"].append(text)

    def add_reply(self, text: str) -> None:
        """Add to what the assistant said."""
        if text:
            self._assistant()["parts"].append(text_part(text))

    def add_call(self, call: Json) -> None:
        """Add one of the assistant's `tool_calls`."""
        self._assistant()["calls"].append(call)

    def add_result(self, call_id: str, parts: Sequence[Json]) -> None:
        """Add a tool's result."""
        self._messages.append({"role": "tool", "parts": list(parts), "tool_call_id": call_id})

    def messages(self) -> list[Json]:
        """Return the `messages` of a chat request."""
        return [_as_chat_message(message) for message in self._messages]

    def _assistant(self) -> Json:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "parts": [], "reasoning": [], "calls": []})
        return self._messages[-1]


def _as_chat_message(message: Json) -> Json:
    parts = message["parts"]
    is_text = all(part["type"] == "text" for part in parts)
    return {
        "role": message["role"],
        "content": "\n\n".join(part["text"] for part in parts) if is_text else parts,
        "reasoning_content": "\n\n".join(message.get("reasoning", ())) or None,
        "tool_calls": message.get("calls") or None,
        "tool_call_id": message.get("tool_call_id"),
    }
