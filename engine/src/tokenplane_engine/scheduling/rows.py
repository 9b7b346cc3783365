"""Shares a step's rows between the sequences that run."""

from collections.abc import Sequence

from tokenplane_engine.arithmetic import round_down
from tokenplane_engine.scheduling.limits import StepLimits
from tokenplane_engine.scheduling.schedule import Schedule
from tokenplane_engine.scheduling.sequence import Chunk, RequestGroup, TokenSequence


class RowSharing:
    """Divides each step into chunks, one for each sequence that runs in it.

    Decoding sequences get a row each. Prefills get the rest, starting with the group that has the least to compute.
    A group is interactive if it only decodes, or has a short prefill. While there is one, long prefills are cut
    into small chunks, so that steps stay quick. A group that runs alone always gets whole steps.
    """

    def __init__(self, limits: StepLimits) -> None:
        self._limits = limits
        self._short_prefill = limits.max_rows // 4
        self._small_chunk = max(limits.max_rows // 16, 4 * limits.ridge_rows, limits.alignment)
        self._oldest: RequestGroup | None = None
        """The group whose prefill had waited longest when the last step was planned."""
        self._oldest_goes_first = False
        self._last_step_had_prefill = False
        self._decodes: list[TokenSequence] = []
        """The sequences that were decoding at the last step, in the order of admission."""
        self._seated: list[TokenSequence] = []
        """The same, in the order of their rows."""

    def plan(self, running: list[TokenSequence]) -> Schedule:
        """Return the next step. `running` is in the order of admission."""
        decodes = [sequence for sequence in running if len(sequence.tokens) - sequence.computed == 1]
        prefills = []
        if len(decodes) < len(running):
            prefills = [sequence for sequence in running if len(sequence.tokens) - sequence.computed > 1]
        if not prefills:
            self._oldest = None
            return self._decode(decodes)

        backlogs: dict[RequestGroup, int] = {}  # The prefill tokens that each group has yet to compute.
        for sequence in prefills:
            backlogs[sequence.group] = backlogs.get(sequence.group, 0) + sequence.remaining
        self._oldest = next(iter(backlogs))
        prefills = self._in_order(prefills, backlogs)
        has_decoding_group = any(sequence.group not in backlogs for sequence in decodes)
        if self._limits.prefill_fits is None:
            rows = min(self._prefill_rows(backlogs, has_decoding_group), self._limits.max_rows - len(decodes))
            if rows > 0 and (chunks := self._fill(prefills, rows, self._limits.max_outputs - len(decodes))):
                return self._decode(decodes, chunks)
        # Prefill and decode cannot share this step. They take turns if some group only decodes.
        if has_decoding_group and self._last_step_had_prefill:
            return self._decode(decodes)
        return Schedule(self._fill(prefills, self._limits.max_rows, self._limits.max_outputs))

    def record(self, schedule: Schedule) -> None:
        """Record a step that has run, so that the oldest prefill is not starved.

        If it got less than half of this step's prefill rows, it goes first in the next step.
        """
        if self._oldest is None:
            self._last_step_had_prefill = False
            self._oldest_goes_first = False
            return
        prefills = [
            chunk for chunk in schedule.others if chunk.rows > 1 or chunk.start + 1 < chunk.sequence.prompt_length
        ]
        self._last_step_had_prefill = bool(prefills)
        if prefills:
            oldest_rows = sum(chunk.rows for chunk in prefills if chunk.sequence.group is self._oldest)
            self._oldest_goes_first = 2 * oldest_rows < sum(chunk.rows for chunk in prefills)

    def forget(self) -> None:
        """Let go of the last step's sequences."""
        self._decodes, self._seated = [], []

    def _in_order(self, prefills: list[TokenSequence], backlogs: dict[RequestGroup, int]) -> list[TokenSequence]:
        """Sort the prefills by their group's backlog, the smallest first, unless it is the oldest group's turn."""
        order = dict(backlogs)
        if self._oldest and self._oldest_goes_first:
            order[self._oldest] = 0
        return sorted(prefills, key=lambda sequence: order[sequence.group])

    def _prefill_rows(self, backlogs: dict[RequestGroup, int], has_decoding_group: bool) -> int:
        """Return the rows for prefill: a whole step, or fewer if some group is interactive."""
        short = [rows for rows in backlogs.values() if rows <= self._short_prefill]
        if not (short or has_decoding_group):
            return self._limits.max_rows
        return sum(short) + self._small_chunk * (len(backlogs) - len(short))

    def _decode(self, sequences: list[TokenSequence], prefills: Sequence[Chunk] = ()) -> Schedule:
        if self._limits.prefill_fits is None:
            sequences = sequences[: self._limits.max_rows]
        if sequences != self._decodes:
            self._decodes, self._seated = sequences, _in_same_rows(sequences, self._seated)
        return Schedule(prefills, self._seated)

    def _fill(self, sequences: list[TokenSequence], rows: int, outputs_left: int) -> list[Chunk]:
        """Give each sequence in turn as long a chunk as still fits, and stop at the first that gets none."""
        limits = self._limits
        prefill_fits = limits.prefill_fits
        chunks: list[Chunk] = []
        longest = 0
        for sequence in sequences:
            start = sequence.computed
            remaining = sequence.remaining
            rows_without_logits = max(0, sequence.logits_from - start)
            count = min(remaining, rows, rows_without_logits + outputs_left, sequence.chunk_end - start)
            if count < remaining:
                count = round_down(count, limits.alignment)
            if not count or not outputs_left:
                break
            if prefill_fits is None:
                rows -= count
            else:  # The chunks are padded to the longest, and `rows` limits each of them, not their sum.
                longest = max(longest, count)
                if not prefill_fits(len(chunks) + 1, longest):
                    break
            outputs = max(0, count - rows_without_logits)
            chunks.append(Chunk(sequence, start, count, outputs))
            outputs_left -= outputs
        return chunks


def _in_same_rows(sequences: list[TokenSequence], before: list[TokenSequence]) -> list[TokenSequence]:
    """Order `sequences` so that as many as can have the rows that they had `before`. Their page tables then stay."""
    rows = before[: len(sequences)]
    present, kept = set(sequences), set(rows)
    others = iter([sequence for sequence in sequences if sequence not in kept])
    return [sequence if sequence in present else next(others) for sequence in rows] + list(others)
