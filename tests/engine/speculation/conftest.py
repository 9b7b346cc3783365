"""A tiny model that speaks a toy language, and drafters that are trained for it."""

import pytest
import torch

from tests.support import tiny_drafters as toy
from tests.support.tiny_models import (
    oracle,
)


@pytest.fixture(scope="session")
def speaker(tmp_path_factory):
    return toy.save_speaker(tmp_path_factory.mktemp("speaker"), toy.LAYERS, 60)


@pytest.fixture(scope="session")
def drafters(speaker):
    model = oracle(speaker)
    torch.manual_seed(0)
    embedding = model.model.embed_tokens
    made = {"medusa": toy.Medusa(), "eagle3": toy.Eagle3(embedding), "redrafter": toy.ReDrafter(embedding)}
    return {method: toy.train(drafter, model) for method, drafter in made.items()}


@pytest.fixture(scope="session")
def options(drafters, tmp_path_factory):
    """`speculative` for each method."""
    folders = {method: toy.save(own, tmp_path_factory.mktemp(method), own.config) for method, own in drafters.items()}
    folders["draft"] = toy.save_speaker(tmp_path_factory.mktemp("draft"), 1, 25)
    return {"ngram": {"method": "ngram"}} | {
        name: {"method": name, "model": folder} for name, folder in folders.items()
    }
