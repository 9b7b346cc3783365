"""Turns one output's tokens into text as they come, with a fixed amount of work for each token."""

import codecs
from collections.abc import Sequence

from tokenplane_engine.text.tokenizer import Tokenizer


class Detokenizer:
    """Joins the tokens' bytes, and decodes them as UTF-8. A shallow copy goes on independently."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int], shown: Sequence[int] = ()) -> None:
        """`context` is the text that the output continues. Special tokens are left out, unless they are `shown`."""
        self._tokenizer = tokenizer
        self._shown = frozenset(shown)
        self._is_at_start = all(token in tokenizer.special_ids for token in context)
        self.incomplete = b""
        """The first bytes of a character whose last byte has not come."""

    def is_hidden(self, token: int) -> bool:
        """Return whether `token` is left out of the text."""
        return token in self._tokenizer.special_ids and token not in self._shown

    def whole_text(self, token: int) -> str | None:
        """Return the next token's text if that needs no decoding, as for most. If not, `spell` and `decode` it."""
        return None if self.incomplete or self._is_at_start else self._tokenizer.whole_text(token)

    def decode_many(self, tokens: Sequence[int]) -> str:
        """Return the characters that the next tokens complete."""
        is_ordinary = not self._is_at_start and self._tokenizer.special_ids.isdisjoint(tokens)
        return self.decode(b"".join(map(self._tokenizer.token_bytes if is_ordinary else self.spell, tokens)))

    def spell(self, token: int) -> bytes:
        """Return the bytes that the next token adds to the text."""
        if self.is_hidden(token):
            return b""
        if self._is_at_start:
            self._is_at_start = False
            first = self._tokenizer.decode([token])  # SentencePiece drops the space before a text's first word.
            if "\ufffd" not in first:
                return first.encode()
        return self._tokenizer.token_bytes(token)

    def decode(self, data: bytes, *, final: bool = False) -> str:
        """Return the characters that `data` completes. Bytes that can be part of no character give U+FFFD."""
        data = self.incomplete + data
        text, used = codecs.utf_8_decode(data, "replace", final)
        self.incomplete = data[used:]
        return text
