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
from tokenplane_engine.building.onnx.decoder import FoundDecoder
from tokenplane_engine.building.onnx.graph import OnnxGraph
from tokenplane_engine.building.onnx.rotary import unrounded_tables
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

_COMPARED_TOKENS = 32

log = logging.getLogger("tokenplane")


def fixed_sizes(graph: OnnxGraph, decoder: FoundDecoder) -> tuple[int | None, int | None]:
    """Return the batch size and the sequence length that the graph requires. Each is None if it is dynamic."""
    batch, length, *_ = [*_sizes(graph.inputs[decoder.input]), None, None]
    return batch, length


def probe(graph: OnnxGraph, decoder: FoundDecoder, model: ModelFiles) -> None:
    """Run one random prompt through the graph and the imported model, and refuse the import if their logits differ.

    It raises `CannotRunError` if either side cannot run here.
    """
    config = transformer_config(model.description)
    fixed_batch, fixed_length = fixed_sizes(graph, decoder)
    batch = fixed_batch or 1
    length = fixed_length or min(LENGTH, config.max_length - 1)
    if batch * length > MAX_FIXED_TOKENS or not 0 < length < config.max_length:
        raise CannotRunError(f"it takes only {batch} x {length} tokens, which is more than a probe can have")

    rng = np.random.default_rng(0)
    tokens = rng.integers(config.vocab_size, size=length)
    positions = rng.integers(length, size=(3, length))  # Time, height and width, for a graph with M-RoPE.
    embeddings = model.tensors[EMBEDDING].load()[tokens].astype(np.float32)
    feeds = _feeds(graph, decoder, config, batch, tokens if decoder.embedding else embeddings, positions)
    onnx_logits = _onnx_logits(graph, decoder, config, feeds, batch, length)

    head_rows = decoder.head.weight.shape[0]
    ids = np.arange(head_rows) if model.vocab_map is None else model.vocab_map
    if any(data.ndim == 3 and data.dtype.kind == "i" for data in feeds.values()):  # The graph takes M-RoPE positions.
        prompt = Prompt(token_ids=tokens.tolist(), embeddings=embeddings, positions=positions)
    else:
        prompt = Prompt(token_ids=tokens.tolist())
    our_logprobs = _log_probabilities(Path(model.folder), prompt, length, min(_COMPARED_TOKENS, len(ids)))
    errors = []
    for logits, logprobs in zip(onnx_logits, our_logprobs[-len(onnx_logits) :], strict=True):
        if head_rows != len(ids):  # The graph has the whole LM head, and the model a reduced vocabulary.
            logits = logits[ids]
        errors.append(_error(logits, ids, logprobs))

    allowed = TOLERANCES[graph.precision.name]
    for position, error in enumerate(errors, length - len(errors)):
        if not error <= allowed:  # NaN fails too.
            raise InvalidInputError(
                f"it does not compute what config.json says: at position {position} of a probe, ONNX Runtime's logits "
                f"differ from the imported model's by {error:.2%} of their spread, and {allowed:.1%} is allowed"
            )
    log.info("the imported model is within %.2g of ONNX Runtime on %d tokens", max(errors), length)


def _onnx_logits(
    graph: OnnxGraph, decoder: FoundDecoder, config: TransformerConfig, feeds: dict[str, Array], batch: int, length: int
) -> Array:
    """Return ONNX Runtime's logits for the first sequence: a row for every position, or for the last one only."""
    widest = max(config.hidden_size, config.intermediate_size, config.heads.queries * max(length, config.heads.size))
    floats_per_token = 4 * config.vocab_size + (64 + config.num_hidden_layers) * widest  # A generous bound.
    exact_tables = unrounded_tables(graph, decoder.rotations()[0], config.rope, length)
    logits = run_graph(graph, feeds, exact_tables, activation_bytes=4 * batch * length * floats_per_token)
    rows = decoder.head.weight.shape[0]
    if logits.size not in (batch * length * rows, batch * rows) or logits.shape[-1:] != (rows,):
        raise InvalidInputError(f"it gives logits of shape {list(logits.shape)} for {batch} x {length} tokens")
    checks.require(np.isfinite(logits).all(), "it gives logits that are not finite")
    return np.asarray(logits.reshape(batch, -1, rows)[0])


