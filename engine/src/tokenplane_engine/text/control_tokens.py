"""Encodes a rendered chat so that only the template's own text becomes control tokens."""

import itertools
import operator
import re
import secrets
from collections.abc import Collection, Iterable, Set
from typing import Any

import attrs
import tokenizers
from tokenizers import AddedToken

_BETWEEN_BARS = re.compile(r"<[|\uff5c].+[|\uff5c]>")
"""Tokens such as `<|fim_prefix|>`. Some vocabularies use bars of full width."""
_ORDINARY = re.compile(r"[\w\s]*|(.)\1*")
"""Words, spaces, and runs of one character such as `**`."""
_BRACKETS = "<>[]/|\uff5c"


def find_markers(added_tokens: Iterable[str], literals: Collection[str]) -> frozenset[str]:
    """Return the added tokens that give a chat its structure, whether or not they are flagged as special.

    `literals` is the strings in the template. Words and runs of one character are ordinary text, even if the template
    has them.
    """
    template = "\0".join(literals)
    candidates = [token for token in added_tokens if not _ORDINARY.fullmatch(token)]
    markers = {token for token in candidates if _BETWEEN_BARS.fullmatch(token) or token in template}
    # A template may put a tag together from its name, or write only the opening one of a pair.
    names = {token.strip(_BRACKETS) for token in markers}.union(literals) - {""}
    return frozenset(markers.union(token for token in candidates if token.strip(_BRACKETS) in names))


@attrs.frozen(kw_only=True)
class RenderedChat:
    """Holds a template's output, with what is needed to encode it."""

    text: str
    origin: bytes
    """A byte for each character: 1 if the template wrote it, and 0 if a request did."""
    markers: frozenset[str]
    """The control tokens beside the tokenizer's special ones."""

    def origin_of(self, text: str) -> bytes:
        """Return the `origin` of a text that a caller may have edited. An edited part is trusted, like a raw prompt."""
        if text == self.text:
            return self.origin
        start = text.find(self.text)
        if start >= 0:
            return (b"\1" * start + self.origin).ljust(len(text), b"\1")
        head = _common_prefix_length(text, self.text)
        tail = _common_prefix_length(reversed(text[head:]), reversed(self.text[head:]))
        edited = len(text) - head - tail
        return self.origin[:head] + b"\1" * edited + self.origin[len(self.origin) - tail :]


def _common_prefix_length(first: Iterable[str], second: Iterable[str]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


class ChatEncoder:
    """Encodes as the tokenizer does, unless that would make a control token of a request's text.

    Such a chat is encoded again by a copy of the tokenizer that has no control tokens. In the text, each of the
    template's is replaced by a placeholder token with the same options, so the text around it is split as before.
    """

    def __init__(self, backend: Any, markers: Set[str]) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self._control = {
            id: token
            for id, token in added.items()
            if (token.special or token.content in markers) and not token.content.isspace()
        }
        self._plain: Any = tokenizers.Tokenizer(backend.model)  # The vocabulary is shared, not copied.
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer
        self._plain.encode_special_tokens = backend.encode_special_tokens

        ordinary = {id: token for id, token in added.items() if id not in self._control}
        self._plain.add_tokens(list(ordinary.values()))
        self._ordinary_ids = {self._plain.token_to_id(token.content): id for id, token in ordinary.items()}

        # No request can guess a placeholder, and no normalizer changes digits.
        self._placeholders = {
            (lstrip, rstrip, normalized): AddedToken(
                f"\ue000{secrets.randbits(128):039}", lstrip=lstrip, rstrip=rstrip, normalized=normalized
            )
            for lstrip, rstrip, normalized in itertools.product([False, True], repeat=3)
        }
        self._plain.add_tokens(list(self._placeholders.values()))
        self._placeholder_ids = {self._plain.token_to_id(token.content) for token in self._placeholders.values()}

    def encode(self, text: str, origin: bytes) -> list[int]:
        """Return the ids of `text`, with no BOS added. `origin` is as in `RenderedChat`."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        ids: list[int] = encoding.ids
        genuine = []
        is_forged = False
        for index, id in enumerate(ids):
            if id in self._control:
                start, end = self._span(text, id, *encoding.token_to_chars(index))
                if 0 in origin[start:end]:
                    is_forged = True
                else:
                    genuine.append((id, start, end))
        return self._encode_with_only(genuine, text) if is_forged else ids

    def _span(self, text: str, id: int, start: int, end: int) -> tuple[int, int]:
        """Return where a token's own text is, without the spaces that it swallowed."""
        matched = text[start:end]
        content = self._control[id].content
        if content not in matched:  # The normalizer made it.
            content = matched.strip()
        start += matched.index(content)
        return start, start + len(content)

    def _encode_with_only(self, genuine: list[tuple[int, int, int]], text: str) -> list[int]:
        """Encode with no control token but the `genuine` ones, which are given as id, start and end."""
        for may_normalize in (True, False):
            replaced = self._with_placeholders(genuine, text, may_normalize=may_normalize)
            (encoding,) = self._plain.encode_batch([replaced], add_special_tokens=False)
            # Under Llama 2's normalizer, a normalized token only matches after a space or another token.
            if sum(id in self._placeholder_ids for id in encoding.ids) == len(genuine):
                break

        ids: list[int] = []
        waiting = (id for id, _, _ in genuine)
        for index, id in enumerate(encoding.ids):
            if id in self._placeholder_ids:
                ids.append(next(waiting))
            elif id in self._ordinary_ids:
                ids.append(self._ordinary_ids[id])
            elif id in self._control:
                start, end = encoding.token_to_chars(index)
                ids += self._spell_out(id, replaced[start:end])
            else:
                ids.append(id)
        return ids

    def _with_placeholders(self, genuine: list[tuple[int, int, int]], text: str, *, may_normalize: bool) -> str:
        pieces = []
        done = 0
        for id, start, end in genuine:
            token = self._control[id]
            placeholder = self._placeholders[token.lstrip, token.rstrip, token.normalized and may_normalize]
            pieces += [text[done:start], placeholder.content]
            done = end
        return "".join([*pieces, text[done:]])

    def _spell_out(self, id: int, matched: str) -> list[int]:
        """Encode a control token that is also a piece of the vocabulary as one token for each character."""
        content = self._control[id].content
        normalizer = self._backend.normalizer
        is_unknown_character = content not in (normalizer.normalize_str(matched) if normalizer else matched)
        if is_unknown_character and id == self._unknown_id():
            return [id]
        return [token.id for character in content for token in self._backend.model.tokenize(character)]

    def _unknown_id(self) -> int | None:
        """Return the id that the vocabulary gives to a character that it lacks."""
        tokens = self._backend.model.tokenize("\U0010fffd")
        return int(tokens[0].id) if len(tokens) == 1 else None
