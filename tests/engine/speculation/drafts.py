"""The methods of speculation, and a way to see their drafts."""

from tests.support import tiny_drafters as toy
from tokenplane_engine.decoding.sampling import Sampling

METHODS = ["ngram", "draft", "medusa", "eagle3", "redrafter"]
TRAINED = METHODS[2:]
PROMPT = toy.sentences(1, 30, seed=7)[0].tolist()


def drafts_of(monkeypatch):
    """Each draft that the engine verifies from now on: the tokens before it, and its paths."""
    seen, take = [], Sampling.take

    def watch(self, slot, rows, *rest):
        if slot.draft and not rows.start:
            paths = []
            for parent, token in zip(slot.draft.parents, slot.draft.tokens, strict=True):
                paths.append((*(paths[parent] if parent >= 0 else ()), token))
            seen.append((list(slot.sequence.tokens), set(paths)))
        take(self, slot, rows, *rest)

    monkeypatch.setattr(Sampling, "take", watch)
    return seen
