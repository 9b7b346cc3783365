"""Checks a prompt and its settings, and makes the request that the engine runs."""

import os
from collections.abc import Callable, Set
from typing import Any

import attrs

from tokenplane import InvalidInputError, checks
from tokenplane_engine.adapters.adapter import Adapter
from tokenplane_engine.adapters.peft import AdapterReader
from tokenplane_engine.checkpoints.generation_config import GenerationConfig
from tokenplane_engine.decoding.beams import BeamSearch
from tokenplane_engine.decoding.completion import Completion
from tokenplane_engine.decoding.edits import Edits
from tokenplane_engine.decoding.grammar import Grammars
from tokenplane_engine.decoding.output_text import OutputText
from tokenplane_engine.decoding.sampler import RowSettings, Sampler, scored_on_device
from tokenplane_engine.decoding.sampling import Sampling
from tokenplane_engine.decoding.strategy import Strategy
from tokenplane_engine.decoding.token_filter import filtered
from tokenplane_engine.models.description import ModelDescription
from tokenplane_engine.params import SamplingParams, beam_widths, check_vocabulary, lm_heads
from tokenplane_engine.pictures.prompting import NoPictures
from tokenplane_engine.running.lm_heads import LMHeads
from tokenplane_engine.running.shapes import SamplingMode
from tokenplane_engine.runtime.prompt_embeddings import read_embedded
from tokenplane_engine.runtime.prompt_pictures import PictureIntake
from tokenplane_engine.runtime.request import Outbox, Request
from tokenplane_engine.scheduling.embedded import Embedded
from tokenplane_engine.scheduling.sequence import TokenSequence
from tokenplane_engine.text.prompts import (
    Prompt,
    PromptEncoder,
    PromptLike,
    as_prompt,
    has_tokens,
    pictures_of,
    starts_reply,
)
from tokenplane_engine.text.truncation import truncated

Lora = str | os.PathLike[str] | Adapter | None


@attrs.frozen(kw_only=True)
class Intake:
    """Turns the prompts for one model into requests."""

    encoder: PromptEncoder
    model: ModelDescription
    generation: GenerationConfig
    heads: LMHeads
    modes: Set[SamplingMode]
    device_samples: bool
    adapters: AdapterReader
    pictures: PictureIntake = attrs.Factory(lambda: PictureIntake(NoPictures()))
    grammars: Grammars = attrs.field(init=False)

    @grammars.default
    def _grammars(self) -> Grammars:
        return Grammars(self.encoder.tokenizer, self.encoder.vocab_size, self.generation.eos_token_ids)

    def request(
        self,
        given: PromptLike,
        params: SamplingParams | None,
        lora: Lora,
        *,
        streamed: bool,
        notify: Callable[[], object] | None = None,
    ) -> Request:
        """Check and tokenize a prompt, complete its parameters with the model's defaults, and return the request."""
        if not isinstance(params, SamplingParams | None):
            raise InvalidInputError(f"params must be a SamplingParams, not {params!r:.40}")
        prompt = as_prompt(given)
        params = self.generation.complete(params or SamplingParams())
        check_vocabulary(params, self.encoder.vocab_size)
        adapter = None if lora is None else self.adapters.read(lora)
        self.heads.check_bound(lm_heads(params))
        checks.require(has_tokens(prompt) or params.prompt_logprobs is None, "prompt_logprobs needs text or token_ids")
        tokens = self.encoder.encode(truncated(prompt, params, self.encoder))
        if pictures_of(prompt):
            embedded: Embedded | None = self.pictures.place(prompt, tokens, adapter)
        else:
            embedded = read_embedded(prompt, len(tokens), self.model)
        if adapter and not adapter.modules:  # It changes only the vision tower.
            adapter = None
        sequence = TokenSequence(tokens, prompt.cache_salt, adapter, embedded, lm_heads(params))
        sequence.priority = params.priority
        outbox = Outbox(notify)
        strategy = self._strategy(prompt, sequence, params, outbox.put if streamed else None)
        scored = scored_on_device(params.prompt_logprobs, device_samples=self.device_samples)
        scoring = RowSettings(mode=SamplingMode.ARGMAX, logprobs=scored) if scored >= 0 else RowSettings()
        request = Request(prompt.text, sequence, strategy, outbox, params.prompt_logprobs, scoring)
        request.pictures = self.pictures.checked(prompt)  # Last, since it takes longest.
        request.cache_salt = prompt.cache_salt
        return request

    def _strategy(self, prompt: Prompt, sequence: TokenSequence, params: SamplingParams, emit: Any) -> Strategy:
        """Return the request's decoding strategy: a beam search, or `params.n` sampled completions."""
        encoder = self.encoder
        length = sequence.prompt_length
        placeholders = 0 if has_tokens(prompt) else length  # A prompt of embeddings alone has no real token ids.
        stops = set(params.stop_token_ids)
        if not params.ignore_eos:
            stops.update(token for token in self.generation.eos_token_ids if 0 <= token < encoder.vocab_size)
        seed = int.from_bytes(os.urandom(8), "little") if params.seed is None else params.seed
        max_tokens = self.generation.max_tokens(params, length) or 2**31
        # The last token is never run, so it needs no room in the KV cache.
        max_length = min(encoder.max_model_len, encoder.pool_tokens + 1, length + max_tokens)
        constraint = filtered(self.grammars.constraint(params), params, encoder.tokenizer, encoder.vocab_size)

        def make_sampler(index: int) -> Sampler:
            own_constraint = constraint.copy() if constraint and index else constraint
            edits = Edits(
                params,
                vocab_size=encoder.vocab_size,
                prompt_length=length,
                stops=stops,
                constraint=own_constraint,
                placeholders=placeholders,
            )
            return Sampler(params, edits, seed=seed, index=index, modes=self.modes, device_samples=self.device_samples)

        context = [] if starts_reply(prompt) else sequence.tokens[placeholders:]
        text = OutputText(encoder.tokenizer, params, context, stops)
        shared: dict[str, Any] = {"max_length": max_length, "emit": emit}
        if beam_widths(params):
            return BeamSearch(sequence, params, sampler=make_sampler(index=0), stops=stops, text=text, **shared)
        sequences = [sequence, *(sequence.branch() for _ in range(1, params.n))]
        completions = [
            Completion(branch, params, index=index, sampler=make_sampler(index=index), text=text.branch(), **shared)
            for index, branch in enumerate(sequences)
        ]
        return Sampling(completions)
