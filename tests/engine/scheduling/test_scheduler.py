"""The scheduler and the pool against a model of the cache's contents, under any order of events."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tokenplane_engine.caches.block_pool import BlockPool, page_key, root_key
from tokenplane_engine.scheduling.adapters import Adapters
from tokenplane_engine.scheduling.limits import StepLimits
from tokenplane_engine.scheduling.scheduler import Scheduler
from tokenplane_engine.scheduling.sequence import RequestGroup, TokenSequence


class SchedulerMachine(RuleBasedStateMachine):
    """Each slot records the whole prefix that was written there, so a page given to two owners shows."""

    @initialize(
        pages=st.integers(3, 12),
        block_size=st.integers(1, 4),
        sequences=st.integers(1, 4),
        rows=st.integers(4, 12),
        alignment=st.sampled_from([1, 1, 2, 4]),
        max_idle=st.sampled_from([None, 0, 2]),
        caching=st.booleans(),
        mixed=st.booleans(),
    )
    def start(self, pages, block_size, sequences, rows, alignment, max_idle, caching, mixed):
        self.limits = StepLimits(
            max_sequences=sequences,
            max_rows=rows,
            max_outputs=4,
            alignment=alignment,
            ridge_rows=1,
            prefill_fits=None if mixed else lambda count, longest: count * longest <= rows,
        )
        self.size = block_size
        self.scheduler = Scheduler(
            BlockPool(pages, max_idle), block_size, self.limits, prefix_caching=caching, adapters=Adapters()
        )
        self.capacity = pages * block_size
        self.slots = {}
        self.groups = [RequestGroup(width) for width in (1, 2, 8)]
        self.live = {}  # Each sequence's namespace and final length.

    @rule(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=14),
        extra=st.integers(1, 20),
        namespace=st.sampled_from(["", "salted"]),
        every_logit=st.booleans(),
        group=st.sampled_from([None, 0, 1, 2]),
    )
    def add(self, prompt, extra, namespace, every_logit, group):
        sequence = TokenSequence(prompt[: self.capacity], namespace)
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
    @rule(times=st.integers(1, 6), children=st.integers(0, 3), guesses=st.integers(0, 5))
    def steps(self, times, children, guesses):
        for _ in range(times):
            if self.live:
                self.step(children, guesses)

    def step(self, children=0, guesses=0):
        chunks, limits = self.scheduler.schedule(), self.limits
        while self.scheduler.copies:
            source, target = self.scheduler.copies.pop(0)
            self.slots.update({(target, at): self.slots.get((source, at)) for at in range(self.size)})
        assert 0 < len(chunks) <= limits.max_sequences
        assert sum(chunk.rows for chunk in chunks) <= limits.max_rows
        assert sum(chunk.outputs for chunk in chunks) <= limits.max_outputs
        holders = self.holders()
        for sequence, start, rows, outputs, _ in chunks:
            assert rows == 1 or start % limits.alignment == 0
            assert outputs == max(0, start + rows - sequence.logits_from) <= rows
            for position in range(start, start + rows):
                assert holders[sequence.pages[position // self.size]] == 1, "a shared page was written"
                self.slots[self.slot(sequence, position)] = self.prefix(sequence, position)
        for chunk in chunks:  # Guesses are written past the tokens, and then rejected.
            length = min(len(chunk.sequence.tokens) + guesses, self.capacity)
            if guesses and self.scheduler.reserve(chunk.sequence, length):
                for position in range(len(chunk.sequence.tokens), length):
                    assert self.holders()[chunk.sequence.pages[position // self.size]] == 1
                    self.slots[self.slot(chunk.sequence, position)] = "guess"
        self.scheduler.commit(chunks)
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

    @invariant()
    def no_page_is_leaked(self):
        assert self.scheduler.pool.available == self.scheduler.pool.size - len(self.holders())
        assert set(self.live) == {*self.scheduler.running, *self.scheduler.waiting}
        assert not any(sequence.pages for sequence in self.scheduler.waiting)

    @invariant()
    def the_counts_are_true(self):
        running = Counter(sequence.group for sequence in self.scheduler.running)
        assert len(self.scheduler.running) <= self.limits.max_sequences
        assert len(self.scheduler.waiting) == len(list(self.scheduler.waiting))
        assert {group: group.running for group in self.scheduler.waiting.front()} == {
            sequence.group: running[sequence.group] for sequence in self.live
        }

    @invariant()
    def each_sequence_reads_its_own_past(self):
        for sequence in self.scheduler.running:
            assert len(set(sequence.pages)) == len(sequence.pages)
            for position in range(sequence.computed):
                assert self.slots[self.slot(sequence, position)] == self.prefix(sequence, position)

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        for _ in range(10_000):
            if self.live:
                self.step()
        assert not self.live, "a sequence never finished"
        pool = self.scheduler.pool
        assert sorted(pool.claim([], pool.size)) == list(range(pool.size))

    def holders(self):
        return Counter(page for sequence in self.live for page in sequence.pages)

    def slot(self, sequence, position):
        return sequence.pages[position // self.size], position % self.size

    def prefix(self, sequence, position):
        return self.live[sequence][0], sequence.tokens[: position + 1]


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=200, stateful_step_count=30)


def test_keys_tell_apart_what_a_weak_hash_would_not():
    root = root_key("")
    pages = [[1, 2], [2, 1], [0, 3], [1, 2 + 2**32], [1, 2 + 2**61 - 1], [12], [1, 2, 0]]
    keys = {page_key(parent, page) for page in pages for parent in (root, root_key("a"), page_key(root, [1, 2]))}
    assert len(keys) == 3 * len(pages)


def test_idle_pages_past_the_limit_are_reused_before_untouched_memory():
    pool, seen = BlockPool(100, max_idle=3), set()
    for index in range(50):
        (page,) = pool.claim([], 1)
        pool.publish(page, bytes([index]))
        pool.release([page])
        seen.add(page)
    assert seen == {0, 1, 2, 3}
