"""Runs one sequence through the engine, and keeps what each layer and each of its sub-modules gave at each position."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing

import attrs
import numpy as np

from tokenplane import Array, Device, UnsupportedError
from tokenplane_engine.graph import passes
from tokenplane_engine.graph.recording import FINAL_HIDDEN, LOGITS, layer_input
from tokenplane_engine.layers.module import DecoderLayers, Module
from tokenplane_engine.llm import settings_with_defaults
from tokenplane_engine.models.description import ModelDescription
from tokenplane_engine.models.loading import ModelFiles
from tokenplane_engine.running.shapes import SamplingMode
from tokenplane_engine.runtime.assembly import assemble
from tokenplane_engine.runtime.engine import Engine
from tokenplane_engine.scheduling.sequence import TokenSequence
from tokenplane_engine.text.tokenizer import Tokenizer


@attrs.frozen(kw_only=True)
class LayerOutputs:
    """What a model computed for one sequence. Each array is float32 [positions, width]."""

    embedding: Array
    """The first layer's input."""
    layers: Sequence[Array]
    modules: Sequence[Mapping[str, Array]]
    """For each layer, the outputs of the modules that it holds directly, by name and in the order of their use."""
    final_norm: Array
    """The LM head's input."""
    logits: Array


@attrs.frozen(kw_only=True)
class EngineRun:
    tokens: list[int]
    """The prompt, and then the greedy tokens that were fed back."""
    outputs: LayerOutputs
    kv_cache_dtype: str


def run_engine(
    device: Device,
    files: ModelFiles,
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    *,
    max_tokens: int,
    kv_cache_dtype: str | None,
    block_size: int | None,
) -> EngineRun:
    """Prefill the prompt and decode greedily, one kernel at a time. It closes the device."""
    model = files.description
    length = len(prompt) + max_tokens
    if length > model.max_length:
        raise UnsupportedError(
            f"the prompt's {len(prompt)} tokens and max_tokens {max_tokens} are above the model's limit of "
            f"{model.max_length}: use fewer"
        )
    settings = settings_with_defaults(
        kv_cache_dtype=kv_cache_dtype,
        block_size=block_size,
        max_model_len=length,
        max_num_seqs=1,
        enable_prefix_caching=False,
        trace="none",
    )
    tapped, module_marks = _with_taps(model)
    with closing(assemble(device, attrs.evolve(files, description=tapped), tokenizer, settings)) as engine:
        if engine.cache.capacity < length:
            raise UnsupportedError(
                f"the KV cache of {device.name} holds only {engine.cache.capacity} tokens: use fewer"
            )
        sequence = TokenSequence(list(prompt))
        found = _generate(engine, sequence, length - 1, [*tapped.graph.taps, *tapped.graph.outputs])
        dtype = str(engine.cache.config.dtype)
    outputs = LayerOutputs(
        embedding=found[layer_input(0)],
        layers=[found[layer_input(index + 1)] for index in range(len(module_marks))],
        modules=[{name: found[mark] for name, mark in marks.items()} for marks in module_marks],
        final_norm=found[FINAL_HIDDEN],
        logits=found[LOGITS],
    )
    return EngineRun(tokens=sequence.tokens, outputs=outputs, kv_cache_dtype=dtype)


def _with_taps(model: ModelDescription) -> tuple[ModelDescription, list[dict[str, str]]]:
    """Return the model with a tap on each value that is compared, and for each layer the taps of its modules."""
    stacks = list(model.network.find(DecoderLayers).values())
    if len(stacks) != 1:
        raise UnsupportedError(f"{model.model_type} must hold its layers in one DecoderLayers to be compared")
    graph = model.graph
    module_outputs = graph.outputs[LOGITS].recorder.module_outputs
    marks = dict(graph.marks)
    module_marks = []
    for index, layer in enumerate(stacks[0].modules):
        names = {member: name for name, member in layer.members() if isinstance(member, Module)}
        own = {}
        for module, value in module_outputs.items():
            if module in names:
                own[names[module]] = f"module_output.{index}.{names[module]}"
                marks[own[names[module]]] = value
        module_marks.append(own)
    graph = passes.drop_prompt_inputs(attrs.evolve(graph, marks=marks))
    return attrs.evolve(model, graph=passes.add_taps(graph, marks)), module_marks


def _generate(engine: Engine, sequence: TokenSequence, positions: int, names: Sequence[str]) -> dict[str, Array]:
    """Run so many positions of a sequence, and return all the rows of the taps and outputs in `names`."""
    rows: dict[str, list[Array]] = defaultdict(list)
    engine.scheduler.add(sequence)
    while sequence.computed < positions:
        if not sequence.remaining:
            sequence.append(int(rows[LOGITS][-1][-1].argmax()))
        sequence.logits_from = 0
        schedule = engine.scheduler.schedule()
        (chunk,) = schedule.chunks
        if chunk.start == 0:  # With longrope, a sequence that grows long is computed again.
            rows.clear()
        engine.cache.flush()
        results = engine.runner.run(schedule, SamplingMode.LOGITS, [1.0] * chunk.outputs)
        for name in names:
            rows[name].append(results.rows(name, 0, chunk.rows))
        engine.scheduler.commit(schedule)
    return {name: np.concatenate(parts) for name, parts in rows.items()}
