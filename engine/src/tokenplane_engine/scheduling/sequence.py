"""What the scheduler knows of one output, and what it plans for it."""

from __future__ import annotations

import copy
from collections import OrderedDict
from typing import Any, NamedTuple

from tokenplane_engine.caches.block_group import BlockTable
from tokenplane_engine.caches.block_pool import block_key, root_key
from tokenplane_engine.scheduling.embedded import Embedded
from tokenplane_engine.scheduling.tree import DraftTree


class RequestGroup:
    """The sequences of one call: a request to the server, a batch job, or one call of `generate` or `submit`.

    The engine is shared fairly between groups. Within one, sequences are served by priority and then by arrival.
    Only the engine's thread changes it.
    """

    def __init__(self, width: int = 1, *, has_beams: bool = False, caller: str = "") -> None:
        self.width = width
        """How many sequences it could run at once."""
        self.has_beams = has_beams
        self.caller = caller
        """Priority orders only the groups of the same caller."""
        self.running = 0
        self.waiting: OrderedDict[TokenSequence, None] = OrderedDict()
        self.has_started = False
        self.blocked_at: int | None = None
        """The scheduler's count of admissions when the first waiting sequence was first turned away."""


class TokenSequence:
    """A prompt and the tokens generated after it. The first `computed` of them are in the cache.

    The last token may be *pending*: the device is still choosing it. It is then `~row`, a negative number that names
    its row among that step's results.
    """

    def __init__(
        self,
        tokens: list[int],
        namespace: str = "",
        adapter: Any = None,
        embedded: Embedded | None = None,
        lm_heads: tuple[int, ...] = (),
    ) -> None:
        """Sequences share cached blocks only if they have the same `namespace`, and adapters of the same `key`."""
        self.tokens = tokens
        self.prompt_length = len(tokens)
        self.embedded = embedded
        self.lm_heads = lm_heads
        """The head of each output token, the last repeating. If it is empty, the model's own is used."""
        self.logits_from = len(tokens) - 1
        """The first position whose logits are still wanted. No prefix hit goes past it."""

        self.group = RequestGroup()
        self.priority: float = 0
        """Lower is admitted sooner."""
        self.cached_tokens: int | None = None
        """How much of the prompt came from the prefix cache. None until the sequence has run."""
        self.admitted_at = 0
        """How many sequences the scheduler had admitted before this one."""
        self.adapter = adapter
        self.adapter_row = -1
        """The adapter's row in the device's tables, while the sequence runs."""

        self.computed = 0
        self.drafted = 0
        """How many of its tokens are in a draft model's cache."""
        self.tables: tuple[BlockTable, ...] = ()
        """Its blocks in each cache group, while it runs."""
        self.chunk_end = 0
        """The position that its next chunk may not pass. Up to there, it has blocks of its own to write to."""
        self.state_slot = -1
        """Where its recurrent state is, while it runs."""
        self.save_points: tuple[int, ...] = ()
        """The positions in its prompt at which its recurrent state is saved."""
        self.reply_state_key: bytes | None = None
        """The key of the latest state that it saved after its prompt."""
        self.is_long = False
        """Whether it has outgrown the model's short context, and so takes other rotations."""
        self._keys = [root_key(repr((namespace, adapter and adapter.key)))]

    @property
    def is_running(self) -> bool:
        return bool(self.tables)

    @property
    def remaining(self) -> int:
        """How many of its tokens are still to be computed."""
        return len(self.tokens) - self.computed

    @property
    def lm_head(self) -> int | None:
        """The head of its next token."""
        if not self.lm_heads:
            return None
        generated = len(self.tokens) - self.prompt_length
        return self.lm_heads[min(generated, len(self.lm_heads) - 1)]

    def append(self, token: int) -> None:
        self.logits_from = len(self.tokens)
        self.tokens.append(token)

    def drop_pending(self) -> None:
        if self.tokens[-1] < 0:
            self.tokens.pop()

    def become_long(self) -> None:
        """Take the rotations of a long context. Its blocks then differ from a short sequence's of the same tokens."""
        self.is_long = True
        self._keys = [block_key(self._keys[0] + b"long", [])]

    def branch(self) -> TokenSequence:
        """Return a sequence with the same tokens so far. It has no blocks until the scheduler shares this one's."""
        other = copy.copy(self)
        other.tokens = list(self.tokens)
        other._keys = list(self._keys)
        other.computed = 0
        other.drafted = 0
        other.tables = ()
        other.state_slot = -1
        return other

    def with_tokens(self, tokens: list[int]) -> TokenSequence:
        """Return other tokens over the same blocks, for a drafter's own steps. They have no keys or embeddings."""
        other = copy.copy(self)
        other.tokens = tokens
        other._keys = []
        other.embedded = None
        return other

    def key(self, block: int, block_size: int) -> bytes:
        """Return the prefix key of a block that the tokens fill."""
        keys = self._keys
        while len(keys) <= block + 1:
            stop = len(keys) * block_size
            embeddings = self.embedded.digest(stop - block_size, stop) if self.embedded else b""
            keys.append(block_key(keys[-1] + embeddings, self.tokens[stop - block_size : stop]))
        return keys[block + 1]


class Chunk(NamedTuple):
    """One sequence's part of a step."""

    sequence: TokenSequence
    start: int
    rows: int
    outputs: int
    """How many of the last rows need logits."""
    draft: DraftTree | None = None
    """If it is given, the last rows are these draft tokens, and not the sequence's own."""
