"""Draft tokens: a drafter's predictions of what follows a sequence."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

Proposal = dict[int, float]
"""The distribution that a draft token was drawn from: each token's probability."""


class DraftTree:
    """Node i is `tokens[i]`, and follows node `parents[i]`, an earlier one. -1 is the sequence's last token."""

    def __init__(self, paths: Iterable[Sequence[int]] = (), limit: int | None = None) -> None:
        """Merge `paths` where they start alike, and stop at `limit` nodes."""
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self.proposals: list[Proposal] = []
        """One for each node if the tree is a chain that was drawn at random. Otherwise it is empty."""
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
        """Return the child of `parent` that holds `token`, made if there is none."""
        if (parent, token) not in self._children:
            self._children[parent, token] = len(self)
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(1 if parent < 0 else self.depths[parent] + 1)
        return self._children[parent, token]

    def child(self, parent: int, token: int) -> int | None:
        return self._children.get((parent, token))
