"""What the decoding strategies see of a forward pass: its slots, and the steps in which they take its logits."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence
from tokenplane_engine.scheduling.tree import DraftTree

Key = TypeVar("Key")


class BatchEntry(NamedTuple):
    """One sequence's part of a pass, as it stood before any token was chosen."""

    sequence: TokenSequence
    first_input: int
    """Its first row among the step's tokens, and so among the features that a drafter reads."""
    first_output: int
    """Its first row among the step's logits."""
    engine_tokens: int
    """Its rows of logits: any that score the prompt, then the last token's, then one for each guess."""
    prompt_rows: int
    generation_step: int
    """How many tokens it has generated."""
    draft: DraftTree | None
    next_prompt_token: int | None
    """What follows a chunk that does not reach the sequence's end."""


class DecoderBatch(NamedTuple):
    slots: list[BatchEntry]
    """In the order of the requests."""
    steps: list[list[tuple[BatchEntry, range]]]


def decoder_steps(slots: Iterable[tuple[Key, int]], decoder_tokens: int) -> list[list[tuple[Key, range]]]:
    """From each slot's engine tokens: for each step, the slots that take part, in order, with their own rows."""
    steps: list[list[tuple[Key, range]]] = []
    for slot, engine_tokens in slots:
        if engine_tokens < 1:
            raise ValueError(f"slot {slot} has {engine_tokens} engine tokens, and an active slot needs one or more")
        for step, first in enumerate(range(0, engine_tokens, decoder_tokens)):
            if step == len(steps):
                steps.append([])
            steps[step].append((slot, range(first, min(first + decoder_tokens, engine_tokens))))
    return steps


def assemble(chunks: Iterable[Chunk], decoder_tokens: int) -> DecoderBatch:
    """A chunk with no logits has a slot, for the drafters, but is in no step."""
    slots, active, first_input, first_output = [], [], 0, 0
    for sequence, start, rows, outputs, draft in chunks:
        tokens, stop = sequence.tokens, start + rows
        following = tokens[stop] if stop < len(tokens) else None
        prompt_rows = outputs - (following is None) - len(draft or ())
        step = len(tokens) - sequence.prompt_length
        slots.append(BatchEntry(sequence, first_input, first_output, outputs, prompt_rows, step, draft, following))
        if outputs:
            active.append((slots[-1], outputs))
        first_input, first_output = first_input + rows, first_output + outputs
    return DecoderBatch(slots, decoder_steps(active, decoder_tokens))
