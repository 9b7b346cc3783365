"""Describes a GGUF file's tokenizer in the format of `tokenizer.json`, so that it gives llama.cpp's token ids."""

import sys
from typing import Annotated, Any

import msgspec

from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.text.gguf_pre_tokenizers import find_pre_tokenizer
from tokenplane_engine.text.gguf_vocabulary import Metadata, Vocabulary, read_key, read_token_values, read_vocabulary
from tokenplane_engine.text.tokenizer_classes import SPACE

MAX_MERGES = 1 << 21
_MAX_SQUARED_LENGTHS = 1 << 27
"""Bounds the work of finding SentencePiece's merges. Gemma's 262,144 pieces come to a tenth of it."""

_Json = dict[str, Any]
_Merges = list[str] | list[tuple[str, str]]
_Score = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def describe_tokenizer(metadata: Metadata, model: str) -> tuple[Vocabulary, _Json]:
    """Return the vocabulary, and the content of `tokenizer.json`. `model` is `tokenizer.ggml.model`."""
    if model == "llama":
        vocabulary = read_vocabulary(metadata, {"unknown": 0, "bos": 1, "eos": 2})
        steps = _sentencepiece(metadata, vocabulary)
    elif model in ("gpt2", "gemma4"):
        scheme = read_key(metadata, "tokenizer.ggml.metaspace.prepend_scheme", str, "never")
        if scheme != "never":
            raise UnsupportedError(
                f"tokenizer.ggml.metaspace.prepend_scheme {scheme!r:.60} is not supported with byte-pair merges: "
                "use the model's safetensors checkpoint"
            )
        vocabulary = read_vocabulary(metadata, {})
        steps = _gemma4(metadata, vocabulary) if model == "gemma4" else _byte_level(metadata, vocabulary)
    else:
        raise UnsupportedError(
            f"tokenizer.ggml.model {model!r:.60} is not supported, only gpt2, llama and gemma4: "
            "use the model's safetensors checkpoint"
        )
    return vocabulary, {"version": "1.0", "added_tokens": _added_tokens(metadata, vocabulary), **steps}


def _byte_level(metadata: Metadata, vocabulary: Vocabulary) -> _Json:
    rules = find_pre_tokenizer(read_key(metadata, "tokenizer.ggml.pre", str))
    adds_bos = rules.adds_bos and "bos" in vocabulary.roles
    merges = _read_merges(metadata, vocabulary)
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*map(_split, rules.patterns), _BYTE_LEVEL]},
        "model": {"type": "BPE", "ignore_merges": rules.ignore_merges, "vocab": vocabulary.ids, "merges": merges},
        "post_processor": _surround(metadata, vocabulary, adds_bos=_adds_bos(metadata, default=adds_bos)),
        "decoder": _BYTE_LEVEL,
    }


def _sentencepiece(metadata: Metadata, vocabulary: Vocabulary) -> _Json:
    has_prefix = read_key(metadata, "tokenizer.ggml.add_space_prefix", bool, True)
    # The normalizer sees each stretch of text between added tokens, so each gets a prefix, as in llama.cpp.
    prefix = [{"type": "Prepend", "prepend": SPACE}] if has_prefix else []
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*prefix, _ESCAPE_SPACES]},
        "model": _byte_fallback_model(vocabulary, _merges_from_scores(metadata, vocabulary)),
        "post_processor": _surround(metadata, vocabulary, adds_bos=_adds_bos(metadata, default=True)),
        "decoder": _byte_fallback_decoder(strips_prefix=has_prefix),
    }


def _gemma4(metadata: Metadata, vocabulary: Vocabulary) -> _Json:
    return {
        "normalizer": _ESCAPE_SPACES,
        "pre_tokenizer": _split(r"\n+"),
        "model": _byte_fallback_model(vocabulary, _read_merges(metadata, vocabulary)),
        # Early files say that there is no BOS. The model needs it, so llama.cpp overrules them too.
        "post_processor": _surround(metadata, vocabulary, adds_bos=True),
        "decoder": _byte_fallback_decoder(strips_prefix=False),
    }


