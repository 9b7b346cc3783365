"""Checks a prompt and its settings, and makes the request that the engine runs."""

import os
from collections.abc import Set

import attrs

from tokenplane import InvalidInputError
from tokenplane_engine.decoding.completion import Completion
from tokenplane_engine.decoding.sampler import Sampler
from tokenplane_engine.loading.generation_config import GenerationConfig
from tokenplane_engine.params import SamplingParams
from tokenplane_engine.prompts import PromptEncoder, PromptLike, as_prompt
from tokenplane_engine.request import Request
from tokenplane_engine.running.shapes import Path
from tokenplane_engine.scheduling.sequence import Sequence
from tokenplane_engine.text.detokenizer import Detokenizer


@attrs.frozen(kw_only=True)
class Intake:
    encoder: PromptEncoder
    generation: GenerationConfig
    paths: Set[Path]

    def request(self, given: PromptLike, params: SamplingParams | None, *, streamed: bool) -> Request:
        if not isinstance(params, SamplingParams | None):
            raise InvalidInputError(f"params must be a SamplingParams, not {params!r:.40}")
        encoder, prompt = self.encoder, as_prompt(given)
        params = self.generation.complete(params or SamplingParams())
        params.check_vocabulary(encoder.vocab_size)
        request = Request(prompt.text, encoder.encode(prompt))
        ends = () if params.ignore_eos else self.generation.eos_token_ids
        stops = {*params.stop_token_ids, *(token for token in ends if 0 <= token < encoder.vocab_size)}
        seed = int.from_bytes(os.urandom(8), "little") if params.seed is None else params.seed
        tokens = request.token_ids
        request.completions = [
            Completion(
                Sequence(list(tokens), prompt.cache_salt),
                params,
                index=index,
                sampler=Sampler(
                    params, seed=seed, index=index, prompt_length=len(tokens), stops=stops, paths=self.paths
                ),
                stops=stops,
                # The last token is never run, so it needs no slot in the cache.
                max_length=min(encoder.max_model_len, encoder.pool_tokens + 1),
                detokenizer=Detokenizer(encoder.tokenizer, tokens),
                emit=request.pieces.put if streamed else None,
            )
            for index in range(params.n)
        ]
        return request
