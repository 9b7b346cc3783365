"""The scheduler and the cache groups against a model of the cache's contents, under any order of events."""

import math
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tokenplane_engine.caches.block_group import BlockGroup
from tokenplane_engine.caches.block_pool import BlockPool
from tokenplane_engine.caches.state_group import StateGroup
from tokenplane_engine.scheduling.adapters import Adapters
from tokenplane_engine.scheduling.allocator import CacheAllocator
from tokenplane_engine.scheduling.limits import StepLimits
from tokenplane_engine.scheduling.schedule import Schedule
from tokenplane_engine.scheduling.scheduler import Scheduler
from tokenplane_engine.scheduling.sequence import RequestGroup, TokenSequence

LONGEST = 48


class SchedulerMachine(RuleBasedStateMachine):
    """Each cache slot and each state records the whole prefix that was written there, so any mix-up shows."""

    @initialize(
        blocks=st.integers(3, 24),
        block_size=st.integers(1, 4),
        windows=st.sampled_from([(None,), (None, 3), (1,), (5,), (None, 7, 2), (6, 2)]),
        saved_states=st.sampled_from([None, None, 1, 6]),
        sequences=st.integers(1, 4),
        rows=st.integers(4, 12),
        alignment=st.sampled_from([1, 1, 2, 4]),
        max_idle=st.sampled_from([None, 0, 2]),
        caching=st.booleans(),
        mixed=st.booleans(),
    )
    def start(self, blocks, block_size, windows, saved_states, sequences, rows, alignment, max_idle, caching, mixed):
        self.limits = StepLimits(
            max_sequences=sequences,
            max_rows=rows,
            max_outputs=4,
            alignment=alignment,
            ridge_rows=1,
            prefill_fits=None if mixed else lambda count, longest: count * longest <= rows,
        )
        self.size = block_size
        self.capacity = LONGEST
        self.caches = []
        for window in windows:
            pool = BlockPool(blocks, max_idle)
            span = min(self.blocks_for(window, rows), blocks)
            self.caches.append(BlockGroup(pool, block_size, window=window, span=span, frugal=max_idle is not None))
            if blocks < self.blocks_for(window, alignment):
                self.capacity = min(self.capacity, blocks * block_size)
        self.state_group = None if saved_states is None else StateGroup(sequences, saved_states)
        self.allocator = CacheAllocator(
            self.caches, self.state_group, block_size, alignment=alignment, prefix_caching=caching
        )
        self.scheduler = Scheduler(self.allocator, self.limits, Adapters())
        self.slots = {}
        self.states = {}
        self.groups = [RequestGroup(width) for width in (1, 2, 8)]
        self.live = {}  # Each sequence's namespace and final length.
        self.history = [[]]

    @rule(
        earlier=st.integers(0, 20),
        more=st.lists(st.integers(0, 1), min_size=1, max_size=20),
        extra=st.integers(1, 20),
        namespace=st.sampled_from(["", "", "salted"]),
        every_logit=st.sampled_from([False, False, True]),
        group=st.sampled_from([None, 0, 1, 2]),
    )
    def add(self, earlier, more, extra, namespace, every_logit, group):
        """A prompt goes on from an earlier sequence, as a chat does."""
        prompt = self.history[-1 - earlier % len(self.history)] + more
        sequence = TokenSequence(prompt[: self.capacity], namespace)
        self.history.append(sequence.tokens)
        if group is not None:
            sequence.group = self.groups[group]
        if every_logit:
            sequence.logits_from = 0
        self.live[sequence] = (namespace, min(len(sequence.tokens) + extra, self.capacity + 1))
        self.scheduler.add(sequence)

    @precondition(lambda self: self.live)
    @rule(choice=st.integers(0, 100), spoiled=st.booleans())
    def cancel(self, choice, spoiled):
        sequence = list(self.live)[choice % len(self.live)]
        del self.live[sequence]
        self.scheduler.remove(sequence, spoiled=spoiled)

    @precondition(lambda self: self.live)
    @rule(times=st.integers(1, 12), children=st.sampled_from([0, 0, 1, 2, 3]), drafts=st.integers(0, 5))
    def steps(self, times, children, drafts):
        for _ in range(times):
            if self.live:
                self.step(children, drafts)

    def step(self, children=0, drafts=0):
        chunks, limits = (schedule := self.scheduler.schedule()).chunks, self.limits
        if drafts:  # As with speculation, where a decoding sequence may hold more blocks than it needs.
            schedule = Schedule(chunks)
        self.make_copies()
        assert 0 < len(chunks) <= limits.max_sequences
        assert sum(chunk.rows for chunk in chunks) <= limits.max_rows
        assert sum(chunk.outputs for chunk in chunks) <= limits.max_outputs
        self.each_sequence_reads_its_own_past()
        for sequence, start, rows, outputs, _ in chunks:
            assert rows == 1 or start % limits.alignment == 0
            assert outputs == max(0, start + rows - sequence.logits_from) <= rows
            self.write(sequence, range(start, start + rows))
            self.states[sequence.state_slot] = self.prefix(sequence, start + rows - 1)
        for sequence, start, rows, _, _ in chunks:  # Draft tokens are written past the tokens, and then rejected.
            length = min(len(sequence.tokens) + drafts, self.capacity)
            if drafts and start + rows == len(sequence.tokens) and self.allocator.reserve(sequence, length):
                self.write(sequence, range(len(sequence.tokens), length))
        self.scheduler.commit(schedule)
        while self.state_group and self.state_group.saves:
            source, target = self.state_group.saves.pop(0)
            self.states[target] = self.states[source]
        self.decode(chunks, children)

    def decode(self, chunks, children):
        forks, ended = [], []
        for sequence, start, rows, outputs, _ in chunks:
            sequence.logits_from += outputs
            if start + rows == len(sequence.tokens):
                last = len(sequence.tokens) + 1 == self.live[sequence][1]
                for token in range(0 if last or len(self.live) > 8 else children):
                    forks.append((sequence, child := sequence.branch()))
                    child.append(token % 2)
                    self.live[child] = self.live[sequence]
                sequence.append(sum(sequence.tokens) % 2)
                if last or children == 3:
                    ended.append(sequence)
        self.scheduler.branch(forks, ended)
        for sequence in ended:
            del self.live[sequence]

    def make_copies(self):
        for group, cache in enumerate(self.caches):
            while cache.copies:
                source, target = cache.copies.pop(0)
                self.slots.update({(group, target, at): self.slots.get((group, source, at)) for at in range(self.size)})
        while self.state_group and self.state_group.copies:
            source, target = self.state_group.copies.pop(0)
            self.states[target] = self.states.get(source)

    def write(self, sequence, positions):
        for group in range(len(self.caches)):
            holders = self.holders(group)
            for position in positions:
                slot = self.slot(sequence, group, position)
                assert holders[slot[1]] == 1, "a shared block was written"
                self.slots[slot] = self.prefix(sequence, position) if position < len(sequence.tokens) else "draft"

    def each_sequence_reads_its_own_past(self):
        for sequence in self.scheduler.running:
            for group, cache in enumerate(self.caches):
                oldest = max(0, sequence.computed - cache.window + 1) if cache.window else 0
                for position in range(oldest, sequence.computed):
                    assert self.slots[self.slot(sequence, group, position)] == self.prefix(sequence, position)
            if self.state_group and sequence.computed:
                assert self.states[sequence.state_slot] == self.prefix(sequence, sequence.computed - 1)

    @invariant()
    def no_block_is_leaked(self):
        for group, cache in enumerate(self.caches):
            assert cache.pool.available == cache.pool.size - len(self.holders(group))
        assert set(self.live) == {*self.scheduler.running, *self.scheduler.waiting}
        assert not any(sequence.tables for sequence in self.scheduler.waiting)

    @invariant()
    def nothing_is_held_behind_a_window(self):
        for sequence in self.scheduler.running:
            for cache, table in zip(self.caches, sequence.tables, strict=True):
                assert len(set(table.blocks)) == len(table.blocks)
                assert not cache.window or (table.first + 1) * self.size > sequence.computed - cache.window

    @invariant()
    def the_counts_are_true(self):
        running = Counter(sequence.group for sequence in self.scheduler.running)
        assert len(self.scheduler.running) <= self.limits.max_sequences
        assert len(self.scheduler.waiting) == len(list(self.scheduler.waiting))
        assert {group: group.running for group in self.scheduler.waiting.front()} == {
            sequence.group: running[sequence.group] for sequence in self.live
        }
        if self.state_group:
            assert len({sequence.state_slot for sequence in self.scheduler.running}) == running.total()

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        for _ in range(10_000):
            if self.live:
                self.step()
        assert not self.live, "a sequence never finished"
        for cache in self.caches:
            assert sorted(cache.pool.claim([], cache.pool.size)) == list(range(cache.pool.size))

    def blocks_for(self, window, chunk):
        """A window and a chunk take one block more where they do not start at an edge."""
        return 1 + math.ceil(((window or LONGEST) + chunk) / self.size)

    def holders(self, group):
        return Counter(block for sequence in self.scheduler.running for block in sequence.tables[group].blocks)

    def slot(self, sequence, group, position):
        table = sequence.tables[group]
        assert position // self.size >= table.first, "a block inside the window was released"
        return group, table.block(position // self.size), position % self.size

    def prefix(self, sequence, position):
        return self.live[sequence][0], sequence.tokens[: position + 1]


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=250, stateful_step_count=30)
