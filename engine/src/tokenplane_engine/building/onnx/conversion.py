"""The steps of an import: read the graph, check it against its configuration, write the checkpoint, probe it."""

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
from tokenplane_engine.building.onnx.constants import Constant, rounding
from tokenplane_engine.building.onnx.decoder import Decoder, read_decoder
from tokenplane_engine.building.onnx.folder import ExportFolder
from tokenplane_engine.building.onnx.graph import Graph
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

_CARRIED = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja", "d2t.safetensors",
    "vocab_map.safetensors", "vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json",
)  # fmt: skip
_COMPARED_ROWS = 1024

log = logging.getLogger("tokenplane")


def convert(source: Path, staging: Path) -> None:
    folder = ExportFolder(source)
    own, by_genai = folder.find("config.json"), folder.find("genai_config.json")
    if not (stated := own or by_genai):
        raise InvalidInputError(f"{source} has no config.json: copy it from the model that was exported")
    raw = read_json(own) if own else genai.read_stated(stated)
    with _about(stated):
        family = _importable_family(raw)
    # A damaged graph's constants may overflow or be NaN. They then fail a comparison, which says more.
    with _about(folder.graph), np.errstate(all="ignore"):
        graph = Graph(folder)
        _check_operators(graph, family)
        decoder = read_decoder(graph)
        raw = raw if own else raw | genai.read_shown(graph, decoder)
    with _about(stated):
        model = describe_model(raw)
        if model.reduced_vocab_size and not folder.find("vocab_map.safetensors"):
            raise InvalidInputError("reduced_vocab_size needs vocab_map.safetensors, which is missing")
    with _about(folder.graph), np.errstate(all="ignore"):
        check_structure(graph, decoder, model, fixed_sizes(graph, decoder)[1])
        tensors = _tensors(folder, decoder, model)
        is_cut = tensors[HEAD].shape != tensors[EMBEDDING].shape
        if is_tied := (model.tied_embeddings or not own) and not is_cut and _same(tensors[EMBEDDING], tensors[HEAD]):
            del tensors[HEAD]
        elif model.tied_embeddings and not is_cut:
            raise disagreement("the LM head", "a matrix of its own", "the embedding (tie_word_embeddings)")

    written = {} if own else {"config.json": raw | {"tie_word_embeddings": is_tied}}
    if by_genai:
        written["generation_config.json"] = genai.read_sampling(by_genai)
    with _about(folder.graph), np.errstate(all="ignore"):
        _write(folder, staging, tensors, written)
        _probe(folder, graph, decoder, staging)


@contextlib.contextmanager
def _about(path: Path) -> Iterator[None]:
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
        imported = [name for one in all_families() if one.onnx_operators is not None for name in one.model_types]
        raise UnsupportedError(
            f"model_type {raw.get('model_type')!r:.40} is not read from ONNX, as {', '.join(imported)} are: "
            "build it from its checkpoint"
        )
    return family


def _check_operators(graph: Graph, family: type[CausalLM]) -> None:
    """Refuse an export that spells out, step by step, what is only recognised as one fused operator."""
    for operator in family.onnx_operators or ():
        if not any(node.op_type == operator for node in graph.protos):
            raise UnsupportedError(
                f"{family.model_types[0]} is only read with {operator} nodes: "
                "export it with ONNX Runtime GenAI's builder, or build it from its checkpoint"
            )


def _tensors(folder: ExportFolder, decoder: Decoder, model: ModelDescription) -> dict[str, Constant]:
    """As a checkpoint holds them."""
    found = decoder.tensors() | {EMBEDDING: _embedding(folder, decoder)}
    shapes = dict(model.tensor_shapes)
    if found[HEAD].shape == shapes[EMBEDDING]:  # With a reduced vocabulary, a whole head is cut as it is loaded.
        shapes[HEAD] = shapes[EMBEDDING]
    for norm in model.network.find(ZeroCenteredRMSNorm).values():  # A checkpoint holds their offsets from 1.
        if norm.weight.name in found:
            found[norm.weight.name] = found[norm.weight.name].mapped(lambda data: data - 1)
    return check_tensors(found, shapes)


def _embedding(folder: ExportFolder, decoder: Decoder) -> Constant:
    if decoder.embedding:
        return decoder.embedding
    if not (path := folder.find("embedding.safetensors")):
        raise InvalidInputError(
            f"it takes embeddings ({decoder.input!r}), so the table must be beside it, in embedding.safetensors"
        )
    tensors = read_tensors(path)
    checks.require("embedding" in tensors, f"{path} has no tensor named embedding")
    table = tensors["embedding"]
    return Constant(shape=table.shape, dtype=table.dtype, load=table.load)


def _same(first: Constant, second: Constant) -> bool:
    """Whether they are equal, but for rounding where their types differ."""
    slack = 2 * max(rounding(first.dtype), rounding(second.dtype))
    a, b = first.load(), second.load()
    parts = (slice(at, at + _COMPARED_ROWS) for at in range(0, len(a), _COMPARED_ROWS))
    if first.dtype == second.dtype:
        return all(np.array_equal(a[part], b[part]) for part in parts)
    return all(np.allclose(a[part].astype(float), b[part].astype(float), slack, slack * 1e-4) for part in parts)


def _write(folder: ExportFolder, staging: Path, tensors: dict[str, Constant], written: dict[str, Any]) -> None:
    """A file of the export's own takes the place of one in `written`."""
    # Layers may share one stored tensor, so a small graph can stand for a model of any size.
    needed, free = sum(each.size * each.dtype.itemsize for each in tensors.values()), shutil.disk_usage(staging).free
    if needed > free:
        raise TokenplaneError(f"its weights need {needed / 1e6:,.0f} MB, and {staging} has {free / 1e6:,.0f} MB free")
    try:
        for name, content in written.items():
            (staging / name).write_text(json.dumps(content, indent=2))
        for name in _CARRIED:
            if path := folder.find(name):
                (staging / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, staging / name)
        write_tensors(staging / SINGLE, {name: (each.shape, each.dtype, each.load) for name, each in tensors.items()})
    except OSError as error:
        raise TokenplaneError(f"cannot write the imported model to {staging}: {error}") from error


def _probe(folder: ExportFolder, graph: Graph, decoder: Decoder, staging: Path) -> None:
    try:
        probe(graph, decoder, read_model(staging))
    except CannotRunError as reason:
        log.warning(
            "%s was NOT compared with ONNX Runtime: %s. Its structure agrees with its configuration, "
            "but its mask, its positions and the order of its heads are unchecked",
            folder.graph,
            reason,
        )
