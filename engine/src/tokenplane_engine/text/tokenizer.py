"""Wraps a model's tokenizer, which turns text into ids and ids into text."""

import contextlib
import re
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TypeVar

from tokenplane import InvalidInputError
from tokenplane_engine.files import Folder, read_json
from tokenplane_engine.text.control_tokens import ChatEncoder, RenderedChat
from tokenplane_engine.text.tokenizer_classes import AutoRule
from tokenplane_engine.text.tokenizer_files import VOCABULARY_FILES, load_tokenizer

Found = TypeVar("Found")

MAX_CHARACTERS_PER_TOKEN = 128
"""A text with more than this for each token of the context is too long, unless the vocabulary has longer tokens."""
_LONG_TEXT = 16384
_CHUNK_CHARACTERS = 32768
TOKENS_PER_CUT = 128
"""A bound on the tokens that a cut between two chunks adds by splitting a word. A split added token may add more."""
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)}
"""A byte-level vocabulary spells a printable byte as itself, and the others as the characters from 256 on."""


@contextlib.contextmanager
def refusing_unknown_text() -> Iterator[None]:
    """Refuse a text that the vocabulary can neither spell nor mark as unknown."""
    try:
        yield
    except Exception as error:
        if type(error) is not Exception:  # The library raises nothing narrower, so this one is not its own.
            raise
        raise InvalidInputError(f"this model's tokenizer cannot encode the text: {error!s:.200}") from None


class _Memo(dict[int, Found]):
    """What a method finds for each token. Looking up a known one runs no Python."""

    def __init__(self, find: Callable[[int], Found]) -> None:
        self._find = weakref.WeakMethod(find)  # A cycle would keep a large vocabulary in memory.

    def __missing__(self, id: int) -> Found:
        find = self._find()
        assert find is not None
        self[id] = found = find(id)
        return found


