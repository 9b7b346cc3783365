"""The mechanism that every method shares: add draft tokens to a decode step, then keep the accepted ones."""

from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.decoding.strategy import Strategy
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.running.runner import Runner
from tokenplane_engine.running.shapes import DraftKind, Shape
from tokenplane_engine.scheduling.allocator import CacheAllocator
from tokenplane_engine.scheduling.schedule import Schedule
from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence
from tokenplane_engine.speculation.compaction import Compaction, Move
from tokenplane_engine.speculation.config import SpeculativeConfig
from tokenplane_engine.speculation.drafter import DraftBudget, Drafter, DrafterContext
from tokenplane_engine.speculation.interface import AcceptedNodes, Speculation
from tokenplane_engine.speculation.pacing import Pace


class Speculator(Speculation):
    is_on = True

    def __init__(
        self,
        config: SpeculativeConfig,
        drafter: Drafter,
        context: DrafterContext,
        runner: Runner,
        allocator: CacheAllocator,
    ) -> None:
        self._config = config
        self._drafter = drafter
        self._allocator = allocator
        self._capacity = context.cache.capacity
        self._short_context = context.target.short_context
        self._shapes = context.shapes
        self._ridge_rows = context.device.capabilities.ridge_rows
        self._max_rows = min(context.shapes.limits.max_rows, context.shapes.limits.max_outputs)
        self._max_depth = min(config.num_speculative_tokens, drafter.max_depth or config.num_speculative_tokens)
        self._paces: WeakKeyDictionary[TokenSequence, Pace] = WeakKeyDictionary()
        self._compaction: Compaction | None = None
        """It is None where drafts must be chains."""
        self._is_recurrent = bool(context.target.states)
        if drafter.branches and not self._is_recurrent:  # A state advances along one path.
            self.decoder_tokens = config.max_verify_tree_size
            layers = context.target.kv_caches
            compaction = Compaction(context.device, context.cache, layers, self._max_rows, traced=context.traced)
            if compaction.is_native and runner.runs_trees():
                self._compaction = compaction

    def shapes(self, sizes: Iterable[tuple[int, ...]]) -> list[Shape]:
        """Return the shapes of the steps that verify drafts, given each one's sequences and rows for a sequence."""
        kind = DraftKind.TREES if self._compaction else DraftKind.CHAINS
        return [self._shapes.with_drafts(count, count * rows, kind) for count, rows in sizes if rows > 1]

    def add_drafts(self, schedule: Schedule, strategy_of: Callable[[TokenSequence], Strategy]) -> Schedule:
        """Append draft tokens to each decoding sequence. Skip steps that contain a prefill."""
        chunks = schedule.chunks
        if any(chunk.start + 1 < len(chunk.sequence.tokens) for chunk in chunks):
            return schedule
        budgets = []
        for sequence in schedule.sequences:
            if budget := self._budget(sequence, strategy_of(sequence), len(chunks)):
                budgets.append(budget)
        if not budgets:
            return Schedule(chunks)  # A budget that failed may have left a sequence more blocks than it needs.
        drafts = dict(zip((budget.sequence for budget in budgets), self._drafter.propose(budgets), strict=True))
        extended = []
        for chunk in chunks:
            if draft := drafts.get(chunk.sequence):
                chunk = Chunk(chunk.sequence, chunk.start, 1 + len(draft), 1 + len(draft), draft)
                self._allocator.back_up_state(chunk.sequence)
            extended.append(chunk)
        return Schedule(extended)

    def keep_accepted(
        self, chunks: list[Chunk], entries: list[BatchEntry], accepted: AcceptedNodes, results: StepResults
    ) -> list[Chunk]:
        kept, moves = [], []
        for chunk in chunks:
            sequence, start, _, _, draft = chunk
            if draft:
                nodes = accepted.get(sequence, [])
                for depth, node in enumerate(nodes):
                    if node != depth:
                        moves.append(Move(sequence, source=start + 1 + node, target=start + 1 + depth))
                self.drafted += len(draft)
                self.accepted += len(nodes)
                self._paces[sequence].record(len(nodes), max(draft.depths))
                chunk = Chunk(sequence, start, 1 + len(nodes), 0)
            kept.append(chunk)
        if moves and self._compaction:
            self._compaction.run(moves)
        self._drafter.observe(kept, entries, accepted, results)
        return list(map(self._wind_back, chunks, kept)) if self._is_recurrent else kept

    def _wind_back(self, verified: Chunk, kept: Chunk) -> Chunk:
        """Undo a step that advanced a recurrent state over a rejected token.

        The accepted tokens stay in the sequence. Its next step computes them again, and yields one more token.
        """
        if kept.rows == verified.rows:
            return kept
        self._allocator.restore_state(kept.sequence)
        return kept._replace(rows=0)

    def _budget(self, sequence: TokenSequence, strategy: Strategy, batch: int) -> DraftBudget | None:
        """Return the largest draft that pays, and that the step, the output and the free blocks have room for."""
        if sequence.embedded or sequence.lm_heads:  # A drafter knows neither.
            return None
        config = self._config
        most_nodes = min(self._max_rows // batch, config.max_verify_tree_size) - 1
        deepest = min(self._max_depth, strategy.room(sequence), most_nodes)
        if self._short_context and not sequence.is_long:  # The next position past it takes other rotations.
            deepest = min(deepest, self._short_context - len(sequence.tokens))
        width = 1
        if self._compaction:
            width = max(2, self._ridge_rows // (8 * batch)) if config.adaptive else most_nodes
        pace = self._paces.get(sequence) or self._paces.setdefault(sequence, Pace())
        if config.adaptive and deepest > 0:
            level_cost = self._drafter.cost + width * batch / (self._ridge_rows + batch)
            deepest = pace.depth(level_cost, deepest)
        for depth in range(deepest, 0, -1):
            for nodes in (min(depth * width, most_nodes), depth):
                budget = DraftBudget(sequence, strategy.sampler(sequence), depth, nodes)
                length = len(sequence.tokens) - 1 + self._drafter.room(budget)
                if length <= self._capacity and self._allocator.reserve(sequence, length):
                    return budget
        return None
