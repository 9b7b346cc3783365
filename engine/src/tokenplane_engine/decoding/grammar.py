"""Structured output: llguidance says which tokens may come next."""

from __future__ import annotations

import json
import re
import threading
import time
from collections.abc import Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenplane import Array, InvalidInputError, UnsupportedError
from tokenplane_engine.decoding.schemas import MAX_PROPERTIES, check_complexity
from tokenplane_engine.params import SamplingParams
from tokenplane_engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""A model that may write any white space can write it for ever."""
MAX_MASK_SECONDS = 1.0
"""Of processor time. Masks are made on the engine's thread, where every request waits for them."""
_LIMITS: dict[str, Any] = {
    "initial_lexer_fuel": 1_000_000,
    "max_grammar_size": 500_000,
    "max_lexer_states": 250_000,
    "max_items_in_row": 8 * MAX_PROPERTIES,
    "step_lexer_fuel": 200_000,
    "step_max_items": 50_000,
}
"""llguidance's own counts of work: the first three for a grammar, and the others for each mask."""
_STACK_BYTES = 64 << 20
"""llguidance follows references by recursion, at about 5 kB a level, and a stack that overflows ends the process."""
_stack_lock = threading.Lock()


def json_rule(schema: Mapping[str, Any]) -> str:
    """The part of a Lark grammar that matches the JSON values of `schema`."""
    check_complexity(schema)
    own = schema.get("x-guidance")
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT | (own if isinstance(own, dict) else {})})


class Constraint:
    """One output's place in its grammar. It finds that place from the tokens, so beams can share it."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._consumed: list[int] = []

    def copy(self) -> Constraint:
        """For another output. Neither has begun."""
        return Constraint(self._matcher.deep_copy())

    def mask(self, logits: Array, output: list[int]) -> None:
        """Rule out, in place, each token that cannot follow `output`."""
        matcher, shared = self._matcher, len(self._consumed)
        started = time.thread_time()
        if output[:shared] != self._consumed:
            pairs = enumerate(zip(output, self._consumed, strict=False))
            shared = next((at for at, (new, old) in pairs if new != old), len(output))
            matcher.rollback(len(self._consumed) - shared)
        if shared < len(output):
            matcher.consume_tokens(output[shared:])
        self._consumed = output
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise InvalidInputError(f"the structured output cannot go on: {_cause(matcher)}")
        if time.thread_time() - started > MAX_MASK_SECONDS:
            raise InvalidInputError(
                f"the structured output cannot go on: one token took over {MAX_MASK_SECONDS:g} s, so simplify the "
                "schema or the grammar"
            )
        np.putmask(logits, np.unpackbits(~bits, count=len(logits), bitorder="little").view(bool), -np.inf)
        if logits.max() == -np.inf:
            raise InvalidInputError("the structured output cannot go on: the model has no token that may come next")


class Grammars:
    """Compiles the schemas and grammars of one model's requests. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ends: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._ends = sorted(token for token in ends if 0 <= token < min(vocab_size, tokenizer.size))
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    def constraint(self, params: SamplingParams) -> Constraint | None:
        if params.json_schema is not None:
            grammar = f"start: {json_rule(params.json_schema)}"
        elif params.grammar is not None:
            grammar = params.grammar
        else:
            return None
        with ThreadPoolExecutor(1) as thread:
            with _stack_lock:  # The size is the whole process's, and is read as a thread starts.
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiling = thread.submit(self._compile, grammar)
                finally:
                    threading.stack_size(usual)
            matcher = compiling.result()
        if matcher.is_error():
            _, in_schema, cause = _cause(matcher).rpartition("failed to compile JSON schema: ")
            raise InvalidInputError(f"the {'JSON schema' if in_schema else 'grammar'} cannot be used: {cause}")
        return Constraint(matcher)

    def _compile(self, grammar: str) -> LLMatcher:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(**_LIMITS, verbose_errors=False)
        matcher = LLMatcher(self._load(), LLMatcher.grammar_from_lark(grammar), log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # Much of the work is put off until here, and so are some errors.
        return matcher

    def _load(self) -> LLTokenizer:
        """Indexing the vocabulary takes up to a second, so it waits for the first request that needs it."""
        from llguidance import LLTokenizer

        with self._lock:
            if self._vocabulary is None:
                if not self._ends:
                    raise UnsupportedError("structured output needs a model with a tokenizer and an end token")
                size = max(self._vocab_size, self._tokenizer.size)
                try:
                    self._vocabulary = LLTokenizer(self._tokenizer.to_json(), n_vocab=size, eos_token=self._ends)
                except ValueError as error:
                    raise UnsupportedError(f"structured output does not support this tokenizer: {error}") from error
            return self._vocabulary


def _cause(matcher: LLMatcher) -> str:
    """Without the numbered lines that quote the grammar, which may be long."""
    return " ".join(re.split(r"\n *\d+ \|", matcher.get_error())[0].split()).removesuffix(" <non-verbose/>")[:400]
