"""The one mechanism behind every method: add guesses to a decode step, then keep the accepted ones."""

from collections.abc import Iterable, Mapping
from weakref import WeakKeyDictionary

from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.decoding.strategy import Strategy
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.running.runner import Runner
from tokenplane_engine.running.shapes import DraftKind, Shape
from tokenplane_engine.scheduling.scheduler import Scheduler
from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence
from tokenplane_engine.speculation.compaction import Compaction
from tokenplane_engine.speculation.config import SpeculativeConfig
from tokenplane_engine.speculation.drafter import DraftBudget, Drafter, DrafterContext
from tokenplane_engine.speculation.interface import Speculation
from tokenplane_engine.speculation.pacing import Pace


class Speculator(Speculation):
    def __init__(
        self,
        config: SpeculativeConfig,
        drafter: Drafter,
        workshop: DrafterContext,
        runner: Runner,
        scheduler: Scheduler,
    ) -> None:
        self._config = config
        self._drafter = drafter
        self._scheduler = scheduler
        self._cache, self._shapes = workshop.cache, workshop.shapes
        self._ridge = workshop.device.capabilities.ridge_rows
        self._rows = min(workshop.shapes.limits.max_rows, workshop.shapes.limits.max_outputs)
        self._deepest = min(config.num_speculative_tokens, drafter.max_depth or config.num_speculative_tokens)
        self._paces: WeakKeyDictionary[TokenSequence, Pace] = WeakKeyDictionary()
        self._compaction = None
        if drafter.branches:
            compaction = Compaction(workshop.device, workshop.cache, self._rows, traced=workshop.traced)
            self._compaction = compaction if compaction.is_native and runner.runs_trees() else None
        self.decoder_tokens = config.max_verify_tree_size if drafter.branches else 1

    def shapes(self, sizes: Iterable[tuple[int, ...]]) -> list[Shape]:
        """Those of the steps that verify (sequences, rows for each)."""
        guesses = DraftKind.TREES if self._compaction else DraftKind.CHAINS
        return [self._shapes.guessed(count, count * rows, guesses) for count, rows in sizes if rows > 1]

    def extend(self, chunks: list[Chunk], strategies: Iterable[Strategy]) -> list[Chunk]:
        """A step that holds a prefill is busy enough without."""
        if any(start + 1 < len(sequence.tokens) for sequence, start, *_ in chunks):
            return chunks
        wants = [
            self._want(chunk.sequence, strategy, len(chunks))
            for chunk, strategy in zip(chunks, strategies, strict=True)
        ]
        if not (granted := [want for want in wants if want]):
            return chunks
        drafts = dict(zip((want.sequence for want in granted), self._drafter.propose(granted), strict=True))
        return [
            Chunk(chunk.sequence, chunk.start, 1 + len(draft), 1 + len(draft), draft)
            if (draft := drafts.get(chunk.sequence))
            else chunk
            for chunk in chunks
        ]

    def settle(
        self,
        chunks: list[Chunk],
        slots: list[BatchEntry],
        paths: Mapping[TokenSequence, list[int]],
        results: StepResults,
    ) -> list[Chunk]:
        kept, sources, targets, size = [], [], [], self._cache.block_size
        for chunk in chunks:
            sequence, start, _, _, draft = chunk
            if draft:
                path = paths.get(sequence, [])
                for index, node in enumerate(path):
                    if node != index:
                        sources.append(sequence.slot(start + 1 + node, size))
                        targets.append(sequence.slot(start + 1 + index, size))
                self.drafted, self.accepted = self.drafted + len(draft), self.accepted + len(path)
                self._paces[sequence].record(len(path), max(draft.depths))
                chunk = Chunk(sequence, start, 1 + len(path), 0)
            kept.append(chunk)
        if sources and self._compaction:
            self._compaction.move(sources, targets)
        self._drafter.observe(kept, slots, paths, results)
        return kept

    def _want(self, sequence: TokenSequence, strategy: Strategy, batch: int) -> DraftBudget | None:
        """The largest draft that pays, and that the step, the output and the free pages have room for."""
        if sequence.embedded or sequence.lm_heads:  # A drafter knows neither.
            return None
        config, start = self._config, len(sequence.tokens) - 1
        most_nodes = min(self._rows // batch, config.max_verify_tree_size) - 1
        deepest = min(self._deepest, strategy.room(sequence), most_nodes)
        width = 1
        if self._compaction:
            width = max(2, self._ridge // (8 * batch)) if config.adaptive else most_nodes
        pace = self._paces.get(sequence) or self._paces.setdefault(sequence, Pace())
        if config.adaptive and deepest > 0:
            deepest = pace.depth(self._drafter.cost + width * batch / (self._ridge + batch), deepest)
        for depth in range(deepest, 0, -1):
            for nodes in (min(depth * width, most_nodes), depth):
                want = DraftBudget(sequence, strategy.sampler(sequence), depth, nodes)
                length = start + self._drafter.room(want)
                if length <= self._cache.capacity and self._scheduler.reserve(sequence, length):
                    return want
        return None
