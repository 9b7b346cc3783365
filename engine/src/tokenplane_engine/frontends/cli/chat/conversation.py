"""Holds a chat's messages, and fits them into the model's context."""

import bisect
from typing import Any

from tokenplane import InvalidInputError
from tokenplane_engine.llm import LLM, Internals
from tokenplane_engine.text.prompts import Prompt

Message = dict[str, Any]
Part = dict[str, Any]
Content = str | list[Part]

_USUAL_ANSWER_TOKENS = 1024
"""The room that is kept for an answer with no `max_tokens`, unless the context is small."""


class Conversation:
    """A system message, and the turns so far. A turn is a user's message with its answer."""

    def __init__(self, llm: LLM, system: str | None) -> None:
        self._llm = llm
        self._encoder = Internals.of(llm).encoder
        self._turns: list[tuple[Message, Message]] = []
        self._pictures: list[Part] = []
        """Those that wait for the next message."""
        self.max_length = min(self._encoder.max_model_len, self._encoder.pool_tokens + 1)
        """The most tokens in a prompt and its answer. The last token needs no room in the KV cache."""
        self.system: str | None = None
        self.set_system(system)  # So a model with no chat template is refused before any typing.

    def set_system(self, system: str | None) -> None:
        """Replace the system message, or raise if the template or the context cannot take it."""
        self._encoder.encode(self._prompt(system, [], "?"))
        self.system = system

    def clear(self) -> None:
        self._turns.clear()
        self._pictures.clear()

    def attach(self, picture: Part) -> None:
        """Keep a picture for the next message, or raise if the model or the context cannot take it."""
        self._encoder.encode(self._prompt(self.system, [], [*self._pictures, picture, {"type": "text", "text": "?"}]))
        self._pictures.append(picture)

    def compose(self, text: str) -> Content:
        """Return a message of the waiting pictures and a text. They wait no longer, even if it is refused."""
        pictures, self._pictures = self._pictures, []
        return [*pictures, {"type": "text", "text": text}] if pictures else text

    def fit(self, message: Content, max_tokens: int | None) -> tuple[Prompt, int]:
        """Return the prompt for a new message, and how many of the oldest turns it omits to leave room to answer.

        Raise if the message does not fit even alone. The conversation does not change until `add_turn`.
        """
        longest_prompt = self.max_length - self._answer_room(max_tokens)

        def without(dropped: int) -> Prompt:
            return self._prompt(self.system, self._turns[dropped:], message)

        def leaves_room(dropped: int) -> bool:
            try:
                return len(self._encoder.encode(without(dropped))) <= longest_prompt
            except InvalidInputError:  # It is past one of the engine's limits, on tokens or on pictures.
                return False

        try:
            self._encoder.encode(without(len(self._turns)))
        except InvalidInputError as error:
            raise InvalidInputError(f"this message was not sent: {error}") from None
        dropped = 0
        if not leaves_room(0):
            dropped = bisect.bisect_left(range(len(self._turns)), True, key=leaves_room)
        return without(dropped), dropped

    def add_turn(self, message: Content, answer: str, *, dropped: int) -> None:
        """Remember a message and its answer, and forget the turns that its prompt omitted."""
        del self._turns[:dropped]
        self._turns.append(({"role": "user", "content": message}, {"role": "assistant", "content": answer}))

    def _answer_room(self, max_tokens: int | None) -> int:
        if max_tokens is None:
            return min(_USUAL_ANSWER_TOKENS, self.max_length // 4)
        return min(max_tokens, self.max_length // 2)

    def _prompt(self, system: str | None, turns: list[tuple[Message, Message]], message: Content) -> Prompt:
        messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        for turn in turns:
            messages += turn
        return self._llm.chat_prompt([*messages, {"role": "user", "content": message}])
