"""What the scheduler knows of one output, and what it plans for it."""

from typing import NamedTuple

from tokenplane_engine.scheduling.pages import page_key, root_key


class Sequence:
    """Tokens, of which the first `computed` have their keys and values in `pages`."""

    def __init__(self, tokens: list[int], namespace: str = "") -> None:
        self.tokens = tokens
        self.computed = 0
        self.pages: list[int] = []
        self.logits_from = len(tokens) - 1
        """The first position whose logits are still wanted. No prefix hit goes past it."""
        self._keys = [root_key(namespace)]

    def append(self, token: int) -> None:
        self.logits_from = len(self.tokens)
        self.tokens.append(token)

    def key(self, page: int, block_size: int) -> bytes:
        """The prefix key of a page that the tokens fill."""
        keys = self._keys
        while len(keys) <= page + 1:
            stop = len(keys) * block_size
            keys.append(page_key(keys[-1], self.tokens[stop - block_size : stop]))
        return keys[page + 1]


class Chunk(NamedTuple):
    """One sequence's part of a step."""

    sequence: Sequence
    start: int
    rows: int
    outputs: int
    """How many of the last rows need logits."""
