"""Prompt lookup: drafts the tokens that followed the last time that the text ended this way."""

import itertools
import sys
from weakref import WeakKeyDictionary

from tokenplane_engine.scheduling.sequence import TokenSequence
from tokenplane_engine.scheduling.tree import DraftTree
from tokenplane_engine.speculation.config import SpeculativeConfig
from tokenplane_engine.speculation.drafter import DraftBudget, Drafter, DrafterPlan, Target


class Ngram(Drafter):
    def __init__(self, shortest: int, longest: int) -> None:
        self._lengths = range(longest, shortest - 1, -1)
        # One character a token, since a string's search is far faster than any over a list.
        self._texts: WeakKeyDictionary[TokenSequence, str] = WeakKeyDictionary()

    def propose(self, budgets: list[DraftBudget]) -> list[DraftTree]:
        return [DraftTree([self._continuation(budget.sequence, budget.depth)]) for budget in budgets]

    def _continuation(self, sequence: TokenSequence, count: int) -> list[int]:
        tokens = sequence.tokens
        text = self._texts.get(sequence, "")
        text += "".join(chr(token % sys.maxunicode) for token in tokens[len(text) :])
        self._texts[sequence] = text
        for length in self._lengths:
            if length < len(text) and (at := text.rfind(text[-length:], 0, -1)) >= 0:
                # A match that is closer than `count` means a loop, which goes round again.
                return list(itertools.islice(itertools.cycle(tokens[at + length : at + length + count]), count))
        return []


def plan(config: SpeculativeConfig, target: Target) -> DrafterPlan:
    return DrafterPlan(build=lambda _: Ngram(config.prompt_lookup_min, config.prompt_lookup_max))
