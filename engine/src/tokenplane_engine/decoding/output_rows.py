"""Says what is wanted of each of a step's rows of logits."""

from collections.abc import Container, Mapping, Sequence
from typing import Protocol

from tokenplane_engine.decoding.completion import Completion
from tokenplane_engine.decoding.sampler import RowSettings
from tokenplane_engine.decoding.strategy import Changes, Strategy
from tokenplane_engine.running.results import StepResults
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
        self._key = schedule.sequences, schedule.outputs

        if not schedule.is_decode:
            self.sequences = [sequence for sequence, _, _, outputs, _ in schedule.chunks if outputs]
        if may_be_plain:
            found = [owners[sequence].completions.get(sequence) for sequence in self.sequences]
            if all(found):
                self.completions = found  # type: ignore[assignment]
        if self.completions is None:
            settings = self._describe_each(schedule, owners)
        else:
            settings = [completion.sampler.settings for completion in self.completions]

        columns = zip(*settings, strict=False) if settings else [()] * len(RowSettings._fields)
        modes, self.temperatures, self.logprobs, sampled, self.floats, self.top_k, self.keys, self.edits = columns
        self.is_sampled = any(sampled)
        """Whether the step needs `Sample`, which then chooses every row's token."""
        self.most_logprobs: int = max(self.logprobs, default=-1)
        self.mode: SamplingMode = SamplingMode.LOGITS if self.is_sampled else max(modes, default=SamplingMode.ARGMAX)
        edited = [(row, edits) for row, edits in enumerate(self.edits) if edits] if any(self.edits) else []
        self.penalised = [(row, edits) for row, edits in edited if edits.has_penalties]
        self.biased = [(row, edits) for row, edits in edited if edits.biases]
        self.masked = [(row, edits) for row, edits in edited if edits.constraint or edits.shortest]
        self.has_grammar = any(edits.constraint for _, edits in self.masked)

    def serves(self, schedule: Schedule) -> bool:
        """Whether it describes another step too."""
        return self.completions is not None and self._key == (schedule.sequences, schedule.outputs)

    def positions(self, schedule: Schedule) -> list[int]:
        """Return the position of each row. A draft token follows its ancestors."""
        decodes = schedule.leading_decodes()
        positions = list(schedule.starts[:decodes])
        for _, start, rows, outputs, draft in schedule.chunks[decodes:]:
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
            for token in () if draft else sequence.tokens[start + rows - outputs + 1 : start + rows + 1]:
                self.prompt_tokens[len(settings)] = token
                settings.append(owner.prompt_settings)
            settings += [owner.strategy.sampler(sequence).settings] * (len(sequences) - len(settings))
            for node, parent in enumerate(draft.parents if draft else ()):
                assert draft is not None
                row, parent_row = first_row + 1 + node, first_row + 1 + parent
                self.paths[row] = [*self.paths.get(parent_row, ()), draft.tokens[node]]
                self.parents[row] = parent_row
        self.sequences = sequences
        return settings


def settle_tokens(
    rows: OutputRows, results: StepResults, running: Container[TokenSequence], changes: Changes
) -> dict[TokenSequence, Exception]:
    """Give each output of a plain step its token, in place of the pending one. Return the errors of those that fail."""
    errors: dict[TokenSequence, Exception] = {}
    if not rows.completions:
        return errors
    tokens = results.tokens()
    columns, values = results.log_probabilities(rows.most_logprobs) if results.scores else ([], [])
    for row in results.errors or ():
        tokens[row] = -1
    settled = 0
    for row, completion in enumerate(rows.completions):
        if completion.sequence not in running:
            continue
        try:
            if (token := tokens[row]) < 0:
                token = results.token(row)  # It raises the row's error.
            if completion.logprobs is not None:
                completion.logprobs.append(dict(zip(columns[row][: 1 + rows.logprobs[row]], values[row], strict=False)))
            if completion.settle(token):
                changes.ended.append(completion.sequence)
            settled += 1
        except Exception as error:
            errors[completion.sequence] = error
    changes.tokens += settled
    return errors
