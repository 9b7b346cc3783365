"""Reads the special and added tokens that a model folder declares, with transformers' order of precedence."""

from collections.abc import Mapping
from typing import Any

import attrs
from tokenizers import AddedToken

from tokenplane_engine.files import Folder, read_json

_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@attrs.define(kw_only=True)
class DeclaredTokens:
    """Holds the tokens that a folder declares beside its vocabulary."""

    by_id: dict[int, AddedToken]
    """The added tokens. As in transformers, the ids only order them: a new token takes the next free id."""
    named: dict[str, AddedToken | None]
    """Special tokens with a name, such as `bos_token`. None turns a default off."""
    extra: list[AddedToken] | None
    """Special tokens with no name, if the folder lists any."""

    def set_defaults(self, defaults: Mapping[str, str]) -> None:
        """Add these named tokens, except where the folder has set the name or turned it off."""
        for name, content in defaults.items():
            self.named.setdefault(name, _token(content))

    def special_tokens(self) -> dict[str, str]:
        """Return the text of each named token."""
        return {name: token.content for name, token in self.named.items() if token is not None}

    def add_to(self, backend: Any, *, reset_special: bool) -> None:
        """Add the tokens that a `tokenizers.Tokenizer` lacks, or has with other options."""
        present = backend.get_added_tokens_decoder().values()
        unchanged = {repr(token) for token in present}
        new = [token for _, token in sorted(self.by_id.items()) if repr(token) not in unchanged]

        names = dict.fromkeys([*_STANDARD_NAMES, *self.named])
        named = [token for token in map(self.named.get, names) if token is not None]
        special = [*named, *(self.extra or ())]
        known = {token.content for token in [*present, *new]}
        for token in special:
            if token.content not in known:
                known.add(token.content)
                new.append(token)

        named_texts = {token.content for token in named}
        for token in new:
            if token.content in named_texts:
                token.special = True
        backend.add_tokens(new)
        if reset_special:
            backend.add_tokens([_token(token.content) for token in special])


def read_declared_tokens(
    folder: Folder, settings: Mapping[str, Any], in_tokenizer_json: Mapping[int, AddedToken]
) -> DeclaredTokens:
    """Read a folder's declared tokens.

    `settings` is `tokenizer_config.json`. If it has an `added_tokens_decoder`, no other file counts.
    """
    named = _named_tokens(settings)
    extra = _listed_tokens(settings, "extra_special_tokens")
    if not extra and "additional_special_tokens" in settings:
        extra = _listed_tokens(settings, "additional_special_tokens") or []
    if settings.get("added_tokens_decoder") is not None:
        by_id = {int(id): _token(token) for id, token in settings["added_tokens_decoder"].items()}
        return DeclaredTokens(by_id=by_id, named=named, extra=extra)

    token_map = read_json(folder / "special_tokens_map.json", optional=True)
    named |= _named_tokens(token_map)
    if more := _listed_tokens(token_map, "extra_special_tokens"):
        extra = [*(extra or ()), *more]
    special = {token.content for token in [*named.values(), *(extra or ())] if token is not None}
    by_id = {
        int(id): AddedToken(content, special=content in special, normalized=content not in special)
        for content, id in read_json(folder / "added_tokens.json", optional=True).items()
    }
    if extra is None:
        extra = _listed_tokens(token_map, "additional_special_tokens")
    return DeclaredTokens(by_id=by_id | dict(in_tokenizer_json), named=named, extra=extra)


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, AddedToken | None]:
    values = {name: value for name, value in settings.items() if name.endswith("_token")}
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(key), dict):
            values |= settings[key]
    return {
        name: None if value is None else _token(value)
        for name, value in values.items()
        if isinstance(value, str | dict | None)  # `add_bos_token` is a flag.
    }


def _listed_tokens(settings: Mapping[str, Any], key: str) -> list[AddedToken] | None:
    listed = settings.get(key)
    return [_token(value) for value in listed] if isinstance(listed, list) else None


def _token(value: str | Mapping[str, Any]) -> AddedToken:
    if isinstance(value, str):
        return AddedToken(value, special=True)
    return AddedToken(value["content"], **{option: value[option] for option in _OPTIONS if option in value})
