"""Turns one output's tokens into text, and cuts it at the first stop token or stop string."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence, Set
from typing import Protocol

import attrs

from tokenplane_engine.params import SamplingParams
from tokenplane_engine.text.detokenizer import Detokenizer
from tokenplane_engine.text.stop_strings import StopStrings
from tokenplane_engine.text.tokenizer import Tokenizer

_SURROGATES = range(0xD800, 0xE000)
"""Decoded text never has these code points, so one can stand for a hidden token while stops are matched."""
_WITHOUT_SURROGATES = dict.fromkeys(_SURROGATES)


class StopFilter(Protocol):
    """Passes text on until it finds a stop, as `StopStrings` does."""

    found: str | None
    """The stop string that ended the text."""

    def push(self, text: str, *, finish_reason: str | None, may_stop: bool) -> str:
        """Return the text that is sure to come before any stop. Without `may_stop`, a stop is ordinary text."""


@attrs.frozen(kw_only=True)
class FilteredParams(SamplingParams):
    """Adds a custom way of finding stop strings to the sampling settings. Beam search needs `StopStrings`."""

    stop_filter: Callable[[Sequence[str]], StopFilter]


def output_detokenizer(tokenizer: Tokenizer, params: SamplingParams, context: Sequence[int]) -> Detokenizer:
    """Return a detokenizer for an output that continues `context`. It shows the special tokens that were asked for."""
    shown = params.shown_token_ids if params.skip_special_tokens else list(tokenizer.special_ids)
    return Detokenizer(tokenizer, context, shown)


class OutputText:
    """Decodes an output token by token, and sets `finish_reason` when the output ends."""

    def __init__(
        self, tokenizer: Tokenizer, params: SamplingParams, context: Sequence[int], stop_tokens: Set[int]
    ) -> None:
        """`context` is the text that the output continues, which is empty for a chat's reply."""
        self._detokenizer = output_detokenizer(tokenizer, params, context)
        self.stop_tokens = stop_tokens
        self._params = params
        self._token_count = 0
        self._stand_ins: dict[int, str] = {}
        self._stops = self._with_stand_ins(tokenizer, params.stop)
        self._make_filter = params.stop_filter if isinstance(params, FilteredParams) else StopStrings
        self._filter: StopFilter | None = self._make_filter(list(self._stops)) if self._stops else None
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        """The one of `stop` or `stop_token_ids` that ended the output."""

    @property
    def has_stop_strings(self) -> bool:
        return self._filter is not None

    def push_many(self, tokens: Sequence[int]) -> str:
        """Add tokens that do not end the output, and return their text. There must be no stop strings."""
        self._token_count += len(tokens)
        return self._detokenizer.decode_many(tokens)

    def push(self, token: int, *, is_last: bool) -> str:
        """Add `token`, and return the text that is now final. `is_last` says that no token can follow."""
        self._token_count += 1
        if not (is_last or token in self.stop_tokens) and (text := self._detokenizer.whole_text(token)):
            return self._filtered(text) if self._filter else text
        stand_in = self._stand_ins.get(token, "")
        if token in self.stop_tokens:
            return self._finish_at(token, stand_in)
        text = self._detokenizer.decode(self._detokenizer.spell(token)) + stand_in
        return self.finish("length", text) if is_last else self._filtered(text)

    def finish(self, reason: str, text: str = "") -> str:
        """End the output after `text`, and return all that was held back."""
        self.finish_reason = reason
        return self._filtered(text + self._detokenizer.decode(b"", final=True))

    def branch(self) -> OutputText:
        """Return an independent copy, for another output or another beam."""
        other = copy.copy(self)
        other._detokenizer = copy.copy(self._detokenizer)
        if self._filter:
            other._filter = copy.copy(self._filter) if self._token_count else self._make_filter(list(self._stops))
        return other

    def _finish_at(self, stop_token: int, stand_in: str) -> str:
        if stop_token in self._params.stop_token_ids:
            self.stop_reason = stop_token
        text = ""
        if self._params.include_stop_str_in_output:
            text = self._detokenizer.decode(self._detokenizer.spell(stop_token))
        return self.finish("stop", text + stand_in)

    def _filtered(self, text: str) -> str:
        if self._filter is None:
            return text
        text = self._filter.push(
            text, finish_reason=self.finish_reason, may_stop=self._token_count > self._params.min_tokens
        )
        if self._filter.found:
            self.finish_reason = "stop"
            self.stop_reason = stop = self._stops[self._filter.found]
            if self._params.include_stop_str_in_output:
                text += stop
        return text.translate(_WITHOUT_SURROGATES) if self._stand_ins else text

    def _with_stand_ins(self, tokenizer: Tokenizer, stops: Sequence[str]) -> dict[str, str]:
        """Return the stop strings and their variants with stand-ins, each with the stop string that it stands for.

        A special token is hidden from the text, but a stop string may still name it. Each such token gets a stand-in
        character, which the filter sees in its place.
        """
        if not stops:
            return {}
        joined = "\0".join(stops)
        hidden_names = [
            name for name, token in tokenizer.added_ids.items() if self._detokenizer.is_hidden(token) and name in joined
        ]
        forms = list(stops)
        for name, code in zip(sorted(hidden_names, key=len, reverse=True), _SURROGATES, strict=False):
            self._stand_ins[tokenizer.added_ids[name]] = chr(code)
            forms = [form.replace(name, chr(code)) for form in forms]
        return dict(zip([*stops, *forms], [*stops, *stops], strict=True))
