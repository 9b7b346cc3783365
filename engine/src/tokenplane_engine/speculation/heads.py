"""The base of the drafters that read the target's final hidden state."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

import numpy as np

from tokenplane import Array
from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.models.decoder import FINAL_HIDDEN
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence
from tokenplane_engine.scheduling.tree import DraftTree
from tokenplane_engine.speculation.drafter import DraftBudget, Drafter


class HiddenStateDrafter(Drafter):
    branches = True

    def __init__(self) -> None:
        # The state from which each sequence's last token was chosen.
        self._hidden: WeakKeyDictionary[TokenSequence, Array] = WeakKeyDictionary()

    def observe(
        self,
        chunks: list[Chunk],
        slots: list[BatchEntry],
        paths: Mapping[TokenSequence, list[int]],
        results: StepResults,
    ) -> None:
        for slot in slots:
            if slot.next_prompt_token is None:
                row = slot.first_output + slot.prompt_rows + 1 + (paths.get(slot.sequence) or [-1])[-1]
                self._hidden[slot.sequence] = results.exposed(FINAL_HIDDEN, row, row + 1)

    def propose(self, wants: list[DraftBudget]) -> list[DraftTree]:
        known = [want for want in wants if want.sequence in self._hidden]
        hidden = [self._hidden[want.sequence] for want in known]
        trees = iter(self.grow(known, np.concatenate(hidden)) if known else ())
        return [next(trees) if want.sequence in self._hidden else DraftTree() for want in wants]

    def grow(self, wants: list[DraftBudget], hidden: Array) -> list[DraftTree]:
        """One tree for each row of `hidden`."""
        raise NotImplementedError
