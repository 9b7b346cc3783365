"""Finds the family that runs a `config.json`, and refuses what no family can run."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard, cast

import importlib_metadata

import tokenplane_engine.models.families as families
from tokenplane import PluginError, UnsupportedError, checks
from tokenplane_engine.checkpoints.prequantized.methods import QUANTIZATION_KEYS, reader_of_config
from tokenplane_engine.models.causal_lm import CausalLM
from tokenplane_engine.models.encoders.bert import Bert
from tokenplane_engine.models.encoders.roberta import Roberta, XlmRoberta

PLUGINS = "tokenplane.models"
"""The entry-point group of families. An entry point is named after a `model_type`."""

ENCODERS = (Bert, Roberta, XlmRoberta)

_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
_UNSUPPORTED_KEYS = (
    "attention_chunk_size", "kv_sharing_modes", "per_layer_config", "configuration_files", "transformers_weights",
)  # fmt: skip
_OUTER_KEYS = (
    "model_type", "architectures", "tie_word_embeddings", "vision_config", "reduced_vocab_size", *QUANTIZATION_KEYS,
)  # fmt: skip
"""The keys that count beside a `text_config`."""
_TEXT_ONLY = "_text"
"""What ends the `model_type` of a language model that was saved without its vision tower."""


def all_families(first: object = None) -> Iterator[type[CausalLM]]:
    """Yield every built-in family. Files are imported as they are reached, starting with the one named `first`."""
    names = [module.name for module in pkgutil.iter_modules(families.__path__)]
    for name in sorted(names, key=lambda name: name != first):
        module = importlib.import_module(f"{families.__name__}.{name}")
        for member in vars(module).values():
            if _is_family(member) and member.__module__ == module.__name__ and "model_types" in vars(member):
                yield member


def find_family(model_type: object) -> type[CausalLM] | None:
    """Return the built-in family of a model type, or else that of an installed plugin."""
    if not isinstance(model_type, str):
        return None
    for family in all_families(first=model_type.removesuffix(_TEXT_ONLY)):
        if _runs(family, model_type):
            return family
    return _load_plugin(model_type)


def find_encoder(model_type: object) -> type[Bert] | None:
    """Return the encoder family of a model type, if it has one."""
    return next((family for family in ENCODERS if model_type in family.model_types), None)


def _is_family(value: object) -> TypeGuard[type[CausalLM]]:
    return isinstance(value, type) and issubclass(value, CausalLM)


def _runs(family: type[CausalLM], model_type: str) -> bool:
    text_only = [name + _TEXT_ONLY for name in family.model_types if family.has_vision_tower]
    return model_type in (*family.model_types, *text_only)


def _load_plugin(model_type: str) -> type[CausalLM] | None:
    """Import the one plugin whose entry point is named after the model type. A model's files name no code."""
    points = importlib_metadata.entry_points(group=PLUGINS, name=model_type)
    if not points:
        return None
    plugin = f"the plugin for model_type {model_type}"
    if len(points) > 1:
        claims = " and ".join(sorted(point.value for point in points))
        raise PluginError(f"{plugin} is claimed by {claims}: uninstall all but one")
    (point,) = points
    try:
        family = point.load()
    except Exception as error:
        raise PluginError(f"{plugin} is broken: importing {point.value} raised {error!r}") from error
    is_complete = _is_family(family) and hasattr(family, "model_types") and hasattr(family, "config_class")
    if not (is_complete and _runs(family, model_type)):
        raise PluginError(
            f"{plugin} is broken: {point.value} must be a CausalLM with a config_class, and that name in model_types"
        )
    config = family.config_class
    for key in config.__struct_fields__:  # Without its annotation, a default would hide the file's value.
        if not inspect.ismemberdescriptor(getattr(config, key)):
            raise PluginError(f"{plugin} is broken: {config.__name__}.{key} needs a type annotation")
    return cast(type[CausalLM], family)


def select_family(raw: Mapping[str, Any]) -> tuple[type[CausalLM], dict[str, Any]]:
    """Return the family of a `config.json`, and the keys that describe its language model."""
    model_type = raw.get("model_type")
    family, keys = find_family(model_type), dict(raw)
    if family and family.has_vision_tower:
        keys = _language_model_keys(raw)
        family = family.for_text_config(raw.get("text_config") or {})
    if family is None and find_encoder(model_type):
        raise UnsupportedError(
            f"model_type {model_type} is an encoder, which is not supported here: it embeds or scores from its "
            "checkpoint, in LLM, the server and batch jobs"
        )
    if family is None:
        names = {name for family in all_families() for name in family.model_types}
        names.update(name for encoder in ENCODERS for name in encoder.model_types)
        supported = ", ".join(sorted(names | importlib_metadata.entry_points(group=PLUGINS).names))
        raise UnsupportedError(
            f"model_type {model_type!r:.60} is not supported: install a plugin for it, or use one of {supported}"
        )
    refuse_unsupported(keys, family)
    _refuse_other_tasks(keys, family)
    return family, keys


def refuse_unsupported(keys: Mapping[str, Any], family: type[CausalLM] | None = None) -> None:
    """Refuse the settings that would change the output, and that the engine has no way to honour.

    Without a `family`, the keys are a drafter's.
    """
    if family is None:
        refuse_quantized_drafter(keys)
    else:
        reader_of_config(keys)
        # A family that declares a key decides for itself what it means.
        declared = {*family.config_class.__struct_fields__, *family.config_class.other_names}
        keys = {key: value for key, value in keys.items() if key not in declared}
    for key in _EXPERT_KEYS:
        if keys.get(key) not in (None, 0, 1):
            raise UnsupportedError(f"{key} is not supported: this model_type is not a mixture of experts")
    if not keys.get("is_causal", True):
        raise UnsupportedError("is_causal false is not supported: use a causal language model")
    for key in _UNSUPPORTED_KEYS:
        if keys.get(key):
            raise UnsupportedError(f"{key} is not supported")


def _language_model_keys(raw: Mapping[str, Any]) -> dict[str, Any]:
    if raw["model_type"].endswith(_TEXT_ONLY):
        return {**raw, "model_type": raw["model_type"].removesuffix(_TEXT_ONLY)}
    text = raw.get("text_config") or {}
    checks.require(isinstance(text, dict), f"text_config must be an object, not {text!r:.40}")
    return text | {key: raw[key] for key in _OUTER_KEYS if key in raw}


def refuse_quantized_drafter(keys: Mapping[str, Any]) -> None:
    """Refuse the `config.json` of a trained drafter that is stored quantised."""
    for key in QUANTIZATION_KEYS:
        if keys.get(key):
            method = keys[key].get("quant_method", key) if isinstance(keys[key], dict) else key
            raise UnsupportedError(
                f"the drafter is pre-quantised ({method!s:.40}), which is not supported: use its float checkpoint"
            )


def _refuse_other_tasks(keys: Mapping[str, Any], family: type[CausalLM]) -> None:
    endings: tuple[str, ...] = ("ForCausalLM", "Model")
    if family.has_vision_tower:
        endings += ("ForConditionalGeneration",)
    names = keys.get("architectures") or []
    if not isinstance(names, list) or not all(str(name).endswith(endings) for name in names):
        raise UnsupportedError(f"architectures {names!r} is not supported: use a causal language model")
