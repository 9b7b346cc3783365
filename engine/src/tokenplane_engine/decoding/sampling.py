"""Implements greedy and random decoding, with or without draft tokens to verify."""

from collections.abc import Mapping

from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.decoding.completion import Completion
from tokenplane_engine.decoding.sampler import Sampler
from tokenplane_engine.decoding.strategy import Changes
from tokenplane_engine.outputs import CompletionOutput
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.scheduling.sequence import TokenSequence


class Sampling:
    """Decodes a request's `n` independent outputs, as a `Strategy`.

    Only the first output runs the prompt. The others draw their first token from the same logits, and then fork.
    """

    def __init__(self, completions: list[Completion]) -> None:
        self._completions = {completion.sequence: completion for completion in completions}
        self._unstarted = completions[1:]

    def sampler(self, sequence: TokenSequence) -> Sampler:
        """Return the sampler of the output that `sequence` belongs to."""
        return self._completions[sequence].sampler

    def plain_outputs(self) -> Mapping[TokenSequence, Completion]:
        """Return the outputs, once they have forked, unless the host draws their tokens."""
        first = next(iter(self._completions.values()))
        return {} if self._unstarted or first.sampler.needs_logits else self._completions

    def room(self, sequence: TokenSequence) -> int:
        """Return how many draft tokens fit after the sequence's last token. It is 0 until the outputs have forked."""
        if self._unstarted:
            return 0
        return self._completions[sequence].max_length - len(sequence.tokens) - 1

    def take(self, entry: BatchEntry, rows: range, results: StepResults, changes: Changes) -> None:
        """Choose the next token, and go on down the draft tree for as long as each chosen token is in it."""
        sequence = entry.sequence
        draft = entry.draft
        completion = self._completions[sequence]
        root_row = entry.first_output + entry.prompt_rows
        accepted = changes.accepted.setdefault(sequence, []) if draft else []

        # Node -1 is the root, which is the sequence's last token. The logits after a node are in row `node + 1`.
        node = accepted[-1] if accepted else -1
        while node + 1 in rows:
            drawn = None
            if draft and node + 1 < len(draft.proposals):
                drawn = draft.tokens[node + 1], draft.proposals[node + 1]
            token = completion.choose(results, root_row + node + 1, drawn)
            completion.advance(token, results, root_row + node + 1)
            changes.tokens += 1
            if completion.finish_reason:
                changes.ended.append(sequence)
                break
            child = draft.child(node, token) if draft else None
            if child is None or root_row + child + 1 in (results.errors or ()):
                break
            accepted.append(child)
            node = child

        if self._unstarted:
            self._fork(completion, results, root_row, changes)

    def cancel(self) -> None:
        """End each output that is still running."""
        for completion in self._completions.values():
            if not completion.finish_reason:
                completion.cancel()

    def outputs(self) -> list[CompletionOutput]:
        """Return the outputs, which must all have ended."""
        return [completion.output() for completion in self._completions.values()]

    def _fork(self, first: Completion, results: StepResults, row: int, changes: Changes) -> None:
        """Start the other outputs from the logits after the prompt."""
        siblings, self._unstarted = self._unstarted, []
        samplers = [sibling.sampler for sibling in siblings]
        tokens = first.sampler.choose_for(samplers, siblings[0].sequence.tokens, results, row)
        for sibling, token in zip(siblings, tokens, strict=True):
            sibling.advance(token, results, row)
            changes.tokens += 1
            if not sibling.finish_reason:
                changes.forks.append((first.sequence, sibling.sequence))
