"""A model's `tokenizer.json`, with the special tokens that its other files name."""

from pathlib import Path
from typing import Any

import tokenizers

from tokenplane import InvalidInputError
from tokenplane_engine.loading.files import read_json, read_text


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
        encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        doubled = ids[:2] == [self.bos_id] * 2 and encoding.token_to_sequence(0) is None
        return ids[1:] if doubled else ids

    def decode(self, ids: list[int]) -> str:
        """The text of `ids`, without special tokens."""
        return "" if self._backend is None else str(self._backend.decode(ids))

    def vocabulary(self) -> dict[int, str]:
        return {} if self._backend is None else {id: token for token, id in self._backend.get_vocab().items()}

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
