"""The padded shapes in which steps run, so that a few traces serve every batch."""

import enum
from bisect import bisect_left
from typing import NamedTuple

from tokenplane import Capabilities, UnsupportedError, WarmupConfig
from tokenplane_engine.scheduling.limits import StepLimits
from tokenplane_engine.scheduling.sequence import Chunk

_MIN_OUTPUTS = 64  # The rows of logits that one step may give for a prompt's log-probabilities.


class SamplingMode(enum.IntEnum):
    """What a step computes from its logits. Each path also serves the requests of the ones before it."""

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
    """Tokens whose rotary position is not their place in the cache, as after an image."""
    EMBEDDINGS = 2


class Shape(NamedTuple):
    """With a `SamplingMode`, the key of a trace. It never holds the number of live rows."""

    decode: bool
    rows: int
    sequences: int
    outputs: int
    guesses: DraftKind = DraftKind.NONE
    feed: Feed = Feed.TOKENS


class Shapes:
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
        self._embedded = embedded
        self.mixed = capabilities.mixed_steps
        self._default_lengths = capabilities.prefill_lengths or (128,)
        self._alignment = alignment = capabilities.chunk_alignment
        self._max_rows = max_rows
        self._max_outputs = max(max_sequences, _MIN_OUTPUTS, alignment, verified_rows)
        if most_outputs is not None:
            self._max_outputs = min(self._max_outputs, most_outputs)
        self._prefill_batches = _doublings(1, min(max_sequences, capabilities.max_prefill_sequences or max_sequences))
        self._batches = sorted(capabilities.decode_batch_sizes or _doublings(1, max_sequences))
        del self._batches[bisect_left(self._batches, max_sequences) + 1 :]
        self.decode = [Shape(True, size, size, size) for size in self._batches]
        lengths = capabilities.prefill_lengths or _doublings(alignment, max(alignment, max_rows - max_rows % alignment))
        self._lengths = sorted(length for length in lengths if length <= max_rows)
        if not self._lengths:
            raise UnsupportedError(
                f"max_num_batched_tokens {max_rows} is not supported by {backend}: use {min(lengths)} or more"
            )
        self._any_length = capabilities.prefill_lengths is None
        self.preferred: set[Shape] = set()
        """Prefill shapes that were warmed up. A step takes the smallest of them that it fits."""
        self.also_warm: list[Shape] = []
        """Steps with guesses that a warm-up covers, beside the decode steps."""
        self.limits = StepLimits(
            ridge_rows=capabilities.ridge_rows,
            max_sequences=max_sequences,
            max_rows=self._lengths[-1],
            max_outputs=self._max_outputs,
            alignment=alignment,
            prefill_fits=None if self.mixed else self._prefill_fits,
        )

    def choose(self, chunks: list[Chunk]) -> Shape:
        is_long, feed = False, Feed.TOKENS
        for sequence, start, rows, outputs, _ in chunks:
            is_long |= rows > 1 or not outputs
            if (embedded := sequence.embedded) and (start < embedded.length or embedded.shift):
                feed = max(feed, Feed.EMBEDDINGS if start < embedded.length else Feed.SHIFTED)
        shape = self._choose_long(chunks) if is_long else self.decode[bisect_left(self._batches, len(chunks))]
        return shape._replace(feed=feed) if feed else shape

    def guessed(self, count: int, rows: int, guesses: DraftKind) -> Shape:
        """The shape of a step of `count` sequences, whose tokens and guesses are so many `rows`."""
        shape = self._prefill(count, rows)
        return shape._replace(outputs=min(shape.rows, self._max_outputs), guesses=guesses)

    def warm(self, config: WarmupConfig) -> tuple[list[Shape], list[Shape]]:
        """The short steps and the prefills that a warm-up runs."""
        short, long = [*self.decode, *self.also_warm], self.prefill(config)
        if self._embedded:
            short += [shape._replace(feed=Feed.SHIFTED) for shape in self.decode]
            long += [shape._replace(feed=Feed.EMBEDDINGS) for shape in long]
        return short, long

    def prefill(self, config: WarmupConfig) -> list[Shape]:
        """The shapes that a warm-up names, cut to the engine's limits."""
        shapes = []
        for batch in (size for size in config.prefill_batch_sizes if size <= self._prefill_batches[-1]):
            for length in config.prefill_seq_lens or self._default_lengths:
                length = min(length * batch if self.mixed else length, self._lengths[-1])
                length = length + -length % self._alignment if self._any_length else _round_up(self._lengths, length)
                shapes.append(Shape(False, length if self.mixed else length * batch, batch, batch))
        return [shape for shape in dict.fromkeys(shapes) if shape.rows <= self._max_rows]

    def every(self) -> list[Shape]:
        """All the shapes that a step can take without a warm-up."""
        shapes = [self._prefill(count, length) for count in self._prefill_batches for length in self._lengths]
        shapes = [shape for shape in shapes if shape.rows <= self._max_rows]
        return self.decode + shapes + [shape._replace(outputs=self._max_outputs) for shape in shapes]

    def _choose_long(self, chunks: list[Chunk]) -> Shape:
        count, length = len(chunks), (sum if self.mixed else max)([chunk.rows for chunk in chunks])
        if drafts := [chunk.draft for chunk in chunks if chunk.draft]:
            guesses = DraftKind.CHAINS if all(draft.is_chain for draft in drafts) else DraftKind.TREES
            return self.guessed(count, length, guesses)
        outputs = sum(chunk.outputs for chunk in chunks)
        warm = [
            shape
            for shape in self.preferred
            if count <= shape.sequences
            and outputs <= shape.outputs
            and length <= shape.rows // (1 if self.mixed else shape.sequences)
        ]
        shape = min(warm, default=self._prefill(count, length))
        return shape if outputs <= shape.outputs else shape._replace(outputs=self._max_outputs)

    def _prefill_fits(self, count: int, length: int) -> bool:
        return count <= self._prefill_batches[-1] and self._prefill(count, length).rows <= self._max_rows

    def _prefill(self, count: int, length: int) -> Shape:
        """`length` is the whole step's where steps are mixed, and the longest chunk's where they are not."""
        sequences, length = _round_up(self._prefill_batches, count), _round_up(self._lengths, length)
        return Shape(False, length if self.mixed else length * sequences, sequences, sequences)


def _doublings(first: int, last: int) -> list[int]:
    return [first << shift for shift in range(last.bit_length()) if first << shift < last] + [last]


def _round_up(sizes: list[int], size: int) -> int:
    return sizes[min(bisect_left(sizes, size), len(sizes) - 1)]
