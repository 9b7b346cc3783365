"""Shares the slots for running sequences between groups: who is admitted next, and who makes room."""

from collections import Counter
from collections.abc import Iterator

from tokenplane_engine.scheduling.groups import Group
from tokenplane_engine.scheduling.sequence import Sequence


class SlotSharing:
    """A group that holds many slots gives some up to one that holds fewer. None ever gives up its last.

    Groups of one modest width stay first come, first served, since splitting them would only repeat their prefill.
    """

    def __init__(self, max_sequences: int) -> None:
        self._modest_width = max_sequences // 4

    def may_take(self, group: Group, held: int) -> bool:
        """Whether `group` may take a slot from a group that holds so many."""
        return held > group.running + 1 and held > min(group.width, self._modest_width)

    def rank(self, group: Group, most_held: int) -> tuple[bool, int]:
        """The order of admission, lowest first. A new group waits for those that have started, unless it may take."""
        waits_its_turn = not (group.has_started or self.may_take(group, most_held))
        return waits_its_turn, group.running

    def victims(self, group: Group, running: list[Sequence]) -> Iterator[Sequence]:
        """Yield the sequences that would make room for one more of `group`'s, each once the last was not enough."""
        others = list(running)
        held = Counter(sequence.group for sequence in running)
        while others:
            victim = max(reversed(others), key=lambda sequence: held[sequence.group])
            if not self.may_take(group, held[victim.group]):
                break
            others.remove(victim)
            held[victim.group] -= 1
            yield victim
        # Beams that all wait for a queued sibling would wait for ever, so they make room for it themselves.
        own = [sequence for sequence in running if sequence.group is group]
        if not any(sequence.remaining for sequence in own):
            yield from reversed(own)


def first_to_preempt(running: list[Sequence]) -> Sequence:
    """Return the youngest sequence of the groups that hold the most slots."""
    return max(reversed(running), key=lambda sequence: sequence.group.running)
