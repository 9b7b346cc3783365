"""Enforces `allowed_token_ids` and `bad_words`."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np

from tokenplane import Array, InvalidInputError
from tokenplane_engine.arithmetic import ceil_div
from tokenplane_engine.decoding.constraint import Constraint
from tokenplane_engine.params import SamplingParams
from tokenplane_engine.text.tokenizer import Tokenizer


class TokenFilter:
    """Forbids the tokens that are not listed, and those that would complete a bad word. It is a `Constraint`."""

    def __init__(
        self, params: SamplingParams, tokenizer: Tokenizer, vocab_size: int, grammar: Constraint | None
    ) -> None:
        """A token must satisfy `grammar` as well, if that is given."""
        self._grammar = grammar
        self._endings: dict[tuple[int, ...], list[int]] = {}  # The tokens that may not follow each start of a word.
        for word in params.bad_words:
            for spelling in (word.lstrip(), " " + word.lstrip()):
                ids = tokenizer.encode(spelling, add_special_tokens=False)
                if ids and ids[-1] < vocab_size:
                    self._endings.setdefault(tuple(ids[:-1]), []).append(ids[-1])

        bits = np.zeros(32 * ceil_div(vocab_size, 32), bool)
        if params.allowed_token_ids is None:
            bits[:vocab_size] = True
        else:
            bits[list(params.allowed_token_ids)] = True
        bits[self._endings.pop((), [])] = False
        self._usual_mask = np.packbits(bits, bitorder="little").view(np.int32)
        self._start_lengths = set(map(len, self._endings))

    def copy(self) -> TokenFilter:
        """Return a copy that goes on independently."""
        other = copy.copy(self)
        other._grammar = self._grammar and self._grammar.copy()
        return other

    def allowed(self, output: list[int], draft: Sequence[int] = ()) -> Array:
        """Return int32 words with a bit for each token that may follow `output` and then `draft`."""
        mask = self._usual_mask
        if endings := self._bad_endings((*output, *draft)):
            mask = mask.copy()
            for token in endings:
                mask.view(np.uint8)[token // 8] &= 0xFF ^ (1 << token % 8)
        if self._grammar:
            mask = mask & self._grammar.allowed(output, draft)
        if not mask.any():
            raise InvalidInputError(
                "the output cannot go on: allowed_token_ids or bad_words forbid every token that may come next"
            )
        return mask

    def _bad_endings(self, tokens: tuple[int, ...]) -> list[int]:
        """Return the tokens that would complete a bad word after `tokens`."""
        return [token for length in self._start_lengths for token in self._endings.get(tokens[-length:], ())]


def filtered(
    grammar: Constraint | None, params: SamplingParams, tokenizer: Tokenizer, vocab_size: int
) -> Constraint | None:
    """Return the whole constraint of a request: its `grammar`, its `allowed_token_ids` and its `bad_words`."""
    if params.allowed_token_ids is None and not params.bad_words:
        return grammar
    return TokenFilter(params, tokenizer, vocab_size, grammar)
