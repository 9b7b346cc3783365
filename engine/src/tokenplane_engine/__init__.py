"""Runs language models on any Tokenplane backend.

Each name is imported on first use, so that the command can check the process's limits before NumPy loads.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenplane_engine.building.builder import build
    from tokenplane_engine.checkpoints.builder_config import BuilderConfig
    from tokenplane_engine.llm import LLM
    from tokenplane_engine.outputs import (
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        Piece,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
        Stats,
    )
    from tokenplane_engine.params import SamplingParams
    from tokenplane_engine.runtime.request import RequestHandle, Stream
    from tokenplane_engine.text.prompts import Prompt

__all__ = [
    "LLM", "BuilderConfig", "CompletionOutput", "EmbeddingOutput", "EmbeddingRequestOutput", "Piece", "Prompt",
    "RequestHandle", "RequestOutput", "SamplingParams", "ScoringOutput", "ScoringRequestOutput", "Stats",
    "Stream", "build",
]  # fmt: skip

_MODULES = {
    "LLM": "llm",
    "BuilderConfig": "checkpoints.builder_config",
    "CompletionOutput": "outputs",
    "EmbeddingOutput": "outputs",
    "EmbeddingRequestOutput": "outputs",
    "Piece": "outputs",
    "Prompt": "text.prompts",
    "RequestHandle": "runtime.request",
    "RequestOutput": "outputs",
    "SamplingParams": "params",
    "ScoringOutput": "outputs",
    "ScoringRequestOutput": "outputs",
    "Stats": "outputs",
    "Stream": "runtime.request",
    "build": "building.builder",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
