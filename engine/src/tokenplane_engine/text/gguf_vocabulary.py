"""Reads and checks the vocabulary in a GGUF file's metadata: its tokens, their types, and which end a reply."""

import enum
import re
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any

import attrs
import msgspec

from tokenplane import InvalidInputError
from tokenplane_engine.files import check_type

Metadata = Mapping[str, Any]

MAX_TOKENS = 1 << 20
MAX_ADDED_TOKENS = 1 << 16
MAX_ADDED_CHARACTERS = 1 << 20
MAX_TOKEN_CHARACTERS = 1 << 12
MAX_VOCABULARY_CHARACTERS = 1 << 24

_Token = Annotated[str, msgspec.Meta(max_length=MAX_TOKEN_CHARACTERS)]
_Tokens = Annotated[list[_Token], msgspec.Meta(min_length=1, max_length=MAX_TOKENS)]


class TokenType(enum.IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    UNDEFINED = 0
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_SPECIAL_TYPES = frozenset({TokenType.UNKNOWN, TokenType.CONTROL, TokenType.UNUSED})
_ADDED_TYPES = _SPECIAL_TYPES | {TokenType.USER_DEFINED}

_END_TEXTS = (
    "</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>",
    "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>",
    "<|return|>", "<|call|>", "<|calls|>", "<|flush|>",
    "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<|ifm|im_end|>", "<\uff5cend\u2581of\u2581sentence\uff5c>",
)  # fmt: skip
"""A file has room for only three end tokens, so llama.cpp also knows these by their text."""
_INFILL_TEXTS = {
    "fim_pre": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<|code_prefix|>", "<|prefix|>", "<PRE>",
                "\u2581<PRE>", "<\uff5cfim\u2581begin\uff5c>"),
    "fim_suf": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<|code_suffix|>", "<|suffix|>", "<SUF>",
                "\u2581<SUF>", "<\uff5cfim\u2581hole\uff5c>"),
    "fim_mid": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<|code_middle|>", "<|middle|>", "<MID>",
                "\u2581<MID>", "<\uff5cfim\u2581end\uff5c>"),
    "fim_pad": ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<fim-repo>", "<|repo_name|>", "<reponame>", "<REPO>"),
    "fim_sep": ("<|file_sep|>",),
}  # fmt: skip
"""The texts by which a token for filling in code is found, if the file does not give its id."""

_ROLES = ("bos", "eos", "eot", "eom", "unknown", "seperator", "padding", "mask", *_INFILL_TEXTS)  # GGUF's spelling.
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_NO_TOKEN = (-1, 2**32 - 1)
"""Old converters wrote these for a token that the model lacks."""
_TAG = re.compile(r"<.+>|\[.+\]")


def read_key(metadata: Metadata, key: str, expected: Any, default: Any = attrs.NOTHING) -> Any:
    """Return a key's value as the msgspec type `expected`. The key is required unless it has a `default`."""
    if key not in metadata:
        if default is attrs.NOTHING:
            raise InvalidInputError(f"{key} is missing: convert the model again")
        return default
    try:
        value = check_type(key, metadata[key], expected)
        msgspec.json.encode(value)  # This finds the bytes that the file's reader could not decode.
    except UnicodeEncodeError:
        raise InvalidInputError(f"{key} has text that is not valid UTF-8") from None
    return value


def read_token_values(metadata: Metadata, key: str, expected: Any, default: Any) -> list[Any]:
    """Return an array that has a value for each token, or `default` for each if the file has no such array."""
    count = len(metadata["tokenizer.ggml.tokens"])
    values: list[Any] = read_key(metadata, key, list[expected], [default] * count)
    if len(values) < count:
        raise InvalidInputError(f"{key} has {len(values)} values, but there are {count} tokens")
    return values[:count]


