"""What the scheduler knows of one output, and what it plans for it."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, NamedTuple

from tokenplane_engine.caches.block_pool import page_key, root_key
from tokenplane_engine.scheduling.groups import RequestGroup
from tokenplane_engine.scheduling.tree import DraftTree

if TYPE_CHECKING:
    from tokenplane_engine.adapters.adapter import Adapter
    from tokenplane_engine.scheduling.embedded import Embedded


class TokenSequence:
    """Tokens, of which the first `computed` have their keys and values in `pages`."""

    def __init__(
        self,
        tokens: list[int],
        namespace: str = "",
        adapter: Adapter | None = None,
        embedded: Embedded | None = None,
        lm_heads: tuple[int, ...] = (),
    ) -> None:
        self.tokens = tokens
        self.prompt_length = len(tokens)
        self.group = RequestGroup()
        self.admitted_at = 0
        """How many sequences the scheduler had admitted before this one."""
        self.computed = 0
        self.drafted = 0
        """The same count for a draft model, whose cache has the same page numbers."""
        self.pages: list[int] = []
        self.logits_from = len(tokens) - 1
        """The first position whose logits are still wanted. No prefix hit goes past it."""
        self.adapter = adapter
        self.adapter_row = -1
        """The adapter's row in the device's tables, while the sequence runs."""
        self.state_slot = -1
        """Where its recurrent state is, while it runs."""
        self.embedded = embedded
        self.lm_heads = lm_heads
        """The head of each output token, the last repeating. Empty: the model's own."""
        self._keys = [root_key(repr((namespace, adapter and adapter.key)))]

    @property
    def remaining(self) -> int:
        """How many of its tokens are still to be computed."""
        return len(self.tokens) - self.computed

    @property
    def lm_head(self) -> int | None:
        """The head of its next token."""
        heads = self.lm_heads
        return heads[min(len(self.tokens) - self.prompt_length, len(heads) - 1)] if heads else None

    def append(self, token: int) -> None:
        self.logits_from = len(self.tokens)
        self.tokens.append(token)

    def branch(self) -> TokenSequence:
        """A sequence with the same tokens so far. It has no pages until the scheduler shares this one's."""
        other = copy.copy(self)
        other.tokens, other._keys = list(self.tokens), list(self._keys)
        other.computed, other.drafted, other.pages, other.state_slot = 0, 0, [], -1
        return other

    def with_tokens(self, tokens: list[int]) -> TokenSequence:
        """Other tokens over the same pages, for a drafter's own steps. It has no keys and no embeddings."""
        other = copy.copy(self)
        other.tokens, other._keys, other.embedded = tokens, [], None
        return other

    def key(self, page: int, block_size: int) -> bytes:
        """The prefix key of a page that the tokens fill."""
        keys = self._keys
        while len(keys) <= page + 1:
            stop = len(keys) * block_size
            given = self.embedded.digest(stop - block_size, stop) if self.embedded else b""
            keys.append(page_key(keys[-1] + given, self.tokens[stop - block_size : stop]))
        return keys[page + 1]

    def slot(self, position: int, block_size: int) -> int:
        """Where a position is, counted through the whole cache."""
        return self.pages[position // block_size] * block_size + position % block_size


class Chunk(NamedTuple):
    """One sequence's part of a step."""

    sequence: TokenSequence
    start: int
    rows: int
    outputs: int
    """How many of the last rows need logits."""
    draft: DraftTree | None = None
    """The last rows are these guesses, and not the sequence's tokens."""
