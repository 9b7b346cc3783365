"""A model's own sampling settings and end tokens."""

from pathlib import Path
from typing import Any

import attrs

from tokenplane import InvalidInputError, UnsupportedError, checks
from tokenplane_engine.loading.files import read_json
from tokenplane_engine.models.keys import section
from tokenplane_engine.params import SamplingParams, beam_widths

_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Settings that would change the output, each with the value at which it does nothing.
_UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1, "no_repeat_ngram_size": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None,
    "penalty_alpha": 0, "guidance_scale": 1, "bad_words_ids": [], "suppress_tokens": [], "begin_suppress_tokens": [],
    "sequence_bias": [], "forced_bos_token_id": None, "forced_eos_token_id": None, "stop_strings": [],
    "exponential_decay_length_penalty": None, "min_length": 0, "min_new_tokens": 0, "watermarking_config": None,
}  # fmt: skip


@attrs.frozen(kw_only=True)
class GenerationConfig:
    eos_token_ids: frozenset[int]
    defaults: SamplingParams

    def complete(self, params: SamplingParams) -> SamplingParams:
        """`params` with the model's own value wherever it has None."""
        own = {name: getattr(self.defaults, name) for name in _SETTINGS if getattr(params, name) is None}
        if beam_widths(params):
            own = {name: value for name, value in own.items() if name == "repetition_penalty"}
        elif own.get("temperature", 0) is None:
            # The model does not sample by itself, so only a request that asks for randomness gets it.
            asked = (params.top_k, params.top_p, params.min_p, params.seed)
            own["temperature"] = float(params.n > 1 or any(value is not None for value in asked))
        return attrs.evolve(params, **own)


def read_generation_config(folder: Path, tokenizer_eos: int | None) -> GenerationConfig:
    """Any end token of `generation_config.json`, `config.json` or the tokenizer ends an output."""
    path = folder / "generation_config.json"
    raw = read_json(path, optional=True)
    for key, neutral in _UNSUPPORTED.items():
        if raw.get(key) not in (None, neutral):
            raise UnsupportedError(f"{path}: {key} {raw[key]!r:.40} is not supported: remove it from the file")
    settings = {name: raw.get(name) for name in _SETTINGS}
    if raw.get("do_sample") is False:
        settings["temperature"] = None
    elif raw.get("do_sample") and settings["temperature"] is None:
        settings["temperature"] = 1.0
    try:
        defaults = SamplingParams(**settings)  # type: ignore[arg-type]
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None
    model = read_json(config := folder / "config.json")
    ends = _token_ids(path, raw) | _token_ids(config, model) | _token_ids(config, section(model, "text_config"))
    return GenerationConfig(eos_token_ids=ends if tokenizer_eos is None else ends | {tokenizer_eos}, defaults=defaults)


def _token_ids(path: Path, raw: dict[str, Any]) -> frozenset[int]:
    value = raw.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    checks.require(all(map(checks.is_integer, ids)), f"{path}: eos_token_id must be ids, not {value!r:.40}")
    return frozenset(ids)
