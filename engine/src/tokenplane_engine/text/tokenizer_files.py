"""Builds a `tokenizers.Tokenizer` from a model folder, with the ids that transformers' `AutoTokenizer` gives."""

import logging
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import models, normalizers, processors

from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError, checks
from tokenplane_engine.engine_format import is_format_1
from tokenplane_engine.files import File, Folder, read_json, read_text
from tokenplane_engine.text.added_tokens import DeclaredTokens, read_declared_tokens
from tokenplane_engine.text.tokenizer_classes import AutoRule, TokenizerClass, choose_class, fix_mistral_regex

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")

log = logging.getLogger("tokenplane")


def load_tokenizer(folder: Folder, settings: Mapping[str, Any], rule: AutoRule) -> tuple[Any, dict[str, str]]:
    """Return the tokenizer, or None if the folder has no vocabulary, and the text of each named special token.

    `settings` is `tokenizer_config.json`.
    """
    try:
        return _load_as_transformers_does(folder, settings, rule)
    except TokenplaneError as error:
        if not is_format_1(read_json(folder / "config.json", optional=True)):
            raise
        backend, _ = _read_tokenizer_json(folder / "tokenizer.json")
        log.warning("%s. This engine's tokenizer.json is used as it is", error)
    named = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return backend, {key: text for key, text in named.items() if key.endswith("_token") and isinstance(text, str)}


def _load_as_transformers_does(
    folder: Folder, settings: Mapping[str, Any], rule: AutoRule
) -> tuple[Any, dict[str, str]]:
    try:
        if not any((folder / name).exists() for name in VOCABULARY_FILES):
            return None, read_declared_tokens(folder, settings, {}).special_tokens()
        return _load(folder, settings, rule)
    except TokenplaneError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise InvalidInputError(
            f"tokenizer_config.json, added_tokens.json or special_tokens_map.json in {folder} has a value that "
            f"cannot be used ({error!r:.200}): download the tokenizer again"
        ) from error


def _load(folder: Folder, settings: Mapping[str, Any], rule: AutoRule) -> tuple[Any, dict[str, str]]:
    config = read_json(folder / "config.json", optional=True)
    saved, is_byte_level = _read_tokenizer_json(folder / "tokenizer.json")
    tokenizer_class = choose_class(settings, config, rule, is_byte_level=is_byte_level)
    declared = read_declared_tokens(folder, settings, saved.get_added_tokens_decoder() if saved else {})

    if saved and tokenizer_class and isinstance(saved.model, tokenizer_class.model_class):
        backend = _with_class(saved.model, tokenizer_class, settings, declared)
        backend.post_processor = saved.post_processor
        if tokenizer_class.keeps_character_map:
            backend.normalizer = _character_map(saved.normalizer)
    elif saved:
        backend = saved
    elif (folder / "tokenizer.model").exists():
        backend = _from_sentencepiece(folder / "tokenizer.model", tokenizer_class, settings, declared)
    elif tokenizer_class and tokenizer_class.model_class is models.WordPiece:
        backend = _with_class(_read_word_pieces(folder, declared), tokenizer_class, settings, declared)
    elif tokenizer_class:
        backend = _with_class(_read_vocab_and_merges(folder), tokenizer_class, settings, declared)
    else:
        raise UnsupportedError(
            f"{folder / 'vocab.json'} does not say how text is split: "
            'set tokenizer_class in tokenizer_config.json, for example to "GPT2Tokenizer"'
        )
    declared.add_to(backend, reset_special=bool(tokenizer_class and tokenizer_class.resets_special_tokens))
    special_tokens = declared.special_tokens()

    adds_bos = tokenizer_class.adds_bos if tokenizer_class else None
    if tokenizer_class and tokenizer_class.templates and backend is not saved:
        backend.post_processor = tokenizer_class.post_processor(backend, special_tokens)
    elif not saved:  # Beside a tokenizer.json, transformers reads neither setting.
        bos = special_tokens.get("bos_token") if settings.get("add_bos_token", adds_bos) else None
        eos = special_tokens.get("eos_token") if settings.get("add_eos_token") else None
        _surround_texts(backend, bos, eos)
    elif adds_bos is not None:
        _surround_texts(backend, special_tokens.get("bos_token") if adds_bos else None, None)
    if settings.get("fix_mistral_regex"):
        fix_mistral_regex(backend, config, rule)
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
    return backend, special_tokens


