"""The changes that one output's settings make to logits: penalties, biases, a constraint and `min_tokens`."""

import functools
import itertools
from collections.abc import Sequence, Set

import numpy as np

from tokenplane import Array, InvalidInputError
from tokenplane_engine.arithmetic import ceil_div
from tokenplane_engine.decoding.constraint import Constraint
from tokenplane_engine.params import SamplingParams

_numbers = itertools.count()


class Edits:
    """Applies them to a row on the host, or describes them as the `Sample` kernel takes them.

    The first `placeholders` tokens of the prompt stand for embeddings, so the repetition penalty skips them.
    """

    def __init__(
        self,
        params: SamplingParams,
        *,
        vocab_size: int,
        prompt_length: int,
        stops: Set[int],
        constraint: Constraint | None,
        placeholders: int,
    ) -> None:
        self.number = next(_numbers)
        """It names the output in the device's tables, which must not keep the output alive."""
        self.penalties = (params.repetition_penalty or 1.0, params.presence_penalty, params.frequency_penalty)
        self.has_penalties = self.penalties != (1, 0, 0)
        self.biases = params.logit_bias or {}
        self.constraint = constraint
        self.stops = frozenset(stops)
        self.shortest = prompt_length + params.min_tokens if params.min_tokens and stops else 0
        """Until the sequence has this many tokens, its stop tokens are masked."""
        self.are_lasting = bool(self.has_penalties or self.biases or constraint)
        """Whether there are any edits besides those of `min_tokens`."""
        self.vocab_size = vocab_size
        self._prompt_length = prompt_length
        self._placeholders = placeholders

    def apply(self, logits: Array, tokens: list[int]) -> Array:
        """Edit, in place, the logits that follow `tokens`."""
        repetition, presence, frequency = self.penalties
        if repetition != 1:
            seen = np.array(tokens[self._placeholders :], np.intp)
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / repetition, logits[seen] * repetition)
        if (presence or frequency) and (output := tokens[self._prompt_length :]):
            ids, counts = np.unique(output, return_counts=True)
            logits[ids] -= presence + frequency * counts
        if self.biases:
            logits[list(self.biases)] += list(self.biases.values())
        if (mask := self.mask(tokens)) is not None:
            forbidden = np.unpackbits(~mask.view(np.uint8), count=len(logits), bitorder="little").view(bool)
            np.putmask(logits, forbidden, -np.inf)
            if logits.max() == -np.inf:  # An LM head may give only some of the vocabulary.
                raise InvalidInputError("the output cannot go on: the model has no token that may come next")
        return logits

    def counts(self, tokens: list[int]) -> Array:
        """Return the row of `Sample.counts` that describes `tokens`."""
        counts = np.zeros(self.vocab_size, np.int32)
        counts[tokens[self._placeholders : self._prompt_length]] = 1
        np.add.at(counts, tokens[self._prompt_length :], 2)
        return counts

    def bias_row(self) -> Array:
        """Return its row of `Sample.biases`."""
        row = np.zeros(self.vocab_size, np.float32)
        row[list(self.biases)] = list(self.biases.values())
        return row

    def mask(self, tokens: list[int], draft: Sequence[int] = ()) -> Array | None:
        """Return a bit for each token that may follow `tokens` and then `draft`. None means that all may."""
        allowed = None
        if self.constraint:
            allowed = self.constraint.allowed(tokens[self._prompt_length :], draft)
        if len(tokens) + len(draft) >= self.shortest:
            return allowed
        if len(self.stops) == self.vocab_size:
            raise InvalidInputError("min_tokens cannot be met: every token is a stop token")
        others = _all_but(self.stops, self.vocab_size)
        if allowed is None:
            return others
        both: Array = allowed & others
        return both if both.any() else allowed  # The constraint allows only an end.


@functools.lru_cache(maxsize=64)
def _all_but(tokens: frozenset[int], vocab_size: int) -> Array:
    """Return the mask that forbids only `tokens`. Outputs with the same stop tokens share it."""
    bits = np.zeros(32 * ceil_div(vocab_size, 32), bool)
    bits[:vocab_size] = True
    bits[list(tokens)] = False
    return np.packbits(bits, bitorder="little").view(np.int32)
