"""The strategy of greedy and random decoding, with or without guesses to verify."""

from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.decoding.completion import Completion
from tokenplane_engine.decoding.sampler import Sampler
from tokenplane_engine.decoding.strategy import Changes
from tokenplane_engine.outputs import CompletionOutput
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.scheduling.sequence import TokenSequence


class Sampling:
    """Only the first completion runs the prompt. The others draw from the same logits, and then fork."""

    def __init__(self, completions: list[Completion]) -> None:
        self._completions = {completion.sequence: completion for completion in completions}
        self._unborn = completions[1:]

    def sampler(self, sequence: TokenSequence) -> Sampler:
        return self._completions[sequence].sampler

    def room(self, sequence: TokenSequence) -> int:
        return 0 if self._unborn else self._completions[sequence].max_length - len(sequence.tokens) - 1

    def take(self, slot: BatchEntry, rows: range, results: StepResults, changes: Changes) -> None:
        """Follows the draft from its root for as long as the chosen token is one of the guesses."""
        sequence, draft, root = slot.sequence, slot.draft, slot.first_output + slot.prompt_rows
        completion = self._completions[sequence]
        path = changes.accepted.setdefault(sequence, []) if draft else []
        node = path[-1] if path else -1
        while node + 1 in rows:
            guess = None
            if draft and node + 1 < len(draft.proposals):
                guess = draft.tokens[node + 1], draft.proposals[node + 1]
            token = completion.advance(results, root + node + 1, guess)
            changes.tokens += 1
            if completion.finish_reason:
                changes.ended.append(sequence)
                break
            if not draft or (child := draft.child(node, token)) is None:
                break
            path.append(node := child)
        while self._unborn:
            sibling = self._unborn.pop(0)
            sibling.advance(results, root)
            changes.tokens += 1
            if not sibling.finish_reason:
                changes.forks.append((sequence, sibling.sequence))

    def cancel(self) -> None:
        for completion in self._completions.values():
            if not completion.finish_reason:
                completion.cancel()

    def outputs(self) -> list[CompletionOutput]:
        return [completion.output() for completion in self._completions.values()]
