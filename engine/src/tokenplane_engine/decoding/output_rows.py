"""Says what is wanted of each of a step's rows of logits."""

from collections.abc import Container, Mapping, Sequence
from typing import Protocol

from tokenplane_engine.decoding.completion import Completion
from tokenplane_engine.decoding.sampler import RowSettings
from tokenplane_engine.decoding.strategy import Strategy
from tokenplane_engine.running.results import NOT_FINITE, NotFiniteError, StepResults
from tokenplane_engine.running.shapes import SamplingMode
from tokenplane_engine.scheduling.schedule import Schedule
from tokenplane_engine.scheduling.sequence import TokenSequence


class Owner(Protocol):
    """The request that a sequence belongs to."""

    strategy: Strategy
    completions: Mapping[TokenSequence, Completion]
    """Its outputs that now need nothing of a step but a token and its log-probabilities."""
    prompt_settings: RowSettings
    """For the rows that score its prompt."""


class OutputRows:
    """Describes a step's rows of logits, in order.

    A step is *plain* if each row is one output's next token, which the device chooses. The same object then serves
    every step of the same sequences.
    """

    def __init__(self, schedule: Schedule, owners: Mapping[TokenSequence, Owner], *, may_be_plain: bool) -> None:
        self.sequences: Sequence[TokenSequence] = schedule.sequences
        """Whose each row is."""
        self.completions: list[Completion] | None = None
        """The output that each row continues. None unless the step is plain."""
        self.prompt_tokens: dict[int, int] = {}
        """For each row that scores a prompt, the token that follows it."""
        self.paths: dict[int, list[int]] = {}
        """For each row of a draft token, the draft tokens down to it."""
        self.parents: dict[int, int] = {}
        """For each of those rows, the row that comes before it."""
        self._decodes = None if schedule.others else schedule.decodes

        if schedule.others:
            self.sequences = schedule.decodes + [chunk.sequence for chunk in schedule.others if chunk.outputs]
        if may_be_plain:
            found = [owners[sequence].completions.get(sequence) for sequence in self.sequences]
            if all(found):
                self.completions = found  # type: ignore[assignment]
        if self.completions is None:
            settings = self._describe_each(schedule, owners)
        else:
            settings = [completion.sampler.settings for completion in self.completions]

        self.settings = settings
        self.is_sampled = any(row.is_sampled for row in settings)
        """Whether the step needs `Sample`, which then chooses every row's token."""
        self.logprobs = [row.logprobs for row in settings]
        self.most_logprobs = max(self.logprobs, default=-1)
        self.needs_sampler = self.is_sampled or self.most_logprobs >= 0
        self.mode = max([row.mode for row in settings], default=SamplingMode.ARGMAX)
        if self.is_sampled:
            self.mode = SamplingMode.LOGITS
        self.temperatures = [row.temperature for row in settings] if self.mode is SamplingMode.TOP_K else []
        edited = [(index, row.edits) for index, row in enumerate(settings) if row.edits]
        self.penalised = [(row, edits) for row, edits in edited if edits.has_penalties]
        self.biased = [(row, edits) for row, edits in edited if edits.biases]
        self.masked = [(row, edits) for row, edits in edited if edits.constraint or edits.shortest]
        self.has_grammar = any(edits.constraint for _, edits in self.masked)

    def serves(self, schedule: Schedule) -> bool:
        """Whether it describes another step too."""
        return schedule.decodes is self._decodes and not schedule.others and self.completions is not None

    def positions(self, schedule: Schedule) -> list[int]:
        """Return the position of each row. A draft token follows its ancestors."""
        positions = schedule.positions.copy()
        for _, start, rows, outputs, draft in schedule.others:
            if draft:
                positions += [start, *(start + depth for depth in draft.depths)]
            else:
                positions += range(start + rows - outputs, start + rows)
        return positions

    def _describe_each(self, schedule: Schedule, owners: Mapping[TokenSequence, Owner]) -> list[RowSettings]:
        settings: list[RowSettings] = []
        sequences: list[TokenSequence] = []
        for sequence, start, rows, outputs, draft in schedule.chunks:
            owner, first_row = owners[sequence], len(settings)
            sequences += [sequence] * outputs
            if draft:
                for node, parent in enumerate(draft.parents):
                    row, parent_row = first_row + 1 + node, first_row + 1 + parent
                    self.paths[row] = [*self.paths.get(parent_row, ()), draft.tokens[node]]
                    self.parents[row] = parent_row
            else:
                for token in sequence.tokens[start + rows - outputs + 1 : start + rows + 1]:
                    self.prompt_tokens[len(settings)] = token
                    settings.append(owner.prompt_settings)
            settings += [owner.strategy.sampler(sequence).settings] * (len(sequences) - len(settings))
        self.sequences = sequences
        return settings


def settle_tokens(
    rows: OutputRows, results: StepResults, running: Container[TokenSequence]
) -> tuple[int, list[TokenSequence], list[tuple[TokenSequence, Exception]]]:
    """Give each output of a plain step its token, in place of the pending one.

    Return how many got one, the sequences that have ended, and those that have failed, each with its error.
    """
    count = 0
    ended: list[TokenSequence] = []
    errors: list[tuple[TokenSequence, Exception]] = []
    if not rows.completions:
        return count, ended, errors
    scores = results.log_probabilities() if results.scores else []
    tokens = results.tokens()
    failures = results.errors or {}
    for row in failures:
        tokens[row] = -1
    for row, completion in enumerate(rows.completions):
        if completion.sequence not in running:
            continue
        try:
            if (token := tokens[row]) < 0:
                raise failures.get(row) or NotFiniteError(NOT_FINITE)
            if completion.logprobs is not None:
                completion.logprobs.append(scores[row])
            if completion.settle(token):
                ended.append(completion.sequence)
            count += 1
        except Exception as error:
            errors.append((completion.sequence, error))
    return count, ended, errors
