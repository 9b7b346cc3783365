"""A model's `tokenizer.json`, with the special tokens that its other files name."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from tokenplane import InvalidInputError
from tokenplane_engine.loading.files import read_json, read_text

_LONG_TEXT = 16384
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
"""A byte-level vocabulary spells a printable byte as itself, and the others as the characters from 256 on."""


class Tokenizer:
    """A folder with no `tokenizer.json` still runs prompts that are token ids; its outputs have no text."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "tokenizer.json"
        self._backend = _load(self._path) if self._path.exists() else None
        self.settings = read_json(folder / "tokenizer_config.json", optional=True)
        named = read_json(folder / "special_tokens_map.json", optional=True) | {
            key: value for key, value in self.settings.items() if value is not None
        }
        contents = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        self.special_tokens: dict[str, str] = {
            key: value for key, value in contents.items() if key.endswith("_token") and isinstance(value, str)
        }
        self.bos_id, self.eos_id = self._special_id("bos_token"), self._special_id("eos_token")
        added = self._backend.get_added_tokens_decoder() if self._backend else {}
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.added_ids: dict[str, int] = {token.content: id for id, token in added.items()}
        """The tokens that are never split, special or not, by their text."""

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A text that starts with the BOS token is not given a second."""
        if self._backend is None:
            raise InvalidInputError(
                f"there is no {self._path}, so prompts must be token ids: save the tokenizer with transformers"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidInputError(f"the text is not valid Unicode at character {error.start}") from None
        if len(text) < _LONG_TEXT:
            encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        else:  # Only a batch lets other threads run meanwhile, the engine's among them.
            (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        doubled = ids[:2] == [self.bos_id] * 2 and encoding.token_to_sequence(0) is None
        return ids[1:] if doubled else ids

    def decode(self, ids: list[int]) -> str:
        """The text of `ids`, with any special tokens."""
        return "" if self._backend is None else str(self._backend.decode(ids, skip_special_tokens=False))

    def token_bytes(self, id: int) -> bytes:
        """What a token adds to a text, which may be a part of a character."""
        name: str = (self._backend and self._backend.id_to_token(id)) or ""
        if name in self.added_ids:
            return name.encode()
        if self._is_byte_level and all(character in _BYTES for character in name):
            return bytes(_BYTES[character] for character in name)
        if re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        return name.replace("\u2581", " ").encode()

    @cached_property
    def size(self) -> int:
        return 0 if self._backend is None else int(self._backend.get_vocab_size())

    def to_json(self) -> str:
        return str(self._backend and self._backend.to_str())

    def vocabulary(self) -> dict[int, str]:
        return {} if self._backend is None else {id: token for token, id in self._backend.get_vocab().items()}

    @cached_property
    def _is_byte_level(self) -> bool:
        decoder = self._backend and self._backend.decoder
        return bool(decoder and decoder.decode(["a\u0120"]) == "a ")

    def _special_id(self, name: str) -> int | None:
        token = self.special_tokens.get(name)
        return self._backend.token_to_id(token) if self._backend and token else None


def _load(path: Path) -> Any:
    text = read_text(path)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise InvalidInputError(f"{path} is truncated or damaged ({error}): download it again") from error
    # A file saved during training may ask for either, and would change a prompt without a word.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
