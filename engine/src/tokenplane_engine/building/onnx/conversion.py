"""Runs the steps of an import: read the graph, check it against its configuration, write a checkpoint, probe it."""

import contextlib
import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError, checks
from tokenplane_engine.building.onnx import genai
from tokenplane_engine.building.onnx.agreement import check_structure, check_tensors, disagreement
from tokenplane_engine.building.onnx.constants import Constant, rounding_error
from tokenplane_engine.building.onnx.decoder import FoundDecoder, read_decoder
from tokenplane_engine.building.onnx.folder import ExportFolder
from tokenplane_engine.building.onnx.graph import OnnxGraph
from tokenplane_engine.building.onnx.probe import fixed_sizes, probe
from tokenplane_engine.building.onnx.runtime import CannotRunError
from tokenplane_engine.checkpoints.safetensors_reader import SINGLE, read_tensors
from tokenplane_engine.checkpoints.safetensors_writer import write_tensors
from tokenplane_engine.checkpoints.tensors import EMBEDDING, HEAD
from tokenplane_engine.files import read_json
from tokenplane_engine.layers.norms import ZeroCenteredRMSNorm
from tokenplane_engine.models.causal_lm import CausalLM
from tokenplane_engine.models.description import ModelDescription, describe_model
from tokenplane_engine.models.loading import read_model
from tokenplane_engine.models.registry import all_families, find_family

_COPIED_FILES = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja", "d2t.safetensors",
    "vocab_map.safetensors", "vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json",
)  # fmt: skip
_COMPARED_ROWS = 1024

log = logging.getLogger("tokenplane")


def convert(source: Path, staging: Path) -> None:
    """Write the ONNX export in `source` to `staging` as a checkpoint, and check that both compute the same."""
    folder = ExportFolder(source)
    config_file = folder.find("config.json")
    genai_file = folder.find("genai_config.json")
    config_source = config_file or genai_file
    if not config_source:
        raise InvalidInputError(f"{source} has no config.json: copy it from the model that was exported")
    raw = read_json(config_file) if config_file else genai.read_config(config_source)
    with _errors_name(config_source):
        family = _importable_family(raw)

    # A damaged graph's constants may overflow or be NaN. They then fail a check, whose error says more than a warning.
    with _errors_name(folder.graph), np.errstate(all="ignore"):
        graph = OnnxGraph(folder)
        _check_operators(graph, family)
        decoder = read_decoder(graph)
        if not config_file:
            raw = raw | genai.infer_config(graph, decoder)
    with _errors_name(config_source):
        model = describe_model(raw)
        if model.reduced_vocab_size and not folder.find("vocab_map.safetensors"):
            raise InvalidInputError("reduced_vocab_size needs vocab_map.safetensors, which is missing")
    with _errors_name(folder.graph), np.errstate(all="ignore"):
        _, fixed_length = fixed_sizes(graph, decoder)
        check_structure(graph, decoder, model, fixed_length)
        tensors = _checkpoint_tensors(folder, decoder, model)
        is_tied = _head_is_tied(tensors, model, has_config=config_file is not None)
        if is_tied:
            del tensors[HEAD]

    json_files: dict[str, Any] = {}
    if not config_file:
        json_files["config.json"] = raw | {"tie_word_embeddings": is_tied}
    if genai_file:
        json_files["generation_config.json"] = genai.read_sampling(genai_file)
    with _errors_name(folder.graph), np.errstate(all="ignore"):
        _write(folder, staging, tensors, json_files)
        _probe(folder, graph, decoder, staging)


@contextlib.contextmanager
def _errors_name(path: Path) -> Iterator[None]:
    """Put `path` before the message of any error that is raised inside."""
    try:
        yield
    except TokenplaneError as error:
        raise type(error)(f"{path}: {error}") from None
    except OSError as error:
        raise TokenplaneError(f"{path}: {error}") from error


def _importable_family(raw: dict[str, Any]) -> type[CausalLM]:
    if "draft_vocab_size" in raw or "eagle" in str(raw.get("architectures")).lower():
        raise UnsupportedError("an EAGLE draft is not read from ONNX: build it from its checkpoint")
    family = find_family(raw.get("model_type"))
    if family is None or family.onnx_operators is None:
        imported_families = [each for each in all_families() if each.onnx_operators is not None]
        imported = [name for each in imported_families for name in each.model_types]
        raise UnsupportedError(
            f"model_type {raw.get('model_type')!r:.40} is not read from ONNX, as {', '.join(imported)} are: "
            "build it from its checkpoint"
        )
    return family


