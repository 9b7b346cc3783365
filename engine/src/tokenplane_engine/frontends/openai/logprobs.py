"""Formats log-probabilities for the two routes, and aligns them with the text that is returned."""

import codecs
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tokenplane_engine.outputs import Logprobs, Piece
from tokenplane_engine.runtime.request import RequestHandle
from tokenplane_engine.text.detokenizer import Detokenizer
from tokenplane_engine.text.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0
"""JSON has no infinity, and this is what OpenAI sends in its place."""

ScoredToken = tuple[int, Logprobs | None]


class TokenEntry(NamedTuple):
    """Holds one token of a response, with its log-probabilities and its place in the text."""

    token: int
    logprobs: Logprobs | None
    data: bytes
    """The bytes that the token added to the text."""
    offset: int
    """The number of characters before it."""


class LogprobAligner:
    """Holds back each token's entry until its text has been sent, and leaves out what a stop has cut off."""

    def __init__(self, tokenizer: Tokenizer, detokenizer: Detokenizer, *, keeps_all: bool = False) -> None:
        """`detokenizer` must be set up like the one that made the text. `keeps_all` keeps what a stop cut off."""
        self._tokenizer = tokenizer
        self._detokenizer = detokenizer
        self._keeps_all = keeps_all
        # The entries that are held back, each with the index of the character that each of its bytes belongs to.
        self._waiting: deque[tuple[TokenEntry, list[int]]] = deque()
        self._decoded_length = 0
        self._sent_length = 0

    def push(self, piece: Piece) -> list[TokenEntry]:
        """Take the next piece, and return the entries whose text has now been sent."""
        self._sent_length += len(piece.text)
        for token, logprobs in zip(piece.token_ids, piece.logprobs or (), strict=True):
            data = self._detokenizer.spell(token)
            after_last = self._decoded_length + bool(self._detokenizer.incomplete)
            byte_offsets = [self._character_index(byte) for byte in data]
            start = byte_offsets[0] if byte_offsets else after_last
            self._waiting.append((TokenEntry(token, logprobs, data, start), byte_offsets))
        entries = []
        while self._waiting and (piece.finish_reason or self._is_sent(*self._waiting[0])):
            entry, byte_offsets = self._waiting.popleft()
            if self._keeps_all:
                data = entry.data or self._tokenizer.token_bytes(entry.token)
                entries.append(entry._replace(data=data, offset=min(entry.offset, self._sent_length)))
            elif entry.offset < self._sent_length or piece.finish_reason != "stop":
                sent_bytes = sum(offset < self._sent_length for offset in byte_offsets)
                entries.append(entry._replace(data=entry.data[:sent_bytes]))
        return entries

    def _is_sent(self, entry: TokenEntry, byte_offsets: list[int]) -> bool:
        return max(byte_offsets, default=entry.offset) < self._sent_length

    def _character_index(self, byte: int) -> int:
        """Return the index of the character that the next byte belongs to."""
        self._decoded_length += len(self._detokenizer.decode(bytes([byte])))
        return self._decoded_length if self._detokenizer.incomplete else self._decoded_length - 1


def prompt_entries(tokenizer: Tokenizer, scored: Iterable[ScoredToken], text: str) -> list[TokenEntry]:
    """Return the entries of an echoed prompt. `text` shows which special tokens and spaces the tokenizer added."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    entries = []
    position = 0
    for token, logprobs in scored:
        data = tokenizer.token_bytes(token)
        entries.append(TokenEntry(token, logprobs, data, min(position, len(text))))
        part = decoder.decode(data)
        if token in tokenizer.special_ids and not text.startswith(part, position):
            continue
        has_added_space = part.startswith(" ") and not text.startswith(part, position)
        position += len(part) - 1 if has_added_space else len(part)
    return entries


def chat_logprobs(
    tokenizer: Tokenizer, entries: Sequence[TokenEntry], count: int, *, as_ids: bool = False
) -> dict[str, Any]:
    """Return a chat choice's `logprobs`, with the `count` likeliest alternatives for each token.

    `as_ids` names each token by its id, and not by its text.
    """

    def describe(token: int, data: bytes, value: float) -> dict[str, Any]:
        name = _id_name(token) if as_ids else data.decode(errors="backslashreplace")
        return {"token": name, "logprob": _finite(value), "bytes": list(data)}

    content = []
    for entry in entries:
        assert entry.logprobs is not None
        likeliest = _ranked(entry.logprobs)[:count]
        top = [describe(token, tokenizer.token_bytes(token), value) for token, value in likeliest]
        content.append(describe(entry.token, entry.data, entry.logprobs[entry.token]) | {"top_logprobs": top})
    return {"content": content, "refusal": None}


def completion_logprobs(
    tokenizer: Tokenizer, entries: Sequence[TokenEntry], count: int, *, as_ids: bool
) -> dict[str, Any]:
    """Return a text completion's `logprobs`. The arguments are as for `chat_logprobs`."""

    def name(token: int, data: bytes) -> str:
        return _id_name(token) if as_ids else _name(data)

    def top(entry: TokenEntry, logprobs: Logprobs) -> dict[str, float]:
        names: dict[str, float] = {}
        for token, value in _likeliest_and(entry.token, logprobs, count):
            data = entry.data if token == entry.token else tokenizer.token_bytes(token)
            names.setdefault(name(token, data), _finite(value))  # If two tokens have one text, the likelier stays.
        return names

    return {
        "tokens": [name(entry.token, entry.data) for entry in entries],
        "token_logprobs": [_finite(entry.logprobs[entry.token]) if entry.logprobs else None for entry in entries],
        "top_logprobs": [top(entry, entry.logprobs) if entry.logprobs else None for entry in entries],
        "text_offset": [entry.offset for entry in entries],
    }


def prompt_logprobs(
    tokenizer: Tokenizer, handle: RequestHandle, count: int, scored_count: int
) -> list[dict[str, Any] | None]:
    """Return vLLM's `prompt_logprobs`: each of a prompt's tokens with the `count` likeliest in its place, by id.

    The engine has scored the `scored_count` likeliest tokens. The rank of any other is not known.
    """

    def describe(token: int, logprobs: Logprobs) -> dict[str, Any]:
        ranks = {id: rank for rank, (id, _) in enumerate(_ranked(logprobs)[:scored_count], start=1)}
        listed = {token: logprobs[token]} | dict(_ranked(logprobs)[:count])
        return {
            str(id): {
                "logprob": _finite(value),
                "rank": ranks.get(id),
                "decoded_token": tokenizer.token_bytes(id).decode(errors="replace"),
            }
            for id, value in listed.items()
        }

    scored = zip(handle.prompt_token_ids, handle.prompt_logprobs or (), strict=True)
    return [describe(token, logprobs) if logprobs else None for token, logprobs in scored]


def _likeliest_and(token: int, logprobs: Logprobs, count: int) -> list[tuple[int, float]]:
    """Return the `count` likeliest tokens and `token`, in order."""
    return [item for index, item in enumerate(_ranked(logprobs)) if index < count or item[0] == token]


def _id_name(token: int) -> str:
    return f"token_id:{token}"


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _ranked(logprobs: Logprobs) -> list[tuple[int, float]]:
    return sorted(logprobs.items(), key=lambda item: (-item[1], item[0]))


def _finite(value: float) -> float:
    return max(value, _IMPOSSIBLE)
