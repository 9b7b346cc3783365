"""The padded shapes in which steps run, so that a few traces serve every batch."""

import enum
from bisect import bisect_left
from operator import attrgetter
from typing import NamedTuple

from tokenplane import Capabilities, UnsupportedError, WarmupConfig
from tokenplane_engine.arithmetic import round_down, round_up
from tokenplane_engine.scheduling.limits import StepLimits
from tokenplane_engine.scheduling.schedule import Schedule

_MIN_OUTPUTS = 64  # The rows of logits that one step may give for a prompt's log-probabilities.
_embeddings_of = attrgetter("embedded")


class SamplingMode(enum.IntEnum):
    """What a step computes from its logits. Each mode also serves the requests of the ones before it."""

    LOGITS = 0
    ARGMAX = 1
    TOP_K = 2


class DraftKind(enum.IntEnum):
    """What follows the sequences' own tokens in a step."""

    NONE = 0
    CHAINS = 1
    TREES = 2


class Feed(enum.IntEnum):
    """What a step's rows come from. Each also serves the rows of the ones before it."""

    TOKENS = 0
    SHIFTED = 1
    """Tokens whose rotary position is not their position in the cache, as after a picture."""
    EMBEDDINGS = 2


class Shape(NamedTuple):
    """A step's padded sizes. With a `SamplingMode`, it is the key of a trace."""

    decode: bool
    rows: int
    sequences: int
    outputs: int
    drafts: DraftKind = DraftKind.NONE
    feed: Feed = Feed.TOKENS


