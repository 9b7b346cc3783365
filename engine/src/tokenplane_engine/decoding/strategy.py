"""The interface behind which each way of decoding stands."""

from typing import Protocol

from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.decoding.sampler import Sampler
from tokenplane_engine.outputs import CompletionOutput
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.scheduling.sequence import TokenSequence


class Changes:
    """What the strategies made of one step. They append tokens themselves; the engine does the rest."""

    def __init__(self) -> None:
        self.tokens = 0
        self.accepted: dict[TokenSequence, list[int]] = {}
        """The nodes of each draft that are kept, from the root down."""
        self.forks: list[tuple[TokenSequence, TokenSequence]] = []
        """(parent, child): the child has the parent's computed tokens, and one more."""
        self.ended: list[TokenSequence] = []


class Strategy(Protocol):
    """Decodes one request. It starts with the prompt's sequence, and is over when all its sequences have ended."""

    def sampler(self, sequence: TokenSequence) -> Sampler:
        """It says what a step must compute from the logits, and has the sequence's own random numbers."""

    def room(self, sequence: TokenSequence) -> int:
        """How many guesses it could accept after the sequence's last token."""

    def take(self, slot: BatchEntry, rows: range, results: StepResults, changes: Changes) -> None:
        """Use some of a slot's rows of logits. Row 0 is the last token's, and row i + 1 is that of guess i."""

    def cancel(self) -> None: ...

    def outputs(self) -> list[CompletionOutput]: ...