class Tokenizer:
    """Encodes and decodes text with a model folder's tokenizer.

    A folder with no vocabulary still runs prompts that are token ids, and its outputs have no text.
    """

    def __init__(self, folder: Folder, rule: AutoRule) -> None:
        self.settings = read_json(folder / "tokenizer_config.json", optional=True)
        self._backend, self.special_tokens = load_tokenizer(folder, self.settings, rule)
        self.bos_id = self._special_id("bos_token")
        self.eos_id = self._special_id("eos_token")
        added = self._backend.get_added_tokens_decoder() if self._backend else {}
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.added_ids: dict[str, int] = {token.content: id for id, token in added.items()}
        """The tokens that are never split, special or not, by their text."""
        self._swallows_spaces = any(token.lstrip or token.rstrip for token in added.values())
        self.token_bytes: Callable[[int], bytes] = _Memo(self._find_bytes).__getitem__
        """Returns the bytes that a token adds to a text, which may be a part of a character."""
        self.whole_text: Callable[[int], str | None] = _Memo(self._find_whole_text).__getitem__
        """Returns those as text. None for a special token, and for one that holds a part of a character."""
        self._chat_encoders: dict[frozenset[str], ChatEncoder] = {}

    @refusing_unknown_text()
    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Return the ids of `text`. A text that starts with the BOS token is not given a second."""
        self.check_encodable(text)
        if len(text) < _LONG_TEXT:
            encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        else:  # Only a batch lets other threads run meanwhile, the engine's among them.
            (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        doubled = ids[:2] == [self.bos_id] * 2 and encoding.token_to_sequence(0) is None
        return ids[1:] if doubled else ids

    @refusing_unknown_text()
    def encode_chat(self, text: str, chat: RenderedChat, *, add_special_tokens: bool) -> list[int]:
        """Encode the text of a chat, in which nothing that a request wrote becomes a control token."""
        self.check_encodable(text)
        ids = self._chat_encoder(chat).encode(text, chat.origin_of(text))
        if not add_special_tokens:
            return ids
        added = self.encode("")  # What the tokenizer puts around any text.
        before = added[:1] if added[:1] == [self.bos_id] else []
        after = added[len(before) :]
        if ids[:1] == before:  # The template has written the BOS token already.
            return ids + after
        return before + ids + after

    @refusing_unknown_text()
    def is_longer_than(self, text: str, limit: int, chat: RenderedChat | None) -> bool:
        """Return whether `text` certainly has over `limit` tokens. It is encoded in chunks, and only that far."""
        if len(text) <= max(limit, _CHUNK_CHARACTERS):
            return False
        if len(text) > limit * MAX_CHARACTERS_PER_TOKEN and len(text) > limit * self._longest_token:
            return True
        self.check_encodable(text)
        origin = chat.origin_of(text) if chat else b""
        longest_added = max((len(token.encode()) for token in self.added_ids), default=0)
        excess = TOKENS_PER_CUT + longest_added
        count = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            chunk = text[start : start + _CHUNK_CHARACTERS]
            if self._swallows_spaces:  # A token in another chunk may take these.
                start += len(chunk) - len(chunk.lstrip())
                chunk = chunk.strip()
            if chat:
                tokens = self._chat_encoder(chat).encode(chunk, origin[start : start + len(chunk)])
            else:
                (tokens,) = self._backend.encode_batch_fast([chunk], add_special_tokens=False)
            count += max(0, len(tokens) - excess)
            if count > limit:
                return True
        return False

    def decode(self, ids: list[int]) -> str:
        """Return the text of `ids`, with any special tokens."""
        return "" if self._backend is None else str(self._backend.decode(ids, skip_special_tokens=False))

    def _find_whole_text(self, id: int) -> str | None:
        text = self.token_bytes(id).decode(errors="replace")
        return None if id in self.special_ids or "\ufffd" in text else text

    def _find_bytes(self, id: int) -> bytes:
        name: str = (self._backend and self._backend.id_to_token(id)) or ""
        if id in self.special_ids:
            return name.encode()
        alone = self.decode([id])
        if "\ufffd" not in alone:  # A decoder may strip the first token's space, so it is the second that counts.
            return self.decode([id, id])[len(alone) :].encode()
        if self._is_byte_level and all(character in _BYTES for character in name):
            return bytes(_BYTES[character] for character in name)
        if re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        return name.replace("\u2581", " ").encode()

    @cached_property
    def size(self) -> int:
        """The number of tokens, including the added ones."""
        return 0 if self._backend is None else int(self._backend.get_vocab_size())

    def to_json(self) -> str:
        """Return the tokenizer in the format of `tokenizer.json`."""
        return str(self._backend and self._backend.to_str())

    def spellings(self, ids: list[int]) -> list[str]:
        """Return how the vocabulary spells each of these tokens, which the tokenizer has made."""
        return list(map(self._backend.id_to_token, ids))

    def vocabulary(self) -> dict[int, str]:
        """Return each token's spelling in the vocabulary, by id."""
        return {} if self._backend is None else {id: token for token, id in self._backend.get_vocab().items()}

    @cached_property
    def _is_byte_level(self) -> bool:
        decoder = self._backend and self._backend.decoder
        return bool(decoder and decoder.decode(["a\u0120"]) == "a ")

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.vocabulary().values()), default=0)

    def _chat_encoder(self, chat: RenderedChat) -> ChatEncoder:
        if chat.markers not in self._chat_encoders:
            self._chat_encoders[chat.markers] = ChatEncoder(self._backend, chat.markers)
        return self._chat_encoders[chat.markers]

    def check_encodable(self, text: str) -> None:
        """Refuse a text that is not Unicode, and any text if there is no vocabulary."""
        if self._backend is None:
            raise InvalidInputError(
                f"this model has none of {', '.join(VOCABULARY_FILES)}, so prompts must be token ids: "
                "save its tokenizer in its folder"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidInputError(f"the text is not valid Unicode at character {error.start}") from None

    def _special_id(self, name: str) -> int | None:
        token = self.special_tokens.get(name)
        return self._backend.token_to_id(token) if self._backend and token else None
