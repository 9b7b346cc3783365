"""Chooses how deep to draft, from how often a sequence's drafts were accepted and from what a row costs now."""

_MEMORY = 0.85  # What is left of the evidence after each draft.
_LONGEST_PAUSE = 32


class Pace:
    """One sequence's record. Where no draft pays, it tries a single draft token after ever longer pauses."""

    def __init__(self) -> None:
        self._hits = 1.4
        self._trials = 2.0
        self._pause = 1
        self._steps_to_wait = 1

    def depth(self, level_cost: float, deepest: int) -> int:
        """Return the depth that gives the most tokens for the time. A level takes `level_cost` of a plain step."""
        acceptance = self._hits / self._trials
        best_depth, best_speed = 0, 1.0
        expected_tokens = 1.0
        for depth in range(1, deepest + 1):
            expected_tokens += acceptance**depth
            speed = expected_tokens / (1 + level_cost * depth)
            if speed > best_speed:
                best_depth, best_speed = depth, speed
        if best_depth or level_cost >= 1:
            return best_depth
        self._steps_to_wait -= 1
        return 1 if self._steps_to_wait <= 0 else 0

    def record(self, accepted: int, depth: int) -> None:
        """Take note that `accepted` tokens of a draft of `depth` levels were right."""
        rejected = 1 if accepted < depth else 0
        self._hits = self._hits * _MEMORY + accepted
        self._trials = self._trials * _MEMORY + accepted + rejected
        if accepted:
            self._pause = 1
        elif self._steps_to_wait <= 0:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._steps_to_wait = self._pause