def _read_tokenizer_json(path: File) -> tuple[Any, bool]:
    """Return the tokenizer in the file, or None if there is no file, and whether it is byte-level."""
    if not path.exists():
        return None, False
    text = read_text(path)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise InvalidInputError(f"{path} is truncated or damaged ({error}): download it again") from error
    # A file saved during training may ask for either, and would change a prompt silently.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer, '"ByteLevel"' in text


def _read_vocab_and_merges(folder: Folder) -> Any:
    vocabulary = read_json(folder / "vocab.json")
    lines = read_text(folder / "merges.txt").splitlines()
    merges: Any = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    if not all(map(checks.is_integer, vocabulary.values())):
        raise InvalidInputError(f"{folder / 'vocab.json'} has an id that is not an integer: download it again")
    if not lines:
        raise InvalidInputError(f"{folder / 'merges.txt'} is empty: download it again")
    try:
        return models.BPE(vocabulary, merges)
    except Exception as error:  # The library raises nothing narrower.
        raise InvalidInputError(
            f"vocab.json or merges.txt in {folder} is truncated or damaged ({error}): download both again"
        ) from error


def _read_word_pieces(folder: Folder, declared: DeclaredTokens) -> Any:
    lines = read_text(folder / "vocab.txt").removesuffix("\n").split("\n")  # A token may be U+2028.
    vocabulary = {line.rstrip("\r"): id for id, line in enumerate(lines)}
    unknown = declared.special_tokens().get("unk_token", "[UNK]")
    checks.require(unknown in vocabulary, f"{folder / 'vocab.txt'} has no line {unknown}: download it again")
    return models.WordPiece(vocabulary, unk_token=unknown)


def _character_map(normalizer: Any) -> Any:
    """Return the one step of a saved normalizer that came from SentencePiece, or None."""
    steps = normalizer if isinstance(normalizer, normalizers.Sequence) else [normalizer]
    return next((steps[i] for i in range(len(steps)) if isinstance(steps[i], normalizers.Precompiled)), None)


def _with_class(
    model: Any, tokenizer_class: TokenizerClass, settings: Mapping[str, Any], declared: DeclaredTokens
) -> Any:
    backend = tokenizers.Tokenizer(model)
    tokenizer_class.set_rules(backend, settings)
    declared.set_defaults(tokenizer_class.default_tokens)
    return backend


def _from_sentencepiece(
    path: File, tokenizer_class: TokenizerClass | None, settings: Mapping[str, Any], declared: DeclaredTokens
) -> Any:
    from tokenplane_engine.text.sentencepiece_model import SentencePieceModel  # Few folders need protobuf.

    model = SentencePieceModel(path)
    if declared.extra is None:
        declared.extra = model.added_tokens(with_user_defined=tokenizer_class is not None)
    if tokenizer_class:
        return _with_class(model.bare_model(), tokenizer_class, settings, declared)
    declared.set_defaults(model.default_tokens())
    if model.has_prefix:  # Otherwise a token would only match after a space.
        for id, token in declared.by_id.items():
            options: Any = token.__getstate__() | {"normalized": False}
            declared.by_id[id] = tokenizers.AddedToken(**options)
    renamed = {id: token.content for id, token in declared.by_id.items()}
    return model.tokenizer(renamed, legacy=bool(settings.get("legacy", True)))


def _surround_texts(backend: Any, bos: str | None, eos: str | None) -> None:
    """Have `bos` put before every text, and `eos` after it."""
    pieces = [piece for piece in (bos, "$A", eos) if piece]
    ids = [(token, backend.token_to_id(token)) for token in {bos, eos} if token]
    backend.post_processor = processors.TemplateProcessing(single=pieces, special_tokens=ids)