class Shapes:
    """The shapes that a device and the engine's limits allow, and the choice among them for each step."""

    def __init__(
        self,
        capabilities: Capabilities,
        backend: str,
        max_sequences: int,
        max_rows: int,
        verified_rows: int,
        *,
        embedded: bool,
        most_outputs: int | None = None,
    ) -> None:
        """If prompts are usually `embedded`, a warm-up covers their steps too.

        `most_outputs` is the most rows of logits that one of the device's buffers holds.
        """
        self.mixed = capabilities.mixed_steps
        """Whether prefill and decode share steps. If so, chunks lie end to end, and are not padded one by one."""
        self._embedded = embedded
        self._alignment = capabilities.chunk_alignment
        self._max_rows = max_rows
        self._max_outputs = max(max_sequences, _MIN_OUTPUTS, self._alignment, verified_rows)
        if most_outputs is not None:
            self._max_outputs = min(self._max_outputs, most_outputs)

        batches = sorted(capabilities.decode_batch_sizes or _doublings(1, max_sequences))
        self._decode_batches = batches[: bisect_left(batches, max_sequences) + 1]
        self.decode = [Shape(decode=True, rows=size, sequences=size, outputs=size) for size in self._decode_batches]

        self._prefill_batches = _doublings(1, min(max_sequences, capabilities.max_prefill_sequences or max_sequences))
        longest = max(self._alignment, round_down(max_rows, self._alignment))
        lengths = capabilities.prefill_lengths or _doublings(self._alignment, longest)
        self._lengths = sorted(length for length in lengths if length <= max_rows)
        if not self._lengths:
            raise UnsupportedError(
                f"max_num_batched_tokens {max_rows} is not supported by {backend}: use {min(lengths)} or more"
            )
        self._any_length = capabilities.prefill_lengths is None
        self._default_warm_lengths = capabilities.prefill_lengths or (128,)

        self.preferred: set[Shape] = set()
        """Prefill shapes that were warmed up. A step takes the smallest of them that it fits."""
        self.also_warm: list[Shape] = []
        """Steps with draft tokens that a warm-up covers, beside the decode steps."""
        self.limits = StepLimits(
            ridge_rows=capabilities.ridge_rows,
            max_sequences=max_sequences,
            max_rows=self._lengths[-1],
            max_outputs=self._max_outputs,
            alignment=self._alignment,
            prefill_fits=None if self.mixed else self._prefill_fits,
        )

    def choose(self, schedule: Schedule) -> Shape:
        """Return the smallest shape that holds a step."""
        if schedule.others and not all(chunk.rows == chunk.outputs == 1 for chunk in schedule.others):
            shape = self._choose_long(schedule)
        else:
            shape = self.decode[bisect_left(self._decode_batches, len(schedule.sequences))]
        if not any(map(_embeddings_of, schedule.sequences)):
            return shape
        feed = Feed.TOKENS
        for sequence, start, _, _, _ in schedule.chunks:
            if sequence.embedded and start < sequence.embedded.length:
                feed = Feed.EMBEDDINGS
            elif sequence.embedded and sequence.embedded.shift:
                feed = max(feed, Feed.SHIFTED)
        return shape._replace(feed=feed)

    def with_drafts(self, sequences: int, rows: int, drafts: DraftKind) -> Shape:
        """Return the shape of a step that verifies draft tokens. `rows` counts those and the sequences' own."""
        shape = self._prefill(sequences, rows)
        return shape._replace(outputs=min(shape.rows, self._max_outputs), drafts=drafts)

    def warm(self, config: WarmupConfig) -> tuple[list[Shape], list[Shape]]:
        """Return the short steps and the prefills that a warm-up runs."""
        short = [*self.decode, *self.also_warm]
        prefills = self.prefill(config)
        if self._embedded:
            short += [shape._replace(feed=Feed.SHIFTED) for shape in self.decode]
            prefills += [shape._replace(feed=Feed.EMBEDDINGS) for shape in prefills]
        return short, prefills

    def prefill(self, config: WarmupConfig) -> list[Shape]:
        """Return the shapes that a warm-up names, cut to the engine's limits."""
        shapes = []
        batches = [size for size in config.prefill_batch_sizes if size <= self._prefill_batches[-1]]
        for batch in batches:
            for length in config.prefill_seq_lens or self._default_warm_lengths:
                wanted = min(length * batch if self.mixed else length, self._lengths[-1])
                padded = round_up(wanted, self._alignment) if self._any_length else _next_size(self._lengths, wanted)
                shapes.append(self._prefill_of(batch, padded))
        return [shape for shape in dict.fromkeys(shapes) if shape.rows <= self._max_rows]

    def every(self) -> list[Shape]:
        """Return all the shapes that a step can take without a warm-up."""
        shapes = [self._prefill(count, length) for count in self._prefill_batches for length in self._lengths]
        shapes = [shape for shape in shapes if shape.rows <= self._max_rows]
        return self.decode + shapes + [shape._replace(outputs=self._max_outputs) for shape in shapes]

    def _choose_long(self, schedule: Schedule) -> Shape:
        count = len(schedule.sequences)
        length = schedule.rows if self.mixed else max(chunk.rows for chunk in schedule.others)
        if drafts := [chunk.draft for chunk in schedule.others if chunk.draft]:
            kind = DraftKind.CHAINS if all(draft.is_chain for draft in drafts) else DraftKind.TREES
            return self.with_drafts(count, length, kind)

        outputs = len(schedule.decodes) + sum(chunk.outputs for chunk in schedule.others)

        def holds_the_step(shape: Shape) -> bool:
            room = shape.rows if self.mixed else shape.rows // shape.sequences
            return count <= shape.sequences and outputs <= shape.outputs and length <= room

        shape = min(filter(holds_the_step, self.preferred), default=self._prefill(count, length))
        return shape if outputs <= shape.outputs else shape._replace(outputs=self._max_outputs)

    def _prefill_fits(self, count: int, length: int) -> bool:
        return count <= self._prefill_batches[-1] and self._prefill(count, length).rows <= self._max_rows

    def _prefill(self, count: int, length: int) -> Shape:
        """Pad a prefill. `length` is the whole step's where steps are mixed, and otherwise the longest chunk's."""
        return self._prefill_of(_next_size(self._prefill_batches, count), _next_size(self._lengths, length))

    def _prefill_of(self, sequences: int, length: int) -> Shape:
        rows = length if self.mixed else length * sequences
        return Shape(decode=False, rows=rows, sequences=sequences, outputs=sequences)


def _doublings(first: int, last: int) -> list[int]:
    """Return `first`, twice that and so on, and then `last`."""
    sizes = []
    while first < last:
        sizes.append(first)
        first *= 2
    return [*sizes, last]


def _next_size(sizes: list[int], size: int) -> int:
    """Return the first of `sizes` that is at least `size`, or else the last."""
    return sizes[min(bisect_left(sizes, size), len(sizes) - 1)]
