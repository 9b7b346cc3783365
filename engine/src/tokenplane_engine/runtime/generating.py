"""The parts of a model that generates which run on the callers' threads: its text files, and its intake."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from tokenplane_engine.adapters.peft import AdapterReader
from tokenplane_engine.checkpoints.generation_config import GenerationConfig, read_generation_config
from tokenplane_engine.models.gguf_folder import ModelFolder
from tokenplane_engine.models.loading import ModelFiles, open_tokenizer
from tokenplane_engine.params import SamplingParams, beam_widths
from tokenplane_engine.runtime.engine import Engine
from tokenplane_engine.runtime.intake import Intake
from tokenplane_engine.runtime.settings import Settings
from tokenplane_engine.scheduling.sequence import RequestGroup
from tokenplane_engine.text.chat import ChatTemplate
from tokenplane_engine.text.prompts import PromptEncoder
from tokenplane_engine.text.tokenizer import Tokenizer


class TextFiles(NamedTuple):
    """What a model's small files say about its prompts and its outputs."""

    tokenizer: Tokenizer
    generation: GenerationConfig
    chat_template: ChatTemplate


class GeneratingParts(NamedTuple):
    """An engine, and what makes requests for it."""

    chat_template: ChatTemplate
    engine: Engine
    intake: Intake


def read_text_files(folder: ModelFolder, given_template: str | None) -> TextFiles:
    """Read a model's text files. `given_template` is the source of a chat template that replaces its own."""
    tokenizer = open_tokenizer(folder)
    generation = read_generation_config(folder, tokenizer.eos_id)
    if given_template:
        generation = _with_end_of_turn(generation, tokenizer, given_template)
    return TextFiles(tokenizer, generation, ChatTemplate(folder, tokenizer, given_template))


def connect(engine: Engine, files: ModelFiles, text: TextFiles, settings: Settings, *, built: bool) -> GeneratingParts:
    """Make the intake for an assembled engine, and tell the chat template how that engine takes pictures."""
    model = files.description
    encoder = PromptEncoder(
        tokenizer=text.tokenizer,
        vocab_size=model.vocab_size,
        max_model_len=settings.context_length(model.max_length),
        pool_tokens=engine.cache.capacity,
        pool_remedy=engine.cache.growth_remedy,
        max_input_len=settings.profiles.input_length if settings.profiles else None,
    )
    intake = Intake(
        encoder=encoder,
        model=model,
        generation=text.generation,
        heads=engine.heads,
        modes=engine.runner.modes,
        device_samples=engine.sampler is not None,
        adapters=AdapterReader(files, settings.max_lora_rank, built=built),
        pictures=engine.picture_intake,
    )
    text.chat_template.pictures = engine.picture_intake.model
    return GeneratingParts(text.chat_template, engine, intake)


def group_for(params: Sequence[SamplingParams | None], caller: str = "") -> RequestGroup:
    """Return the scheduling group of one call, from the settings of each of its prompts."""
    sequences = 0
    has_beams = False
    for settings in params:
        if settings is None:
            sequences += 1
            continue
        widths = beam_widths(settings)
        sequences += max([settings.n, *widths])
        if widths:
            has_beams = True
    return RequestGroup(sequences, has_beams=has_beams, caller=caller)


def _with_end_of_turn(generation: GenerationConfig, tokenizer: Tokenizer, template: str) -> GenerationConfig:
    """Make the tokenizer's end token end an output if a given template writes it, as for a model's own template."""
    if tokenizer.eos_id is None or not ("eos_token" in template or tokenizer.special_tokens["eos_token"] in template):
        return generation
    return attrs.evolve(generation, eos_token_ids=generation.eos_token_ids | {tokenizer.eos_id})
