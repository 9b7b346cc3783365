"""Runs language models on any Tokenplane backend."""

from tokenplane_engine.building.builder import build
from tokenplane_engine.building.config import BuilderConfig
from tokenplane_engine.llm import LLM
from tokenplane_engine.outputs import CompletionOutput, Piece, RequestOutput, Stats
from tokenplane_engine.params import SamplingParams
from tokenplane_engine.prompts import Prompt
from tokenplane_engine.request import RequestHandle, Stream

__all__ = [
    "LLM", "BuilderConfig", "CompletionOutput", "Piece", "Prompt", "RequestHandle", "RequestOutput", "SamplingParams",
    "Stats", "Stream", "build",
]  # fmt: skip
