"""Guesses at the tokens that follow a sequence."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

Proposal = dict[int, float]
"""The distribution that a guess was drawn from: each token's probability."""


class DraftTree:
    """Node i is `tokens[i]`, and follows node `parents[i]`, an earlier one. -1 is the sequence's last token."""

    def __init__(self, paths: Iterable[Sequence[int]] = (), limit: int | None = None) -> None:
        """Merges `paths` where they start alike, and stops at `limit` nodes."""
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self.proposals: list[Proposal] = []
        """One a node if it is a chain that was drawn at random, and else none."""
        self._children: dict[tuple[int, int], int] = {}
        for path in paths:
            node = -1
            for token in path:
                if (node, token) not in self._children and len(self) == limit:
                    return
                node = self.add(node, token)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def is_chain(self) -> bool:
        return not self.depths or self.depths[-1] == len(self)

    def add(self, parent: int, token: int) -> int:
        """The child of `parent` that holds `token`, made if there is none."""
        if (parent, token) not in self._children:
            self._children[parent, token] = len(self)
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(1 if parent < 0 else self.depths[parent] + 1)
        return self._children[parent, token]

    def child(self, parent: int, token: int) -> int | None:
        return self._children.get((parent, token))
