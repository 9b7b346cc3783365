"""Checks and tokenises the inputs of `embed` and `score`, on the caller's thread."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import attrs

from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError, checks
from tokenplane_engine.models.pooling_model import PoolingModel
from tokenplane_engine.runtime.pooling.request import Input, PoolingRequest
from tokenplane_engine.text.prompts import as_batch, check_token_ids
from tokenplane_engine.text.tokenizer import TOKENS_PER_CUT

Notify = Callable[[], object] | None

_FIRST_CHARACTERS = 32768
"""Of a longer text only so much is tokenised, and then twice as much, until that is more than the model takes."""
_TEXTS_AT_ONCE = 256


@attrs.frozen(kw_only=True)
class PoolingIntake:
    """Turns the inputs for one model into requests. Every input is checked before any work is done."""

    model: PoolingModel
    max_model_len: int

    def embed(
        self, given: Any, dimensions: int | None, truncate: int | None, prompt_name: str | None, notify: Notify
    ) -> PoolingRequest:
        """Make the request for a text, a list of token ids, or a list of either."""
        self._check_truncation(truncate, texts=1)
        dimensions = self._dimensions(dimensions)
        prompt = self._prompt(prompt_name)
        unpooled = self._unpooled_tokens(prompt)
        items = as_batch(given)
        tokens = self._tokenize([prompt + item if isinstance(item, str) else "" for item in items], "input")
        inputs = []
        for index, (item, ids) in enumerate(zip(items, tokens, strict=True)):
            with _naming(f"input {index}"):
                if isinstance(item, str):
                    inputs.append(self._input([ids], truncate, unpooled))
                else:
                    checks.require(prompt_name is None, "prompt_name needs a text, not token ids")
                    inputs.append(self._input_of_ids(item, truncate))
        return PoolingRequest(inputs, dimensions, notify)

    def score(self, query: Any, documents: Any, truncate: int | None, notify: Notify) -> PoolingRequest:
        """Make the request for a query with each document, or for two lists of one length, pair by pair."""
        self._check_truncation(truncate, texts=2)
        prompt = self._prompt(None)
        queries = self._tokenize([prompt + text for text in _texts(query, "query")], "query")
        others = self._tokenize(_texts(documents, "documents"), "document")
        if len(queries) == 1:
            queries *= len(others)
        checks.require(len(queries) == len(others), f"there are {len(queries)} queries but {len(others)} documents")
        inputs = []
        for index, pair in enumerate(zip(queries, others, strict=True)):
            with _naming(f"input {index}"):
                inputs.append(self._input(pair, truncate))
        return PoolingRequest(inputs, 1, notify)

    def _check_truncation(self, truncate: Any, texts: int) -> None:
        if truncate is None or (checks.is_integer(truncate) and truncate == -1):
            return
        fewest = self.model.tokenizer.added_tokens(texts) + texts
        if not (checks.is_integer(truncate) and fewest <= truncate <= self.max_model_len):
            raise InvalidInputError(
                f"truncate_prompt_tokens must be from {fewest} to {self.max_model_len}, or -1 for max_model_len, "
                f"not {truncate!r:.40}"
            )

    def _dimensions(self, asked: Any) -> int:
        width = self.model.width
        if asked is None:
            return min(self.model.sentences.dimensions or width, width)
        if not (checks.is_integer(asked) and 1 <= asked <= width):
            raise InvalidInputError(f"dimensions must be from 1 to {width} for this model, not {asked!r:.40}")
        return int(asked)

    def _prompt(self, name: Any) -> str:
        """Return the text that the model's files put before each input."""
        config, tokenizer = self.model.sentences, self.model.tokenizer
        name = config.default_prompt_name if name is None else name
        if name is None:
            return ""
        if not isinstance(name, str) or name not in config.prompts:
            known = ", ".join(config.prompts) or "none"
            raise InvalidInputError(f"prompt_name {name!r:.40} is not one of this model's prompts, which are: {known}")
        prompt = config.prompts[name]
        for token, id in tokenizer.added_ids.items():
            if id in tokenizer.special_ids and token in prompt:
                raise UnsupportedError(f"the prompt {name!r:.40} holds the control token {token}: give token ids")
        return prompt

    def _unpooled_tokens(self, prompt: str) -> int:
        """Count the first tokens of an input that the pooling leaves out, as sentence-transformers does."""
        if self.model.sentences.include_prompt or not prompt:
            return 0
        ids = self.model.tokenizer.encode(prompt)
        return len(ids) - 1 if ids and ids[-1] in self.model.tokenizer.special_ids else len(ids)

    def _tokenize(self, texts: Sequence[str], what: str) -> list[list[int]]:
        """Return each text's ids. Of a text that is far too long, they are only more than the model takes."""
        tokenizer = self.model.tokenizer
        if not any(texts):
            return [[] for _ in texts]
        for index, text in enumerate(texts):
            with _naming(f"{what} {index}"):
                tokenizer.check_encodable(text)
        tokens: list[list[int]] = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = texts[start : start + _TEXTS_AT_ONCE]
            tokens += tokenizer.encode_texts([self._kept(text, _FIRST_CHARACTERS) for text in some])
        for index, text in enumerate(texts):
            characters = _FIRST_CHARACTERS
            while characters < len(text) and len(tokens[index]) <= self.max_model_len + TOKENS_PER_CUT:
                characters *= 2
                (tokens[index],) = tokenizer.encode_texts([self._kept(text, characters)])
        return tokens

    def _kept(self, whole: Any, count: int) -> Any:
        """Cut a text or its ids to `count`, on the side that the tokenizer names."""
        if self.model.tokenizer.settings.get("truncation_side") == "left":
            return whole[max(0, len(whole) - count) :]
        return whole[:count]

    def _input(self, texts: Sequence[list[int]], truncate: int | None, unpooled: int = 0) -> Input:
        tokenizer = self.model.tokenizer
        added = tokenizer.added_tokens(len(texts))
        lengths = [len(text) for text in texts]
        room = max(0, self._fitted_length(sum(lengths) + added, truncate) - added)
        ids, types = tokenizer.join(list(map(self._kept, texts, _shares(lengths, room))))
        checks.require(len(ids) > unpooled, "the text is empty: this model needs at least one token")
        self._fitted_length(len(ids), None)  # The special tokens alone may be too many.
        check_token_ids([max(ids)], self.model.vocab_size)
        if self.model.token_types == 1:
            types = [0] * len(ids)
        checks.require(max(types) < self.model.token_types, "the tokenizer gives a token type that the model lacks")
        return Input.of(ids, types, unpooled)

    def _input_of_ids(self, ids: Any, truncate: int | None) -> Input:
        is_list = isinstance(ids, list | tuple) or getattr(ids, "ndim", 0) == 1
        checks.require(is_list, f"an input is a str or a list of token ids, not {ids!r:.40}")
        checks.require(len(ids), "the list of token ids is empty")
        ids = self._kept(ids, self._fitted_length(len(ids), truncate))
        check_token_ids(ids, self.model.vocab_size)
        return Input.of(ids, [0] * len(ids))

    def _fitted_length(self, length: int, truncate: int | None) -> int:
        """Return how many of an input's tokens are kept, or refuse one that is too long."""
        if truncate is not None:
            return min(length, self.max_model_len if truncate == -1 else truncate)
        if length > self.max_model_len:
            raise InvalidInputError(
                f"the prompt is too long: it has more tokens than max_model_len {self.max_model_len}: "
                "split it, or set truncate_prompt_tokens to -1"
            )
        return length


def _shares(lengths: Sequence[int], room: int) -> list[int]:
    """Share `room` between one text or two. The longer of two is cut first, and keeps an odd token."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]


def _texts(given: Any, name: str) -> Sequence[str]:
    texts = as_batch(given)
    checks.require(all(isinstance(text, str) for text in texts), f"{name} must be a str, or a list of them")
    return texts


@contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except TokenplaneError as error:
        raise type(error)(f"{what}: {error}") from None
