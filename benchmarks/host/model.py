"""A Llama with the vocabulary, the context and the layers of an 8B model, and a tiny width."""

import json
import random
import string
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.gpu.experiments.model import LLAMA_8B, save_random_model
from benchmarks.host.rows import ORDINARY_TOKENS, VOCABULARY

_CONFIG = LLAMA_8B | {
    "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4,
    "num_key_value_heads": 1, "head_dim": 64,
}  # fmt: skip
# Some take two or three bytes, so that some tokens end inside a character.
_LETTERS = 10 * string.ascii_lowercase + "é中"


def save_model(folder: Path) -> None:
    save_random_model(folder, _CONFIG)
    tokenizer = _tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": tokenizer.id_to_token(VOCABULARY - 1)}))


def _tokenizer() -> Tokenizer:
    """A byte-level BPE, whose tokens are the beginnings of random words."""
    ids = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = []
    beginnings = _beginnings()
    while len(ids) < ORDINARY_TOKENS:
        if (token := next(beginnings)) not in ids:
            ids[token] = len(ids)
            merges.append((token[:-1], token[-1]))
    tokenizer = Tokenizer(models.BPE(ids, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|special_{index}|>" for index in range(ORDINARY_TOKENS, VOCABULARY)])
    return tokenizer


def _beginnings() -> Iterator[str]:
    """The beginnings of one word after another, shortest first, in the alphabet of byte-level tokens."""
    chance = random.Random(0)
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    while True:
        word = chance.choice(["", " "]) + "".join(chance.choices(_LETTERS, k=chance.randint(2, 8)))
        ((spelled, _),) = spelling.pre_tokenize_str(word)
        for length in range(2, len(spelled) + 1):
            yield spelled[:length]
