"""Tells from a model's small files what it is for: generating text, embedding texts, or scoring pairs of them."""

from collections.abc import Mapping
from typing import Any, Literal

from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError
from tokenplane_engine.checkpoints.sentence_transformers import lists_pooling
from tokenplane_engine.files import Folder, read_json
from tokenplane_engine.graph.recording import Graph, Recorder
from tokenplane_engine.models.encoders.bert import Bert
from tokenplane_engine.models.registry import find_encoder
from tokenplane_engine.models.validation import validate

Task = Literal["generate", "embed", "score"]
Runner = Literal["auto", "generate", "pooling"]

OUTPUT = "output"
"""The name of a pooling model's output: hidden states, or a cross-encoder's logits."""

_EMBEDDING_ARCHITECTURES = ("Model", "ForMaskedLM", "ForPreTraining")


def find_task(folder: Folder, runner: Runner = "auto") -> Task:
    """Return a model's task. A decoder embeds if its files name a pooling, or if `runner` is "pooling"."""
    if runner not in ("auto", "generate", "pooling"):
        raise InvalidInputError(f"runner must be one of auto, generate, pooling, not {runner!r:.40}")
    raw = read_json(folder / "config.json")
    if runner == "generate":
        return "generate"
    if find_encoder(raw.get("model_type")):
        return "score" if _has_classifier(raw) else "embed"
    return "embed" if runner == "pooling" or lists_pooling(folder) else "generate"


def read_encoder(folder: Folder) -> tuple[Bert, Graph] | None:
    """Check an encoder's `config.json`, and return its network and that network's graph. None for a decoder."""
    path = folder / "config.json"
    raw = read_json(path)
    family = find_encoder(raw.get("model_type"))
    if family is None:
        return None
    try:
        _refuse_unsupported(raw)
        network = family(validate(raw, family.config_class), scores=_has_classifier(raw))
    except TokenplaneError as error:
        raise type(error)(f"{path}: {error}") from None
    network.name_parameters()
    recorder = Recorder(is_encoder=True)
    return network, recorder.finish({OUTPUT: network(recorder.tokens())})


def _architectures(raw: Mapping[str, Any]) -> list[str]:
    names = raw.get("architectures") or []
    return [str(name) for name in names] if isinstance(names, list) else [str(names)]


def _has_classifier(raw: Mapping[str, Any]) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in _architectures(raw))


def _refuse_unsupported(raw: Mapping[str, Any]) -> None:
    if raw.get("quantization_config"):
        raise UnsupportedError("a pre-quantised encoder is not supported: use its float checkpoint, with quantization")
    if raw.get("auto_map"):  # Such models keep the type bert, and change its attention or its MLP.
        raise UnsupportedError("auto_map is not supported: this encoder needs code of its own, which is never run")
    if _has_classifier(raw):
        names = raw.get("id2label")
        labels = len(names) if isinstance(names, dict) else raw.get("num_labels", 2)
        if labels != 1:
            raise UnsupportedError(f"a classifier of {labels!r:.20} labels is not supported: a cross-encoder has one")
    elif not all(name.endswith(_EMBEDDING_ARCHITECTURES) for name in _architectures(raw)):
        raise UnsupportedError(
            f"architectures {_architectures(raw)!r:.80} is not supported: use an embedding model or a cross-encoder"
        )
