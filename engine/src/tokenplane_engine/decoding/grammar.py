"""Enforces structured output with llguidance, which says which tokens may come next."""

from __future__ import annotations

import json
import re
import threading
import time
from collections.abc import Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenplane import Array, InvalidInputError, UnsupportedError
from tokenplane_engine.arithmetic import ceil_div
from tokenplane_engine.decoding.schemas import MAX_PROPERTIES, as_mapping, check_complexity, check_inline_schemas
from tokenplane_engine.params import SamplingParams
from tokenplane_engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""JSON gets fixed separators, because a model that may write any white space can write it for ever."""
MAX_MASK_SECONDS = 1.0
"""The processor time that one mask may take. Masks are made on the engine's thread, so every request waits."""
SUSTAINED_MASK_SECONDS = 0.025
MAX_EXCESS_SECONDS = 3.0
"""A request's masks may take this much in all beyond `SUSTAINED_MASK_SECONDS` each. A quicker mask earns time back."""
_LIMITS: dict[str, Any] = {
    "initial_lexer_fuel": 1_000_000,
    "max_grammar_size": 500_000,
    "max_lexer_states": 250_000,
    "max_items_in_row": 8 * MAX_PROPERTIES,
    "step_lexer_fuel": 200_000,
    "step_max_items": 50_000,
}
"""Limits on llguidance's own counts of work. The first three apply to a grammar, and the others to each mask."""
_STACK_BYTES = 64 << 20
"""llguidance follows references by recursion, at about 5 kB a level, and a stack that overflows ends the process."""
_stack_lock = threading.Lock()


def json_rule(schema: Mapping[str, Any]) -> str:
    """Return the expression, in a Lark grammar, that matches the JSON values of `schema`."""
    check_complexity(schema)
    options = _LAYOUT | dict(as_mapping(schema.get("x-guidance")))
    return "%json " + json.dumps({**schema, "x-guidance": options})


class _MaskBudget:
    """Keeps a request whose grammar is slow at every token from slowing all the others for long."""

    def __init__(self) -> None:
        self._excess = 0.0

    def spend(self, seconds: float) -> None:
        """Count one mask's time, and raise if that is more than the request may take."""
        self._excess = max(0.0, self._excess + seconds - SUSTAINED_MASK_SECONDS)
        if seconds > MAX_MASK_SECONDS:
            cause = f"one token took over {MAX_MASK_SECONDS:g} s"
        elif self._excess > MAX_EXCESS_SECONDS:
            cause = f"its tokens keep taking over {SUSTAINED_MASK_SECONDS * 1000:g} ms each"
        else:
            return
        raise InvalidInputError(f"the structured output cannot go on: {cause}, so simplify the schema or the grammar")


class GrammarConstraint:
    """Says which tokens one output's grammar allows. It is a `Constraint`.

    It finds its place in the grammar from the output's tokens each time, so the beams of a search can share one.
    """

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._consumed: list[int] = []
        self._for_drafts: GrammarConstraint | None = None
        self._budget = _MaskBudget()

    def copy(self) -> GrammarConstraint:
        """Return a copy that goes on independently."""
        other = GrammarConstraint(self._matcher.deep_copy(), self._vocab_size)
        other._consumed = self._consumed
        other._budget = self._budget  # All the outputs of a request share it.
        return other

    def allowed(self, output: list[int], draft: Sequence[int] = ()) -> Array:
        """Return int32 words with a bit for each token that may follow `output` and then `draft`."""
        if draft:
            # A matcher does not recover from an error, so draft tokens, which may be rejected, go to a copy.
            explorer, self._for_drafts = self._for_drafts or self.copy(), None
            words = explorer.allowed([*output, *draft])
            self._for_drafts = explorer
            return words
        matcher = self._matcher
        started = time.thread_time()
        self._move_to(output)
        bits = matcher.compute_bitmask()
        if matcher.is_error():
            raise InvalidInputError(f"the structured output cannot go on: {_cause(matcher)}")
        self._budget.spend(time.thread_time() - started)
        words = np.frombuffer(bits, np.int32, ceil_div(self._vocab_size, 32))
        if spare_bits := self._vocab_size % 32:  # The tokenizer may have tokens that the model lacks.
            words = words.copy()
            words[-1] &= (1 << spare_bits) - 1
        if not words.any():
            raise InvalidInputError("the structured output cannot go on: the model has no token that may come next")
        return words

    def _move_to(self, output: list[int]) -> None:
        """Roll the matcher back to the prefix that it shares with `output`, and feed it the rest."""
        shared = len(self._consumed)
        if output[:shared] != self._consumed:
            pairs = enumerate(zip(output, self._consumed, strict=False))
            shared = next((index for index, (new, old) in pairs if new != old), len(output))
            self._matcher.rollback(len(self._consumed) - shared)
        if shared < len(output):
            self._matcher.consume_tokens(output[shared:])
        self._consumed = output


class Grammars:
    """Compiles the schemas and grammars of one model's requests. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ends: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = sorted(token for token in ends if 0 <= token < min(vocab_size, tokenizer.size))
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    def constraint(self, params: SamplingParams) -> GrammarConstraint | None:
        """Compile a request's JSON schema or grammar. Return None if it has neither."""
        if params.json_schema is not None:
            grammar = f"start: {json_rule(params.json_schema)}"
        elif params.grammar is not None:
            grammar = params.grammar
            check_inline_schemas(grammar)
        else:
            return None
        matcher = self._compile_with_large_stack(grammar)
        if matcher.is_error():
            _, in_schema, cause = _cause(matcher).rpartition("failed to compile JSON schema: ")
            raise InvalidInputError(f"the {'JSON schema' if in_schema else 'grammar'} cannot be used: {cause}")
        return GrammarConstraint(matcher, self._vocab_size)

    def _compile_with_large_stack(self, grammar: str) -> LLMatcher:
        with ThreadPoolExecutor(1) as thread:
            with _stack_lock:  # The stack size is a setting of the whole process, and is read as a thread starts.
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiling = thread.submit(self._compile, grammar)
                finally:
                    threading.stack_size(usual)
            return compiling.result()

    def _compile(self, grammar: str) -> LLMatcher:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(**_LIMITS, verbose_errors=False)
        matcher = LLMatcher(self._load_vocabulary(), LLMatcher.grammar_from_lark(grammar), log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # Much of the work is put off until here, and so are some errors.
        return matcher

    def _load_vocabulary(self) -> LLTokenizer:
        """Return llguidance's index of the vocabulary. It is built on first use, which takes up to a second."""
        from llguidance import LLTokenizer

        with self._lock:
            if self._vocabulary is None:
                if not self._eos_ids:
                    raise UnsupportedError("structured output needs a model with a tokenizer and an end token")
                size = max(self._vocab_size, self._tokenizer.size)
                try:
                    self._vocabulary = LLTokenizer(self._tokenizer.to_json(), n_vocab=size, eos_token=self._eos_ids)
                except ValueError as error:
                    raise UnsupportedError(f"structured output does not support this tokenizer: {error}") from error
            return self._vocabulary


def _cause(matcher: LLMatcher) -> str:
    """Return the matcher's error on one line, without the numbered lines that quote the grammar."""
    message = re.split(r"\n *\d+ \|", matcher.get_error())[0]
    return " ".join(message.split()).removesuffix(" <non-verbose/>")[:400]
