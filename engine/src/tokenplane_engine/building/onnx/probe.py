"""Compares the imported model with ONNX Runtime's run of the graph, at every position of one random prompt."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TypeProto

from tokenplane import Array, InvalidInputError, OutOfMemoryError, checks, list_backends, open_device
from tokenplane_engine.building.onnx.agreement import transformer_config
from tokenplane_engine.building.onnx.constants import ELEMENTS, FLOATS
from tokenplane_engine.building.onnx.decoder import Decoder
from tokenplane_engine.building.onnx.graph import Graph
from tokenplane_engine.building.onnx.rotary import unrounded
from tokenplane_engine.building.onnx.runtime import CannotRunError, run_graph
from tokenplane_engine.checkpoints.tensors import EMBEDDING
from tokenplane_engine.llm import LLM
from tokenplane_engine.models.config import TransformerConfig
from tokenplane_engine.models.loading import ModelFiles
from tokenplane_engine.params import SamplingParams
from tokenplane_engine.text.prompts import Prompt

LENGTH = 96
MAX_FIXED_TOKENS = 4096
TOLERANCES = {"float32": 1e-3, "float16": 5e-3, "bfloat16": 4e-2}
"""The error allowed at a position, as a share of the spread of its logits.

Both sides compute in float32, but a half-precision graph has rounded constants such as its attention scale.
"""

_COMPARED = 32

log = logging.getLogger("tokenplane")


def fixed_sizes(graph: Graph, decoder: Decoder) -> tuple[int | None, int | None]:
    """The batch and the length, where the graph takes no other."""
    batch, length, *_ = [*_sizes(graph.inputs[decoder.input]), None, None]
    return batch, length


def probe(graph: Graph, decoder: Decoder, model: ModelFiles) -> None:
    """It raises `CannotRunError` if either side cannot run here."""
    config, (batch, length) = transformer_config(model.description), fixed_sizes(graph, decoder)
    batch, length = batch or 1, length or min(LENGTH, config.max_length - 1)
    if batch * length > MAX_FIXED_TOKENS or not 0 < length < config.max_length:
        raise CannotRunError(f"it takes only {batch} x {length} tokens, which is more than a probe can have")
    rng = np.random.default_rng(0)
    tokens, positions = rng.integers(config.vocab_size, size=length), rng.integers(length, size=(3, length))
    embeddings = model.tensors[EMBEDDING].load()[tokens].astype(np.float32)
    feeds = _feeds(graph, decoder, config, batch, tokens if decoder.embedding else embeddings, positions)
    widest = max(config.hidden_size, config.intermediate_size, config.heads.queries * max(length, config.heads.size))
    activation_bytes = 4 * batch * length * (4 * config.vocab_size + (64 + config.num_hidden_layers) * widest)
    exact = unrounded(graph, decoder.rotations()[0], config.rope, length)
    logits, rows = run_graph(graph, feeds, exact, activation_bytes), decoder.head.weight.shape[0]
    if logits.size not in (batch * length * rows, batch * rows) or logits.shape[-1:] != (rows,):
        raise InvalidInputError(f"it gives logits of shape {list(logits.shape)} for {batch} x {length} tokens")
    checks.require(np.isfinite(logits).all(), "it gives logits that are not finite")

    theirs = logits.reshape(batch, -1, rows)[0]
    ids = np.arange(rows) if model.vocab_map is None else model.vocab_map
    prompt = Prompt(token_ids=tokens.tolist())
    if any(data.ndim == 3 and data.dtype.kind == "i" for data in feeds.values()):
        prompt = Prompt(token_ids=tokens.tolist(), embeddings=embeddings, positions=positions)
    ours = _log_probabilities(model.folder, prompt, length, min(_COMPARED, len(ids)))[-len(theirs) :]
    errors = [_error(row if rows == len(ids) else row[ids], ids, own) for row, own in zip(theirs, ours, strict=True)]
    allowed = TOLERANCES[graph.precision.name]
    for position, error in enumerate(errors, length - len(errors)):
        if not error <= allowed:
            raise InvalidInputError(
                f"it does not compute what config.json says: at position {position} of a probe, ONNX Runtime's logits "
                f"differ from the imported model's by {error:.2%} of their spread, and {allowed:.1%} is allowed"
            )
    log.info("the imported model is within %.2g of ONNX Runtime on %d tokens", max(errors), length)


def _error(logits: Array, ids: Array, ours: dict[int, float]) -> float:
    """The root mean square of the differences at our likeliest tokens. `ids` has the token of each logit."""
    ours = {token: value for token, value in ours.items() if value != -np.inf}  # The prompt's may have been cut.
    wide = logits.astype(np.float64) - logits.max()
    theirs = (wide - np.log(np.exp(wide).sum()))[np.searchsorted(ids, list(ours))]
    return float(np.sqrt(np.mean((theirs - list(ours.values())) ** 2)) / max(wide.std(), 1e-2))


def _log_probabilities(checkpoint: Path, prompt: Prompt, length: int, count: int) -> list[dict[int, float]]:
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=count, prompt_logprobs=count)
    settings: dict[str, Any] = {"kv_cache_dtype": "float32", "max_num_seqs": 1, "enable_prefix_caching": False}
    reason = "no backend that computes in float32 is installed"
    for backend in _exact_backends():
        try:
            with LLM(checkpoint, backend=backend, max_model_len=length + 1, **settings) as llm:
                (result,) = llm.generate([prompt], params)
            return [dict(row) for row in (*(result.prompt_logprobs or ()), *(result.outputs[0].logprobs or ())) if row]
        except OutOfMemoryError as error:
            reason = str(error)
    raise CannotRunError(reason)


def _exact_backends() -> Iterator[str]:
    """The slowest first: that is the reference, and an accelerator is only taken if no other has the memory."""
    for name in (info.name for info in reversed(list_backends()) if info.state == "usable"):
        with open_device(name) as device:
            own = device.capabilities
        if own.activation_dtype == own.accumulation_dtype == "float32" and not own.weight_bits:
            yield name


def _feeds(
    graph: Graph, decoder: Decoder, config: TransformerConfig, batch: int, prompt: Array, axes: Array
) -> dict[str, Array]:
    """An input is told by its rank and by what it feeds. `axes` are the positions for a graph that takes three."""
    length, feeds = len(prompt), {}
    rotary = [value for each in decoder.rotations() for value in (each.cos, each.positions)]
    positions = {name for value in set(rotary) for name in graph.ancestry(value)}
    masks = {name for mask in {each.mask for each in decoder.attentions().values()} for name in graph.ancestry(mask)}
    states = {name: shape for net in decoder.delta_nets().values() for name, shape in net.states.items()}
    used = {name for proto in graph.protos for name in proto.input}
    for name, kind in graph.inputs.items():
        if name not in used:
            continue
        checks.require(kind.elem_type in ELEMENTS, f"its input {name!r} is not a tensor of numbers")
        sizes, is_float = _sizes(kind), kind.elem_type in FLOATS
        # Positions may be counted from the mask.
        is_position = "position" in name or (name in positions and "mask" not in name)
        data: Array
        if name == decoder.input:
            data = np.stack([prompt] * batch)
        elif name in states:
            data = np.zeros((batch, *states[name]))
        elif is_float and len(sizes) == 4 and name not in masks and sizes[2] is None:
            data = np.zeros((batch, config.heads.kv, 0, config.heads.size))  # An empty cache.
        elif is_position and len(sizes) in (1, 2):
            data = np.broadcast_to(np.arange(length), (batch, length)[-len(sizes) :])
        elif is_position and len(sizes) == 3 and config.rope.sections:
            data = np.stack([axes] * batch, axis=1)
        elif len(sizes) == 2:
            data = np.ones((batch, length))
        else:
            raise CannotRunError(f"its input {name!r} is not one that a probe can fill")
        feeds[name] = data.astype(np.float32 if is_float else ELEMENTS[kind.elem_type])
    return feeds


def _sizes(kind: TypeProto.Tensor) -> list[int | None]:
    return [dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim]
