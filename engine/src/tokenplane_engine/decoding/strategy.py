"""Defines the interface that sampling and beam search both implement."""

from collections.abc import Mapping
from typing import Protocol

from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.decoding.completion import Completion
from tokenplane_engine.decoding.sampler import Sampler
from tokenplane_engine.outputs import CompletionOutput
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.scheduling.sequence import TokenSequence


class Changes:
    """Collects what the strategies decided in one step. They append tokens themselves; the engine does the rest."""

    def __init__(self) -> None:
        self.tokens = 0
        """How many tokens were generated."""
        self.accepted: dict[TokenSequence, list[int]] = {}
        """The accepted nodes of each sequence's draft tree, from the root down."""
        self.forks: list[tuple[TokenSequence, TokenSequence]] = []
        """(parent, child): the child has the parent's computed tokens, and one more."""
        self.ended: list[TokenSequence] = []


class Strategy(Protocol):
    """Decodes one request. It starts with the prompt's sequence, and is over when all its sequences have ended."""

    def sampler(self, sequence: TokenSequence) -> Sampler:
        """Return the sampler of `sequence`, which says what a step must compute from its logits."""

    def plain_outputs(self) -> Mapping[TokenSequence, Completion]:
        """Return the outputs that now only need the device's token, which the engine may give them with no `take`."""

    def room(self, sequence: TokenSequence) -> int:
        """Return how many draft tokens could be accepted after the sequence's last token."""

    def take(self, entry: BatchEntry, rows: range, results: StepResults, changes: Changes) -> None:
        """Choose tokens from some of an entry's rows of logits, and record the outcome in `changes`.

        Row 0 holds the logits after the last token, and row i + 1 those after draft token i.
        """

    def cancel(self) -> None:
        """End the outputs where they stand."""

    def outputs(self) -> list[CompletionOutput]:
        """Return the outputs, once every sequence has ended or the request was cancelled."""
