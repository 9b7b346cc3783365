"""Adds to a choice the fields that vLLM's responses have, and OpenAI's lack."""

from tokenplane_engine.frontends.openai.call import Choice, Json
from tokenplane_engine.frontends.openai.schema import Body, ChatBody
from tokenplane_engine.outputs import Piece


def output_fields(body: Body, piece: Piece) -> Json:
    """Return a piece's `token_ids` if they were asked for, and its `stop_reason` if it is the last."""
    fields: Json = {"token_ids": piece.token_ids} if body.return_token_ids else {}
    if piece.finish_reason:
        # A chat format may add stop tokens of its own, and those count as the model's end.
        is_requested = isinstance(piece.stop_reason, str) or piece.stop_reason in body.stop_token_ids
        fields["stop_reason"] = piece.stop_reason if is_requested else None
    return fields


class ExtendedChatChoice:
    """Wraps a chat's `Choice`, to apply `return_token_ids`, `echo` and `include_reasoning` and give `stop_reason`."""

    def __init__(self, inner: Choice, body: ChatBody, echo: str) -> None:
        """`echo` goes before the reply's content."""
        self._inner = inner
        self._body = body
        self._echo = echo

    def deltas(self, piece: Piece) -> list[Json]:
        """Return the streamed choices for one piece. The last of them has the piece's own fields."""
        choices = self._inner.deltas(piece)
        for choice in choices:
            self._edit(choice["delta"])
        choices = [choice for choice in choices if any(choice.values())]
        if fields := output_fields(self._body, piece):
            choices = choices or [{"delta": {}, "logprobs": None, "finish_reason": None}]
            choices[-1] |= fields
        return choices

    def whole(self, piece: Piece) -> Json:
        """Return the choice for a piece that holds the whole reply."""
        choice = self._inner.whole(piece)
        self._edit(choice["message"])
        return choice | output_fields(self._body, piece)

    def _edit(self, message: Json) -> None:
        if self._echo:
            message["content"] = self._echo + (message["content"] or "")
            self._echo = ""
        if not self._body.include_reasoning:
            message.pop("reasoning_content", None)