@attrs.frozen(kw_only=True)
class Vocabulary:
    """Holds a file's tokens, without the unused ones at the end that only pad the embedding."""

    ids: dict[str, int]
    """Each token's id by its text, in order of id."""
    added: dict[str, bool]
    """The tokens that are never split, and whether each is special."""
    roles: dict[str, str]
    """The text of the token that has each role, such as `bos`."""
    end_ids: frozenset[int]


def read_vocabulary(metadata: Metadata, default_roles: Mapping[str, int]) -> Vocabulary:
    """Read the vocabulary. `default_roles` has the ids that the tokenizer model assumes where the file gives none."""
    tokens, types = _read_tokens(metadata)
    role_ids = _read_role_ids(metadata, len(tokens), default_roles)
    while len(tokens) > 1 and types[-1] == TokenType.UNUSED and len(tokens) - 1 not in role_ids.values():
        del tokens[-1], types[-1]
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(ids) < len(tokens):
        ((repeated, _),) = Counter(tokens).most_common(1)
        raise InvalidInputError(f"tokenizer.ggml.tokens has {repeated!r:.60} more than once")
    roles = {role: tokens[id] for role, id in role_ids.items()}

    # Converters have often given a control token the wrong type. Those that are known by their text are corrected.
    ends = {text for text in _END_TEXTS if text in ids}
    if "<eos>" in ids or "<|tool_response>" in ids:  # Gemma's `</s>` is HTML.
        ends.discard("</s>")
    control = set(ends)
    for role, texts in _INFILL_TEXTS.items():
        found = next((text for text in texts if text in ids), None)
        if found and role not in roles:
            roles[role] = found
            control.add(found)
    control.update(roles[role] for role in ("bos", "eos") if _TAG.fullmatch(roles.get(role, "")))

    ends.update(roles[role] for role in _ENDING_ROLES if role in roles)
    if ends & {"<|call|>", "<|calls|>"} and ends & {"<|return|>", "<|flush|>"}:
        ends.discard("<|end|>")  # In the harmony format it ends one message of a reply.

    added = {text: type in _SPECIAL_TYPES for text, type in zip(tokens, types, strict=True) if type in _ADDED_TYPES}
    added |= dict.fromkeys(sorted(control), True)
    if len(added) > MAX_ADDED_TOKENS or sum(map(len, added)) > MAX_ADDED_CHARACTERS:
        raise InvalidInputError(
            "tokenizer.ggml.token_type marks too many tokens as control, user-defined or unused: "
            f"the limit is {MAX_ADDED_TOKENS} tokens, with {MAX_ADDED_CHARACTERS} characters in all"
        )
    return Vocabulary(ids=ids, added=added, roles=roles, end_ids=frozenset(ids[text] for text in ends))


def _read_tokens(metadata: Metadata) -> tuple[list[str], list[int]]:
    """Return the text and the type of each token."""
    key = "tokenizer.ggml.tokens"
    tokens = list(read_key(metadata, key, _Tokens))
    if sum(map(len, tokens)) > MAX_VOCABULARY_CHARACTERS:
        raise InvalidInputError(f"{key} has more than the limit of {MAX_VOCABULARY_CHARACTERS} characters in all")
    types = read_token_values(metadata, "tokenizer.ggml.token_type", TokenType, TokenType.NORMAL)
    for id, text in enumerate(tokens):
        if not text:
            tokens[id], types[id] = f"[EMPTY_{id}]", TokenType.UNUSED
    return tokens, types


def _read_role_ids(metadata: Metadata, count: int, defaults: Mapping[str, int]) -> dict[str, int]:
    role_ids = {role: id for role, id in defaults.items() if id < count}
    for role in _ROLES:
        key = f"tokenizer.ggml.{role}_token_id"
        id = read_key(metadata, key, int, -1)
        if 0 <= id < count:
            role_ids[role] = id
        elif id not in _NO_TOKEN:
            raise InvalidInputError(f"{key} is {id}, but there are only {count} tokens")
    return role_ids
