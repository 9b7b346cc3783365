"""The tokenizer of a model that embeds or scores, in whose inputs nothing is a control token."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from tokenizers import normalizers

from tokenplane import UnsupportedError
from tokenplane_engine.files import Folder
from tokenplane_engine.text.tokenizer import Tokenizer, refusing_unknown_text
from tokenplane_engine.text.tokenizer_classes import AutoRule


class Piece(NamedTuple):
    """A part of an input: a special token, or the place of one of its texts."""

    token: int | None
    """None for a text."""
    token_type: int


class PlainTokenizer(Tokenizer):
    """Spells a text such as "[SEP]" or "<s>" as any other, so that a document cannot end itself or its query."""

    def __init__(self, folder: Folder, rule: AutoRule, *, lower_case: bool) -> None:
        super().__init__(folder, rule)
        self._control_ids = self.special_ids - {self._special_id("unk_token")}
        if self._backend is None:
            return
        self._backend.encode_special_tokens = True
        if lower_case:
            own = [self._backend.normalizer] if self._backend.normalizer else []
            self._backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        (ids,) = self.encode_texts([text])
        return self.join([ids])[0] if add_special_tokens else ids

    @refusing_unknown_text()
    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text, with no special token around them."""
        for text in texts:
            self.check_encodable(text)
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False) if texts else []
        return [self._spelt_out(encoding.ids) for encoding in encodings]

    def join(self, texts: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
        """Put the special tokens around the ids of one text or of a pair. Return the ids, and their token types."""
        remaining = iter(texts)
        ids: list[int] = []
        types: list[int] = []
        for token, token_type in self._layout(len(texts)):
            part = next(remaining) if token is None else [token]
            ids += part
            types += [token_type] * len(part)
        return ids, types

    def added_tokens(self, texts: int) -> int:
        """Count the special tokens that `join` puts around so many texts."""
        return len(self._layout(texts)) - texts

    def _layout(self, texts: int) -> list[Piece]:
        return self._single_layout if texts == 1 else self._pair_layout

    @cached_property
    def _single_layout(self) -> list[Piece]:
        return self._find_layout("a")

    @cached_property
    def _pair_layout(self) -> list[Piece]:
        return self._find_layout("a", "a")

    @refusing_unknown_text()
    def _find_layout(self, *texts: str) -> list[Piece]:
        """Encode a sample, and see what the tokenizer puts around it."""
        self.check_encodable("")
        sample = self._backend.encode(*texts)
        tokens = zip(sample.ids, sample.type_ids, sample.sequence_ids, strict=True)
        layout = []
        for text, run in itertools.groupby(tokens, key=lambda token: token[2]):
            pieces = [Piece(id, token_type) for id, token_type, _ in run]
            layout += pieces if text is None else [Piece(None, pieces[0].token_type)]
        if sum(piece.token is None for piece in layout) != len(texts):
            raise UnsupportedError("this model's tokenizer does not keep each text of an input in one piece")
        return layout

    def _spelt_out(self, ids: list[int]) -> list[int]:
        """Replace each control token with its characters. A Unigram model finds "<s>" as it does any other piece."""
        if self._control_ids.isdisjoint(ids):
            return ids
        spelt: list[int] = []
        for id in ids:
            if id in self._control_ids:
                characters = self._backend.id_to_token(id)
                spelt += [token.id for character in characters for token in self._backend.model.tokenize(character)]
            else:
                spelt.append(id)
        return spelt
