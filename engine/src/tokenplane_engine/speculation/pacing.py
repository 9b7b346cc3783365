"""How deep to guess, from how often a sequence's guesses were right and from what a row costs now."""

_MEMORY = 0.85  # What is left of the evidence after each draft.
_LONGEST_PAUSE = 32


class Pace:
    """One sequence's record. Where no guess pays, it tries a single one after ever longer pauses."""

    def __init__(self) -> None:
        self._hits, self._trials = 1.4, 2.0
        self._pause = self._paused = 1

    def depth(self, price: float, deepest: int) -> int:
        """The depth that gives the most tokens for the time, where a level takes `price` of a plain step."""
        chance, best, fastest, tokens = self._hits / self._trials, 0, 1.0, 1.0
        for depth in range(1, deepest + 1):
            tokens += chance**depth
            if (speed := tokens / (1 + price * depth)) > fastest:
                best, fastest = depth, speed
        if best or price >= 1:
            return best
        self._paused -= 1
        return int(self._paused <= 0)

    def record(self, accepted: int, depth: int) -> None:
        """A draft of `depth` levels was verified."""
        self._hits = self._hits * _MEMORY + accepted
        self._trials = self._trials * _MEMORY + accepted + (accepted < depth)
        if accepted:
            self._pause = 1
        elif self._paused <= 0:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._paused = self._pause
