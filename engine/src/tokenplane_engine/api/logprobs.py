"""Log-probabilities in the shapes of the two routes."""

import codecs
from collections.abc import Iterable, Sequence
from typing import Any

from tokenplane_engine.outputs import Logprobs, Piece
from tokenplane_engine.text.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0
"""JSON has no infinity, and this is what OpenAI sends in its place."""

Scored = tuple[int, Logprobs | None]


def scored_tokens(tokenizer: Tokenizer, piece: Piece) -> list[Scored]:
    """A piece's tokens with their entries. The end token is no part of the text, and is left out."""
    scored: list[Scored] = list(zip(piece.token_ids, piece.logprobs or (), strict=True))
    ends = piece.finish_reason == "stop" and scored and scored[-1][0] in tokenizer.special_ids
    return scored[:-1] if ends else scored


def chat_logprobs(tokenizer: Tokenizer, piece: Piece, count: int) -> dict[str, Any]:
    def describe(token: int, value: float) -> dict[str, Any]:
        data = tokenizer.token_bytes(token)
        return {"token": data.decode(errors="backslashreplace"), "logprob": _finite(value), "bytes": list(data)}

    content = [
        describe(token, entry[token]) | {"top_logprobs": [describe(*other) for other in _ranked(entry)[:count]]}
        for token, entry in scored_tokens(tokenizer, piece)
        if entry
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(tokenizer: Tokenizer, scored: Sequence[Scored], offsets: list[int]) -> dict[str, Any]:
    def name(token: int) -> str:
        data = tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def top(entry: Logprobs) -> dict[str, float]:
        names: dict[str, float] = {}
        for token, value in _ranked(entry):
            names.setdefault(name(token), _finite(value))  # Of two tokens with one text, the likelier.
        return names

    return {
        "tokens": [name(token) for token, _ in scored],
        "token_logprobs": [_finite(entry[token]) if entry else None for token, entry in scored],
        "top_logprobs": [top(entry) if entry else None for _, entry in scored],
        "text_offset": offsets,
    }


class Offsets:
    """Counts the characters before each token."""

    def __init__(self, tokenizer: Tokenizer, start: int) -> None:
        self._tokenizer = tokenizer
        self._position = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, tokens: Iterable[int], text: str = "") -> list[int]:
        """Where there is a `text`, it shows which special tokens and leading spaces the tokenizer added."""
        offsets = []
        for token in tokens:
            offsets.append(self._position)
            if token in self._tokenizer.special_ids:
                name = self._tokenizer.token_bytes(token).decode()
                self._position += len(name) * text.startswith(name, self._position)
                continue
            part = self._decoder.decode(self._tokenizer.token_bytes(token))
            added = text and part.startswith(" ") and not text.startswith(" ", self._position)
            self._position += len(part) - bool(added)
        return offsets


def _ranked(entry: Logprobs) -> list[tuple[int, float]]:
    return sorted(entry.items(), key=lambda item: (-item[1], item[0]))


def _finite(value: float) -> float:
    return max(value, _IMPOSSIBLE)
