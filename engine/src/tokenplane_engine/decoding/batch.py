"""Assembles the decoder batch, which tells the decoding strategies which rows of a forward pass are whose."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence
from tokenplane_engine.scheduling.tree import DraftTree

Key = TypeVar("Key")


class BatchEntry(NamedTuple):
    """Describes one sequence's part of a forward pass, as it stood before any token was chosen."""

    sequence: TokenSequence
    first_input: int
    """Its first row among the step's tokens, and so among the features that a drafter reads."""
    first_output: int
    """Its first row among the step's logits."""
    engine_tokens: int
    """How many rows of logits it has: any that score the prompt, the last token's, and one for each draft token."""
    prompt_rows: int
    """How many of those rows score the prompt."""
    generation_step: int
    """How many tokens it has generated."""
    draft: DraftTree | None
    next_prompt_token: int | None
    """The token after the chunk, or None if the chunk reaches the sequence's end."""


class DecoderBatch(NamedTuple):
    """Holds the entries of one forward pass, and the decoder steps in which their logits are used."""

    entries: list[BatchEntry]
    """One entry for each chunk, in the order of the requests."""
    steps: list[list[tuple[BatchEntry, range]]]
    """For each decoder step, the entries that take part, each with a range of its own rows of logits."""


def decoder_steps(entries: Iterable[tuple[Key, int]], decoder_tokens: int) -> list[list[tuple[Key, range]]]:
    """Split each entry's rows of logits into decoder steps of at most `decoder_tokens` rows.

    `entries` pairs each entry with its number of rows. Each step lists the entries that still have rows, in order.
    """
    steps: list[list[tuple[Key, range]]] = []
    for entry, engine_tokens in entries:
        if engine_tokens < 1:
            raise ValueError(f"entry {entry} has {engine_tokens} engine tokens, and an active entry needs one or more")
        for step, first in enumerate(range(0, engine_tokens, decoder_tokens)):
            if step == len(steps):
                steps.append([])
            steps[step].append((entry, range(first, min(first + decoder_tokens, engine_tokens))))
    return steps


def assemble(chunks: Iterable[Chunk], decoder_tokens: int) -> DecoderBatch:
    """Build the decoder batch for the chunks of one forward pass.

    A chunk with no logits is in no decoder step, but it still gets an entry, because the drafters need one.
    """
    entries = []
    active = []
    first_input = 0
    first_output = 0
    for sequence, start, rows, outputs, draft in chunks:
        tokens = sequence.tokens
        stop = start + rows
        next_prompt_token = tokens[stop] if stop < len(tokens) else None
        last_token_rows = 1 if next_prompt_token is None else 0
        prompt_rows = outputs - last_token_rows - len(draft or ())
        generated = len(tokens) - sequence.prompt_length
        entry = BatchEntry(
            sequence, first_input, first_output, outputs, prompt_rows, generated, draft, next_prompt_token
        )
        entries.append(entry)
        if outputs:
            active.append((entry, outputs))
        first_input += rows
        first_output += outputs
    return DecoderBatch(entries, decoder_steps(active, decoder_tokens))