def _check_operators(graph: OnnxGraph, family: type[CausalLM]) -> None:
    """Refuse an export that lacks a fused operator which the family needs. Its unfused form is not recognised."""
    for operator in family.onnx_operators or ():
        if not any(node.op_type == operator for node in graph.protos):
            raise UnsupportedError(
                f"{family.model_types[0]} is only read with {operator} nodes: "
                "export it with ONNX Runtime GenAI's builder, or build it from its checkpoint"
            )


def _checkpoint_tensors(folder: ExportFolder, decoder: FoundDecoder, model: ModelDescription) -> dict[str, Constant]:
    """Return the graph's weights with the names and in the form that a checkpoint has."""
    found = decoder.tensors() | {EMBEDDING: _embedding(folder, decoder)}
    shapes = dict(model.tensor_shapes)
    if found[HEAD].shape == shapes[EMBEDDING]:  # With a reduced vocabulary, a whole head is cut as it is loaded.
        shapes[HEAD] = shapes[EMBEDDING]
    for norm in model.network.find(ZeroCenteredRMSNorm).values():  # A checkpoint stores these as `weight - 1`.
        if norm.weight.name in found:
            found[norm.weight.name] = found[norm.weight.name].mapped(lambda data: data - 1)
    return check_tensors(found, shapes)


def _embedding(folder: ExportFolder, decoder: FoundDecoder) -> Constant:
    if decoder.embedding:
        return decoder.embedding
    path = folder.find("embedding.safetensors")
    if not path:
        raise InvalidInputError(
            f"it takes embeddings ({decoder.input!r}), so the table must be beside it, in embedding.safetensors"
        )
    tensors = read_tensors(path)
    checks.require("embedding" in tensors, f"{path} has no tensor named embedding")
    table = tensors["embedding"]
    return Constant(shape=table.shape, dtype=table.dtype, load=table.load)


def _head_is_tied(tensors: dict[str, Constant], model: ModelDescription, *, has_config: bool) -> bool:
    """Return whether the LM head is the embedding. Without a config.json, the two matrices alone decide."""
    if tensors[HEAD].shape != tensors[EMBEDDING].shape:  # The head has a reduced vocabulary.
        return False
    if has_config and not model.tied_embeddings:
        return False
    if _are_equal(tensors[EMBEDDING], tensors[HEAD]):
        return True
    if model.tied_embeddings:
        raise disagreement("the LM head", "a matrix of its own", "the embedding (tie_word_embeddings)")
    return False


def _are_equal(first: Constant, second: Constant) -> bool:
    """Return whether two matrices are equal. Rounding is allowed for if their dtypes differ."""
    tolerance = 2 * max(rounding_error(first.dtype), rounding_error(second.dtype))
    a = first.load()
    b = second.load()
    parts = (slice(start, start + _COMPARED_ROWS) for start in range(0, len(a), _COMPARED_ROWS))
    if first.dtype == second.dtype:
        return all(np.array_equal(a[part], b[part]) for part in parts)
    return all(
        np.allclose(a[part].astype(float), b[part].astype(float), rtol=tolerance, atol=tolerance * 1e-4)
        for part in parts
    )


def _write(folder: ExportFolder, staging: Path, tensors: dict[str, Constant], json_files: dict[str, Any]) -> None:
    """Write the checkpoint. A file that the export has replaces the one of the same name in `json_files`."""
    # Layers may share one stored tensor, so a small graph can stand for a model of any size.
    needed = sum(tensor.size * tensor.dtype.itemsize for tensor in tensors.values())
    free = shutil.disk_usage(staging).free
    if needed > free:
        raise TokenplaneError(f"its weights need {needed / 1e6:,.0f} MB, and {staging} has {free / 1e6:,.0f} MB free")
    try:
        for name, content in json_files.items():
            (staging / name).write_text(json.dumps(content, indent=2))
        for name in _COPIED_FILES:
            if path := folder.find(name):
                (staging / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, staging / name)
        write_tensors(staging / SINGLE, {name: (each.shape, each.dtype, each.load) for name, each in tensors.items()})
    except OSError as error:
        raise TokenplaneError(f"cannot write the imported model to {staging}: {error}") from error


def _probe(folder: ExportFolder, graph: OnnxGraph, decoder: FoundDecoder, staging: Path) -> None:
    try:
        probe(graph, decoder, read_model(staging))
    except CannotRunError as reason:
        log.warning(
            "%s was NOT compared with ONNX Runtime: %s. Its structure agrees with its configuration, "
            "but its mask, its positions and the order of its heads are unchecked",
            folder.graph,
            reason,
        )
