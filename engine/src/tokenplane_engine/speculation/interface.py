"""What the engine asks of speculation, with the answers of an engine that has none."""

from collections.abc import Iterable, Mapping

from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.decoding.strategy import Strategy
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence


class Speculation:
    drafted = accepted = 0
    decoder_tokens = 1
    """The most rows of one sequence that its strategy takes at a time."""

    def extend(self, chunks: list[Chunk], strategies: Iterable[Strategy]) -> list[Chunk]:
        """The step, with guesses after its sequences."""
        return chunks

    def settle(
        self,
        chunks: list[Chunk],
        slots: list[BatchEntry],
        paths: Mapping[TokenSequence, list[int]],
        results: StepResults,
    ) -> list[Chunk]:
        """Close up each accepted path in the cache, and return the chunks with just the rows that are kept."""
        return chunks