def _error(logits: Array, ids: Array, ours: dict[int, float]) -> float:
    """Return the RMS difference of the log probabilities in `ours`, as a share of the spread of the logits.

    `ids` has the token of each logit.
    """
    # A token of the prompt may be outside a reduced vocabulary.
    ours = {token: value for token, value in ours.items() if value != -np.inf}
    shifted = logits.astype(np.float64) - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    differences = logprobs[np.searchsorted(ids, list(ours))] - list(ours.values())
    return float(np.sqrt(np.mean(differences**2)) / max(shifted.std(), 1e-2))


def _log_probabilities(checkpoint: Path, prompt: Prompt, length: int, count: int) -> list[dict[int, float]]:
    """Run the imported model, and return the log probabilities of the `count` likeliest tokens at each position."""
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=count, prompt_logprobs=count)
    settings: dict[str, Any] = {"kv_cache_dtype": "float32", "max_num_seqs": 1, "enable_prefix_caching": False}
    reason = "no backend that computes in float32 is installed"
    for backend in _exact_backends():
        try:
            with LLM(checkpoint, backend=backend, max_model_len=length + 1, **settings) as llm:
                (result,) = llm.generate([prompt], params)
            rows = [*(result.prompt_logprobs or ()), *(result.outputs[0].logprobs or ())]
            return [dict(row) for row in rows if row]
        except OutOfMemoryError as error:
            reason = str(error)
    raise CannotRunError(reason)


def _exact_backends() -> Iterator[str]:
    """Yield the backends that compute in float32, the slowest first.

    So the reference backend comes first, and an accelerator is only used if no other backend has the memory.
    """
    for backend in reversed(list_backends()):
        if backend.state != "usable":
            continue
        with open_device(backend.name) as device:
            capabilities = device.capabilities
        is_float32 = capabilities.activation_dtype == capabilities.accumulation_dtype == "float32"
        if is_float32 and not capabilities.weight_bits:
            yield backend.name


def _feeds(
    graph: OnnxGraph,
    decoder: FoundDecoder,
    config: TransformerConfig,
    batch: int,
    prompt: Array,
    mrope_positions: Array,
) -> dict[str, Array]:
    """Return data for each input of the graph. An input is recognised by its rank and by what reads it."""
    length = len(prompt)
    feeds: dict[str, Array] = {}
    rotary = [value for each in decoder.rotations() for value in (each.cos, each.positions)]
    positions = {name for value in set(rotary) for name in graph.ancestry(value)}
    layer_masks = {attention.mask for attention in decoder.attentions().values()}
    masks = {name for mask in layer_masks for name in graph.ancestry(mask)}
    states = {name: shape for net in decoder.delta_nets().values() for name, shape in net.states.items()}
    used = {name for proto in graph.protos for name in proto.input}
    for name, kind in graph.inputs.items():
        if name not in used:
            continue
        checks.require(kind.elem_type in ELEMENTS, f"its input {name!r} is not a tensor of numbers")
        sizes = _sizes(kind)
        is_float = kind.elem_type in FLOATS
        # A graph may compute its positions from the attention mask, which must still be fed as a mask.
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
            data = np.stack([mrope_positions] * batch, axis=1)
        elif len(sizes) == 2:
            data = np.ones((batch, length))  # An attention mask without padding.
        else:
            raise CannotRunError(f"its input {name!r} is not one that a probe can fill")
        feeds[name] = data.astype(np.float32 if is_float else ELEMENTS[kind.elem_type])
    return feeds


def _sizes(kind: TypeProto.Tensor) -> list[int | None]:
    """Return the shape of an input, with None for each dynamic axis."""
    return [dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim]
