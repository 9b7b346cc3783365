"""Seeded faults in the metadata from which a GGUF file's tokenizer, templates and sampling defaults come."""

import json

import pytest

from tests.fuzz.mutations import fuzz, mutate_value
from tests.support.gguf_text import CHATML, CONTROL, UNUSED, USER_DEFINED, Opened, byte_level, sentencepiece

MORE = {"<|im_start|>": CONTROL, "[PAD]": UNUSED, "<|im_end|>": CONTROL, "  ": USER_DEFINED}
PIECES = {"a": -3, "b": -4, "\u2581": -5, "ab": -1, "\u2581ab": -2}
SOUND = {
    "gpt2": byte_level(MORE, pre="llama-bpe", bos_token_id=258, eos_token_id=260),
    "llama": sentencepiece(PIECES, MORE),
    "gemma4": sentencepiece(PIECES, MORE, model="gemma4", merges=["a b", "\u2581 ab"], bos_token_id=1),
}
MORE_KEYS = [
    *(f"tokenizer.ggml.{role}_token_id" for role in ("bos", "eos", "eot", "unknown", "padding", "fim_pad")),
    *(f"tokenizer.ggml.{key}" for key in ("add_bos_token", "add_eos_token", "add_space_prefix", "suppress_tokens")),
    *(f"general.sampling.{key}" for key in ("temp", "top_k", "top_p", "min_p", "penalty_repeat", "penalty_last_n")),
    "tokenizer.chat_template.tool_use",
    "general.name",
]


def mutate(rng, data, more_keys):
    what = mutate_value(rng, metadata := json.loads(data), more_keys)
    return json.dumps(metadata).encode(), what


@pytest.mark.parametrize("model", SOUND)
def test_faulty_tokenizer_metadata_works_or_is_refused(model, count, tmp_path):
    path = tmp_path / f"{model}.json"
    path.write_text(json.dumps(SOUND[model] | {"tokenizer.chat_template": CHATML}))

    def use():
        ours = Opened(json.loads(path.read_text()), tmp_path / "folder")
        ours.streamed(ours.tokenizer.encode("ab  abc \u00e9\0"))
        ours.streamed(ours.chat_ids([{"role": "user", "content": "ab<|im_end|>"}]))

    outcomes = fuzz(path, use, 3 * count, more_keys=MORE_KEYS, mutate=mutate)
    assert outcomes["worked"]
    assert outcomes["refused"]
