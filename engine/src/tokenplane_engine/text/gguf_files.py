"""Turns a GGUF file's metadata into the text files of a model folder: tokenizer, chat templates and sampling."""

import logging
import sys
from typing import Annotated, Any

import msgspec

from tokenplane import UnsupportedError
from tokenplane_engine.text.gguf_tokenizer import describe_tokenizer
from tokenplane_engine.text.gguf_vocabulary import Metadata, Vocabulary, read_key

_TOKEN_NAMES = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "seperator": "sep_token",
    "padding": "pad_token",
    "mask": "mask_token",
}
"""The variable under which a chat template finds the token of each role."""

_SAMPLING: dict[str, tuple[str, Any]] = {
    "temp": ("temperature", Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]),
    "top_k": ("top_k", Annotated[int, msgspec.Meta(ge=-1, le=2**31 - 1)]),
    "top_p": ("top_p", Annotated[float, msgspec.Meta(gt=0, le=1)]),
    "min_p": ("min_p", Annotated[float, msgspec.Meta(ge=0, le=1)]),
    "penalty_repeat": ("repetition_penalty", Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]),
}
"""The keys under `general.sampling`, each with its name in `generation_config.json` and its type."""
_UNSUPPORTED = {
    "general.sampling.mirostat": 0,
    "general.sampling.xtc_probability": 0,
    "general.sampling.sequence": "",
    "tokenizer.ggml.suppress_tokens": [],
}
"""Settings that would change the output, each with the value at which it does nothing."""
_WHOLE_CONTEXT = -1

log = logging.getLogger("tokenplane")


def text_files_from_gguf(metadata: Metadata) -> dict[str, str | bytes]:
    """Return the content of `tokenizer.json`, `generation_config.json` and so on, by file name.

    A file whose tokenizer model is `none` has no vocabulary. Its prompts must be token ids.
    """
    generation = _sampling_defaults(metadata)
    model = read_key(metadata, "tokenizer.ggml.model", str)
    if model in ("none", "no_vocab"):
        return {"generation_config.json": _readable(generation)}

    vocabulary, tokenizer = describe_tokenizer(metadata, model)
    settings = _tokenizer_settings(vocabulary)
    files: dict[str, str | bytes] = {}
    templates = _chat_templates(metadata)
    if "tool_use" in templates:
        settings["chat_template"] = [{"name": name, "template": source} for name, source in templates.items()]
    elif templates:
        files["chat_template.jinja"] = templates["default"]
    return files | {
        "tokenizer.json": msgspec.json.encode(tokenizer),
        "tokenizer_config.json": _readable(settings),
        "generation_config.json": _readable({"eos_token_id": sorted(vocabulary.end_ids), **generation}),
    }


def _readable(content: dict[str, Any]) -> str:
    return msgspec.json.format(msgspec.json.encode(content)).decode() + "\n"


def _tokenizer_settings(vocabulary: Vocabulary) -> dict[str, Any]:
    # `from_gguf` keeps a family from imposing its own tokenizer class.
    settings: dict[str, Any] = {"tokenizer_class": "TokenizersBackend", "from_gguf": True}
    for role, name in _TOKEN_NAMES.items():
        text = vocabulary.roles.get(role)
        # A name would make an ordinary token special, and some files pad with "!".
        settings[name] = text if text in vocabulary.added else None
    return settings


def _chat_templates(metadata: Metadata) -> dict[str, str]:
    """Return the templates by name. As in llama.cpp, the one for tools serves every chat if it is the only one."""
    templates = {}
    for name, key in (("default", "tokenizer.chat_template"), ("tool_use", "tokenizer.chat_template.tool_use")):
        source = read_key(metadata, key, str, "")
        if "{{" in source or "{%" in source:
            templates[name] = source
        elif source:  # Such as "mistral-v7", which names a format that is built into llama.cpp.
            log.warning("%s is %.60r, which is not Jinja, so it is not used: give a chat template", key, source)
    if "tool_use" in templates:
        templates.setdefault("default", templates["tool_use"])
    return templates


def _sampling_defaults(metadata: Metadata) -> dict[str, Any]:
    """Return the file's sampling settings, under their names in `generation_config.json`."""
    for key, neutral in _UNSUPPORTED.items():
        if metadata.get(key, neutral) != neutral:
            raise _unsupported(metadata, key)

    defaults = {}
    for key, (name, expected) in _SAMPLING.items():
        value = read_key(metadata, f"general.sampling.{key}", expected, None)
        if isinstance(value, float):
            defaults[name] = float(f"{value:.7g}")  # The file has 0.6 as a float32, which is 0.60000002.
        elif value is not None:
            defaults[name] = value

    window_key = "general.sampling.penalty_last_n"
    window = read_key(metadata, window_key, int, _WHOLE_CONTEXT)
    if window == 0:
        defaults.pop("repetition_penalty", None)
    elif window != _WHOLE_CONTEXT and defaults.get("repetition_penalty", 1) != 1:
        raise _unsupported(metadata, window_key)

    if defaults.keys() - {"repetition_penalty"}:  # GGUF has no key for this.
        defaults["do_sample"] = True
    return defaults


def _unsupported(metadata: Metadata, key: str) -> UnsupportedError:
    return UnsupportedError(
        f"{key} {metadata[key]!r:.40} is not supported: "
        f"make a copy without it, with `gguf-new-metadata --remove-metadata {key} IN OUT`"
    )
