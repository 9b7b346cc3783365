"""What the engine asks of speculative decoding, with the answers of an engine that has it off."""

from collections.abc import Callable, Mapping

from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.decoding.strategy import Strategy
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.scheduling.schedule import Schedule
from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence

AcceptedNodes = Mapping[TokenSequence, list[int]]
"""For each sequence, the nodes of its draft that were accepted, from the root down."""


class Speculation:
    is_on = False
    drafted = 0
    accepted = 0
    decoder_tokens = 1
    """The most rows of one sequence that its strategy takes at a time."""

    def add_drafts(self, schedule: Schedule, strategy_of: Callable[[TokenSequence], Strategy]) -> Schedule:
        """Append draft tokens to each decoding sequence."""
        return schedule

    def keep_accepted(
        self, chunks: list[Chunk], entries: list[BatchEntry], accepted: AcceptedNodes, results: StepResults
    ) -> list[Chunk]:
        """Make the accepted tokens consecutive in the cache, and return the chunks with only the rows that are kept."""
        return chunks