def _split(pattern: str) -> _Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _byte_fallback_model(vocabulary: Vocabulary, merges: _Merges) -> _Json:
    unknown = vocabulary.roles.get("unknown", "<unk>")  # With none named, what cannot be spelt would be dropped.
    return {"type": "BPE", "byte_fallback": True, "unk_token": unknown, "vocab": vocabulary.ids, "merges": merges}


def _byte_fallback_decoder(*, strips_prefix: bool) -> _Json:
    unescape = {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if strips_prefix else []
    return {"type": "Sequence", "decoders": [unescape, {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]}


def _read_merges(metadata: Metadata, vocabulary: Vocabulary) -> list[str]:
    """Return the merges as the file spells them, with a space between the halves. Pairs take longer to load."""
    key = "tokenizer.ggml.merges"
    listed = read_key(metadata, key, Annotated[list[str], msgspec.Meta(max_length=MAX_MERGES)])
    merges = list(dict.fromkeys(listed))  # A merge that is repeated keeps its first rank.
    tokens = {token for token in vocabulary.ids if " " not in token}
    for merge in merges:
        left, _, right = merge.partition(" ")
        if left not in tokens or right not in tokens or left + right not in tokens:
            raise InvalidInputError(f"{key} has {merge!r:.60}, which does not join two tokens into a third")
    return merges


def _merges_from_scores(metadata: Metadata, vocabulary: Vocabulary) -> _Merges:
    """Return every pair of pieces that joins into a piece, with the best-scored result first."""
    scores = read_token_values(metadata, "tokenizer.ggml.scores", _Score, 0.0)
    ids = vocabulary.ids
    pieces = [piece for piece in ids if len(piece) > 1 and piece not in vocabulary.added]
    if sum(len(piece) ** 2 for piece in pieces) > _MAX_SQUARED_LENGTHS:
        raise InvalidInputError(
            "tokenizer.ggml.tokens has too many long pieces for a SentencePiece vocabulary: "
            f"the squares of their lengths may add up to {_MAX_SQUARED_LENGTHS}"
        )
    # Runs of spaces often share one score. llama.cpp then lets the leftmost grow, as merging the longest first does.
    spaces = sorted((piece for piece in pieces if not piece.strip(SPACE)), key=len, reverse=True)
    pieces = [piece for piece in pieces if piece.strip(SPACE)] + spaces
    pieces.sort(key=lambda piece: -scores[ids[piece]])
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]


def _added_tokens(metadata: Metadata, vocabulary: Vocabulary) -> list[_Json]:
    # Phi-3's markers swallow the spaces after them. GGUF has no key for that, so llama.cpp goes by the model's name.
    name = read_key(metadata, "general.name", str, "").lower()
    is_phi3 = "phi-3" in name or "phi3" in name
    return [
        {
            "id": vocabulary.ids[text],
            "content": text,
            "special": is_special,
            "normalized": False,
            "single_word": False,
            "lstrip": False,
            "rstrip": is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
        }
        for text, is_special in vocabulary.added.items()
    ]


def _adds_bos(metadata: Metadata, *, default: bool) -> bool:
    return bool(read_key(metadata, "tokenizer.ggml.add_bos_token", bool, default))


def _surround(metadata: Metadata, vocabulary: Vocabulary, *, adds_bos: bool) -> _Json:
    """Return the step that puts BOS before a text and EOS after it, where the file asks for them."""
    before = ["bos"] if adds_bos else []
    after = ["eos"] if read_key(metadata, "tokenizer.ggml.add_eos_token", bool, False) else []
    special_tokens = {}
    for role in before + after:
        if role not in vocabulary.roles:
            raise InvalidInputError(
                f"this tokenizer adds {role.upper()} to a text, but tokenizer.ggml.{role}_token_id is missing"
            )
        text = vocabulary.roles[role]
        special_tokens[role] = {"id": role, "ids": [vocabulary.ids[text]], "tokens": [text]}

    def template(sequence: str) -> list[_Json]:
        pieces = [*before, sequence, *after]
        return [{"Sequence" if id == sequence else "SpecialToken": {"id": id, "type_id": 0}} for id in pieces]

    pair = template("A") + template("B")
    return {"type": "TemplateProcessing", "single": template("A"), "pair": pair, "special_tokens": special_tokens}
