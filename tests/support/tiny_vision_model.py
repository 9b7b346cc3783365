"""A tiny Qwen3-VL, prompts with the embeddings of pictures for it, and transformers' results for those."""

import numpy as np
import pytest
import torch
import transformers

from tests.support.tiny_models import (
    SIZES,
    VOCAB,
    byte_tokenizer,
    greedy,
    random_tokens,
    save_random,
)
from tokenplane_engine import Prompt

START, PAD, END, SIZE = range(VOCAB, VOCAB + 4)
HIDDEN = SIZES["hidden_size"]
TOWER = {
    "depth": 3, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 4,
    "out_hidden_size": HIDDEN, "num_position_embeddings": 16,
}  # fmt: skip
IMAGE_TOKENS = {"vision_start_token_id": START, "image_token_id": PAD, "vision_end_token_id": END}


@pytest.fixture(scope="module")
def vl(tmp_path_factory):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    text = SIZES | {"vocab_size": SIZE, "num_hidden_layers": 3, "head_dim": 32, "rope_parameters": rope}
    vision = TOWER | {"deepstack_visual_indexes": [0, 1]}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **IMAGE_TOKENS)
    folder = save_random(transformers.Qwen3VLForConditionalGeneration(config), tmp_path_factory.mktemp("vl"))
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def model(vl):
    return transformers.Qwen3VLForConditionalGeneration.from_pretrained(vl, attn_implementation="eager")


def scene(seed, *sizes, tail=5):
    """Token ids, pixels and grids, for pictures of so many (rows, columns) of image tokens."""
    ids = random_tokens(7, seed)
    for rows, columns in sizes:
        ids += [START, *[PAD] * (rows * columns), END, *random_tokens(tail, seed + 1)]
    grid = torch.tensor([[1, 2 * rows, 2 * columns] for rows, columns in sizes])
    generator = torch.Generator().manual_seed(seed)
    return ids, torch.randn(int(grid.prod(1).sum()), 3 * 2 * 4 * 4, generator=generator), grid


def embedded_prompt(model, ids, pixels, grid):
    """A prompt whose image tokens are embedded by transformers' tower."""
    tokens = torch.tensor([ids])
    with torch.no_grad():
        seen = model.visual(pixels, grid_thw=grid)
    positions, _ = model.get_rope_index(tokens, mm_token_type_ids=(tokens == PAD).int(), image_grid_thw=grid)
    return Prompt(
        token_ids=ids,
        embeddings=seen.pooler_output,
        embedding_mask=tokens[0] == PAD,
        deepstack=seen.deepstack_features,
        positions=positions[:, 0],
    )


def expected_logprobs(model, ids, pixels, grid):
    tokens = torch.tensor([ids])
    with torch.no_grad():
        logits = model(tokens, pixel_values=pixels, image_grid_thw=grid, mm_token_type_ids=(tokens == PAD).int()).logits
    return logits[0].double().log_softmax(-1).numpy()


def every_logprob(llm, prompt, count, size=SIZE):
    """The new tokens, and [positions, vocabulary]."""
    params = greedy(count, logprobs=size, prompt_logprobs=size, logit_bias={PAD: -100} if size > PAD else None)
    (result,) = llm.generate(prompt, params)
    rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return result.outputs[0].token_ids, np.array([[row[token] for token in range(size)] for row in rows])
