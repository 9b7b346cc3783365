"""Log-probabilities in the shapes of the two routes, matched to the text that is returned."""

import codecs
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tokenplane_engine.outputs import Logprobs, Piece
from tokenplane_engine.text.detokenizer import Detokenizer
from tokenplane_engine.text.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0
"""JSON has no infinity, and this is what OpenAI sends in its place."""

Scored = tuple[int, Logprobs | None]


class Entry(NamedTuple):
    token: int
    logprobs: Logprobs | None
    data: bytes
    """What the token put in the text."""
    offset: int
    """The number of characters before it."""


class Aligner:
    """Holds back each token's entry until its text has been sent, and leaves out what a stop has cut off."""

    def __init__(self, tokenizer: Tokenizer, detokenizer: Detokenizer, *, keeps_all: bool = False) -> None:
        """`detokenizer` is like the one that made the text. With `keeps_all`, every token has a whole entry."""
        self._tokenizer = tokenizer
        self._detokenizer = detokenizer
        self._keeps_all = keeps_all
        self._waiting: deque[tuple[Entry, list[int]]] = deque()  # With the place in the text of each of its bytes.
        self._decoded = 0
        self._sent = 0

    def push(self, piece: Piece) -> list[Entry]:
        self._sent += len(piece.text)
        for token, logprobs in zip(piece.token_ids, piece.logprobs or (), strict=True):
            data = self._detokenizer.spell(token)
            after_last = self._decoded + bool(self._detokenizer.incomplete)
            places = [self._place(byte) for byte in data]
            self._waiting.append((Entry(token, logprobs, data, places[0] if places else after_last), places))
        entries = []
        while self._waiting and (piece.finish_reason or self._is_sent(*self._waiting[0])):
            entry, places = self._waiting.popleft()
            if self._keeps_all:
                data = entry.data or self._tokenizer.token_bytes(entry.token)
                entries.append(entry._replace(data=data, offset=min(entry.offset, self._sent)))
            elif entry.offset < self._sent or piece.finish_reason != "stop":
                entries.append(entry._replace(data=entry.data[: sum(place < self._sent for place in places)]))
        return entries

    def _is_sent(self, entry: Entry, places: list[int]) -> bool:
        return max(places, default=entry.offset) < self._sent

    def _place(self, byte: int) -> int:
        """Return the index of the character that the next byte belongs to."""
        self._decoded += len(self._detokenizer.decode(bytes([byte])))
        return self._decoded if self._detokenizer.incomplete else self._decoded - 1


def prompt_entries(tokenizer: Tokenizer, scored: Iterable[Scored], text: str) -> list[Entry]:
    """The entries of an echoed prompt. `text` shows which special tokens and leading spaces the tokenizer added."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    entries, position = [], 0
    for token, logprobs in scored:
        data = tokenizer.token_bytes(token)
        entries.append(Entry(token, logprobs, data, min(position, len(text))))
        part = decoder.decode(data)
        if token in tokenizer.special_ids and not text.startswith(part, position):
            continue
        has_added_space = part.startswith(" ") and not text.startswith(part, position)
        position += len(part) - has_added_space
    return entries


def chat_logprobs(tokenizer: Tokenizer, entries: Sequence[Entry], count: int) -> dict[str, Any]:
    def describe(data: bytes, value: float) -> dict[str, Any]:
        return {"token": data.decode(errors="backslashreplace"), "logprob": _finite(value), "bytes": list(data)}

    content = []
    for entry in entries:
        assert entry.logprobs is not None
        top = [describe(tokenizer.token_bytes(token), value) for token, value in _ranked(entry.logprobs)[:count]]
        content.append(describe(entry.data, entry.logprobs[entry.token]) | {"top_logprobs": top})
    return {"content": content, "refusal": None}


def completion_logprobs(tokenizer: Tokenizer, entries: Sequence[Entry]) -> dict[str, Any]:
    def top(entry: Entry, logprobs: Logprobs) -> dict[str, float]:
        names: dict[str, float] = {}
        for token, value in _ranked(logprobs):
            data = entry.data if token == entry.token else tokenizer.token_bytes(token)
            names.setdefault(_name(data), _finite(value))  # Of two tokens with one text, the likelier.
        return names

    return {
        "tokens": [_name(entry.data) for entry in entries],
        "token_logprobs": [_finite(entry.logprobs[entry.token]) if entry.logprobs else None for entry in entries],
        "top_logprobs": [top(entry, entry.logprobs) if entry.logprobs else None for entry in entries],
        "text_offset": [entry.offset for entry in entries],
    }


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _ranked(logprobs: Logprobs) -> list[tuple[int, float]]:
    return sorted(logprobs.items(), key=lambda item: (-item[1], item[0]))


def _finite(value: float) -> float:
    return max(value, _IMPOSSIBLE)
