"""The base of the drafters that read the target's final hidden state."""

from weakref import WeakKeyDictionary

import numpy as np

from tokenplane import Array
from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.graph.recording import FINAL_HIDDEN
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence
from tokenplane_engine.scheduling.tree import DraftTree
from tokenplane_engine.speculation.drafter import DraftBudget, Drafter
from tokenplane_engine.speculation.interface import AcceptedNodes


class HiddenStateDrafter(Drafter):
    branches = True

    def __init__(self) -> None:
        # The hidden state from which each sequence's last token was chosen.
        self._hidden: WeakKeyDictionary[TokenSequence, Array] = WeakKeyDictionary()

    def observe(
        self, chunks: list[Chunk], entries: list[BatchEntry], accepted: AcceptedNodes, results: StepResults
    ) -> None:
        for entry in entries:
            if entry.next_prompt_token is None:
                row = entry.first_output + entry.prompt_rows
                if nodes := accepted.get(entry.sequence):
                    row += 1 + nodes[-1]
                self._hidden[entry.sequence] = results.rows(FINAL_HIDDEN, row, row + 1)

    def propose(self, budgets: list[DraftBudget]) -> list[DraftTree]:
        known = [budget for budget in budgets if budget.sequence in self._hidden]
        trees: dict[TokenSequence, DraftTree] = {}
        if known:
            hidden = np.concatenate([self._hidden[budget.sequence] for budget in known])
            trees = {budget.sequence: tree for budget, tree in zip(known, self.grow(known, hidden), strict=True)}
        return [trees.get(budget.sequence, DraftTree()) for budget in budgets]

    def grow(self, budgets: list[DraftBudget], hidden: Array) -> list[DraftTree]:
        """Return one tree for each row of `hidden`."""
        raise NotImplementedError
