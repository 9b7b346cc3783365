"""Defines the interface of what limits an output's next token: a grammar, or lists of tokens and words."""

from collections.abc import Sequence
from typing import Protocol

from tokenplane import Array


class Constraint(Protocol):
    """Says which tokens may come next in one output. The beams of a search share one."""

    def copy(self) -> "Constraint":
        """Return a copy that goes on independently."""

    def allowed(self, output: list[int], draft: Sequence[int] = ()) -> Array:
        """Return int32 words with a bit for each token that may follow `output` and then `draft`."""
