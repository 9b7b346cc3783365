"""Gives each sequence its place in every cache group, and finds the prefix hits that all groups can serve."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from tokenplane_engine.arithmetic import ceil_div, round_down
from tokenplane_engine.caches.block_group import BlockGroup, BlockKeys
from tokenplane_engine.caches.state_group import StateGroup
from tokenplane_engine.scheduling.schedule import Schedule
from tokenplane_engine.scheduling.sequence import TokenSequence

_REWRITTEN_TOKENS = 8
"""A prompt's state is saved at least this far before its end. At the next turn, chat templates rewrite those tokens."""


class PrefixHit(NamedTuple):
    blocks: int
    """How many of a sequence's blocks need not be computed."""
    matched: int
    """How many the first group has cached. For a hybrid, this is where the prompt parts from earlier ones."""


class CacheAllocator:
    """The scheduler's one view of all the cache groups."""

    def __init__(
        self,
        groups: Sequence[BlockGroup],
        states: StateGroup | None,
        block_size: int,
        *,
        alignment: int = 1,
        prefix_caching: bool = True,
        recomputed_tokens: int = 0,
    ) -> None:
        """A chunk starts at a multiple of `alignment`. A hit stops `recomputed_tokens` short of what is cached."""
        self.groups = groups
        self.prefix_hit_tokens = 0
        self._states = states
        self._block_size = block_size
        self._prefix_caching = prefix_caching
        self._saves_states = prefix_caching and states is not None
        # The offsets in a block at which a decoding sequence fills a block, or leaves one behind a window.
        self._eventful = {0, *(group.window % block_size for group in groups if group.window)}
        self._reserved: set[TokenSequence] = set()  # They may hold blocks past their tokens.
        self._recomputed_blocks = ceil_div(recomputed_tokens, block_size)
        self._edge = math.lcm(block_size, alignment)  # A hit ends at a multiple of it.

    @property
    def total_blocks(self) -> int:
        return self.groups[0].pool.size

    @property
    def free_blocks(self) -> int:
        """`total_blocks`, less the blocks in use in the group that uses the most."""
        return self.total_blocks - max(group.pool.size - group.pool.available for group in self.groups)

    # Admission

    def find_hit(self, sequence: TokenSequence) -> PrefixHit:
        """Return the longest prefix that every group can skip."""
        if not self._prefix_caching:
            return PrefixHit(0, 0)
        keys = self._keys(sequence)
        cached = self.groups[0].longest_hit(keys, sequence.logits_from // self._block_size)
        matched = self._at_edge(max(0, cached - self._recomputed_blocks))
        # What one group lacks shortens the hit, and at the new length another group may lack something else.
        partial_caches: list[BlockGroup | StateGroup] = [group for group in self.groups if group.window]
        if self._states:
            partial_caches.append(self._states)
        blocks = matched
        while (usable := min((cache.longest_hit(keys, blocks) for cache in partial_caches), default=blocks)) < blocks:
            blocks = self._at_edge(usable)
        return PrefixHit(blocks, matched)

    def has_room(self, sequence: TokenSequence, hit: PrefixHit, victims: Collection[TokenSequence]) -> bool:
        """Whether `start` would succeed once the `victims` have stopped."""
        keys, length = self._keys(sequence), len(sequence.tokens)
        return all(
            group.can_open(keys, hit.blocks, length, [victim.tables[index] for victim in victims])
            for index, group in enumerate(self.groups)
        )

    def start(self, sequence: TokenSequence, hit: PrefixHit) -> None:
        """Give a sequence its blocks and its state slot."""
        if self._states:
            sequence.state_slot = self._states.take()
        self._open(sequence, hit)

    def extend_hit(self, sequence: TokenSequence) -> None:
        """For a sequence that has not run yet, use what others have computed of its prompt since it started."""
        hit = self.find_hit(sequence)
        if hit.blocks * self._block_size > sequence.computed and self.has_room(sequence, hit, [sequence]):
            for group, table in zip(self.groups, sequence.tables, strict=True):
                group.close(table, self._keys(sequence))
            self._open(sequence, hit)
        elif self._saves_states:
            self._plan_saves(sequence, hit)
            self._limit_chunk(sequence)

    def fork(self, parent: TokenSequence, child: TokenSequence) -> None:
        """Share the parent's blocks with the child. `pass_states` then gives it the state."""
        pairs = zip(self.groups, parent.tables, strict=True)
        child.tables = tuple(group.fork(table, parent.computed) for group, table in pairs)
        child.computed = parent.computed
        parent.chunk_end = child.chunk_end = 0  # Neither may write to the last block while they share it.

    def pass_states(
        self, forks: Sequence[tuple[TokenSequence, TokenSequence]], ended: Collection[TokenSequence]
    ) -> None:
        """Give each child its parent's recurrent state, using the slots of the sequences that have `ended`."""
        if self._states is None:
            return
        parents = [parent.state_slot for parent, _ in forks]
        for sequence in ended:
            self._release_state(sequence)
        for (_, child), slot in zip(forks, self._states.inherit(parents), strict=True):
            child.state_slot = slot

    def stop(self, sequence: TokenSequence, *, spoiled: bool = False) -> None:
        """Release all that a sequence holds. Nothing that a `spoiled` one computed serves a later prefix."""
        keys = self._keys(sequence)
        for group, table in zip(self.groups, sequence.tables, strict=True):
            group.close(table, keys, spoiled=spoiled)
        self._release_state(sequence)
        if spoiled and self._states:
            for index in range(sequence.computed // self._block_size):
                self._states.discard(keys(index))
        self._reserved.discard(sequence)
        sequence.tables = ()
        sequence.computed = 0
        sequence.drafted = 0

    def forget(self, sequence: TokenSequence) -> None:
        """Let nothing that a stopped sequence computed serve a later prefix."""
        for index in range((len(sequence.tokens) - 1) // self._block_size):
            key = sequence.key(index, self._block_size)
            for group in self.groups:
                group.pool.discard(key)
            if self._states:
                self._states.discard(key)

    # Each step

    def grow(self, sequence: TokenSequence) -> bool:
        """Give a sequence blocks of its own for its next tokens. Returns False if a pool is short."""
        length = len(sequence.tokens)
        for group, table in zip(self.groups, sequence.tables, strict=True):
            if not group.grow(table, length):
                return False
        self._limit_chunk(sequence)
        return True

    def reserve(self, sequence: TokenSequence, length: int) -> bool:
        """Give a sequence room for `length` positions until the next commit. Returns False if a pool is short."""
        self._reserved.add(sequence)
        return all(group.reserve(table, length) for group, table in zip(self.groups, sequence.tables, strict=True))

    def back_up_state(self, sequence: TokenSequence) -> None:
        """Keep a copy of a sequence's recurrent state, if it has one, as it is before the next step."""
        if self._states:
            self._states.back_up(sequence.state_slot)

    def restore_state(self, sequence: TokenSequence) -> None:
        """Put that copy back. The sequence then keeps none of the step's rows."""
        if self._states:
            self._states.restore_backup(sequence.state_slot)

    def steps_in_same_blocks(self, sequence: TokenSequence) -> int:
        """Return how many steps a decoding sequence can take as it is. Only the last may fill or release a block."""
        to_event = 1 + min((offset - sequence.computed - 1) % self._block_size for offset in self._eventful)
        return min(to_event, sequence.chunk_end - sequence.computed)

    def commit(self, schedule: Schedule) -> None:
        """Record that a step has computed these rows."""
        size, eventful = self._block_size, self._eventful
        for sequence in schedule.decodes:
            sequence.computed = stop = sequence.computed + 1
            if stop % size in eventful:
                self._commit_blocks(sequence, stop - 1, stop)
        for sequence, start, rows, _, _ in schedule.others:
            sequence.computed = stop = start + rows
            if rows != 1 or stop % size in eventful or sequence in self._reserved:
                self._commit_blocks(sequence, start, stop)

    def _commit_blocks(self, sequence: TokenSequence, start: int, stop: int) -> None:
        filled = range(start // self._block_size, stop // self._block_size)
        self._reserved.discard(sequence)
        for group, table in zip(self.groups, sequence.tables, strict=True):
            if filled and self._prefix_caching:
                group.publish(table, self._keys(sequence), filled)
            group.commit(table, stop, len(sequence.tokens), sequence.prompt_length)
        if self._saves_states and stop > start and stop % self._edge == 0:
            self._save_state(sequence)

    def _open(self, sequence: TokenSequence, hit: PrefixHit) -> None:
        keys, skipped = self._keys(sequence), hit.blocks * self._block_size
        sequence.tables = tuple(group.open(keys, hit.blocks, len(sequence.tokens)) for group in self.groups)
        for table in sequence.tables:
            table.likely_hits = (skipped, hit.matched * self._block_size, sequence.prompt_length)
        self.prefix_hit_tokens += skipped - sequence.computed
        sequence.computed = skipped
        if self._states and hit.blocks:
            self._states.restore(sequence.state_slot, keys(hit.blocks - 1))
        if self._saves_states:
            self._plan_saves(sequence, hit)
        self._limit_chunk(sequence)

    def _plan_saves(self, sequence: TokenSequence, hit: PrefixHit) -> None:
        """Choose where a prefill pauses to save its state. Each pause costs a step, so there are at most two."""
        near_end = round_down(max(0, sequence.prompt_length - _REWRITTEN_TOKENS), self._edge)
        sequence.save_points = (near_end,)
        shared = hit.matched * self._block_size
        if shared > sequence.computed + self._edge:  # Others start like this one, and more are likely to.
            sequence.save_points += (shared,)

    def _limit_chunk(self, sequence: TokenSequence) -> None:
        """End the next chunk where the sequence's blocks end, or where its state is to be saved."""
        ends = [table.end * self._block_size for table in sequence.tables]
        ends += (point for point in sequence.save_points if point > sequence.computed)
        sequence.chunk_end = min(ends)

    def _save_state(self, sequence: TokenSequence) -> None:
        assert self._states is not None
        key = sequence.key(sequence.computed // self._block_size - 1, self._block_size)
        if sequence.computed in sequence.save_points:
            self._states.save(sequence.state_slot, key)
        elif sequence.computed > sequence.prompt_length:
            # A reply keeps only its latest state, so that a long one does not push out everyone else's.
            if sequence.reply_state_key:
                self._states.discard(sequence.reply_state_key)
            is_own = self._states.save(sequence.state_slot, key)
            sequence.reply_state_key = key if is_own else None

    def _release_state(self, sequence: TokenSequence) -> None:
        if self._states and sequence.state_slot >= 0:
            self._states.release(sequence.state_slot)
            sequence.state_slot = -1

    def _at_edge(self, blocks: int) -> int:
        return round_down(blocks, self._edge // self._block_size)

    def _keys(self, sequence: TokenSequence) -> BlockKeys:
        return partial(sequence.key, block_size=self._block_size)
