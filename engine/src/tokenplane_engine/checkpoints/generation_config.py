"""Reads a model's own sampling settings, limits on an output's length, and end tokens."""

import logging
from typing import Annotated, Any, Literal

import attrs
import msgspec

from tokenplane import TokenplaneError, UnsupportedError
from tokenplane_engine.engine_format import is_format_1
from tokenplane_engine.files import File, Folder, check_type, read_json, read_text, whole_numbers
from tokenplane_engine.params import SamplingParams, beam_widths

_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Settings that would change the output, each with the value at which it does nothing.
_UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1, "no_repeat_ngram_size": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None,
    "penalty_alpha": 0, "guidance_scale": 1, "bad_words_ids": [], "suppress_tokens": [], "begin_suppress_tokens": [],
    "sequence_bias": [], "forced_bos_token_id": None, "forced_eos_token_id": None, "stop_strings": [],
    "exponential_decay_length_penalty": None, "min_length": 0, "min_new_tokens": 0, "watermarking_config": None,
    "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "token_healing": False, "dola_layers": None,
    "force_words_ids": [], "constraints": [], "num_return_sequences": 1, "max_time": None,
    "force_bos_token_to_be_generated": False,
}  # fmt: skip
# The same for the settings that only a beam search reads.
_UNSUPPORTED_WITH_BEAMS: dict[str, Any] = {"early_stopping": False, "num_beam_groups": 1, "length_penalty": 1}
_UNSET_MAX_LENGTH = 20
"""What transformers writes for a `max_length` that no one chose."""

_Json = dict[str, Any]
_Length = Annotated[int, msgspec.Meta(gt=0)]
_TYPES: dict[str, Any] = {"max_new_tokens": _Length, "max_length": _Length, "do_sample": bool | Literal[0, 1]}
"""The types of the settings that `SamplingParams` does not check."""

log = logging.getLogger("tokenplane")


@attrs.frozen(kw_only=True)
class GenerationConfig:
    """The model's defaults for what a request leaves unset."""

    eos_token_ids: frozenset[int]
    defaults: SamplingParams
    do_sample: bool
    max_new_tokens: int | None
    max_length: int | None
    """The limit on a prompt and its output together."""
    beam_settings: dict[str, Any]
    """Those of `_UNSUPPORTED_WITH_BEAMS` that the model sets."""

    def complete(self, params: SamplingParams) -> SamplingParams:
        """Return `params` with the model's own sampling setting wherever it has None."""
        own = {name: getattr(self.defaults, name) for name in _SETTINGS if getattr(params, name) is None}
        if beam_widths(params):
            self._check_beam_settings(params)
            own = {name: value for name, value in own.items() if name == "repetition_penalty"}
        elif params.temperature is None and not (self.do_sample or _asks_for_sampling(params)):
            own["temperature"] = 0.0
        return attrs.evolve(params, **own)

    def max_tokens(self, params: SamplingParams, prompt_length: int) -> int | None:
        """Return the longest output: the request's limit, or else the model's own. None if neither has one."""
        if params.max_tokens is not None:
            return params.max_tokens
        if self.max_new_tokens is not None:
            return max(self.max_new_tokens, params.min_tokens)
        if self.max_length is not None and self.max_length > prompt_length:
            return max(self.max_length - prompt_length, params.min_tokens)
        return None

    def _check_beam_settings(self, params: SamplingParams) -> None:
        for key, value in self.beam_settings.items():
            is_overridden = key == "length_penalty" and params.length_penalty != 1
            if not is_overridden:
                raise UnsupportedError(
                    f"the model's {key} {value!r:.40} is not supported for beam search: "
                    "remove it from the model's generation configuration"
                )


def _asks_for_sampling(params: SamplingParams) -> bool:
    return params.n > 1 or any(value is not None for value in (params.top_k, params.top_p, params.min_p, params.seed))


def read_generation_config(folder: Folder, tokenizer_eos: int | None) -> GenerationConfig:
    """Read `generation_config.json`. As in transformers, `config.json` stands in for it only if it is absent."""
    config_path, path = folder / "config.json", folder / "generation_config.json"
    config = read_json(config_path)
    text_config = check_type(f"{config_path}: text_config", config.get("text_config") or {}, dict)
    in_config = _without_nulls(text_config) | _without_nulls(config)
    if path.exists():
        raw = _without_nulls(read_json(path))
    else:
        path, raw = config_path, in_config

    ends = _end_tokens(path, raw)
    if tokenizer_eos is not None and tokenizer_eos not in ends and (not ends or _template_writes_eos(folder)):
        ends |= {tokenizer_eos}
    if "eos_token_id" not in raw:  # transformers would never stop.
        ends |= _end_tokens(config_path, in_config)

    usable = {}
    for key, value in raw.items():
        try:
            usable[key] = _checked_setting(key, value)
        except TokenplaneError as error:
            if not is_format_1(config):
                raise type(error)(f"{path}: {error}") from None
            log.warning("%s: %s. It is not applied", path, error)
    max_length = usable.get("max_length")
    return GenerationConfig(
        eos_token_ids=ends,
        defaults=SamplingParams(**{"temperature": 1.0, **{key: usable[key] for key in _SETTINGS if key in usable}}),
        do_sample=bool(usable.get("do_sample")),
        max_new_tokens=usable.get("max_new_tokens"),
        max_length=None if max_length == _UNSET_MAX_LENGTH else max_length,
        beam_settings=_non_neutral(usable, _UNSUPPORTED_WITH_BEAMS),
    )


def _checked_setting(key: str, value: Any) -> Any:
    """Return the value of one setting, or raise if it is invalid or unsupported."""
    if key in _UNSUPPORTED and value != _UNSUPPORTED[key]:
        raise UnsupportedError(f"{key} {value!r:.40} is not supported: remove it from the file")
    if key in _TYPES:
        return check_type(key, whole_numbers(value), _TYPES[key])
    if key == "top_k":
        value = whole_numbers(value)
    if key in _SETTINGS:
        SamplingParams(**{key: value})
    return value


def _without_nulls(raw: _Json) -> _Json:
    return {key: value for key, value in raw.items() if value is not None}


def _non_neutral(raw: _Json, neutral_values: _Json) -> _Json:
    """Return the settings of `raw` that differ from their neutral values."""
    return {key: raw[key] for key, neutral in neutral_values.items() if raw.get(key, neutral) != neutral}


def _end_tokens(path: File, raw: _Json) -> frozenset[int]:
    ids = check_type(f"{path}: eos_token_id", whole_numbers(raw.get("eos_token_id", [])), int | list[int])
    return frozenset(ids if isinstance(ids, list) else [ids])


def _template_writes_eos(folder: Folder) -> bool:
    """Whether the chat template ends turns with the tokenizer's end token.

    Many fine-tuned models keep their base's `generation_config.json`. Without that token, their replies never end.
    """
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    paths = [folder / "chat_template.jinja", folder / "chat_template.json"]
    files = [read_text(path) for path in paths if path.exists()]
    templates = "".join(files) or str(settings.get("chat_template"))
    token = settings.get("eos_token")
    if isinstance(token, dict):
        token = token.get("content")
    return "eos_token" in templates or (isinstance(token, str) and token in templates)
