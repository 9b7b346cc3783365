"""Turns SentencePiece's `tokenizer.model` into a `tokenizers.Tokenizer`."""

import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from tokenplane import InvalidInputError
from tokenplane_engine.files import File
from tokenplane_engine.text.tokenizer_classes import SPACE, sentencepiece_decoder

# The kinds of piece, and one kind of model, as SentencePiece's protobuf numbers them.
_NORMAL = 1
_CONTROL = 3
_USER_DEFINED = 4
_UNIGRAM = 1


class SentencePieceModel:
    """Reads a `tokenizer.model`, and builds its equivalent with the `tokenizers` library."""

    def __init__(self, path: File) -> None:
        self._proto: Any = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
        try:
            self._proto.ParseFromString(path.read_bytes())
        except Exception as error:  # The file's or the parser's.
            raise InvalidInputError(
                f"{path} is not a SentencePiece model ({error}): download it again, or add a tokenizer.json"
            ) from error
        if not self._proto.pieces:
            raise InvalidInputError(f"{path} has no vocabulary: download it again")
        self._pieces = list(self._proto.pieces)
        self.is_unigram = self._proto.trainer_spec.model_type == _UNIGRAM
        self.has_prefix = self._proto.normalizer_spec.add_dummy_prefix
        """Whether a space is put before a text."""

    def default_tokens(self) -> dict[str, str]:
        """Return the text of the BOS, EOS and unknown tokens that the file has, by their names in transformers."""
        spec = self._proto.trainer_spec
        names = [name for name in ("bos", "eos", "unk") if getattr(spec, f"{name}_id") >= 0]
        return {f"{name}_token": getattr(spec, f"{name}_piece") for name in names}

    def added_tokens(self, *, with_user_defined: bool) -> list[AddedToken]:
        """Return the file's control pieces as added tokens, and its user-defined ones if asked."""
        kinds = (_CONTROL, _USER_DEFINED) if with_user_defined else (_CONTROL,)
        pieces = [piece for piece in self._pieces if piece.type in kinds]
        return [AddedToken(piece.piece, normalized=False, special=piece.type == _CONTROL) for piece in pieces]

    def bare_model(self) -> Any:
        """Return only the vocabulary and merges, for a tokenizer class. Merges are ranked by the id of their result."""
        ids = {piece.piece: id for id, piece in enumerate(self._pieces)}
        merges = [pair for piece in ids for pair in _halves(piece, ids)]
        return models.BPE(ids, merges)

    def tokenizer(self, renamed: Mapping[int, str], *, legacy: bool) -> Any:
        """Return a tokenizer that follows the file's settings. `renamed` gives placeholder pieces their real text."""
        texts = [piece.piece for piece in self._pieces]
        if not self.is_unigram:
            kept = {text for id, text in enumerate(texts) if id not in renamed}
            for id, text in renamed.items():
                if 0 <= id < len(texts) and text not in kept:
                    texts[id] = text
        whole = [text for text, piece in zip(texts, self._pieces, strict=True) if piece.type == _USER_DEFINED]

        steps: list[Any] = []
        if self.has_prefix:
            steps.append(pre_tokenizers.Metaspace(SPACE, prepend_scheme="always" if legacy else "first", split=False))
        if whole:
            longest_first = sorted(whole, key=len, reverse=True)
            steps.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, longest_first))), behavior="isolated"))

        backend = tokenizers.Tokenizer(self._model(texts, has_whole_pieces=bool(whole)))
        backend.normalizer = self._normalizer(legacy=legacy)
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        backend.decoder = sentencepiece_decoder(strips_prefix=self.has_prefix)
        return backend

    def _model(self, texts: list[str], *, has_whole_pieces: bool) -> Any:
        spec = self._proto.trainer_spec
        pieces = list(zip(texts, self._pieces, strict=True))
        if self.is_unigram:
            return models.Unigram([(text, piece.score) for text, piece in pieces], spec.unk_id, spec.byte_fallback)
        scores = {text: piece.score for text, piece in pieces if piece.type == _NORMAL}
        best_first = sorted(scores, key=lambda text: -scores[text])
        return models.BPE(
            {text: id for id, text in enumerate(texts)},
            [pair for text in best_first for pair in _halves(text, scores)],
            unk_token=spec.unk_piece,
            fuse_unk=True,
            byte_fallback=spec.byte_fallback,
            ignore_merges=has_whole_pieces,
        )

    def _normalizer(self, *, legacy: bool) -> Any:
        spec = self._proto.normalizer_spec
        steps: list[Any] = []
        if spec.precompiled_charsmap:
            steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
        if spec.remove_extra_whitespaces:
            steps.append(normalizers.Replace(Regex(r"\A +| +\z"), ""))
            steps.append(normalizers.Replace(Regex("  +"), " "))
        if spec.escape_whitespaces:
            steps.append(normalizers.Replace(" ", SPACE))
        if self.has_prefix and legacy:  # Metaspace adds no prefix to a text that starts with a space.
            steps.append(normalizers.Replace(Regex(rf"\A{SPACE}"), SPACE * 2))
        return normalizers.Sequence(steps)


def _halves(piece: str, vocabulary: Container[str]) -> Iterator[tuple[str, str]]:
    """Yield each pair of pieces that merges into `piece`."""
    for cut in range(1, len(piece)):
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary:
            yield piece[:cut], piece[cut:]
